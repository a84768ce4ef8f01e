// The patches of a convolution, loaded by TMA's im2col mode in place of a gather.
#pragma once

#include "kernels/conv2d/problem.hpp"
#include "kernels/gemm/embedded.hpp"

namespace wavesmith::kernels {

// Why TMA cannot load them, if it cannot. The problem is what is left after the copies.
std::optional<std::string> tma_patch_obstacle(const Target& target, const ConvProblem& problem);

// The same matrix as `patch_matrix`.
ImplicitMatrix tma_patch_matrix(const ConvProblem& problem, BundleView x, const BundleView& y);

}  // namespace wavesmith::kernels
