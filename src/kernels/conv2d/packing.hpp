// The copy that brings an image or the filters into the form that the implicit GEMM loads.
#pragma once

#include "kernels/conv2d/problem.hpp"

namespace wavesmith::kernels {

// The copy is dense and channels-last. Each group's channels are followed by zeros, up to `packed_channels`.
struct ImagePacking {
  Scalar element = bf16;
  ImageFormat from = {};
  int groups = 1;
  int group_channels = 1;
  int packed_channels = 8;  // Whole vectors of 16 bytes.
  // With several taps, a pixel of the copy holds the channels of each tap of a window along the width.
  ConvWindow fold = {};
};

// Appends the launch, and returns the copy, which is at the end of the workspace and `width` pixels wide.
BundleView add_packed_image(BundleVariant& variant, const Target& target, const std::string& name,
                            const ImagePacking& packing, const BundleView& from, const Formula& width);

}  // namespace wavesmith::kernels
