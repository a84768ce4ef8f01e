// Which GEMM configurations a chip can run, and the threads and the shared memory that each takes.
#include "kernels/gemm/config.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/gemm/scale_window.hpp"
#include "wavesmith/tile/staged_store.hpp"

namespace wavesmith::kernels {
namespace {

class Rules {
 public:
  void require(bool holds, const char* rule) {
    if (!holds && !is_broken()) obstacle_ = {count_, rule};
    ++count_;
  }
  [[nodiscard]] bool is_broken() const { return obstacle_.rank >= 0; }
  [[nodiscard]] Obstacle obstacle() const { return obstacle_; }

 private:
  int count_ = 0;
  Obstacle obstacle_;
};

bool is_power_of_two(int number) { return std::has_single_bit(static_cast<unsigned>(number)); }

int stage_bytes(const GemmSpec& spec, const GemmOptions& options) {
  const auto bytes = [&](int rows, Scalar type, Scaling scaling) {
    const int scales = is_mx(scaling) ? static_cast<int>(ceil_div(rows, 32)) * 128 : 0;
    return rows * options.tile_k * element_bits(type, scaling) / 8 + scales;
  };
  return bytes(options.tile_m, spec.a.element, spec.a_scaling) +
         bytes(options.tile_n, spec.b.element, spec.b_scaling);
}

int invariant_tile_k(const GemmSpec& spec) { return is_wide(spec) ? 16 : 128 / byte_size(spec.a.element); }

void check_schedule(Rules& rules, const GemmSpec& spec, const GemmConfig& config) {
  const GemmOptions& options = config.options;
  const bool shares_tiles = options.schedule == GemmSchedule::stream_k;
  // Every element then adds the same steps of K in the same order, whatever its tile.
  rules.require(!spec.batch_invariant || (!shares_tiles && options.tile_k == invariant_tile_k(spec)),
                "a batch-invariant GEMM has neither split-K nor Stream-K, and only its usual `tile_k`");
  rules.require(!shares_tiles || !spec.grouped, "a grouped GEMM cannot use split-K or Stream-K");
  rules.require(!shares_tiles || !config.takes_turns(),
                "ping-pong needs whole tiles, so it cannot use split-K or Stream-K");
  rules.require(options.fix_up <= GemmFixUp::last_block ||
                    (options.splits >= 2 && options.blocks == 0 && options.reduction == Reduction::ordered &&
                     !spec.epilogue.gated),
                "a fix-up other than `last_block` needs `splits`, and cannot be combined with `blocks`, "
                "atomics or a gated epilogue");
  rules.require(options.fix_up != GemmFixUp::cluster ||
                    (options.splits <= 8 && options.cluster_m * options.cluster_n == 1),
                "the `cluster` fix-up takes 2 to 8 splits, and no `cluster_m` or `cluster_n`");
  rules.require(options.fix_up <= GemmFixUp::last_block || partial_sum_type(spec) != i32,
                "only the `last_block` fix-up adds integers, as an i32 result needs");
  rules.require(options.blocks % std::max(config.cluster(), 1) == 0,
                "`blocks` must be a multiple of the cluster size");
}

// A thread's elements then find their scales without arithmetic of their own.
void check_scales(Rules& rules, const GemmSpec& spec, const GemmConfig& config) {
  const GemmOptions& options = config.options;
  rules.require((spec.a_scaling != Scaling::block || is_power_of_two(options.tile_m)) &&
                    (spec.b_scaling != Scaling::block || is_power_of_two(options.tile_n)),
                "an operand with 128×128 block scales needs its side of the tile to be a power of two");
  rules.require(
      !config.promotes || options.tile_k <= scale_block,
      "`tile_k` must be at most 128, because the fp8 accumulator is promoted after every 128 elements of K");
}

// Rows of 128 bytes use whole lines of L1, but such a step of a large tile does not fit the registers at
// once.
bool suits_quadrants(const Target& target, const GemmSpec& spec, const GemmConfig& config) {
  const GemmOptions& options = config.options;
  const int bits = element_bits(spec.a.element, spec.a_scaling);
  if (!target.has(Feature::scheduling_hints) || bits > 16 || options.tile_k * bits != 8 * 128) return false;
  if (is_mx(spec.a_scaling))
    return options.tile_m == 256 && options.tile_n == 256 &&
           bits == element_bits(spec.b.element, spec.b_scaling);
  const bool scales_each_column = spec.b_scaling == Scaling::row_block || straddles_scale_blocks(spec);
  if (config.promotes && (bits != 8 || scales_each_column || options.tile_m * options.tile_n > 256 * 128))
    return false;
  const bool is_along_k = spec.a.contiguous_axis == 2 && spec.b.contiguous_axis == 1;
  return options.tile_m % 128 == 0 && options.tile_n % 128 == 0 && options.tile_m + options.tile_n > 256 &&
         (is_along_k || target.has(Feature::transposed_lds_reads));
}

void configure_quadrants(const Target& target, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  config.by_quadrants = true;
  config.halves = 2;
  config.threads = 512;
  const int stage = (options.tile_m + options.tile_n) * 128;
  if (options.stages == 0) options.stages = target.shared_bytes / stage;
  const int verdict_bytes = options.fix_up == GemmFixUp::last_block ? 128 : 0;
  config.shared_bytes =
      options.stages * stage + verdict_bytes + (is_mx(spec.a_scaling) ? ScaleWindow::bytes : 0);
}

// A warp has up to 64×64 of the tile. Two blocks of four warps share a compute unit, and hide each other's
// barriers and epilogues.
void configure_multistage(Rules& rules, const Target& target, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  const int sums = options.tile_m * options.tile_n * (config.promotes ? 2 : 1);
  rules.require(sums <= 256 * 128, "the tile does not fit in the registers");
  config.threads = sums > 128 * 128 ? 256 : 128;
  const int stage = stage_bytes(spec, options);
  const int verdict_bytes = options.fix_up == GemmFixUp::last_block ? 128 : 0;
  constexpr int bytes_to_hide_latency = 64 << 10;
  if (options.stages == 0) {
    const int fitting = (target.shared_bytes - verdict_bytes) / stage;
    options.stages = std::min(
        std::clamp(bytes_to_hide_latency / stage, config.threads == 256 && stage <= 24 << 10 ? 4 : 3, 6),
        std::max(fitting, 2));
  }
  config.shared_bytes = options.stages * stage + verdict_bytes;
}

void configure_pipelined(Rules& rules, const Target& target, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  const int area = options.tile_m * options.tile_n;
  const bool copies_directly = target.can_copy_async(16);
  config.halves = spec.epilogue.gated ? 2 : 1;
  config.threads = area > 256 * 128 ? 512 : 256;
  rules.require(!config.is_swapped() && !config.takes_turns() && config.cluster() == 1 &&
                    !options.evict_b_first.value_or(false),
                "clusters, `swapped`, `ping_pong` and `evict_b_first` need a chip with TMA and wgmma");
  rules.require((options.tile_m == 16 || options.tile_m == 32 || options.tile_m % 64 == 0) &&
                    options.tile_n % (64 * config.halves) == 0,
                "`tile_m` is 16, 32 or a multiple of 64, and `tile_n` a multiple of 64 (128 if gated)");
  // A narrower tile has too few units in a row to spread over the banks.
  rules.require(spec.a.contiguous_axis != 1 || options.tile_m >= 64,
                "where A's K is not contiguous, `tile_m` is at least 64");
  if (suits_quadrants(target, spec, config)) return configure_quadrants(target, spec, config);
  const int step_bytes = options.tile_k * byte_size(spec.a.element);
  rules.require(is_mx(spec.a_scaling) ? options.tile_k == 128
                                      : step_bytes == 64 || step_bytes == 128 || step_bytes == 256,
                "`tile_k` must span 64, 128 or 256 bytes, or be 128 for the MX formats");
  if (is_multistage(target, spec)) return configure_multistage(rules, target, spec, config);
  // Beside the accumulator, a thread holds a step's fragments. Without direct copies, it also holds the next
  // step on its way to shared memory.
  const bool needs_room = config.promotes || is_mx(spec.a_scaling);
  rules.require(area <= (needs_room        ? 128 * 128
                         : copies_directly ? 256 * 256
                                           : 256 * 128) &&
                    (is_mx(spec.a_scaling) || (options.tile_m + options.tile_n) * step_bytes <= 32768),
                "the tile does not fit in the registers");
  if (rules.is_broken()) return;
  const int stage = stage_bytes(spec, options);
  const int verdict_bytes = options.fix_up == GemmFixUp::last_block ? 128 : 0;
  if (options.stages == 0) options.stages = copies_directly ? 4 : 2;
  config.shared_bytes = options.stages * stage + verdict_bytes;
  config.staggered = copies_directly && target.has(Feature::scheduling_hints) && config.threads == 512 &&
                     options.stages >= 3;
}

void check_wide_options(Rules& rules, const GemmSpec& spec, const GemmConfig& config) {
  const GemmOptions& options = config.options;
  rules.require(!config.is_swapped() && !config.takes_turns() && config.cluster() == 1 &&
                    !options.evict_b_first.value_or(false),
                "clusters, `swapped`, `ping_pong` and `evict_b_first` are not for f32 or f64");
  rules.require(options.fix_up != GemmFixUp::second_kernel || spec.accumulator() == f32,
                "the `second_kernel` fix-up adds in f32, so it is not for f64");
}

// The pipelined kernel in f32 or f64. It takes every configuration that the general kernel does.
void configure_wide(Rules& rules, const Target& target, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  config.threads = 256;
  check_wide_options(rules, spec, config);
  rules.require(
      is_power_of_two(options.tile_m) && is_power_of_two(options.tile_n) && is_power_of_two(options.tile_k) &&
          std::min(options.tile_m, options.tile_n) >= 32 && options.tile_k <= 128,
      "in f32 and f64, `tile_m` and `tile_n` are each 32, 64, 128 or 256, and `tile_k` is 16, 32, 64 or 128");
  constexpr int most_sum_bytes = 128 << 10;
  rules.require(options.tile_m * options.tile_n * byte_size(spec.a.element) <= most_sum_bytes,
                "the tile does not fit in the registers");
  if (rules.is_broken()) return;
  const int stage = stage_bytes(spec, options);
  constexpr int spare_bytes = 1024;  // For the barriers and the fix-up.
  const int spare = target.has(Feature::tma) || options.fix_up == GemmFixUp::last_block ? spare_bytes : 0;
  if (options.stages == 0)
    options.stages = target.can_copy_async(16) ? std::clamp((target.shared_bytes - spare) / stage, 2, 4) : 2;
  config.shared_bytes = options.stages * stage + spare;
}

void configure_fma(Rules& rules, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  config.halves = spec.epilogue.gated ? 2 : 1;
  config.threads = fma_side * fma_side;
  if (options.stages == 0) options.stages = 2;
  check_wide_options(rules, spec, config);
  const auto is_side = [](int side) { return side == 32 || side == 64 || side == 128; };
  rules.require(
      is_side(options.tile_m) && is_side(options.tile_n) && (options.tile_k == 16 || is_side(options.tile_k)),
      "in f32 and f64, `tile_m` and `tile_n` are each 32, 64 or 128, and `tile_k` may also be 16");
  const int rows = options.tile_m + options.tile_n + (1 + config.halves) * fma_padding;
  const int verdict_bytes = options.fix_up == GemmFixUp::last_block ? 128 : 0;
  config.shared_bytes =
      options.stages * rows * options.tile_k * byte_size(spec.accumulator()) + verdict_bytes;
}

// Shared memory beside the ring.
int reserved_bytes(const GemmConfig& config) {
  const GemmOptions& options = config.options;
  constexpr int barrier_bytes = 1024;
  const int staging = config.staging_buffers * config.consumers * hopper::StagedStore::buffer_bytes;
  if (options.fix_up != GemmFixUp::cluster) return barrier_bytes + staging;
  const int threads = 128 * config.consumers;
  const auto vectors =
      static_cast<int>(ceil_div(options.tile_m * options.tile_n / threads / 4, options.splits));
  return barrier_bytes + (options.splits - 1) * vectors * threads * 16;
}

void divide_shared_memory(const Target& target, const GemmSpec& spec, GemmConfig& config) {
  GemmOptions& options = config.options;
  const int stage = stage_bytes(spec, options);
  const auto stages_beside = [&](int buffers) {
    config.staging_buffers = buffers;
    return (target.shared_bytes - reserved_bytes(config)) / stage;
  };
  const TensorFormat& written = options.fix_up == GemmFixUp::second_kernel ? parts_format : spec.c;
  const bool upright = config.is_swapped() == (written.contiguous_axis == 1);
  const bool can_stage = options.fix_up != GemmFixUp::cluster && written.contiguous_axis &&
                         (upright || byte_size(written.element) == 2);
  // Unless the stages are given, a first buffer comes before them, and a second after those that matter.
  constexpr int stages_that_matter = 6;
  constexpr int most_stages = 16;
  const int needed = options.stages > 0 ? options.stages : std::min(stages_beside(1), stages_that_matter);
  int buffers = can_stage ? 2 : 0;
  while (buffers > 0 && stages_beside(buffers) < needed) --buffers;
  const int room = stages_beside(buffers);
  if (options.stages == 0) options.stages = std::clamp(room, 2, most_stages);
  config.shared_bytes = reserved_bytes(config) + options.stages * stage;
}

// The tiles in flight should make a square, which reads least. A product that is narrower than that has all
// its columns in flight anyway. An H100 is then up to a quarter faster if the blocks that each ask for the
// same rows of A are neighbours. With several chiplets, neighbours do not share an L2.
int usual_band(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  constexpr int side_of_square = 2048;
  const bool is_narrow = !spec.grouped && spec.n < spec.m && spec.n <= side_of_square;
  if (target.chiplets == 1 && is_narrow && options.cluster_n == 1) return 1;
  return std::max(side_of_square / options.tile_m / options.cluster_m, 1);
}

// Whether B should leave L2 first. That gains a few percent where it keeps A there. It costs up to a third
// where B is gone before the other clusters that want it have come.
bool streams_b(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  const auto m = static_cast<double>(spec.m);
  const auto batches = static_cast<double>(std::max<std::int64_t>(spec.batches, 1));
  const double height = options.tile_m * options.cluster_m;
  constexpr double room_for_uneven_groups = 2.5;  // Then one in twelve has a second row of tiles.
  if (spec.grouped) return m / batches * room_for_uneven_groups <= height;

  constexpr double small_bytes = 8e6;
  constexpr double most_rows = 1024;    // With more, later rounds of tiles want B again.
  constexpr double rounds_in_step = 4;  // After these, clusters have drifted apart.
  const bool has_small_a = spec.n > spec.m && m <= most_rows &&
                           m * static_cast<double>(spec.k) * byte_size(spec.a.element) <= small_bytes;
  // C's lines then crowd L2 in B's place, and writing them back slows the reads by a tenth.
  constexpr double most_written_bytes = 16e6;
  if (batches * m * static_cast<double>(spec.n) * byte_size(spec.c.element) > most_written_bytes)
    return false;
  const double readers = std::ceil(m / height);
  const double tiles =
      batches * readers * options.cluster_m * static_cast<double>(ceil_div(spec.n, options.tile_n));
  return has_small_a && (readers <= 2 || tiles <= rounds_in_step * target.compute_units);
}

void configure_warp_specialized(Rules& rules, const Target& target, const GemmSpec& spec,
                                GemmConfig& config) {
  GemmOptions& options = config.options;
  if (!options.evict_b_first) options.evict_b_first = streams_b(target, spec, options);
  const bool swapped = config.is_swapped();
  // Two consumers, or one that takes turns with another, have 240 registers a thread; three have 160.
  const int most_sums = config.promotes ? 128 : 208;
  const int sharing = config.takes_turns() ? 1 : 2;
  const bool fits_twice = 2 * options.tile_m * options.tile_n <= 192 * 128 * sharing;
  config.halves = spec.epilogue.gated || (config.promotes && !fits_twice) ? 2 : 1;
  const int half = options.tile_n / config.halves;
  const int rows = swapped ? half : options.tile_m;  // Of one product, as wgmma sees it.
  const int columns = swapped ? options.tile_m : half;
  rules.require(rows % 64 == 0 && columns % 8 == 0 && options.tile_n % config.halves == 0,
                "one side of the tile must be a multiple of 64, and the other a multiple of 8");
  const int step_bytes = options.tile_k * byte_size(spec.a.element);
  rules.require(step_bytes == 128 || step_bytes == 256, "`tile_k` must span 128 or 256 bytes");
  if (rules.is_broken()) return;

  const int team = config.takes_turns() ? 1 : rows == 256 ? 2 : rows / 64;
  config.consumers = config.takes_turns() ? 2 : team;
  config.threads = 128 * (config.consumers + 1);
  const int sums = options.tile_m * options.tile_n / (128 * team);
  const bool a_across = spec.a.contiguous_axis == 1;
  const bool b_across = spec.b.contiguous_axis == 2;
  config.threads_read_operand = spec.a.element == f32 && (a_across || b_across);
  const int operand = config.threads_read_operand ? rows * options.tile_k / (128 * team) : 0;
  const int registers = sums + (config.promotes ? sums / config.halves : 0) + 2 * operand;
  // A thread's scales for its columns take registers too.
  const Scaling column_scaling = swapped ? spec.a_scaling : spec.b_scaling;
  const bool scales_each_column =
      column_scaling == Scaling::row_block || (!swapped && straddles_scale_blocks(spec));
  const int scales = config.promotes && scales_each_column ? columns / 4 : 0;
  const int most_registers = team == 3 ? 96 : options.fix_up == GemmFixUp::last_block ? 160 : 208;
  rules.require(sums <= most_sums && registers + scales <= most_registers,
                "the tile's accumulator does not fit in the registers");

  rules.require(spec.a.element != i8 || columns <= 32 || columns % 16 == 0,
                "in i8, a side of the tile above 32 is a multiple of 16");
  rules.require(
      !config.threads_read_operand || swapped == b_across,
      "in tf32, `swapped` is needed if N is contiguous in B, and impossible if M is contiguous in A");
  rules.require(!(swapped ? a_across : b_across) || columns % 32 == 0,
                "where K is not contiguous, that operand's side of the tile is a multiple of 32");
  rules.require(config.cluster() <= target.max_cluster, "a cluster has at most 8 blocks");
  rules.require((a_across ? options.tile_k : options.tile_m) % options.cluster_n == 0 &&
                    (b_across ? options.tile_k : half) % options.cluster_m == 0,
                "a multicast tile's rows must divide evenly among the blocks that share it");
  if (!rules.is_broken()) divide_shared_memory(target, spec, config);
}

}  // namespace

SchedulePolicy GemmConfig::policy() const {
  SchedulePolicy policy{
      .splits = std::max(options.splits, 1), .reduction = options.reduction, .band = options.band};
  if (options.fix_up == GemmFixUp::last_block)
    policy.partition = options.splits > 0 ? Partition::aligned : Partition::stream_k_tail;
  return policy;
}

std::variant<GemmConfig, Obstacle> configure(const Target& target, const GemmSpec& spec,
                                             const GemmOptions& options) {
  GemmConfig config{.options = options};
  const bool scales_steps = varies_along_k(spec.a_scaling) || varies_along_k(spec.b_scaling);
  config.promotes =
      (scales_steps && !is_mx(spec.a_scaling)) ||
      (target.has(Feature::narrow_fp8_accumulator) && is_fp8(spec.a.element) && !spec.fast_fp8_sums);
  if (options.band == 0) config.options.band = usual_band(target, spec, options);
  Rules rules;
  check_schedule(rules, spec, config);
  if (uses_general_kernel(spec)) {
    configure_fma(rules, spec, config);
  } else if (is_wide(spec)) {
    configure_wide(rules, target, spec, config);
  } else if (is_warp_specialized(target, spec)) {
    configure_warp_specialized(rules, target, spec, config);
  } else {
    configure_pipelined(rules, target, spec, config);
  }
  if (rules.is_broken()) return rules.obstacle();
  check_scales(rules, spec, config);
  rules.require(config.options.stages >= 2 || config.by_quadrants,
                "`stages` is 2 to 32, or 1 for AMD's tiles that go by quadrants");
  rules.require(config.shared_bytes <= target.shared_bytes, "its stages do not fit in shared memory");
  if (rules.is_broken()) return rules.obstacle();
  return config;
}

}  // namespace wavesmith::kernels
