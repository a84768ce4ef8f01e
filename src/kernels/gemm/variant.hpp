// How a GEMM is launched, as a bundle's rules. A plan follows the same ones as a bundle that was saved.
#pragma once

#include "kernels/gemm/embedded.hpp"

namespace wavesmith::kernels {

// The kernels of one configuration, with their grids and their workspace. The one that multiplies is named
// "gemm". Its formulas use the signature's `batches`, `m`, `n` and `depth`.
BundleVariant gemm_variant(const Target& target, const GemmSpec& spec, const GemmConfig& config);

// Appends the same for a GEMM that is embedded in another operator's variant.
void add_gemm_launches(BundleVariant& variant, const Target& target, const GemmSpec& spec,
                       const GemmConfig& config, const EmbeddedGemm& gemm);

inline BundleVariant without_groups() { return {.name = "no groups", .when = "batches == 0"}; }

}  // namespace wavesmith::kernels
