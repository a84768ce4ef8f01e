// The kernels that run before and after the main ones. All are limited by memory.
#pragma once

#include "kernels/attention_backward/launches.hpp"

namespace wavesmith::kernels {

inline constexpr int small_backward_threads = 256;

// These three have a block for each tile of `row_padding` queries, in each head.
// The first writes the log-sums and the deltas, and zeroes `dq_sums`.
Kernel build_backward_prepare(const Target& target, const BackwardProblem& problem, const MainKernels& main);
Kernel build_dq_rounding(const Target& target, const BackwardProblem& problem, const MainKernels& main);
// It writes each tile's part of a sink's gradient, after any corrections.
Kernel build_sink_parts(const Target& target, const BackwardProblem& problem, const MainKernels& main);
// A block for each sequence and KV head, after the first kernel.
Kernel build_gradient_units(const Target& target, const BackwardProblem& problem, const MainKernels& main);
// A block for each tile of this many queries, after the first kernel. It writes `corrections`.
inline constexpr int correction_queries = 64;
Kernel build_log_sum_corrections(const Target& target, const BackwardProblem& problem,
                                 const MainKernels& main, std::optional<Scalar> sink_type);
// A wave for each head.
Kernel build_sink_sum(const Target& target, const BackwardProblem& problem);
// These two take any grid. The first adds up the splits of dk and dv.
Kernel build_split_sum(const Target& target, const BackwardProblem& problem);
// It zeroes the rows outside every sequence, or with `clears_all` every row. Bad starts make all of them NaN.
Kernel build_gradient_fill(const Target& target, const BackwardProblem& problem);

}  // namespace wavesmith::kernels
