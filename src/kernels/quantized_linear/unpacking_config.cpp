// The cost model of the unpacking pipeline.
#include <cmath>

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/unpacking_pipeline.hpp"

namespace wavesmith::kernels {
namespace {

// The constants are cycles, fitted to about 180 timings of int4 and MXFP4 on an H200.
double unpacking_seconds(const Target& target, const StreamProblem& problem, const PackedLayout& layout,
                         const UnpackingConfig& config, const StreamRequest& request) {
  const int units = request.compute_units > 0 ? request.compute_units : target.compute_units;
  const std::int64_t blocks = request.matrices * divided_up(request.tokens, config.tile_m) *
                              divided_up(problem.pairs, config.pairs_per_block()) * config.splits;
  const double sums = config.consumers * config.tiles * config.tile_m;
  // The clock falls as more of the chip multiplies.
  const double matrix = 4 * sums * (0.98 + 0.06 * std::min(1.0, static_cast<double>(blocks) / units));
  const int unpacking = (layout.format.code == WeightCode::int4 ? 142
                         : layout.bits() == 4                   ? 191
                                                                : 260) +
                        (config.scales_sums(layout) ? 0
                         : config.tile_m > 32       ? 40
                                                    : 18);
  // Other warpgroups fill the gaps in one's step only in part.
  const double issue = (config.consumers + 1.5) * (config.tiles * unpacking + 68);
  const double step =
      soft_maximum({matrix, issue, config.stage_bytes(layout) / 72.0, 840.0 / (config.stages - 1)}, 3);
  const double tile = static_cast<double>(divided_up(layout.steps(), config.splits)) * step + 1040 +
                      8 * sums + (config.splits > 1 ? 280 + 226 * config.splits + 6.3 * sums : 0);
  const double compute = static_cast<double>(divided_up(blocks, usable_units(units, config.splits))) * tile;
  const double memory = memory_cycles(target, static_cast<double>(request.matrices * layout.bytes()));
  return (1780 + soft_maximum({compute, memory}, 6)) * 1e-6 / target.rates.megahertz;
}

}  // namespace

std::vector<Candidate> rank_unpacking(const Target& target, const StreamProblem& problem,
                                      const StreamRequest& request, bool may_split) {
  static_cast<void>(request.pinned.as<UnpackingConfig>());
  const Choices choices(request.pinned);
  const PackedLayout layout(target, problem.packed.value(), problem.n, problem.k);
  // The narrowest tile for each number of tiles that the tokens may be cut into.
  std::vector<int> widths;
  for (int width = 8; width <= 256; width += 8) {
    if (width == 8 || divided_up(request.tokens, width) < divided_up(request.tokens, width - 8))
      widths.push_back(width);
  }
  std::vector<Candidate> ranked;
  const auto consider = [&](UnpackingConfig config) {
    const int registers = config.tiles * (config.tile_m / (config.scales_sums(layout) ? 1 : 2) + 14 +
                                          layout.bits() + layout.step_scale_bytes() / 2) +
                          18;
    const int inbox = (config.splits - 1) * divided_up(config.tiles * config.tile_m / 8, config.splits) *
                      config.consumers * 2048;
    const int room = (target.shared_bytes - 1024 - inbox) / config.stage_bytes(layout);
    config.stages = choices.of("stages", {std::min(room, 12)}, 2)[0];
    if (config.stages < 2 || config.stages > room ||
        registers > (config.consumers == 3 ? 128 + 16 * (config.tiles - 1) : 222) || config.tile_m % 8 != 0 ||
        config.splits > (may_split ? layout.steps() : 1))
      return;
    ranked.push_back({Settings::of(config),
                      unpacking_seconds(target, problem, layout, config, request),
                      {fmt::format("unpacking {} {} {}", config.consumers, config.tiles, config.splits)}});
  };
  for (const int tile_m : choices.of("tile_m", widths, 8, 256))
    for (const int consumers : choices.of("consumers", {2, 3, 1}, 1, 3))
      for (const int tiles : choices.of("tiles", {1, 2}, 1, 2))
        for (const int splits : choices.of("splits", {1, 2, 3, 4, 5, 8}, 1, target.max_cluster))
          consider({.tile_m = tile_m, .consumers = consumers, .tiles = tiles, .splits = splits});
  if (ranked.empty())
    throw Error(fmt::format("no configuration of the unpacking pipeline with \"{}\" fits {}.",
                            request.pinned.to_string(), target.name));
  std::ranges::sort(ranked, {}, &Candidate::seconds);
  return ranked;
}

}  // namespace wavesmith::kernels
