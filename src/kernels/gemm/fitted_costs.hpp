#pragma once

#include "kernels/gemm/config.hpp"

namespace wavesmith::kernels {

// The cost model's constants for an H100, in microseconds and megabytes. bench/gemm_fit fits them together
// and rewrites the numbers here, so they serve to rank, and none is a measurement alone. It needs each to be
// a positive double, on a line of its own.
struct FittedCosts {
  // The time of a step. Rows are those of one 128-byte line.
  double cycles_per_microsecond = 2150;
  double cycles_between_steps = 1.747;
  double promotion_when_alone = 1.684;
  double load_latency = 0.6713;
  double latency_of_unshared_rows = 0.3427;
  double shortest_step = 0.09862;
  double asking_for_a_row = 0.0008372;
  double row_outside = 0.0005007;
  double mean_row_outside = 0.003043;
  double step_sharpness = 8.44;

  // L2, and the paths from it. Rows whose pitch is a multiple of only so many bytes weigh this much more.
  double rows_on_64_bytes = 0.6136;
  double rows_on_32_bytes = 1.192;
  double rows_on_16_bytes = 2.408;
  double serving_a_row = 0.0004838;
  double serving_at_different_k = 1.132;
  double serving_lone_parts = 0.7703;
  double serving_shared_rows = 1.009;
  double delivering_a_row = 0.0007974;
  double delivering_to_pairs = 1.329;
  double delivering_to_squares = 1.126;
  double delivering_straddling_rows = 0.1626;
  double delivering_when_busy = 0.155;
  double gain_of_multicast = 0.1717;

  // The epilogue. The weights add to 1.
  double epilogue_start = 0.01036;
  double storing_an_element = 6.622e-05;
  double weight_without_staging = 2.93;
  double weight_of_a_function = 0.2545;
  double narrow_chunk = 0.04539;
  double left_by_ping_pong = 0.3553;
  double unaligned_element = 5.325e-05;
  double unaligned_if_swapped = 3.094;
  double unaligned_with_ping_pong = 1.14;

  // Power, as the time that it costs.
  double power_of_a_product_cycle = 8.482e-05;
  double power_of_a_promoted_cycle = 0.000134;
  double power_of_a_read_cycle = 8.258e-05;
  double power_of_asking_for_a_row = 6.082e-05;
  double power_of_receiving_a_row = 1.956e-05;
  double power_of_a_megabyte = 0.006067;
  double power_outside_c = 1.924;
  double power_of_ping_pong = 0.03702;
  double power_of_an_odd_width = 0.0337;

  // DRAM.
  double megabytes_per_microsecond = 3.005;
  double weight_of_rereads = 1.725;
  double weight_of_rereads_in_l2 = 0.1275;
  double weight_of_writes = 0.199;
  double writes_kept_in_l2 = 28.57;
  double weight_of_writes_past_l2 = 1.035;
  double weight_of_shared_sectors = 1.747;
  double dram_shared_rows = 0.341;
  double dram_shared_by_lone_parts = 0.04322;
  double dram_shared_w = 0.02663;
  double dram_straddling_rows = 0.04686;
  double dram_last_round = 0.1358;
  double dram_idle_units = 0.183;
  double dram_idle_beside_clusters = 0.1177;
  double memory_sharpness = 5.102;

  // Starting, and the fix-ups.
  double launch = 1.057;
  double crowded_launch = 0.3105;
  double starting_a_stage = 0.02339;
  double row_of_the_first_step = 0.001409;
  double starting_ping_pong = 0.09497;
  double cluster_start = 0.1581;
  double further_block_of_a_cluster = 0.032;
  double cluster_sum_of_a_part = 0.03043;
  double cluster_sum_of_an_element = 0.0001501;
  double second_launch = 0.3422;
  double second_launch_between_clusters = 0.3084;
  double second_kernel_megabyte = 0.4959;
  double last_block = 1.151;
  double slower_in_a_cut_round = 0.06995;
  double last_block_reading_an_element = 5.056e-05;
  double last_block_megabyte = 0.1707;
};

// With other constants than these.
double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted);

}  // namespace wavesmith::kernels
