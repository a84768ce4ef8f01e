#pragma once

#include "kernels/gemm/config.hpp"

namespace wavesmith::kernels {

// The cost model's constants for an H100, in microseconds and megabytes. bench/gemm_fit fits them together
// and rewrites the numbers here, so they serve to rank, and none is a measurement alone. It needs each to be
// a positive double, on a line of its own.
struct FittedCosts {
  // The time of a step. Rows are those of one 128-byte line.
  double cycles_per_microsecond = 1810;
  double cycles_between_steps = 11.2;
  double further_cycles_when_alone = 16.5;
  double promotion_when_alone = 1.68;
  double load_latency = 0.698;
  double asking_for_a_row = 1.20e-3;
  double asking_for_a_straddling_row = 1.61e-3;
  double row_outside = 1.6e-3;
  double straddling_row_outside = 2e-3;
  double receiving_a_row = 9.58e-4;
  double serving_a_row = 8.99e-4;
  double serving_at_different_k = 0.136;
  double serving_shared_rows = 0.163;
  double serving_rows_on_64_bytes = 0.6;
  double serving_rows_on_32_bytes = 0.9;
  double serving_rows_on_16_bytes = 2.0;
  double idle_blocks = 0.01;
  double step_sharpness = 7.22;

  // The epilogue. The weights add to 1.
  double epilogue_start = 0.112;
  double storing_an_element = 5.40e-5;
  double weight_without_staging = 3.61;
  double weight_if_unaligned = 1.39;
  double weight_of_a_function = 1.14;
  double narrow_chunk = 0.0599;
  double left_by_ping_pong = 0.438;

  // Power, as the time that it costs.
  double power_of_a_product_cycle = 3.00e-4;
  double power_of_a_promoted_cycle = 3.99e-4;
  double power_of_a_read_cycle = 1.04e-4;
  double power_of_asking_for_a_row = 6.65e-5;
  double power_of_receiving_a_row = 3.41e-4;
  double power_of_a_megabyte = 0.0301;
  double power_on_zeros = 0.7;
  double power_sharpness = 4;

  // DRAM.
  double megabytes_per_microsecond = 2.95;
  double weight_of_rereads = 1.12;
  double weight_of_rereads_in_l2 = 0.431;
  double weight_of_writes = 0.209;
  double dram_shared_rows = 0.146;
  double dram_in_step = 0.0366;
  double dram_idle_units = 0.242;
  double memory_sharpness = 6.03;

  // Starting, and the fix-ups.
  double launch = 1.19;
  double crowded_launch = 0.481;
  double cluster_start = 0.3;
  double further_block_of_a_cluster = 0.05;
  double cluster_sum = 0.216;
  double cluster_sum_of_an_element = 7.80e-5;
  double second_launch = 0.613;
  double second_kernel_megabyte = 0.501;
  double last_block = 1.72;
  double last_block_reading_an_element = 4.88e-5;
  double last_block_megabyte = 0.246;
};

// With other constants than these.
double estimate_seconds(const Target& target, int compute_units, const GemmSpec& spec,
                        const GemmConfig& config, const FittedCosts& fitted);

}  // namespace wavesmith::kernels
