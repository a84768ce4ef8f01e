// The weight stream's sizes, and the cost model that chooses its configuration.
#include <bit>
#include <cmath>

#include <fmt/format.h>

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/stream_sizes.hpp"

namespace wavesmith::kernels {
namespace {

int stream_registers(const StreamProblem& problem, const StreamConfig& config, const StreamSizes& sizes) {
  const int atoms = divided_up(config.tokens, sizes.atom_tokens);
  const int rows = config.tiles * sizes.lane_rows;
  const int sums = config.tiles * atoms * 4 * (problem.bits() < 16 ? 2 : 1);
  return rows * ((config.staged != 0 ? 1 : config.depth) * (problem.bits() + sizes.scale_words) + 4) + sums +
         4 * atoms + (sizes.panels > 1 ? 5 * sizes.x_vectors : 0) + 26;
}

// How many blocks a compute unit holds. Each of its four schedulers has a quarter of the registers.
int stream_blocks_that_fit(const Target& target, const StreamConfig& config, const StreamSizes& sizes,
                           int registers) {
  const int waves = target.registers_per_unit / 4 / target.wave_size / (divided_up(registers, 8) * 8) * 4;
  return std::min(waves / (config.waves_n * config.waves_k),
                  target.shared_bytes / (sizes.shared_bytes() + 1024));
}

double stream_seconds(const Target& target, const StreamProblem& problem, const StreamConfig& config,
                      const StreamSizes& sizes, const StreamRequest& request, int fitting) {
  const double cycle = 1e-6 / target.rates.megahertz;
  const int units = request.compute_units > 0 ? request.compute_units : target.compute_units;
  const auto token_blocks = static_cast<double>(divided_up(request.tokens, config.tokens));
  const double blocks = static_cast<double>(config.blocks(problem) * request.matrices) * token_blocks;
  const double on_busiest = std::ceil(blocks / usable_units(units, config.splits * (fitting == 1)));
  const double together = std::min<double>(on_busiest, fitting), turns = on_busiest / together;
  const int waves = config.waves_n * config.waves_k, atoms = divided_up(config.tokens, sizes.atom_tokens);

  // One wave's step: its instructions, its time in the matrix unit, and its traffic in L1 and shared memory.
  const double step_bytes = config.tiles * 16.0 * 16 * problem.bits();
  const double unpacking = problem.bits() == 16 ? 0 : problem.bits() == 8 ? 200 : 112;
  const int groups = problem.packed ? 128 / problem.packed->group : 1;
  const double issue = config.tiles * (unpacking + 16 + atoms * (8 + 4.0 * groups)) + 4 * atoms + 12;
  const double matrix =
      config.tiles * atoms * 2048.0 * sizes.atom_tokens / (target.rates.products_per_cycle * 0.6 / 4);
  const double traffic =
      (atoms * sizes.atom_tokens * 256 + 2 * step_bytes) / target.rates.shared_bytes_per_cycle;
  const double per_scheduler = std::ceil(together * waves / 4), own = std::max(1.2 * issue, matrix);
  const double x_bytes = 256.0 * config.tokens * config.waves_k * together;
  const double round = std::max({(per_scheduler + 0.6) * own, together * waves * traffic,
                                 (together * waves * step_bytes + x_bytes) / 36, 1300.0 / config.depth});
  const double fixed = 1800 + (config.splits > 1 ? 1200 : 0) + 12.0 * sizes.parts + 150.0 * sizes.panels;
  const double compute =
      turns * (sizes.rounds * round + (turns > 1 && together > 1 ? fixed / 3 : fixed)) * cycle;
  const double memory = static_cast<double>(request.matrices * problem.n * problem.k) * problem.bits() / 8 /
                            (target.rates.terabytes_per_second * 1.4e12) +
                        fixed * cycle;
  // A block that fills its compute unit keeps the next kernel from starting early.
  const bool blocks_next = target.has(Feature::programmatic_dependent_launch) && together * 2 > fitting;
  return std::cbrt(compute * compute * compute + memory * memory * memory) + (blocks_next ? 0.7e-6 : 0);
}

}  // namespace

int StreamProblem::bits() const {
  if (packed) return packed->code == WeightCode::int8 ? 8 : 4;
  return 8 * byte_size(element);
}

std::int64_t StreamConfig::blocks(const StreamProblem& problem) const {
  return divided_up(problem.pairs, pairs_per_block()) * splits;
}

KernelOptions StreamConfig::kernel_options(const Target& target) const {
  return {
      .threads = waves_n * waves_k * target.wave_size, .cluster = splits, .min_blocks_per_unit = resident};
}

StreamSizes::StreamSizes(const Target& target, const StreamProblem& problem, const StreamConfig& config)
    : threads(config.kernel_options(target).threads),
      tokens(config.tokens),
      atom_tokens(target.has(Feature::mfma) ? 16 : 8),
      lane_rows(target.has(Feature::mfma) ? 1 : 2),
      steps(static_cast<int>(divided_up(problem.k, PackedLayout::step))),
      block_steps(divided_up(steps, config.splits)),
      rounds(divided_up(block_steps, config.waves_k)),
      parts(config.splits * config.waves_k),
      own_pairs(divided_up(config.pairs_per_block(), config.splits)),
      sum_stride(2 * own_pairs + 4),
      scale_words(problem.packed
                      ? divided_up(PackedLayout(target, *problem.packed, 1, 1).step_scale_bytes(), 4)
                      : int{problem.bits() == 8}),
      ring_words(config.staged * config.depth * threads * config.tiles * lane_rows *
                 (problem.bits() + scale_words)) {
  // A thread holds its part of the next panel in registers, but a single panel is stored before they are
  // needed.
  const int round_vectors = tokens * config.waves_k * PackedLayout::step / 8;
  const bool is_single = rounds * round_vectors <= std::min(8 * threads, target.shared_bytes / 64);
  const int unrolled = config.staged != 0 ? 1 : config.depth;
  panel_rounds = is_single ? rounds : std::max(1, 2 * threads / (round_vectors * unrolled)) * unrolled;
  panels = divided_up(rounds, panel_rounds);
  panel_columns = panel_rounds * config.waves_k * PackedLayout::step;
  // The padding keeps the tokens that one access reads in different banks.
  x_stride = panel_columns + (lane_rows == 2 && problem.bits() == 16 ? 32 : 8);
  x_vectors = divided_up(panel_rounds * round_vectors, threads);
}

std::vector<Candidate> rank_stream(const Target& target, const StreamProblem& problem,
                                   const StreamRequest& request) {
  static_cast<void>(request.pinned.as<StreamConfig>());
  const Choices choices(request.pinned);
  const int most_waves = std::min(16, target.max_threads / target.wave_size);
  const int tokens = static_cast<int>(std::bit_ceil(std::clamp<std::uint64_t>(request.tokens, 1, 64)));
  // ptxas gives all of a loop's loads one scoreboard, so there a wait for registers is a wait for every step.
  const int can_stage = target.has(Feature::cp_async) ? 1 : 0;
  std::vector<Candidate> ranked;
  const auto consider = [&](StreamConfig config) {
    if (!std::has_single_bit(static_cast<unsigned>(config.tokens)) || config.splits > target.max_cluster)
      return;
    const StreamSizes sizes(target, problem, config);
    const int registers = stream_registers(problem, config, sizes);
    const int fitting = stream_blocks_that_fit(target, config, sizes, registers);
    const bool has_idle_parts =
        (config.splits - 1) * sizes.block_steps >= sizes.steps || config.waves_k > sizes.block_steps ||
        config.depth > sizes.rounds ||
        config.pairs_per_block() - config.tiles * 8 >= std::max<std::int64_t>(problem.pairs, 1);
    if (fitting == 0 || registers > 240 || (has_idle_parts && request.pinned.empty())) return;
    config.resident = choices.of("resident", {std::min(fitting, 2)})[0];
    config.prefetch = choices.of("prefetch", {0}, 0, 1024)[0];
    ranked.push_back({Settings::of(config),
                      stream_seconds(target, problem, config, sizes, request, fitting),
                      {fmt::format("stream {} {}", config.tiles, config.splits)}});
  };
  for (const int held :
       choices.of("tokens", tokens > 16 ? std::vector{tokens, tokens / 2} : std::vector{tokens}))
    for (const int tiles : choices.of("tiles", {1, 2, 4}))
      for (const int waves_k : choices.of("waves_k", {1, 2, 4, 8, 16}))
        for (const int waves_n : choices.of("waves_n", {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16}))
          for (const int splits : choices.of("splits", {1, 2, 4, 8}))
            for (const int staged : choices.of("staged", {can_stage}, 0, can_stage))
              for (const int depth :
                   choices.of("depth", staged != 0 ? std::vector{1, 2, 3, 4, 6} : std::vector{1, 2, 4}))
                if (waves_n * waves_k <= most_waves)
                  consider({held, tiles, waves_n, waves_k, splits, depth, staged});
  if (ranked.empty())
    throw Error(fmt::format("no configuration of the weight stream with \"{}\" fits {}.",
                            request.pinned.to_string(), target.name));
  std::ranges::sort(ranked, {}, &Candidate::seconds);
  return ranked;
}

}  // namespace wavesmith::kernels
