// The weight stream's cost model is for one kernel alone. In a layer, a kernel shares each compute unit with
// the next ones, whose weights wait there, so for a few tokens rules choose the default.
#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "kernels/fused_linear/projection.hpp"

namespace wavesmith::kernels {
namespace {

// Many small blocks, whose waves read neighbouring parts of the same rows. Two fit a compute unit beside x.
std::string row_major_choice(const StreamProblem& problem, std::int64_t tiles_per_unit) {
  // Blocks that take turns overlap best if each has several rounds.
  if (tiles_per_unit > 4 && problem.k <= 2048) return "waves_n=1 waves_k=4 depth=2";
  return fmt::format("waves_n=1 waves_k=8 depth={}", problem.k <= 4096 ? 3 : 2);
}

// A small matrix waits in registers, which leaves the shared memory to a large one. That has a block for each
// compute unit, since staging x would cost a small block as much as its codes.
std::string packed_choice(const StreamProblem& problem, std::int64_t tiles_per_unit) {
  const std::int64_t steps = ceil_div(problem.k, PackedLayout::step);
  if (tiles_per_unit <= 4) {
    return fmt::format("waves_n=1 waves_k=8 staged=0 depth={}",
                       std::min<std::int64_t>(16 / problem.bits(), ceil_div(steps, 8)));
  }
  const auto waves_n = static_cast<unsigned>(ceil_div(tiles_per_unit, ceil_div(tiles_per_unit, 16)));
  return fmt::format("waves_n={} waves_k={} depth={}", waves_n, std::bit_floor(16 / waves_n),
                     24 / problem.bits());
}

}  // namespace

std::vector<Candidate> rank_projection(const Target& target, const StreamProblem& problem,
                                       StreamRequest request) {
  std::vector<Candidate> ranked = rank_stream(target, problem, request);
  if (!request.pinned.empty() || request.tokens > 4 || problem.k < 1024 ||
      !target.has(Feature::programmatic_dependent_launch))
    return ranked;
  const std::int64_t tiles_per_unit = ceil_div(
      ceil_div(problem.pairs, 8), request.compute_units > 0 ? request.compute_units : target.compute_units);
  request.pinned =
      Settings::parse("tiles=1 splits=1 " + (problem.packed ? packed_choice(problem, tiles_per_unit)
                                                            : row_major_choice(problem, tiles_per_unit)));
  Candidate usual;
  try {
    usual = rank_stream(target, problem, request)[0];
  } catch (const Error&) {
    return ranked;  // It does not fit, as with many wide scales.
  }
  std::erase_if(ranked, [&](const Candidate& one) { return one.configuration == usual.configuration; });
  ranked.insert(ranked.begin(), usual);
  return ranked;
}

}  // namespace wavesmith::kernels
