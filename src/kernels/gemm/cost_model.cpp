// How long a GEMM configuration takes. Three things bound it, and the estimate is a soft maximum of them:
//
//   the path    the steps and epilogues of the busiest compute unit, so whole rounds of tiles count;
//   the power   an H100 under load lowers its clock, so every product and every byte moved costs time;
//   the memory  what has to come from DRAM, given which tiles are in flight together.
//
// Times are in microseconds and traffic is in megabytes. Hopper's constants were fitted. AMD's come from
// data sheets, and it borrows Hopper's fix-ups.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/gemm/fitted_costs.hpp"

namespace wavesmith::kernels {
namespace {

double soft_max(double exponent, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, exponent);
  return std::pow(sum, 1 / exponent);
}

double whole(double count) { return std::ceil(count - 1e-9); }

// How a configuration divides a problem among the compute units.
struct Division {
  Division(const GemmSpec& spec, const GemmConfig& config, int compute_units) {
    const GemmOptions& options = config.options;
    const auto m = static_cast<double>(std::max<std::int64_t>(spec.m, 1));
    const auto n = static_cast<double>(std::max<std::int64_t>(spec.n, 1));
    const auto batches = static_cast<double>(std::max<std::int64_t>(spec.batches, 1));
    // Clusters lie within groups of 16 or 18 SMs, so those of more than two leave some over.
    const int cluster = config.cluster();
    units = cluster <= 2 ? compute_units : compute_units * 10 / 11 * (16 / cluster * cluster) / 16;
    if (options.blocks > 0) units = std::min<double>(units, options.blocks);
    units = std::max(std::floor(units / cluster), 1.0) * cluster;

    // Groups are taken to be uneven, with sizes that are distributed exponentially.
    const double height = options.tile_m * options.cluster_m;
    const double matrices = spec.grouped ? std::min(batches, m) : batches;
    const double own_rows = spec.grouped ? m / matrices : m;
    rows = options.cluster_m * (spec.grouped ? 1 / -std::expm1(-height / own_rows) : whole(m / height));
    columns = options.cluster_n * whole(n / (options.tile_n * options.cluster_n));
    tiles = matrices * rows * columns;
    steps = whole(static_cast<double>(spec.k) / options.tile_k);
    area = options.tile_m * options.tile_n;
    filled = own_rows * n / (rows * columns * area);
    rounds = whole(tiles * config.parts() / units);
    path_steps = rounds * whole(steps / config.parts());
    parts = config.parts();
    cut_tiles = parts > 1 ? tiles : 0;
    if (options.fix_up == GemmFixUp::last_block) cut_last_round(options.splits);

    const double row_bytes = static_cast<double>(spec.k) * element_bits(spec.a.element, spec.a_scaling) / 8e6;
    first_reads = matrices * (own_rows + n) * row_bytes;
    writes = matrices * own_rows * n * byte_size(spec.c.element) / 1e6;
    // The tiles in flight make a patch, which reads its rows and its columns once.
    const double at_once = std::min(rows * columns, units / config.parts());
    const double patch_columns =
        std::min(at_once / std::min<double>(rows, options.band * options.cluster_m), columns);
    patch_of_a = std::min(at_once / patch_columns * options.tile_m, own_rows) * row_bytes;
    const double patch = patch_of_a + std::min(patch_columns * options.tile_n, n) * row_bytes;
    further_reads = std::max(tiles / at_once * patch - first_reads, 0.0);
    loaded_rows = std::min<double>(options.tile_m, m) / options.cluster_n +
                  std::min<double>(options.tile_n, n) / options.cluster_m;
    const auto outside = [](double extent, int box) { return whole(extent / box) * box - extent; };
    rows_outside = (spec.grouped ? 0 : outside(m, options.tile_m / options.cluster_n)) +
                   outside(n, options.tile_n / options.cluster_m);
    shared_reads =
        (n * (1 - options.cluster_m / rows) + own_rows * (1 - options.cluster_n / columns)) / (own_rows + n);
    has_idle_blocks =
        whole(n / options.tile_n) < columns || (!spec.grouped && whole(m / options.tile_m) < rows);
  }

  // With no count of parts, Stream-K spreads the steps evenly.
  void cut_last_round(int splits) {
    cut_tiles = std::fmod(whole(tiles), units);
    if (cut_tiles == 0) return;
    parts = splits > 0 ? std::min<double>(splits, std::floor(units / cut_tiles)) : units / cut_tiles;
    path_steps += whole(steps / parts) - steps;
  }

  double units;
  double rows, columns, tiles;  // The first two are of one matrix.
  double area;
  double filled;  // The share of the tiles' area that lies inside C.
  double steps, rounds, path_steps;
  double parts, cut_tiles;
  double loaded_rows;    // That one block asks for in a step.
  double rows_outside;   // Of A and W, in the last boxes.
  double shared_reads;   // From 0, if each byte is wanted by one cluster, toward 1 if by many.
  bool has_idle_blocks;  // Whether the last clusters reach a whole tile past the edge.
  double first_reads, further_reads, patch_of_a, writes;
};

double fix_up_time(const FittedCosts& fitted, const GemmConfig& config, const Division& work) {
  const double partial_sums = work.cut_tiles * work.parts * work.area * 4 / 1e6;
  if (work.cut_tiles == 0) return 0;
  switch (config.options.fix_up) {
    case GemmFixUp::cluster: return fitted.cluster_sum + fitted.cluster_sum_of_an_element * work.area;
    case GemmFixUp::second_kernel: return fitted.second_launch + fitted.second_kernel_megabyte * partial_sums;
    default:
      return fitted.last_block + fitted.last_block_reading_an_element * work.parts * work.area +
             fitted.last_block_megabyte * partial_sums;  // One block reads all the parts.
  }
}

double hopper_time(const FittedCosts& fitted, const GemmSpec& spec, const GemmConfig& config,
                   const Division& work, int compute_units) {
  const GemmOptions& options = config.options;
  // All that follows is for each 128 bytes of K, which is one line of a row and four wgmmas.
  const double lines = options.tile_k * byte_size(spec.a.element) / 128.0;
  const double tile_rows = options.tile_m + options.tile_n;
  const double wgmma_columns = config.is_swapped() ? options.tile_m : options.tile_n / config.halves;
  const double product_cycles = work.area / 32;
  const double shared_read_cycles = work.area / wgmma_columns / 16 * (16 + wgmma_columns / 4);
  const bool is_alone = config.consumers == 1 || config.takes_turns();
  // TMA takes a row that straddles two lines as two. The pitch is taken to be K, and a copy's is aligned.
  const std::int64_t pitch = spec.k * byte_size(spec.a.element);
  const bool straddles = pitch % 128 != 0 && pitch % 16 == 0;

  // A warpgroup that waits for each product leaves the tensor cores idle, unless another fills the gap.
  const double cycles = lines * std::max(product_cycles, shared_read_cycles) *
                            (config.promotes && is_alone ? fitted.promotion_when_alone : 1) +
                        fitted.cycles_between_steps + (is_alone ? fitted.further_cycles_when_alone : 0);
  const double waiting = fitted.load_latency / (options.stages - 1);
  // Rows outside the matrix are slower than those inside.
  const double asking =
      work.loaded_rows * (straddles ? fitted.asking_for_a_straddling_row : fitted.asking_for_a_row);
  const double copying =
      lines *
      std::max(asking + work.rows_outside * (straddles ? fitted.straddling_row_outside : fitted.row_outside),
               tile_rows * fitted.receiving_a_row);
  // L2 serves the whole chip, and serves best those who ask for the same rows at the same time.
  const double busy = std::min(work.tiles * work.parts, work.units) / compute_units;
  const bool at_different_k = work.parts > 1 && (config.parts() > 1 || work.rounds == 1);
  const double serving = lines * work.loaded_rows * busy * fitted.serving_a_row *
                         (1 + (at_different_k ? fitted.serving_at_different_k : 0) +
                          fitted.serving_shared_rows * work.shared_reads +
                          (!straddles        ? 0
                           : pitch % 64 == 0 ? fitted.serving_rows_on_64_bytes
                           : pitch % 32 == 0 ? fitted.serving_rows_on_32_bytes
                                             : fitted.serving_rows_on_16_bytes));
  const double step =
      soft_max(fitted.step_sharpness, {cycles / fitted.cycles_per_microsecond, copying, serving, waiting}) +
      (work.has_idle_blocks ? fitted.idle_blocks * lines * asking / work.rounds : 0);

  const bool stores_directly = config.staging_buffers == 0 && config.parts() == 1;
  const double epilogue_weight = 1 + (stores_directly ? fitted.weight_without_staging : 0) +
                                 (spec.c.alignment < 16 ? fitted.weight_if_unaligned : 0) +
                                 (spec.epilogue.function ? fitted.weight_of_a_function : 0);
  const double epilogue = fitted.epilogue_start + fitted.storing_an_element * work.area * epilogue_weight;
  // What is left of a tile's width after its chunks of 64 is stored in narrower ones.
  const bool stores_rows = !config.is_swapped() && options.fix_up == GemmFixUp::automatic;
  const int narrow_chunks = stores_rows ? std::popcount(static_cast<unsigned>(options.tile_n % 64)) : 0;
  const double path = work.path_steps * step +
                      (work.rounds - 1) * epilogue * (config.takes_turns() ? fitted.left_by_ping_pong : 1);

  // A band of A that fits L2 partly stays there.
  constexpr double kept_in_l2 = 20;
  const double traffic = work.first_reads +
                         work.further_reads * (work.patch_of_a < kept_in_l2 ? fitted.weight_of_rereads_in_l2
                                                                            : fitted.weight_of_rereads) +
                         fitted.weight_of_writes * work.writes;
  // Products of the zeros beyond C's edges take less power.
  const double switching = work.filled + fitted.power_on_zeros * (1 - work.filled);
  const double per_line = switching * (product_cycles * (config.promotes ? fitted.power_of_a_promoted_cycle
                                                                         : fitted.power_of_a_product_cycle) +
                                       shared_read_cycles * fitted.power_of_a_read_cycle) +
                          work.loaded_rows * fitted.power_of_asking_for_a_row +
                          tile_rows * fitted.power_of_receiving_a_row;
  const double power =
      work.tiles * work.steps * lines / compute_units * per_line + fitted.power_of_a_megabyte * traffic;

  // While half the SMs are free, the next launch starts on those, and spreads its blocks evenly.
  const bool is_crowded = 2 * busy > 1;
  // DRAM gives less when several SMs want the same bytes, wait for each other, or want none.
  const double in_step = options.cluster_m * options.cluster_n > 1 ? fitted.dram_in_step : 0;
  const double memory = traffic / fitted.megabytes_per_microsecond *
                        (1 + fitted.dram_shared_rows * work.shared_reads + in_step) *
                        (1 + (is_crowded ? fitted.dram_idle_units * (1 - busy) : 0));

  const double start = fitted.launch + (is_crowded ? fitted.crowded_launch : 0) +
                       (config.cluster() > 1 ? fitted.cluster_start +
                                                   fitted.further_block_of_a_cluster * (config.cluster() - 2)
                                             : 0);
  return start +
         soft_max(fitted.memory_sharpness, {soft_max(fitted.power_sharpness, {path, power}), memory}) +
         epilogue + fitted.narrow_chunk * narrow_chunks;
}

struct AmdRates {
  double cycles_per_microsecond;
  double products_per_cycle;  // Of one compute unit, on 16-bit elements.
  double lds_bytes_per_cycle;
  double megabytes_per_microsecond;
};

double amd_time(const Target& target, const GemmSpec& spec, const GemmConfig& config, const Division& work) {
  const GemmOptions& options = config.options;
  const AmdRates rates =
      target.chip == Chip::gfx950 ? AmdRates{2400, 2048, 256, 6.4} : AmdRates{2100, 1024, 128, 4.2};
  const double element_bytes = element_bits(spec.a.element, spec.a_scaling) / 8.0;
  const double step_bytes = (options.tile_m + options.tile_n) * options.tile_k * element_bytes;
  const double waves = config.threads / static_cast<double>(target.wave_size);
  // A SIMD has 512 registers a lane for all its waves. A thread needs its sums, a step's fragments, and some
  // more.
  const double fragment_bytes = step_bytes * std::sqrt(waves);
  const double registers = (work.area * (config.promotes ? 2 : 1) + fragment_bytes / 4) / config.threads + 40;
  const double occupancy =
      std::max(std::floor(std::min({512 / registers / (waves / 4), work.rounds,
                                    target.shared_bytes / static_cast<double>(config.shared_bytes)})),
               1.0);

  constexpr double l2_bytes_per_cycle = 32;
  constexpr double load_latency = 0.8;
  constexpr double barrier_cycles = 64;
  const double product_cycles = work.area * options.tile_k * element_bytes / 2 / rates.products_per_cycle;
  const double lds_cycles = (step_bytes + fragment_bytes) / rates.lds_bytes_per_cycle;
  // One wave on a SIMD reads and multiplies in turn; two overlap.
  const double cycles = occupancy * waves > 4
                            ? std::max(product_cycles, lds_cycles) + barrier_cycles / occupancy
                            : product_cycles + lds_cycles + barrier_cycles;
  const double step = soft_max(4, {cycles / rates.cycles_per_microsecond,
                                   step_bytes / l2_bytes_per_cycle / rates.cycles_per_microsecond,
                                   load_latency / (options.stages - 1) / occupancy});
  const double epilogue = load_latency / occupancy + work.area * byte_size(spec.c.element) /
                                                         l2_bytes_per_cycle / rates.cycles_per_microsecond;
  const double traffic = work.first_reads + work.writes + work.further_reads / 2;
  constexpr double launch = 3;
  return launch + soft_max(4, {work.path_steps * step + work.rounds * epilogue,
                               traffic / rates.megabytes_per_microsecond});
}

}  // namespace

double estimate_seconds(const Target& target, int compute_units, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted) {
  const Division work(spec, config, compute_units);
  const double multiplying = target.is_amd() ? amd_time(target, spec, config, work)
                                             : hopper_time(fitted, spec, config, work, compute_units);
  return (multiplying + fix_up_time(fitted, config, work)) * 1e-6;
}

double estimate_seconds(const Target& target, int compute_units, const GemmSpec& spec,
                        const GemmConfig& config) {
  return estimate_seconds(target, compute_units, spec, config, FittedCosts());
}

}  // namespace wavesmith::kernels
