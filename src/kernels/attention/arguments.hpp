// What the plans for attention and for decode both do with their arguments.
#pragma once

#include <optional>
#include <string>

#include "kernels/tensors.hpp"

namespace wavesmith::kernels {

// `axes` names them, as in "[batch, heads, head size]". The last must be contiguous.
void check_axes(std::string_view name, const Tensor& tensor, std::size_t rank, std::string_view axes);
void check_head_size(std::int64_t head_size, Scalar element);
void check_groups(std::int64_t heads, std::int64_t key_heads);
// Passes a null buffer.
void check_buffer(std::string_view name, const Buffer& buffer, Scalar element, std::int64_t size);
float checked_scale(std::optional<float> scale, std::int64_t head_size);

// The bytes, up to 16, at a multiple of which every row starts. A negative stride gives less than 16, since
// TMA cannot follow it.
int row_alignment(const Tensor& tensor);

}  // namespace wavesmith::kernels
