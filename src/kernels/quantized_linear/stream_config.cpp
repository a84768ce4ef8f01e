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
         4 * atoms + (sizes.panels > 1 && !sizes.copies_x ? 5 * sizes.x_vectors : 0) +
         (config.staged != 0 ? 26 : 26 + sums / 2 + 4 * rows);
}

// How many blocks a compute unit holds. Each of its four schedulers has a quarter of the registers.
int stream_blocks_that_fit(const Target& target, const StreamConfig& config, const StreamSizes& sizes,
                           int registers) {
  const int waves = target.registers_per_unit / 4 / target.wave_size / (divided_up(registers, 8) * 8) * 4;
  return std::min(waves / (config.waves_n * config.waves_k),
                  target.shared_bytes / (sizes.shared_bytes() + 1024));
}

// The cycles for which one wave's step occupies its scheduler.
double step_cycles(const Target& target, const StreamProblem& problem, const StreamConfig& config,
                   const StreamSizes& sizes) {
  const int atoms = divided_up(config.tokens, sizes.atom_tokens);
  const int groups = problem.packed ? PackedLayout::step / problem.packed->group : 1;
  const bool is_mxfp4 = problem.packed && problem.packed->code == WeightCode::mxfp4;
  if (target.has(Feature::mfma)) {
    // These are counts of instructions, which take 4 cycles each.
    const int unpacking = problem.bits() == 16               ? 0
                          : problem.bits() == 8              ? 80
                          : !is_mxfp4                        ? (problem.activation == bf16 ? 100 : 32)
                          : target.has(Feature::mx_products) ? 30
                                                             : 110;
    const int vector = config.tiles * (unpacking + 8 + (problem.bits() < 16 ? 8 * atoms * groups : 0)) +
                       8 * sizes.x_vectors / sizes.panel_rounds + 12;
    const double matrix = (config.tiles + 1) * atoms * 32768.0 / (target.rates.products_per_cycle / 4.0);
    return soft_maximum({4.0 * vector, matrix}, 2);
  }
  const int unpacking = problem.bits() == 16 ? 0 : problem.bits() == 8 ? 180 : is_mxfp4 ? 122 : 82;
  return config.tiles * (unpacking + (groups - 1) * (6 + 4 * atoms) + 36 * atoms) + 34 * atoms + 14 +
         (sizes.copies_x ? 45 + 27 * sizes.x_vectors : 0);
}

// The constants are cycles, fitted to about 780 timings of int4 and MXFP4 on an H200.
double stream_seconds(const Target& target, const StreamProblem& problem, const StreamConfig& config,
                      const StreamSizes& sizes, const StreamRequest& request, int fitting) {
  const int units = request.compute_units > 0 ? request.compute_units : target.compute_units;
  const std::int64_t blocks =
      config.blocks(problem) * request.matrices * divided_up(request.tokens, config.tokens);
  const auto on_busiest = static_cast<double>(divided_up(blocks, usable_units(units, config.splits)));
  const double together = std::min<double>(on_busiest, fitting), turns = on_busiest / together;
  const double waves = together * config.waves_n * config.waves_k;
  const double kilobytes = waves * config.tiles * problem.bits() / 4;  // Of weights, in a round.

  const double issue = step_cycles(target, problem, config, sizes) * (std::ceil(waves / 4) + 0.45);
  const bool has_x_panels = sizes.panels > 1 && !sizes.copies_x;
  const double latency = std::max(1000.0 / config.depth, has_x_panels ? 2000.0 / sizes.panel_rounds : 0);
  const double x_bytes = sizes.panels > 1 ? together * 256 * config.tokens * config.waves_k : 0;
  const double round = soft_maximum({issue, latency, (1024 * kilobytes + x_bytes) / 32.5}, 3);
  const double ends = 2500 + (config.splits > 1 ? 1450 : 0) + 2.8 * waves * config.tiles * config.tokens +
                      (sizes.copies_x ? 0 : 1.0 * sizes.x_vectors * waves) +
                      48.0 * config.depth * kilobytes / (problem.packed ? 1 : 4);
  // The more blocks share a compute unit, the more of one's start and end is hidden by the others.
  const double compute = turns * sizes.rounds * round + (turns - 1) * ends / std::max(1.0, together / 2);

  // Row-major weights come in short pieces, unless several waves fetch neighbouring ones together. Packed
  // ones measure the other way.
  const double scatter = problem.packed ? (config.waves_k > 1 ? 0.98 : 0.85) +
                                              (sizes.copies_x ? 0 : 0.17 / std::max(config.depth - 1, 1))
                                        : 1 + 0.33 / std::pow(config.waves_k * problem.bits() / 16.0, 1.5);
  const double bytes = static_cast<double>(request.matrices * problem.n * problem.k) * problem.bits() / 8;
  return (ends + soft_maximum({compute, scatter * memory_cycles(target, bytes)}, 5.6)) * 1e-6 /
         target.rates.megahertz;
}

}  // namespace

int StreamProblem::bits() const {
  if (packed) return packed->code == WeightCode::int8 ? 8 : 4;
  return 8 * byte_size(element);
}

std::optional<PackedLayout> StreamProblem::layout(const Target& target) const {
  if (!packed) return std::nullopt;
  return PackedLayout(target, *packed, n, k);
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
      slot_words(config.tiles * lane_rows * problem.bits() +
                 divided_up(config.tiles * lane_rows, 4) * scale_words),
      ring_words(config.staged * config.depth * threads * slot_words) {
  // A thread holds its part of the next panel in registers, but a single panel is stored before they are
  // needed.
  const int round_vectors = tokens * config.waves_k * PackedLayout::step / 8;
  const bool is_single = rounds * round_vectors <= std::min(8 * threads, target.shared_bytes / 64);
  const int unrolled = config.staged != 0 ? 1 : config.depth;
  copies_x = !is_single && config.staged != 0 && problem.can_copy_x;
  panel_rounds = is_single  ? rounds
                 : copies_x ? 1
                            : std::max(1, 4 * threads / (round_vectors * unrolled)) * unrolled;
  panels = divided_up(rounds, panel_rounds);
  x_buffers = copies_x ? config.depth + 1 : std::min(panels, 2);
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
        (config.staged != 0 &&
         config.depth < std::min(sizes.rounds, problem.packed && !sizes.copies_x ? 3 : 2)) ||
        config.pairs_per_block() - config.tiles * 8 >= std::max<std::int64_t>(problem.pairs, 1);
    if (fitting == 0 || registers > 240 || (has_idle_parts && request.pinned.empty())) return;
    config.resident = choices.of(
        "resident", {sizes.threads * (registers + 24) * 2 > target.registers_per_unit && config.staged == 0
                         ? 1
                         : std::min(fitting, 2)})[0];
    ranked.push_back({Settings::of(config),
                      stream_seconds(target, problem, config, sizes, request, fitting),
                      {fmt::format("stream {} {}", config.tiles, config.splits)}});
  };
  for (const int held :
       choices.of("tokens", tokens > 16 ? std::vector{tokens, tokens / 2} : std::vector{tokens}))
    for (const int tiles : choices.of("tiles", can_stage != 0 ? std::vector{1, 2} : std::vector{1, 2, 4}))
      for (const int waves_k : choices.of("waves_k", {1, 2, 4, 8, 16}))
        for (const int waves_n : choices.of("waves_n", {1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 16}))
          for (const int splits : choices.of("splits", {1, 2}))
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
