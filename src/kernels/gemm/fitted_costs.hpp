#pragma once

#include "kernels/gemm/config.hpp"

namespace wavesmith::kernels {

// The cost model's constants for Hopper, in microseconds and megabytes. bench/gemm_fit fits them together
// and rewrites the numbers here, so they serve to rank, and none is a measurement alone. It needs each to be
// a positive double, on a line of its own.
struct FittedCosts {
  // The time of a step. Rows are those of one 128-byte line.
  double cycles_per_microsecond = 2150;
  double cycles_between_steps = 1.5;
  double promotion_when_alone = 1.65;
  double load_latency = 0.7126;
  double latency_of_unshared_rows = 0.1455;
  double shortest_step = 0.09597;
  double asking_for_a_row = 0.0004394;
  double row_outside = 0.0006276;
  double mean_row_outside = 0.005314;
  double step_sharpness = 6.326;

  // L2, and the paths from it. Rows whose pitch is a multiple of only so many bytes weigh this much more.
  double rows_on_64_bytes = 0.9781;
  double rows_on_32_bytes = 1.577;
  double rows_on_16_bytes = 3.837;
  double serving_a_row = 0.0003232;
  double serving_at_different_k = 2.305;
  double serving_lone_parts = 0.4558;
  double serving_shared_rows = 0.6555;
  double delivering_a_row = 0.0006559;
  double delivering_to_pairs = 1.383;
  double delivering_to_squares = 1.104;
  double delivering_straddling_rows = 0.1518;
  double delivering_when_busy = 0.05375;
  double gain_of_multicast = 0.2337;

  // The epilogue. The weights add to 1.
  double epilogue_start = 0.01045;
  double storing_an_element = 3.515e-05;
  double storing_a_chunk = 0.05212;
  double weight_without_staging = 3.357;
  double weight_of_a_function = 0.2371;
  double narrow_chunk = 0.01845;
  double left_by_ping_pong = 0.4551;
  double unaligned_element = 5.325e-05;
  double unaligned_if_swapped = 3.094;
  double unaligned_with_ping_pong = 1.14;

  // Power, as the time that it costs.
  double power_of_a_product_cycle = 7.795e-05;
  double power_of_a_promoted_cycle = 0.0001438;
  double power_of_a_read_cycle = 7.973e-05;
  double power_of_asking_for_a_row = 5.515e-05;
  double power_of_receiving_a_row = 1.258e-05;
  double power_of_a_megabyte = 0.004442;
  double power_outside_c = 1.064;
  double power_of_ping_pong = 0.01667;
  double power_of_an_odd_width = 0.04044;

  // DRAM. The speed is an H100's, and is scaled by the card's peak.
  double megabytes_per_microsecond = 2.955;
  double weight_of_rereads = 2.048;
  double weight_of_rereads_in_l2 = 0.1384;
  double weight_of_writes = 0.07409;
  double writes_kept_in_l2 = 16.34;
  double weight_of_writes_past_l2 = 1.279;
  double weight_of_shared_sectors = 0.7597;
  double dram_shared_rows = 0.4255;
  double dram_shared_by_lone_parts = 0.0395;
  double dram_shared_w = 0.02597;
  double dram_straddling_rows = 0.04303;
  double dram_last_round = 0.176;
  double dram_idle_units = 0.1224;
  double dram_idle_beside_clusters = 0.08092;
  double memory_sharpness = 4.54;

  // Starting, and the fix-ups.
  double launch = 1.712;
  double crowded_launch = 0.05928;
  double starting_a_stage = 0.03108;
  double row_of_the_first_step = 0.002328;
  double starting_ping_pong = 0.103;
  double cluster_start = 0.2073;
  double further_block_of_a_cluster = 0.03404;
  double cluster_sum_of_a_part = 0.02308;
  double cluster_sum_of_an_element = 0.0001184;
  double second_launch = 0.6851;
  double second_launch_between_clusters = 0.2113;
  double second_kernel_megabyte = 0.3983;
  double last_block = 1.414;
  double slower_in_a_cut_round = 0.05207;
  double last_block_reading_an_element = 5.228e-05;
  double last_block_megabyte = 0.1182;
};

// With other constants than these.
double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted, double reuse = 1);

}  // namespace wavesmith::kernels
