// The weight stream's cost model is for one kernel alone. In a layer, a kernel shares each compute unit with
// the next ones, whose weights wait there, so for a few tokens rules choose the default.
#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "kernels/fused_linear/projection.hpp"
#include "kernels/quantized_linear/stream_sizes.hpp"

namespace wavesmith::kernels {
namespace {

// Many small blocks, whose waves read neighbouring parts of the same rows. Two fit a compute unit beside x.
StreamConfig row_major_choice(const StreamProblem& problem, int tiles_per_unit) {
  // Blocks that take turns overlap best if each has several rounds.
  if (tiles_per_unit > 4 && problem.k <= 2048)
    return {.tiles = 1, .waves_n = 1, .waves_k = 4, .depth = 2, .staged = 1};
  return {.tiles = 1, .waves_n = 1, .waves_k = 8, .depth = problem.k <= 4096 ? 3 : 2, .staged = 1};
}

StreamConfig packed_choice(const Target& target, const StreamProblem& problem, int tokens,
                           int tiles_per_unit) {
  constexpr int most_waves = 16, schedulers = 4;
  // A small matrix waits in registers, which leaves the shared memory to a large one.
  if (tiles_per_unit <= 4) {
    const auto rounds = static_cast<int>(ceil_div(problem.k, 8 * PackedLayout::step));
    return {
        .tiles = 1, .waves_n = 1, .waves_k = 8, .depth = std::min(16 / problem.bits(), rounds), .staged = 0};
  }
  if (tiles_per_unit > most_waves)
    return {.tiles = 2, .waves_n = 1, .waves_k = 4, .depth = 16 / problem.bits(), .staged = 1};

  // A block for each compute unit stages x least often. Blocks that start early go wherever there is room,
  // and two on one unit would take twice as long, so each takes just over half the shared memory.
  const int waves_k = static_cast<int>(std::bit_floor<unsigned>(most_waves / tiles_per_unit));
  const int waves_n = static_cast<int>(ceil_div(tiles_per_unit * waves_k, schedulers)) * schedulers / waves_k;
  StreamConfig config{
      .tokens = tokens, .tiles = 1, .waves_n = waves_n, .waves_k = waves_k, .depth = 2, .staged = 1};
  while (2 * StreamSizes(target, problem, config).shared_bytes() <= target.shared_bytes) ++config.depth;
  return config;
}

}  // namespace

std::vector<Candidate> rank_projection(const Target& target, const StreamProblem& problem,
                                       StreamRequest request) {
  std::vector<Candidate> ranked = rank_stream(target, problem, request);
  if (!request.pinned.empty() || request.tokens > 4 || problem.k < 1024 ||
      !target.has(Feature::programmatic_dependent_launch))
    return ranked;
  const auto tiles_per_unit = static_cast<int>(ceil_div(
      ceil_div(problem.pairs, 8), request.compute_units > 0 ? request.compute_units : target.compute_units));
  const auto tokens = static_cast<int>(std::bit_ceil<std::uint64_t>(request.tokens));
  const StreamConfig chosen = problem.packed ? packed_choice(target, problem, tokens, tiles_per_unit)
                                             : row_major_choice(problem, tiles_per_unit);
  request.pinned =
      Settings::parse(fmt::format("tiles={} waves_n={} waves_k={} splits=1 depth={} staged={}", chosen.tiles,
                                  chosen.waves_n, chosen.waves_k, chosen.depth, chosen.staged));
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
