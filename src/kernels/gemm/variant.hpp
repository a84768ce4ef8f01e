// How a GEMM is launched, as a bundle's rules. A plan follows the same ones as a bundle that was saved.
#pragma once

#include "kernels/gemm/config.hpp"
#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::kernels {

// A bundle with no variant yet. It defines `batches`, `m`, `n` and `k`.
BundleSpec gemm_interface(const GemmSpec& spec);

struct GemmVariant {
  BundleVariant variant;
  Kernel multiplier;
};
// The kernels of one configuration, with their grids and their workspace.
GemmVariant gemm_variant(const Target& target, const GemmSpec& spec, const GemmConfig& config);

}  // namespace wavesmith::kernels
