#pragma once

#include "kernels/gemm/config.hpp"

namespace wavesmith::kernels {

// The cost model's constants for an H100, in microseconds and megabytes. bench/gemm_fit fits them together
// and rewrites the numbers here, so they serve to rank, and none is a measurement alone. It needs each to be
// a positive double, on a line of its own.
struct FittedCosts {
  // The time of a step. Rows are those of one 128-byte line.
  double cycles_per_microsecond = 2175;
  double cycles_between_steps = 1.708;
  double promotion_when_alone = 1.684;
  double load_latency = 0.6601;
  double latency_of_unshared_rows = 0.2247;
  double shortest_step = 0.09925;
  double asking_for_a_row = 0.0004375;
  double row_outside = 0.000359;
  double mean_row_outside = 0.005352;
  double step_sharpness = 7.681;

  // L2, and the paths from it. Rows whose pitch is a multiple of only so many bytes weigh this much more.
  double rows_on_64_bytes = 0.6136;
  double rows_on_32_bytes = 1.192;
  double rows_on_16_bytes = 2.408;
  double serving_a_row = 0.0003578;
  double serving_at_different_k = 2.136;
  double serving_lone_parts = 0.6256;
  double serving_shared_rows = 0.7429;
  double delivering_a_row = 0.0007051;
  double delivering_to_pairs = 1.319;
  double delivering_to_squares = 1.111;
  double delivering_straddling_rows = 0.1626;
  double delivering_when_busy = 0.1036;
  double gain_of_multicast = 0.1984;

  // The epilogue. The weights add to 1.
  double epilogue_start = 0.0103;
  double storing_an_element = 4.442e-05;
  double weight_without_staging = 2.822;
  double weight_of_a_function = 0.2545;
  double narrow_chunk = 0.02608;
  double left_by_ping_pong = 0.4135;
  double unaligned_element = 5.325e-05;
  double unaligned_if_swapped = 3.094;
  double unaligned_with_ping_pong = 1.14;

  // Power, as the time that it costs.
  double power_of_a_product_cycle = 7.186e-05;
  double power_of_a_promoted_cycle = 0.000134;
  double power_of_a_read_cycle = 8.82e-05;
  double power_of_asking_for_a_row = 5.856e-05;
  double power_of_receiving_a_row = 1.732e-05;
  double power_of_a_megabyte = 0.005644;
  double power_outside_c = 1.621;
  double power_of_ping_pong = 0.03491;
  double power_of_an_odd_width = 0.0421;

  // DRAM.
  double megabytes_per_microsecond = 2.931;
  double weight_of_rereads = 1.695;
  double weight_of_rereads_in_l2 = 0.1373;
  double weight_of_writes = 0.1437;
  double writes_kept_in_l2 = 26.15;
  double weight_of_writes_past_l2 = 1.572;
  double weight_of_shared_sectors = 1.55;
  double dram_shared_rows = 0.2713;
  double dram_shared_by_lone_parts = 0.04194;
  double dram_shared_w = 0.02567;
  double dram_straddling_rows = 0.04686;
  double dram_last_round = 0.1508;
  double dram_idle_units = 0.1268;
  double dram_idle_beside_clusters = 0.07822;
  double memory_sharpness = 4.811;

  // Starting, and the fix-ups.
  double launch = 1.935;
  double crowded_launch = 0.1394;
  double starting_a_stage = 0.02363;
  double row_of_the_first_step = 0.001968;
  double starting_ping_pong = 0.109;
  double cluster_start = 0.1826;
  double further_block_of_a_cluster = 0.03442;
  double cluster_sum_of_a_part = 0.02721;
  double cluster_sum_of_an_element = 0.0001303;
  double second_launch = 0.4158;
  double second_launch_between_clusters = 0.2861;
  double second_kernel_megabyte = 0.4517;
  double last_block = 1.177;
  double slower_in_a_cut_round = 0.06327;
  double last_block_reading_an_element = 5.287e-05;
  double last_block_megabyte = 0.1504;
};

// With other constants than these.
double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted);

}  // namespace wavesmith::kernels
