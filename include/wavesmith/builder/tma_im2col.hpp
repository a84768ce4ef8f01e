// TMA's im2col mode, which loads the pixels that one tap of a convolution's filter meets. `im2col_view`
// derives the arguments, and docs/hardware.md has the rules.
#pragma once

#include "wavesmith/builder/hopper.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// One spatial axis of the bounding box. Along an axis of n elements, the filter's first tap takes every
/// `stride`-th position from `lower` to n - 1 + `upper`.
struct Im2colAxis {
  int lower = 0;
  int upper = 0;
  int stride = 1;  ///< The traversal stride, 1 to 8.
};

/// Declares an im2col descriptor, which each launch encodes from its tensor argument. The tensor's contiguous
/// axis has the channels. The first of its other axes has the images, and the remaining 1 to 3 are `spatial`,
/// in their order. A load brings `pixels` rows of `channels` elements.
TensorMap im2col_map(const TensorParam& tensor, int pixels, int channels,
                     const std::vector<Im2colAxis>& spatial, int swizzle_bytes = 0,
                     SourceLocation where = here());

/// Walks the bounding box from `coordinates`, which must be one of its positions, along the last spatial axis
/// first and on into the next images. Each position gives one row: the pixel that lies `offsets` beyond it.
/// Elements outside the tensor read as zero. The other arguments are those of `tma_load`.
void tma_load_im2col(const Operand& shared_to, const TensorMap& map, const std::vector<Operand>& coordinates,
                     const std::vector<Operand>& offsets, const Operand& barrier,
                     const Operand& multicast = 0, bool evict_first = false);

}  // namespace hopper
}  // namespace wavesmith
