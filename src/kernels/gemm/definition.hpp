// The parts of the operator "gemm", which operator.cpp puts together.
#pragma once

#include <array>

#include "kernels/gemm/epilogue_arguments.hpp"
#include "kernels/gemm/operands.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

// In the order of `Scaling`.
inline constexpr std::array scaling_names = {"none",   "tensor",  "row",     "row_block", "block",
                                             "mx_fp8", "mx_e2m3", "mx_e3m2", "mx_e2m1"};

const Operator& gemm_operator();
void require_few_inputs(std::size_t count);

// Its specialisations hold a `GemmSpec`.
Specialization specialize_gemm(const Call& call);
Specialization shared_gemm(const Specialization& exact, std::int64_t m);
void set_gemm_attributes(Call& call, Scaling a, Scaling b, const Epilogue& epilogue);

Candidate gemm_candidate(const GemmOptions& options, double seconds);
std::vector<std::string> gemm_tuning_keys(const Specialization& spec);
std::vector<Settings> gemm_refinements(const Settings& best);
std::vector<BundleVariant> gemm_variants_for_any_m(const RankRequest& request, const TunedOn* tuned);
Reference gemm_reference();

}  // namespace wavesmith::kernels
