// The cost model's constants for an H100, in microseconds and megabytes. They were fitted together, by least
// squares on the logarithms of bench/gemm_sweep's times, so they serve to rank, and none is a measurement
// alone.
#pragma once

namespace wavesmith::kernels::fitted {

// The time of a step. Rows are those of one 128-byte line.
constexpr double cycles_per_microsecond = 1810;
constexpr double cycles_between_steps = 11.2;
constexpr double further_cycles_when_alone = 16.5;
constexpr double promotion_when_alone = 1.68;
constexpr double load_latency = 0.698;
constexpr double asking_for_a_row = 1.20e-3;
constexpr double asking_for_a_straddling_row = 1.61e-3;
constexpr double row_outside = 3.19e-3;
constexpr double straddling_row_outside = 4.04e-3;
constexpr double receiving_a_row = 9.58e-4;
constexpr double serving_a_row = 8.99e-4;
constexpr double serving_at_different_k = 0.136;
constexpr double serving_shared_rows = 0.163;
constexpr double serving_straddling_rows = 1.82;
constexpr double idle_blocks = 0.145;
constexpr double step_sharpness = 7.22;

// The epilogue. The weights add to 1.
constexpr double epilogue_start = 0.112;
constexpr double storing_an_element = 5.40e-5;
constexpr double weight_without_staging = 3.61;
constexpr double weight_if_unaligned = 1.39;
constexpr double weight_of_a_function = 1.14;
constexpr double narrow_chunk = 0.0599;
constexpr double left_by_ping_pong = 0.438;

// Power, as the time that it costs.
constexpr double power_of_a_product_cycle = 3.00e-4;
constexpr double power_of_a_promoted_cycle = 3.99e-4;
constexpr double power_of_a_read_cycle = 1.04e-4;
constexpr double power_of_asking_for_a_row = 6.65e-5;
constexpr double power_of_receiving_a_row = 3.41e-4;
constexpr double power_of_a_megabyte = 0.0301;
constexpr double power_on_zeros = 0.7;
constexpr double power_sharpness = 4;

// DRAM.
constexpr double megabytes_per_microsecond = 2.95;
constexpr double weight_of_rereads = 1.12;
constexpr double weight_of_rereads_in_l2 = 0.431;
constexpr double weight_of_writes = 0.209;
constexpr double dram_shared_rows = 0.146;
constexpr double dram_in_step = 0.0366;
constexpr double dram_idle_units = 0.242;
constexpr double memory_sharpness = 6.03;

// Starting, and the fix-ups.
constexpr double launch = 1.19;
constexpr double crowded_launch = 0.481;
constexpr double cluster_start = 0.703;
constexpr double further_block_of_a_cluster = 0.135;
constexpr double cluster_sum = 0.216;
constexpr double cluster_sum_of_an_element = 7.80e-5;
constexpr double second_launch = 0.613;
constexpr double second_kernel_megabyte = 0.501;
constexpr double last_block = 1.72;
constexpr double last_block_reading_an_element = 4.88e-5;
constexpr double last_block_megabyte = 0.246;

}  // namespace wavesmith::kernels::fitted
