// Packed weights, unpacked into the workspace for the dense GEMM.
#pragma once

#include "kernels/gemm/variant.hpp"
#include "kernels/pack_weights/layout.hpp"

namespace wavesmith::kernels {

enum class DenseFor : std::uint8_t {
  forward,   // The columns stay in the packed order.
  gradient,  // They take the order of x, and rows of zeros follow up to a multiple of 8.
};

// Writes a row of whole steps for each output. Its columns from K up to a multiple of 8 are zeros.
BundleLaunch dequantize_launch(const Target& target, const PackedLayout& layout, Scalar type,
                               const BundleView& to, DenseFor use);
// The best with a block for each tile, with which the GEMM needs no workspace of its own.
GemmCandidate dense_choice(const Target& target, const GemmSpec& dense, int units);
// A matrix with the GEMM's batch axis before it.
BundleView as_batch(BundleView matrix);
BundleView whole_matrix(const std::string& name);

}  // namespace wavesmith::kernels
