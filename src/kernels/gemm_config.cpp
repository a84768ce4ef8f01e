// Chooses a GEMM's structure, tile, stages and schedule from the problem and the chip.
#include "kernels/gemm_config.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace wavesmith::kernels {
namespace {

void check_types(const Target& target, const GemmSpec& spec) {
  const Scalar input = spec.a.element;
  if (spec.a.rank != 3 || spec.b.rank != 3 || spec.c.rank != 3)
    throw Error("the formats of a GemmSpec have three axes each.");
  if (spec.b.element != input) {
    throw Error(fmt::format("A holds {} and B holds {}; they must be the same.", name_of(input),
                            name_of(spec.b.element)));
  }
  if (input != bf16 && input != f16 && !(is_fp8(input) && target.is_amd())) {
    throw Error(fmt::format("GEMM on {} multiplies {}, not {}.", target.name,
                            target.is_amd() ? "bf16, f16 or fp8" : "bf16 or f16", name_of(input)));
  }
  if (is_fp8(input) && input != target.native_e4m3 && input != target.native_e5m2) {
    throw Error(fmt::format("{} cannot multiply {}; its fp8 formats are {} and {}.", target.name,
                            name_of(input), name_of(target.native_e4m3), name_of(target.native_e5m2)));
  }
  for (const Scalar type : {spec.c.element, spec.bias.value_or(f32)}) {
    if (type != f32 && type != bf16 && type != f16)
      throw Error(fmt::format("C and the bias hold f32, bf16 or f16, not {}.", name_of(type)));
  }
}

void check_options(const Target& target, const GemmOptions& options) {
  const auto require = [](bool holds, const std::string& message) {
    if (!holds) throw Error(message);
  };
  constexpr int max_blocks = 1 << 20;
  require(options.blocks >= 0 && options.blocks <= max_blocks,
          fmt::format("`blocks` is 1 to {}, not {}.", max_blocks, options.blocks));
  require(options.splits >= 0, fmt::format("`splits` cannot be {}.", options.splits));
  require(options.splits == 0 || options.schedule == GemmSchedule::automatic ||
              options.schedule == GemmSchedule::stream_k,
          "`splits` shares tiles among blocks, which only the Stream-K schedule does.");
  require(options.blocks == 0 || options.schedule != GemmSchedule::tiles,
          "the `tiles` schedule has a block for each tile, so it takes no `blocks`.");
  const auto is_side = [](int side) { return side >= 64 && side <= 256 && side % 64 == 0; };
  require(
      (options.tile_m == 0 && options.tile_n == 0) || (is_side(options.tile_m) && is_side(options.tile_n)),
      fmt::format("each side of a tile is 64, 128, 192 or 256; {}×{} is not such a tile.", options.tile_m,
                  options.tile_n));
  require(options.cluster >= 0 && options.cluster <= std::min(2, target.max_cluster),
          fmt::format("GEMM on {} cannot run in clusters of {}.", target.name, options.cluster));
}

bool suits_tma(const TensorFormat& format) {
  return format.alignment >= 16 && format.contiguous_axis.value_or(0) != 0;
}

bool has_wide_rows(const TensorFormat& format) {
  return suits_tma(format) && format.extent_multiple * byte_size(format.element) % 16 == 0;
}

// The tile that should finish first. A round of tiles takes time for its products and for its loads, and the
// last round takes that however few tiles are in it.
Shape best_tile(const std::vector<Shape>& candidates, const GemmSpec& spec, int compute_units) {
  constexpr double products_per_load = 64;
  return std::ranges::min(candidates, {}, [&](Shape tile) {
    const double tiles = static_cast<double>(ceil_div(spec.m, tile.rows) * ceil_div(spec.n, tile.columns)) *
                         static_cast<double>(spec.batches);
    return std::ceil(tiles / compute_units) *
           (tile.rows * tile.columns + products_per_load * (tile.rows + tile.columns));
  });
}

std::vector<Shape> candidate_tiles(const Target& target, bool wide_loads) {
  // Narrow loads wait in a register each, which leaves room only for small tiles.
  if (!wide_loads) return {{128, 128}, {64, 64}};
  switch (target.chip) {
    case Chip::gfx942: return {{256, 128}, {128, 128}, {64, 64}};
    case Chip::gfx950: return {{256, 256}, {128, 128}, {64, 64}};
    default: return {{128, 256}, {128, 192}, {128, 128}, {64, 128}, {64, 64}};
  }
}

void choose_for_amd(const Target& target, const GemmSpec& spec, bool wide_loads, GemmConfig& config) {
  // 64 bytes of K leave room for two stages of the largest tile on gfx942, and for four on gfx950.
  config.tile.k = 64 / byte_size(spec.a.element);
  const int area = config.tile.m * config.tile.n;
  config.threads = area > 256 * 128 ? 512 : 256;
  const bool copies_directly = target.chip == Chip::gfx950 && wide_loads;
  if (config.options.stages == 0) config.options.stages = copies_directly ? 4 : 2;
  if (copies_directly && config.threads == 512 && config.options.stages >= 3)
    config.structure = GemmStructure::ping_pong;
}

void choose_for_hopper(const Target& target, const GemmSpec& spec, bool uses_tma, GemmConfig& config) {
  GemmOptions& options = config.options;
  const int warpgroups = config.tile.m == 256 ? 2 : config.tile.m / 64;
  if (config.tile.m * config.tile.n / warpgroups > (warpgroups == 3 ? 64 * 192 : 64 * 256)) {
    throw Error(fmt::format(
        "the sums of a {}×{} tile do not fit Hopper's registers.\n  Use 128×256, 192×192, 256×128 or less.",
        config.tile.m, config.tile.n));
  }
  if (!uses_tma) {
    config.tile.k = 32;
    config.threads = 128 * warpgroups;
    if (options.stages == 0) options.stages = 4;
    return;
  }
  config.structure = GemmStructure::specialized;
  config.tile.k = 128 / byte_size(spec.a.element);
  config.threads = 128 * (warpgroups + 1);
  constexpr int staging_bytes = 16384;
  constexpr int barrier_bytes = 1024;
  const int room = target.shared_bytes - warpgroups * staging_bytes - barrier_bytes;
  if (options.stages == 0) options.stages = std::min(8, room / ((config.tile.m + config.tile.n) * 128));
}

void choose_schedule(const Target& target, int compute_units, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  const std::int64_t rows = ceil_div(spec.m, config.tile.m);
  const std::int64_t many = 4LL * compute_units;
  const std::int64_t tiles =
      std::min(rows * ceil_div(spec.n, config.tile.n), many) * std::min(spec.batches, many);
  if (options.schedule == GemmSchedule::automatic) {
    // Cutting K pays where it puts idle units to work, and each part is still long beside its fix-up.
    constexpr std::int64_t shortest_part = 1024;
    const std::int64_t parts =
        std::min(compute_units / std::max<std::int64_t>(tiles, 1), spec.k / shortest_part);
    if (options.splits == 0 && options.blocks == 0 && parts >= 2)
      options.splits = static_cast<int>(std::min<std::int64_t>(parts, 16));
    // AMD starts a block cheaply; Hopper gains by loading the next tile during the epilogue.
    const bool persistent = !target.is_amd() || options.blocks > 0;
    options.schedule = persistent ? GemmSchedule::persistent : GemmSchedule::tiles;
    if (options.splits > 0) options.schedule = GemmSchedule::stream_k;
  }
  const bool specialized = config.structure == GemmStructure::specialized;
  if (options.cluster == 0) {
    const bool pairs_up = (rows % 2 == 0 || rows > 16) && options.blocks % 2 == 0;
    // In a single round, what a cluster costs to start and to end is more than multicast saves.
    options.cluster = specialized && pairs_up && tiles > compute_units ? 2 : 1;
  }
  if (options.cluster > 1 && !specialized)
    throw Error("clusters share tiles through TMA, which needs A and B aligned to 16 bytes.");

  config.policy = {.parts = std::max(options.splits, 1),
                   .reduction = options.reduction,
                   .band = 2048 / config.tile.m / options.cluster};
  if (options.schedule == GemmSchedule::stream_k)
    config.policy.split = options.splits > 0 ? Split::aligned : Split::stream_k_tail;
}

}  // namespace

GemmConfig choose_config(const Target& target, int compute_units, const GemmSpec& spec,
                         const GemmOptions& options) {
  check_types(target, spec);
  check_options(target, options);
  const auto is_wide = target.is_amd() ? has_wide_rows : suits_tma;
  const bool wide_loads = is_wide(spec.a) && is_wide(spec.b);
  const Shape tile = options.tile_m > 0 ? Shape{options.tile_m, options.tile_n}
                                        : best_tile(candidate_tiles(target, wide_loads), spec, compute_units);
  GemmConfig config{.options = options, .tile = {tile.rows, tile.columns}};
  config.options.tile_m = tile.rows;
  config.options.tile_n = tile.columns;
  (target.is_amd() ? choose_for_amd : choose_for_hopper)(target, spec, wide_loads, config);
  choose_schedule(target, compute_units, spec, config);
  return config;
}

}  // namespace wavesmith::kernels
