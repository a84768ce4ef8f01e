// The cost model of the unpacking pipeline.
#include <cmath>

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/unpacking_pipeline.hpp"

namespace wavesmith::kernels {
namespace {

double unpacking_seconds(const Target& target, const StreamProblem& problem, const PackedLayout& layout,
                         const UnpackingConfig& config, const StreamRequest& request) {
  const int units =
      usable_units(request.compute_units > 0 ? request.compute_units : target.compute_units, config.splits);
  const std::int64_t blocks = request.matrices * divided_up(request.tokens, config.tile_m) *
                              divided_up(problem.pairs, config.pairs_per_block()) * config.splits;
  const int tiles = config.consumers * config.tiles;
  const double unpacking = layout.format.code == WeightCode::int4 ? 150 : 230;
  const double matrix = tiles * 4.0 * config.tile_m;
  // A lone warpgroup has nobody to fill the gaps between its runs.
  const double issue = tiles * unpacking + 200.0 / config.consumers;
  const double traffic = config.stage_bytes(layout) / 40.0;
  const double step =
      std::max(std::pow(std::pow(matrix, 4) + std::pow(issue, 4) + std::pow(traffic, 4), 0.25),
               1600.0 / (config.stages - 1.25));
  const double tile = static_cast<double>(divided_up(layout.steps(), config.splits)) * step + 300 +
                      3.0 * tiles * config.tile_m;
  const double fixed = 3500 + (config.splits > 1 ? 1200 + 6.0 * tiles * config.tile_m : 0);
  const double cycle = 1e-6 / target.rates.megahertz;
  const double memory =
      static_cast<double>(request.matrices * layout.bytes()) / (target.rates.terabytes_per_second * 1.4e12);
  return std::max(static_cast<double>(divided_up(blocks, units)) * tile * cycle, memory) + fixed * cycle;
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
    const int registers =
        config.tiles * (config.tile_m / 2 + 14 + layout.bits() + layout.step_scale_bytes() / 2) + 18;
    const int inbox = (config.splits - 1) * divided_up(config.tiles * config.tile_m / 8, config.splits) *
                      config.consumers * 2048;
    const int room = (target.shared_bytes - 1024 - inbox) / config.stage_bytes(layout);
    config.stages = choices.of("stages", {std::min(room, 12)}, 2)[0];
    if (config.stages < 2 || config.stages > room || registers > (config.consumers == 3 ? 160 : 232) ||
        config.tile_m % 8 != 0 || config.splits > (may_split ? layout.steps() : 1))
      return;
    ranked.push_back({Settings::of(config),
                      unpacking_seconds(target, problem, layout, config, request),
                      {fmt::format("unpacking {} {} {}", config.consumers, config.tiles, config.splits)}});
  };
  for (const int tile_m : choices.of("tile_m", widths, 8, 256))
    for (const int consumers : choices.of("consumers", {2, 3, 1}, 1, 3))
      for (const int tiles : choices.of("tiles", {1, 2}, 1, 2))
        for (const int splits : choices.of("splits", {1, 2, 3, 4, 5, 6, 8}, 1, target.max_cluster))
          consider({.tile_m = tile_m, .consumers = consumers, .tiles = tiles, .splits = splits});
  if (ranked.empty())
    throw Error(fmt::format("no configuration of the unpacking pipeline with \"{}\" fits {}.",
                            request.pinned.to_string(), target.name));
  std::ranges::sort(ranked, {}, &Candidate::seconds);
  return ranked;
}

}  // namespace wavesmith::kernels
