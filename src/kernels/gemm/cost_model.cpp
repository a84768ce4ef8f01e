// How long a GEMM configuration takes. Two things bound it, and the estimate is a soft maximum of them:
//
//   the path    the steps and epilogues of the busiest compute unit, so whole rounds of tiles count. An H100
//               under load lowers its clock, so there every product and every byte moved adds to it;
//   the memory  what has to come from DRAM, given which tiles are in flight together.
//
// Times are in microseconds and traffic is in megabytes. The warp-specialised kernel's constants were fitted
// on an H200. The pipelined kernel's model takes its rates from the timing model of AMD's chips.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/gemm/fitted_costs.hpp"
#include "wavesmith/runtime/estimate.hpp"

namespace wavesmith::kernels {
namespace {

double soft_max(double exponent, std::initializer_list<double> terms) {
  const double largest = std::max(terms);
  if (largest == 0) return 0;
  double sum = 0;
  for (const double term : terms) sum += std::pow(term / largest, exponent);
  return largest * std::pow(sum, 1 / exponent);
}

double whole(double count) { return std::ceil(count - 1e-9); }

// The mean of `whole` over the counts within `spread` of this one.
double mean_whole(double count, double spread) {
  if (spread < 0.01) return whole(count);
  const auto integral = [](double x) { return whole(x) * (x - (whole(x) - 1) / 2); };
  const double least = std::max(count - spread, 0.0);
  return (integral(count + spread) - integral(least)) / (count + spread - least);
}

// The sizes of groups are known only on the device. Their popularities are taken to be distributed
// exponentially, which makes the sizes geometric.
struct UnevenGroups {
  UnevenGroups(double groups, double all_rows, double height) {
    const double goes_on = all_rows / (all_rows + groups);  // The chance of one more row.
    const double outgrows = -std::expm1(height * std::log1p(-groups / (all_rows + groups)));
    used = std::max(groups * goes_on, 1.0);
    rows = 1 / std::max(outgrows, 1e-12);
    // The rows add up to a known number, so only the empty groups and each one's last tile are left to
    // chance.
    constexpr double of_a_last_tile = 1.0 / 12;
    variance = (groups - 1) * goes_on * (1 - goes_on + std::min(1 - outgrows, of_a_last_tile));
  }

  double used;      // How many are not empty.
  double rows;      // Of tiles, in each of those.
  double variance;  // Of the count of such rows in all.
};

// How a configuration divides a problem among the compute units.
struct Division {
  Division(const GemmSpec& spec, const GemmConfig& config, int compute_units, double reuse_of_a)
      : reuse(reuse_of_a) {
    const GemmOptions& options = config.options;
    const auto m = static_cast<double>(std::max<std::int64_t>(spec.m, 1));
    const auto n = static_cast<double>(std::max<std::int64_t>(spec.n, 1));
    const auto batches = static_cast<double>(std::max<std::int64_t>(spec.batches, 1));
    // Clusters lie within groups of 16 or 18 SMs, so those of more than two leave some over.
    const int cluster = config.cluster();
    units = cluster <= 2 ? compute_units : compute_units * 10 / 11 * (16 / cluster * cluster) / 16;
    if (options.blocks > 0) units = std::min<double>(units, options.blocks);
    units = std::max(std::floor(units / cluster), 1.0) * cluster;

    const double height = options.tile_m * options.cluster_m;
    const std::optional<UnevenGroups> groups =
        spec.grouped ? std::optional(UnevenGroups(batches, m, height)) : std::nullopt;
    const double matrices = groups ? groups->used : batches;
    const double own_rows = groups ? m / matrices : m;
    rows = options.cluster_m * (groups ? groups->rows : whole(m / height));
    columns = options.cluster_n * whole(n / (options.tile_n * options.cluster_n));
    tiles = matrices * rows * columns;
    steps = whole(static_cast<double>(spec.k) / options.tile_k);
    area = options.tile_m * options.tile_n;
    filled = own_rows * n / (rows * columns * area);
    const double spread = groups ? std::sqrt(3 * groups->variance) * options.cluster_m * columns : 0;
    rounds = mean_whole(tiles * config.parts() / units, spread / units);
    path_steps = rounds * whole(steps / config.parts());
    parts = config.parts();
    cut_tiles = parts > 1 ? tiles : 0;
    if (options.fix_up == GemmFixUp::last_block) cut_last_round(options.splits);

    const double row_bytes = static_cast<double>(spec.k) * element_bits(spec.a.element, spec.a_scaling) / 8e6;
    first_reads = matrices * (own_rows / reuse + n) * row_bytes;
    writes = matrices * own_rows * n * byte_size(spec.c.element) / 1e6;
    // The tiles in flight make a patch, which reads its rows and its columns once.
    const double at_once = std::min(rows * columns, units / config.parts());
    const double patch_columns =
        std::min(at_once / std::min<double>(rows, options.band * options.cluster_m), columns);
    patch_of_a = std::min(at_once / patch_columns * options.tile_m, own_rows) * row_bytes / reuse;
    const double patch = patch_of_a + std::min(patch_columns * options.tile_n, n) * row_bytes;
    further_reads = std::max(tiles / at_once * patch - first_reads, 0.0);
    rows_of_a = std::min<double>(options.tile_m, m);
    rows_of_w = std::min<double>(options.tile_n, n);
    loaded_rows = rows_of_a / options.cluster_n + rows_of_w / options.cluster_m;
    const auto outside = [](double extent, int box) { return whole(extent / box) * box - extent; };
    const double outside_a = spec.grouped ? 0 : outside(m, options.tile_m / options.cluster_n);
    const double outside_w = outside(n, options.tile_n / options.cluster_m);
    rows_outside = outside_a + outside_w;
    mean_rows_outside = outside_a / rows + outside_w / columns;
    shared_reads =
        (n * (1 - options.cluster_m / rows) + own_rows * (1 - options.cluster_n / columns)) / (own_rows + n);
  }

  // With no count of parts, Stream-K spreads the steps evenly.
  void cut_last_round(int splits) {
    cut_tiles = std::fmod(whole(tiles), units);
    if (cut_tiles == 0) return;
    parts = splits > 0 ? std::min<double>(splits, std::floor(units / cut_tiles)) : units / cut_tiles;
    path_steps += whole(steps / parts) - steps;
  }

  double reuse;
  double units;
  double rows, columns, tiles;  // The first two are of one matrix.
  double area;
  double filled;  // The share of the tiles' area that lies inside C.
  double steps, rounds, path_steps;
  double parts, cut_tiles;
  double rows_of_a, rows_of_w;  // That a block needs in a step.
  double loaded_rows;           // That it asks for itself.
  double rows_outside;          // Of A and W, in the boxes that cross their edges.
  double mean_rows_outside;
  double shared_reads;  // From 0, if each byte is wanted by one cluster, toward 1 if by many.
  double first_reads, further_reads, patch_of_a, writes;
};

double fix_up_time(const FittedCosts& fitted, const GemmConfig& config, const Division& work) {
  const double partial_sums = work.cut_tiles * work.parts * work.area * 4 / 1e6;
  if (work.cut_tiles == 0) return 0;
  switch (config.options.fix_up) {
    case GemmFixUp::cluster:
      return fitted.cluster_sum_of_a_part * work.parts + fitted.cluster_sum_of_an_element * work.area;
    case GemmFixUp::second_kernel:
      return fitted.second_launch + (config.cluster() > 1 ? fitted.second_launch_between_clusters : 0) +
             fitted.second_kernel_megabyte * partial_sums * work.filled;
    default:
      return fitted.last_block + fitted.last_block_reading_an_element * work.parts * work.area +
             fitted.last_block_megabyte * partial_sums;  // One block reads all the parts.
  }
}

constexpr double bandwidth_of_an_h100 = 3.352e12;

// Rows and the cycles of wgmma are for 128 bytes of K: one line, and four instructions.
class WarpSpecializedModel {
 public:
  WarpSpecializedModel(const FittedCosts& fitted, const ChipRates& rates, const GemmSpec& spec,
                       const GemmConfig& config, const Division& work, const Card& card)
      : fitted_(fitted),
        rates_(rates),
        spec_(spec),
        config_(config),
        options_(config.options),
        work_(work),
        compute_units_(card.compute_units),
        dram_speed_(card.memory_bandwidth > 0 ? card.memory_bandwidth / bandwidth_of_an_h100 : 1) {}

  [[nodiscard]] double time() const {
    const bool cuts_a_later_round =
        options_.fix_up == GemmFixUp::last_block && work_.rounds > 1 && work_.cut_tiles > 0;
    const double steps = work_.path_steps +
                         (cuts_a_later_round ? fitted_.slower_in_a_cut_round * work_.steps / work_.parts : 0);
    const double path =
        steps * step() +
        (work_.rounds - 1) * epilogue() * (config_.takes_turns() ? fitted_.left_by_ping_pong : 1) +
        work_.rounds * storing_unaligned();
    // What is left of a tile's width after its chunks of 64 is stored in narrower ones.
    const bool stores_rows = !config_.is_swapped() && options_.fix_up == GemmFixUp::automatic;
    const int narrow_chunks = stores_rows ? std::popcount(static_cast<unsigned>(options_.tile_n % 64)) : 0;
    return start() + soft_max(fitted_.memory_sharpness, {path + power(), memory()}) + epilogue() +
           fitted_.narrow_chunk * narrow_chunks * work_.rounds;
  }

 private:
  // What a row costs L2 beyond one that starts on a line. The pitch is taken to be K, and a copy's is
  // aligned.
  [[nodiscard]] double straddling() const {
    switch (std::gcd(spec_.k * byte_size(spec_.a.element), 128)) {
      case 16: return fitted_.rows_on_16_bytes;
      case 32: return fitted_.rows_on_32_bytes;
      case 64: return fitted_.rows_on_64_bytes;
      default: return 0;
    }
  }

  // Parts of K in blocks that no cluster holds together.
  [[nodiscard]] bool has_lone_parts() const { return config_.parts() > 1 && config_.cluster() == 1; }

  // L2 serves the whole chip, and serves best those who ask for the same rows at the same time.
  [[nodiscard]] double serving() const {
    const bool at_different_k = work_.parts > 1 && (config_.parts() > 1 || work_.rounds == 1);
    const double for_parts = has_lone_parts() ? fitted_.serving_lone_parts : fitted_.serving_at_different_k;
    return work_.loaded_rows * busy_ * fitted_.serving_a_row *
           (1 + (at_different_k ? for_parts : 0) + fitted_.serving_shared_rows * work_.shared_reads +
            straddling());
  }

  // The way from L2 to an SM gains far less from multicast than L2 does, and least in small clusters.
  [[nodiscard]] double delivering() const {
    const double rows = work_.rows_of_a / std::pow(options_.cluster_n, fitted_.gain_of_multicast) +
                        work_.rows_of_w / std::pow(options_.cluster_m, fitted_.gain_of_multicast);
    const bool is_pair = options_.cluster_m * options_.cluster_n == 2;
    const bool is_square = options_.cluster_m == 2 && options_.cluster_n == 2;
    return rows * fitted_.delivering_a_row * (is_pair ? fitted_.delivering_to_pairs : 1) *
           (is_square ? fitted_.delivering_to_squares : 1) *
           (1 + fitted_.delivering_straddling_rows * straddling()) *
           std::pow(busy_, fitted_.delivering_when_busy);
  }

  [[nodiscard]] double step() const {
    // A warpgroup that waits for each product leaves the tensor cores idle, unless another fills the gap.
    const bool is_alone = config_.consumers == 1 || config_.takes_turns();
    const double cycles =
        lines_ * std::max(product_cycles_, shared_read_cycles_) *
            ((config_.promotes || config_.threads_read_operand) && is_alone ? fitted_.promotion_when_alone
                                                                            : 1) +
        fitted_.cycles_between_steps;
    // Rows outside the matrix are slower than those inside.
    const double asking = work_.loaded_rows * fitted_.asking_for_a_row +
                          work_.rows_outside * fitted_.row_outside +
                          work_.mean_rows_outside * fitted_.mean_row_outside;
    const double latency = fitted_.load_latency + fitted_.latency_of_unshared_rows * (1 - work_.shared_reads);
    return soft_max(fitted_.step_sharpness,
                    {cycles / fitted_.cycles_per_microsecond, lines_ * asking, lines_ * serving(),
                     lines_ * delivering(), latency / (options_.stages - 1), fitted_.shortest_step});
  }

  [[nodiscard]] double epilogue() const {
    const bool stores_directly = config_.staging_buffers == 0 && config_.parts() == 1;
    const double weight = 1 + (stores_directly ? fitted_.weight_without_staging : 0) +
                          (spec_.epilogue.function ? fitted_.weight_of_a_function : 0);
    // The fit had 16-bit results, and the usual ones of i8 and tf32 are twice as wide.
    const bool is_fitted = spec_.a.element != i8 && spec_.a.element != f32;
    const double elements = work_.area * (is_fitted ? 1 : byte_size(spec_.c.element) / 2);
    // A warpgroup stores 64×64 elements at a time, and waits as long for a narrower chunk.
    const double chunks = work_.area / wgmma_columns_ / 64 * whole(wgmma_columns_ / 64) /
                          (config_.takes_turns() ? 1 : config_.consumers);
    return fitted_.epilogue_start + fitted_.storing_an_element * elements * weight +
           fitted_.storing_a_chunk * chunks;
  }

  // Threads copy such rows out, an element at a time.
  [[nodiscard]] double storing_unaligned() const {
    if (spec_.c.alignment >= 16) return 0;
    return fitted_.unaligned_element * work_.area *
           (config_.is_swapped() ? fitted_.unaligned_if_swapped : 1) *
           (config_.takes_turns() ? fitted_.unaligned_with_ping_pong : 1);
  }

  // A band of A that fits L2 partly stays there.
  [[nodiscard]] double traffic() const {
    constexpr double kept_in_l2 = 20;
    return work_.first_reads +
           work_.further_reads *
               (work_.patch_of_a < kept_in_l2 ? fitted_.weight_of_rereads_in_l2 : fitted_.weight_of_rereads) +
           fitted_.weight_of_writes * work_.writes;
  }

  [[nodiscard]] double power() const {
    // The part of a tile that lies beyond C's edges has a weight of its own.
    const double switching = work_.filled + fitted_.power_outside_c * (1 - work_.filled);
    const double of_a_cycle =
        config_.promotes ? fitted_.power_of_a_promoted_cycle : fitted_.power_of_a_product_cycle;
    const double per_line =
        switching * (product_cycles_ * of_a_cycle + shared_read_cycles_ * fitted_.power_of_a_read_cycle) +
        work_.loaded_rows * fitted_.power_of_asking_for_a_row + tile_rows_ * fitted_.power_of_receiving_a_row;
    const double weight = 1 + (config_.takes_turns() ? fitted_.power_of_ping_pong : 0) +
                          (std::fmod(wgmma_columns_, 16) > 0 ? fitted_.power_of_an_odd_width : 0);
    return work_.tiles * work_.steps * lines_ / compute_units_ * per_line * weight +
           fitted_.power_of_a_megabyte * traffic();
  }

  // DRAM gives less when several SMs want the same bytes, and when some want none.
  [[nodiscard]] double memory() const {
    const double idle_in_last_round =
        work_.rounds > 1 && work_.parts == 1 ? 1 - work_.tiles / work_.units / work_.rounds : 0;
    const double for_idle_units =
        config_.cluster() > 2 ? fitted_.dram_idle_beside_clusters : fitted_.dram_idle_units;
    const double losses = (has_lone_parts() ? fitted_.dram_shared_by_lone_parts : fitted_.dram_shared_rows) *
                              work_.shared_reads +
                          fitted_.dram_shared_w * (1 - options_.cluster_m / work_.rows) +
                          fitted_.dram_straddling_rows * straddling() +
                          fitted_.dram_last_round * idle_in_last_round +
                          (is_crowded() ? for_idle_units * (1 - busy_) : 0);
    return (traffic() * (1 + losses) + writing()) / (fitted_.megabytes_per_microsecond * dram_speed_);
  }

  // What L2 cannot hold of C goes on to DRAM at once. That is far slower where a 32-byte sector is written in
  // two parts, by two tiles.
  [[nodiscard]] double writing() const {
    constexpr std::int64_t sector = 32;
    // Tiles start at multiples of this many elements.
    const std::int64_t apart =
        spec_.c.contiguous_axis == 1
            ? std::gcd<std::int64_t>(options_.tile_m, spec_.m)
            : std::gcd<std::int64_t>(options_.tile_n, spec_.n) / (spec_.epilogue.gated ? 2 : 1);
    const double shared_edges =
        1 - static_cast<double>(std::gcd(apart * byte_size(spec_.c.element), sector)) / sector;
    const double past_l2 = work_.writes * work_.writes / (work_.writes + fitted_.writes_kept_in_l2);
    return past_l2 * (fitted_.weight_of_writes_past_l2 + fitted_.weight_of_shared_sectors * shared_edges);
  }

  // While half the SMs are free, the next launch starts on those, and spreads its blocks evenly.
  [[nodiscard]] bool is_crowded() const {
    return options_.fix_up == GemmFixUp::second_kernel || 2 * work_.tiles * work_.parts > work_.units;
  }

  [[nodiscard]] double start() const {
    const int peers = config_.cluster() - 1;
    return fitted_.launch + (is_crowded() ? fitted_.crowded_launch : 0) +
           fitted_.starting_a_stage * options_.stages + fitted_.row_of_the_first_step * lines_ * tile_rows_ +
           (config_.takes_turns() ? fitted_.starting_ping_pong : 0) +
           (peers > 0 ? fitted_.cluster_start + fitted_.further_block_of_a_cluster * (peers - 1) : 0);
  }

  const FittedCosts& fitted_;
  const ChipRates& rates_;
  const GemmSpec& spec_;
  const GemmConfig& config_;
  const GemmOptions& options_;
  const Division& work_;
  int compute_units_;
  double dram_speed_;                                                    // Relative to an H100's.
  double lines_ = options_.tile_k * byte_size(spec_.a.element) / 128.0;  // In a step.
  double tile_rows_ = options_.tile_m + options_.tile_n;
  double wgmma_columns_ = config_.is_swapped() ? options_.tile_m : options_.tile_n / config_.halves;
  double product_cycles_ =
      work_.area * 64 / rates_.products_per_cycle;  // A line holds 64 elements of 16 bits.
  double shared_read_cycles_ = work_.area / wgmma_columns_ / 16 * (16 + wgmma_columns_ / 4);
  double busy_ = std::min(work_.tiles * work_.parts, work_.units) / compute_units_;
};

// Counts what the timing model would find in a trace of the pipelined kernel, and lets that model supply the
// clock, the latency of memory and the bandwidths. Cycles are those of one compute unit.
class PipelinedModel {
 public:
  PipelinedModel(const Target& target, const GemmSpec& spec, const GemmConfig& config, const Division& work,
                 int compute_units)
      : chip_(target), spec_(spec), config_(config), options_(config.options), work_(work) {
    chip_.compute_units = compute_units;
  }

  [[nodiscard]] double time() const {
    const double blocks = work_.tiles + work_.cut_tiles * (work_.parts - 1);
    const double steps = work_.tiles * work_.steps / blocks;
    const double own_part = work_.area * work_.filled;
    LaunchDemand demand{.blocks = blocks,
                        .rounds = work_.rounds,
                        .resident = static_cast<int>(resident_),
                        .matrix_cycles = 4 * product_cycles_ * steps,
                        .vector_cycles = 4 * vector_cycles_ * steps,
                        .lds_cycles = shared_cycles_ * steps,
                        .l2_bytes = missed_lines() * line * steps,
                        .memory_bytes = work_.first_reads * 1e6 / blocks,
                        .stored_bytes = own_part * (work_.parts > 1 ? 4 : byte_size(spec_.c.element))};
    demand.fabric_bytes = std::max(unshared_rows() * row_bytes_ * steps, demand.memory_bytes);
    for (const int latency : {300, 700, 1200, 2400})
      demand.cycles_by_latency[latency] = work_.path_steps / work_.rounds * step(latency) + ends(latency);
    const ChipEstimate estimate = estimate_chip(chip_, demand);
    const bool has_second_launch = options_.fix_up == GemmFixUp::second_kernel;
    return 1e6 * (estimate.seconds + (has_second_launch ? second_launch_seconds() : 0));
  }

 private:
  static constexpr double line = 128;
  static constexpr double l1_lines = 256;

  // The waves of each of a unit's four SIMDs share its registers. A thread needs its accumulator, a step's
  // fragments, and some more.
  [[nodiscard]] double resident_blocks() const {
    const double per_lane = chip_.registers_per_unit / (4.0 * chip_.wave_size);
    const double registers =
        (work_.area * (config_.promotes ? 2 : 1) + fragment_bytes_ / 4) / config_.threads + 40;
    return std::max(std::floor(std::min({per_lane / registers / (waves_ / 4), work_.rounds,
                                         chip_.shared_bytes / static_cast<double>(config_.shared_bytes)})),
                    1.0);
  }

  // A line that is used over several steps stays in L1 only while the resident blocks' rows fit there.
  [[nodiscard]] double missed_lines() const {
    const double rows = work_.rows_of_a + work_.rows_of_w;
    const bool has_scale_lines = (is_mx(spec_.a_scaling) && !config_.by_quadrants);
    const bool lines_stay = rows * resident_ * (has_scale_lines ? 2 : 1) <= l1_lines;
    const auto lines_of = [&](double count, bool is_along_k) {
      return count * (is_along_k && !lines_stay ? whole(row_bytes_ / line) : row_bytes_ / line);
    };
    return lines_of(work_.rows_of_a, spec_.a.contiguous_axis == 2) +
           lines_of(work_.rows_of_w, spec_.b.contiguous_axis == 1) +
           (has_scale_lines && !lines_stay ? rows : 0);
  }

  // The tiles that one chiplet has in flight make a patch, whose rows and columns its L2 loads once.
  [[nodiscard]] double unshared_rows() const {
    const double in_flight = std::min(work_.tiles, work_.units * resident_) / chip_.chiplets;
    const double tiles = std::clamp(in_flight, 1.0, work_.rows * work_.columns);
    const double columns =
        std::clamp(tiles / std::min<double>(work_.rows, options_.band), 1.0, work_.columns);
    return work_.rows_of_a / work_.reuse / columns + work_.rows_of_w * columns / tiles;
  }

  [[nodiscard]] double step(double latency) const {
    const double loading = missed_lines() * std::max(latency / l1_lines, 2.0);
    if (config_.by_quadrants) {
      // Unless they come in whole vectors, each step waits for some of the MX scales.
      const bool copies_scales = is_mx(spec_.a_scaling) && spec_.k % (16 * mx_block) != 0;
      return soft_max(16, {product_cycles_, shared_cycles_, loading}) + (copies_scales ? 2 * latency : 0);
    }
    // A wave reads, multiplies and meets the others in turn. Further waves on its SIMD fill the gaps.
    constexpr double between_steps = 200;
    const double multiplying = product_cycles_ + vector_cycles_;
    const double overlap = resident_ * (config_.staggered ? 2 : 1);
    const double alone = multiplying + shared_cycles_ + between_steps;
    // What comes through registers is waited for in the same step.
    const bool copies = chip_.can_copy_async(16) && !is_mx(spec_.a_scaling) && !config_.promotes;
    const double waiting = copies ? latency / (options_.stages - 1) : latency + between_steps;
    return soft_max(6, {multiplying, shared_cycles_, alone / overlap, loading, waiting / resident_});
  }

  // The first loads, and the stores. The last block of a split tile reads the other splits one by one.
  [[nodiscard]] double ends(double latency) const {
    constexpr double setting_up = 1500;
    const double storing = work_.area / 16;
    const bool meets = options_.fix_up == GemmFixUp::last_block && work_.cut_tiles > 0;
    const double meeting =
        3 * latency + storing + work_.parts * (latency + work_.area / 32 * latency / l1_lines);
    return (setting_up + 2 * latency) / resident_ + storing + (meets ? meeting / work_.rounds : 0);
  }

  [[nodiscard]] double second_launch_seconds() const {
    constexpr double elements = 512;  // Of one block.
    constexpr int resident = 8;
    const double blocks = whole(work_.tiles * work_.area * work_.filled / elements);
    const double bytes = 4 * elements * work_.parts;
    const double rounds = whole(blocks / chip_.compute_units);
    const double at_once = std::min<double>(rounds, resident);
    return estimate_chip(chip_, {.blocks = blocks,
                                 .rounds = rounds,
                                 .resident = static_cast<int>(at_once),
                                 .cycles_by_latency = {{0, 1000 / at_once}, {1000, 3000 / at_once}},
                                 .l2_bytes = bytes,
                                 .fabric_bytes = bytes,
                                 .memory_bytes = bytes,
                                 .stored_bytes = elements * byte_size(spec_.c.element)})
        .seconds;
  }

  Target chip_;
  const GemmSpec& spec_;
  const GemmConfig& config_;
  const GemmOptions& options_;
  const Division& work_;
  double row_bytes_ = options_.tile_k * element_bits(spec_.a.element, spec_.a_scaling) / 8.0;  // In a step.
  double step_bytes_ = (options_.tile_m + options_.tile_n) * row_bytes_;
  double waves_ = config_.threads / static_cast<double>(chip_.wave_size);
  double fragment_bytes_ = step_bytes_ * std::sqrt(waves_);
  double product_cycles_ = work_.area * row_bytes_ / 2 / chip_.rates.products_per_cycle;
  double vector_cycles_ = config_.promotes ? work_.area / chip_.wave_size : 0;
  double shared_cycles_ = (step_bytes_ + fragment_bytes_) / chip_.rates.shared_bytes_per_cycle;
  double resident_ = resident_blocks();
};

// The multistage kernel, from the chip's rates. Cycles are those of one compute unit, which runs its resident
// blocks side by side.
double multistage_time(const Target& target, const GemmSpec& spec, const GemmConfig& config,
                       const Division& work) {
  const GemmOptions& options = config.options;
  const ChipRates& rates = target.rates;
  const double row_bytes = options.tile_k * byte_size(spec.a.element);
  const double warps = config.threads / 32.0;
  // The warps' parts are as square as the tile allows, and at least 16 rows high.
  const double warp_rows =
      std::clamp(std::sqrt(work.area / warps), 16.0, static_cast<double>(options.tile_m));
  const double fragment_rows = warp_rows + work.area / warps / warp_rows;
  const double registers = work.area * (config.promotes ? 2 : 1) / config.threads + fragment_rows / 2 + 48;
  const double resident =
      std::max(std::floor(std::min({work.rounds,
                                    target.registers_per_unit / (std::min(registers, 256.0) * config.threads),
                                    (target.shared_bytes + 1024.0) / (config.shared_bytes + 1024)})),
               1.0);

  constexpr double l2_bytes_per_cycle = 40;
  constexpr double latency = 900;
  constexpr double between_steps = 30;
  const double products =
      work.area * row_bytes / 2 / rates.products_per_cycle + (config.promotes ? work.area / 128 : 0);
  const double shared =
      (fragment_rows * warps + options.tile_m + options.tile_n) * row_bytes / rates.shared_bytes_per_cycle;
  const double loading = (work.rows_of_a + work.rows_of_w) * row_bytes / l2_bytes_per_cycle;
  // With one warp on each scheduler, nothing fills the gaps between a warp's instructions.
  const double alone = warps * resident < 8 ? 1.25 : 1;
  const double step =
      soft_max(3, {products * alone, shared * alone, loading, latency / (options.stages - 1) / resident}) +
      between_steps / resident;
  // Beside the largest accumulator, the addresses of a long step's copies spill.
  const double spilling = registers > 224 && row_bytes > 64 ? 1.15 : 1;
  const double ends = (2 * latency + work.area / 8) / resident + work.area / 32;
  const double path = (work.path_steps * step * spilling + work.rounds * ends) / rates.megahertz;
  const double memory =
      (work.first_reads + work.further_reads / 4 + work.writes) / rates.terabytes_per_second;
  constexpr double launch = 3;
  return launch + soft_max(4, {path, memory});
}

// A rough count of the cycles in f32 or f64, which is enough to rank the tiles.
double wide_time(const GemmSpec& spec, const GemmConfig& config, const Division& work) {
  const GemmOptions& options = config.options;
  constexpr double cycles_per_microsecond = 1700;
  constexpr double products_per_cycle = 128;
  constexpr double cycles_per_row = 0.5;  // For each K: to load it, and for its threads to read it.
  constexpr double launch = 3;
  const double step = options.tile_k * byte_size(spec.accumulator()) / 4.0 *
                      (work.area / products_per_cycle + (options.tile_m + options.tile_n) * cycles_per_row);
  if (uses_general_kernel(spec))
    return launch + (work.path_steps + work.rounds) * step / cycles_per_microsecond;
  constexpr double cycles_between_steps = 150;
  constexpr double cycles_per_stored_element = 0.25;
  return launch + (work.path_steps * (step + cycles_between_steps) +
                   work.rounds * work.area * cycles_per_stored_element) /
                      cycles_per_microsecond;
}

}  // namespace

double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted, double reuse) {
  const Division work(spec, config, card.compute_units, reuse);
  if (is_wide(spec)) return (wide_time(spec, config, work) + fix_up_time(fitted, config, work)) * 1e-6;
  if (is_multistage(target, spec))
    return (multistage_time(target, spec, config, work) + fix_up_time(fitted, config, work)) * 1e-6;
  if (!is_warp_specialized(target, spec))
    return PipelinedModel(target, spec, config, work, card.compute_units).time() * 1e-6;
  const double multiplying = WarpSpecializedModel(fitted, target.rates, spec, config, work, card).time();
  return (multiplying + fix_up_time(fitted, config, work)) * 1e-6;
}

double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, double reuse) {
  return estimate_seconds(target, card, spec, config, FittedCosts(), reuse);
}

}  // namespace wavesmith::kernels
