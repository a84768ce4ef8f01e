// The strides of the outputs that a call makes. They are row-major, except that images follow their inputs.
#pragma once

#include "wavesmith/operator/call.hpp"

namespace WAVESMITH_API wavesmith {

/// Whether a tensor is a batch of images or of filters: it has four axes and any strides, and the names of
/// its last two axes end in "height" and "width".
bool is_image(const Declaration& tensor);

/// Whether an image's strides grow from the channels to the width, the height and the batch, by the rule of
/// PyTorch's `channels_last`. The batch may be left out.
bool is_channels_last(std::span<const std::int64_t> extents, std::span<const std::int64_t> strides);
/// The strides of such an image without gaps.
std::vector<std::int64_t> channels_last_strides(std::span<const std::int64_t> extents);

/// The strides for `Call::output_extents`. An image is channels-last if one among the inputs is.
std::vector<std::int64_t> output_strides(const Call& call, int output);

}  // namespace wavesmith
