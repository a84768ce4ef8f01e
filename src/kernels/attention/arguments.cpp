#include "kernels/attention/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

namespace wavesmith::kernels {

void check_axes(std::string_view name, const Tensor& tensor, std::size_t rank, std::string_view axes) {
  if (tensor.extents.size() != rank || tensor.strides.size() != rank ||
      std::ranges::min(tensor.extents) < 0) {
    throw Error(fmt::format("{} must be {}, and it has extents ({}) and strides ({}).", name, axes,
                            fmt::join(tensor.extents, ", "), fmt::join(tensor.strides, ", ")));
  }
  if (!tensor.is_empty() && tensor.strides.back() != 1) {
    throw Error(
        fmt::format("the last axis of {} must be contiguous, and its stride is {}.\n  Copy the tensor.", name,
                    tensor.strides.back()));
  }
}

void check_head_size(std::int64_t head_size, Scalar element) {
  if (element != bf16 && element != f16)
    throw Error(fmt::format("attention takes queries of bf16 or f16, not {}.", name_of(element)));
  if (head_size < 8 || head_size > 256 || head_size % 8 != 0) {
    throw Error(
        fmt::format("the head size is a multiple of 8, from 8 to 256, not {}.\n  Pad a smaller head with "
                    "zeros, and pass its "
                    "own scale.",
                    head_size));
  }
}

void check_groups(std::int64_t heads, std::int64_t key_heads) {
  if (key_heads > 0 ? heads % key_heads == 0 : heads == 0) return;
  throw Error(fmt::format("{} key heads cannot be shared evenly among {} query heads.", key_heads, heads));
}

void check_buffer(std::string_view name, const Buffer& buffer, Scalar element, std::int64_t size) {
  if (buffer.is_null() || (buffer.element() == element && buffer.size() == size)) return;
  throw Error(fmt::format("{} must hold {} of {}, and it holds {} of {}.", name, size, name_of(element),
                          buffer.size(), name_of(buffer.element())));
}

float checked_scale(std::optional<float> scale, std::int64_t head_size) {
  if (!scale) return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
  if (!(std::abs(*scale) <= 1e30F))
    throw Error(fmt::format("a scale lies within ±1e30, and {} does not.", *scale));
  return *scale;
}

int row_alignment(const Tensor& tensor) {
  if (tensor.is_empty()) return 16;
  const int size = byte_size(tensor.buffer.element());
  std::uint64_t alignment = std::gcd<std::uint64_t>(16, tensor.address());
  for (std::size_t axis = 0; axis + 1 < tensor.extents.size(); ++axis) {
    if (tensor.extents[axis] == 1) continue;
    alignment = std::gcd(alignment, magnitude(tensor.strides[axis]) * size);
    if (tensor.strides[axis] < 0) alignment = std::min<std::uint64_t>(alignment, 8);
  }
  return static_cast<int>(alignment);
}

}  // namespace wavesmith::kernels
