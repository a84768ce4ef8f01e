// Lists the configurations that are worth a thought for a problem, and orders them by the cost model.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "kernels/gemm/config.hpp"

namespace wavesmith {
namespace kernels {
namespace {

constexpr int max_side = 256;

void check_options(const GemmOptions& options) {
  const auto require_range = [](const char* name, int value, int least, int most) {
    if (value != 0 && (value < least || value > most))
      throw Error(fmt::format("`{}` is {} to {}, not {}.", name, least, most, value));
  };
  require_range("blocks", options.blocks, 1, 1 << 20);
  require_range("splits", options.splits, 1, 1 << 20);
  require_range("tile_m", options.tile_m, 8, max_side);
  require_range("tile_n", options.tile_n, 8, max_side);
  require_range("tile_k", options.tile_k, 16, max_side);
  require_range("stages", options.stages, 1, 32);
  require_range("band", options.band, 1, 1 << 20);
  require_range("cluster_m", options.cluster_m, 1, 4);
  require_range("cluster_n", options.cluster_n, 1, 4);
  const bool takes_whole_tiles =
      options.schedule == GemmSchedule::tiles || options.schedule == GemmSchedule::persistent;
  if (takes_whole_tiles && (options.splits > 0 || options.fix_up != GemmFixUp::automatic))
    throw Error("`splits` and `fix_up` are for split-K, which needs the Stream-K schedule.");
  if (options.blocks > 0 && options.schedule == GemmSchedule::tiles)
    throw Error("the `tiles` schedule has a block for each tile, so it takes no `blocks`.");
}

// What the user asked for, or else all of `open`.
template <typename T>
std::vector<T> choices(T asked, std::vector<T> open) {
  return asked == T{} ? open : std::vector{asked};
}

class Search {
 public:
  Search(const Target& target, const Card& card, const GemmSpec& spec, const GemmOptions& asked, double reuse)
      : target_(target), card_(card), spec_(packed_spec(target, spec)), asked_(asked), reuse_(reuse) {}

  std::vector<GemmCandidate> run() {
    // Only the warp-specialised kernel has these two switches.
    std::vector<std::optional<bool>> settings = {std::nullopt};
    if (specialized_) settings = {false, true};
    GemmOptions options = asked_;
    for (const std::optional<bool> swapped : choices(asked_.swapped, settings)) {
      for (const std::optional<bool> ping_pong : choices(asked_.ping_pong, settings)) {
        options.swapped = swapped;
        options.ping_pong = ping_pong;
        try_tiles(options);
      }
    }
    if (found_.empty()) {
      throw Error(fmt::format(
          "no GEMM on {} can have \"{}\": {}.\n  Leave options unset, and the cost model picks them.",
          target_.name, asked_.to_string(), obstacle_.rule));
    }
    std::ranges::sort(found_, {},
                      [](const auto& entry) { return std::pair(entry.first.seconds, entry.second); });
    std::vector<GemmCandidate> candidates;
    for (const auto& [candidate, order] : found_) candidates.push_back(candidate);
    return candidates;
  }

 private:
  // Multiples of `step`. Of the sides that cut `extent` into equally many tiles, the larger only waste work;
  // but some rules want round ones.
  static std::vector<int> sides(std::int64_t extent, int step) {
    std::vector<int> list;
    for (int side = step; side <= max_side; side += step) {
      const int unit = side % 64 == 0 ? 64 : side % 32 == 0 ? 32 : side % 16 == 0 ? 16 : 8;
      if (side == unit || unit == 64 || ceil_div(extent, side) < ceil_div(extent, side - unit))
        list.push_back(side);
    }
    return list;
  }

  void try_fma_tiles(GemmOptions options) {
    options.tile_k = std::max(options.tile_k, 16);
    options.cluster_m = std::max(options.cluster_m, 1);
    options.cluster_n = std::max(options.cluster_n, 1);
    for (const int m : choices(asked_.tile_m, {32, 64, 128})) {
      for (const int n : choices(asked_.tile_n, {32, 64, 128})) {
        // In f64, the largest tile spills registers.
        const bool is_asked_for = asked_.tile_m > 0 && asked_.tile_n > 0;
        if (!is_asked_for && spec_.accumulator() == f64 && m * n > 128 * 64) continue;
        options.tile_m = m;
        options.tile_n = n;
        try_schedules(options);
      }
    }
  }

  void try_wide_tiles(GemmOptions options) {
    options.cluster_m = std::max(options.cluster_m, 1);
    options.cluster_n = std::max(options.cluster_n, 1);
    const std::vector<int> depths = spec_.a.element == f32 ? std::vector{32, 16} : std::vector{16};
    for (const int m : choices(asked_.tile_m, {256, 128, 64, 32})) {
      for (const int n : choices(asked_.tile_n, {32, 64, 128, 256})) {
        for (const int k : choices(asked_.tile_k, depths)) {
          options.tile_m = m;
          options.tile_n = n;
          options.tile_k = k;
          try_schedules(options);
        }
      }
    }
  }

  void try_tiles(GemmOptions options) {
    if (uses_general_kernel(spec_)) return try_fma_tiles(options);
    if (is_wide(spec_)) return try_wide_tiles(options);
    const bool swapped = options.swapped.value_or(false);
    const int per_line = 128 / byte_size(spec_.a.element);
    std::vector<int> depths = {per_line, 2 * per_line};
    if (!specialized_) depths.insert(depths.begin(), per_line / 2);
    // One side of wgmma is a multiple of 64, and the other of 8.
    const Shape unit = specialized_ ? Shape{64, 8} : Shape{16, 64};
    for (const int m : choices(asked_.tile_m, sides(spec_.m, swapped ? 8 : unit.rows))) {
      for (const int n : choices(asked_.tile_n, sides(spec_.n, swapped ? 64 : unit.columns))) {
        for (const int k : choices(asked_.tile_k, depths)) {
          // Long steps save waits, which matter only to small tiles.
          const bool is_long = k * element_bits(spec_.a.element, spec_.a_scaling) > 8 * 128;
          if (asked_.tile_k == 0 && is_long && m + n > 192) continue;
          options.tile_m = m;
          options.tile_n = n;
          options.tile_k = k;
          try_clusters(options);
        }
      }
    }
  }

  void try_clusters(GemmOptions options) {
    const auto sizes = [&](std::int64_t extent, int side) {
      if (target_.max_cluster == 1 || extent <= side) return std::vector{1};
      const std::int64_t count = ceil_div(extent, side);
      const std::int64_t idle = ceil_div(count, 4) * 4 - count;
      return idle <= 1 || 8 * idle <= count ? std::vector{1, 2, 4} : std::vector{1, 2};
    };
    for (const int down : choices(asked_.cluster_m, sizes(spec_.m, options.tile_m))) {
      for (const int across : choices(asked_.cluster_n, sizes(spec_.n, options.tile_n))) {
        options.cluster_m = down;
        options.cluster_n = across;
        try_schedules(options);
      }
    }
  }

  // Counts of parts that would fill the chip, or nearly, with `tiles` of them.
  [[nodiscard]] std::vector<int> split_counts(const GemmOptions& options, std::int64_t tiles) const {
    constexpr int shortest_part = 2;  // In steps.
    const std::int64_t workers = card_.compute_units / (options.cluster_m * options.cluster_n);
    const std::int64_t most =
        std::min(workers / std::max<std::int64_t>(tiles, 1), spec_.k / options.tile_k / shortest_part);
    std::vector<int> counts;
    for (int count = 2; count <= most; ++count) {
      if (count <= 4 || count == most || (count & (count - 1)) == 0) counts.push_back(count);
    }
    if (counts.empty() && asked_.fix_up > GemmFixUp::last_block) counts.push_back(2);
    return counts;
  }

  void try_schedules(GemmOptions options) {
    const bool must_share = asked_.schedule == GemmSchedule::stream_k || asked_.splits > 0 ||
                            asked_.fix_up != GemmFixUp::automatic;
    if (!must_share) {
      // A persistent warp-specialised kernel loads the next tile during the epilogue. A pipelined one cannot.
      const bool persistent = specialized_ || asked_.blocks > 0 || spec_.grouped;
      if (asked_.schedule == GemmSchedule::automatic)
        options.schedule = persistent ? GemmSchedule::persistent : GemmSchedule::tiles;
      consider(options);
      if (asked_.schedule != GemmSchedule::automatic || asked_.blocks > 0 || spec_.grouped || is_wide(spec_))
        return;
    }
    options.schedule = GemmSchedule::stream_k;
    const std::int64_t many = 1 << 20;
    const std::int64_t tiles = std::min(ceil_div(spec_.m, options.tile_m * options.cluster_m) *
                                            ceil_div(spec_.n, options.tile_n * options.cluster_n),
                                        many) *
                               std::min(spec_.batches, many);
    for (const GemmFixUp fix_up :
         choices(asked_.fix_up, {GemmFixUp::last_block, GemmFixUp::cluster, GemmFixUp::second_kernel})) {
      options.fix_up = fix_up;
      const bool cuts_last_round = fix_up == GemmFixUp::last_block;
      const std::int64_t last_round =
          (tiles - 1) % std::max(card_.compute_units / (options.cluster_m * options.cluster_n), 1) + 1;
      std::vector<int> counts = split_counts(options, cuts_last_round ? last_round : tiles);
      if (must_share && asked_.fix_up <= GemmFixUp::last_block) counts = {0};
      for (const int splits : choices(asked_.splits, counts)) {
        options.splits = splits;
        consider(options);
      }
    }
  }

  void consider(const GemmOptions& options) {
    const std::variant<GemmConfig, Obstacle> result = configure(target_, spec_, options);
    if (const auto* obstacle = std::get_if<Obstacle>(&result)) {
      if (obstacle->rank > obstacle_.rank) obstacle_ = *obstacle;
      return;
    }
    const auto& config = std::get<GemmConfig>(result);
    found_.emplace_back(
        GemmCandidate{config.options, estimate_seconds(target_, card_, spec_, config, reuse_)},
        found_.size());
    // A short ring may gain more from another stage than the epilogue does from its buffer.
    if (options.stages == 0 && config.staging_buffers > 0 && config.options.stages <= 4) {
      GemmOptions deeper = options;
      deeper.stages = config.options.stages + 1;
      consider(deeper);
    }
  }

  const Target& target_;
  Card card_;
  GemmSpec spec_;
  const GemmOptions& asked_;
  double reuse_;
  bool specialized_ = is_warp_specialized(target_, spec_);
  std::vector<std::pair<GemmCandidate, std::size_t>> found_;  // With the order of finding, which breaks ties.
  Obstacle obstacle_;
};

}  // namespace

std::vector<GemmCandidate> rank_with_reuse(const Target& target, const GemmSpec& spec,
                                           const GemmOptions& options, Card card, double reuse) {
  check_spec(target, spec);
  check_options(options);
  if (card.compute_units < 0)
    throw Error(fmt::format("a chip cannot have {} compute units.", card.compute_units));
  if (!std::isfinite(card.memory_bandwidth) || card.memory_bandwidth < 0)
    throw Error(fmt::format("a card cannot have a bandwidth of {} bytes a second.", card.memory_bandwidth));
  if (card.compute_units == 0) card.compute_units = target.compute_units;
  return Search(target, card, spec, options, reuse).run();
}

GemmConfig choose_config(const Target& target, const Card& card, const GemmSpec& spec,
                         const GemmOptions& options) {
  const GemmOptions best =
      rank_gemm(target, spec, options, card.compute_units, card.memory_bandwidth).candidates.front().options;
  return std::get<GemmConfig>(configure(target, packed_spec(target, spec), best));
}

}  // namespace kernels

GemmRanking rank_gemm(const Target& target, const GemmSpec& spec, const GemmOptions& options,
                      int compute_units, double memory_bandwidth) {
  return {kernels::rank_with_reuse(target, spec, options, {compute_units, memory_bandwidth}, 1),
          kernels::is_warp_specialized(target, spec) && spec.a.element != i8 && spec.a.element != f32};
}

}  // namespace wavesmith
