// The parts of the operator "fused_qkv".
#pragma once

#include "kernels/fused_linear/projection.hpp"

namespace wavesmith::kernels {

BundleVariant build_qkv(const Target& target, const Specialization& spec, const StreamProblem& problem,
                        const StreamConfig& config);
Reference qkv_reference();

}  // namespace wavesmith::kernels
