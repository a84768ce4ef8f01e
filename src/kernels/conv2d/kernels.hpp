// The two ways to convolve, between which `rank_convolution` and `add_convolution` choose.
#pragma once

#include "kernels/conv2d/problem.hpp"

namespace wavesmith::kernels {

std::vector<Candidate> rank_implicit_gemm(const RankRequest& request, const ConvProblem& problem);
void add_implicit_gemm(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                       const Settings& configuration, const ConvTensors& tensors);

bool suits_direct_kernel(const ConvProblem& problem);
std::vector<Candidate> rank_direct(const RankRequest& request, const ConvProblem& problem);
void add_direct(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                const Settings& configuration, const ConvTensors& tensors);

}  // namespace wavesmith::kernels
