// The gradients that are one sum over the pixels for each filter and tap, and so have no use for the tensor
// cores: that of a depthwise filter, and that of the bias.
#pragma once

#include "kernels/conv2d/problem.hpp"

namespace wavesmith::kernels {

struct PixelSums {
  std::string name;             // Of the first kernel.
  std::optional<BundleView> x;  // Without it, the sums are those of dy alone.
  BundleView dy;
  BundleView sums;  // [filters, 1, filter_height, filter_width]
  Scalar result = bf16;
  int blocks_per_unit = 8;  // The pixels are split until there are this many blocks for each compute unit.
};

// Appends two launches, which add in a fixed order, and extends the workspace.
void add_pixel_sums(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                    const PixelSums& sums);

}  // namespace wavesmith::kernels
