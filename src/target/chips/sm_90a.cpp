// NVIDIA's Hopper. The usual card is the H100 SXM.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_sm_90a() {
  using enum Feature;
  const Target target{.chip = Chip::sm_90a,
                      .name = "sm_90a",
                      .wave_size = 32,
                      .max_threads = 1024,
                      .max_cluster = 8,
                      .shared_bytes = 232448,
                      .compute_units = 132,
                      .chiplets = 1,
                      .sector_bytes = 32,
                      .native_e4m3 = e4m3,
                      .native_e5m2 = e5m2,
                      .async_copy_bytes = {4, 8, 16},
                      .matrix_instructions = {{16, 8, 16, f16},
                                              {16, 8, 16, bf16},
                                              {16, 8, 32, i8},
                                              {16, 8, 8, f32, true},
                                              {16, 8, 8, f64}},
                      .vendor = Vendor::nvidia,
                      .features = {mma_sync, wgmma, fp8_products, narrow_fp8_accumulator, fp8_conversions,
                                   fp8_to_f16_pairs, bf16_conversions, bf16_arithmetic, tma, cp_async,
                                   l2_prefetch, ldmatrix, stmatrix, named_barriers, cumulative_release,
                                   mbarriers, clusters, programmatic_dependent_launch, register_reallocation},
                      .registers_per_unit = 65536,
                      .max_registers_per_thread = 255,
                      // Each of up to 128 products keeps about 14 bits of their sum.
                      .fp8_accumulation_error = 0x1p-7,
                      .rates = {.megahertz = 1830,
                                .products_per_cycle = 2048,
                                .shared_bytes_per_cycle = 128,
                                .terabytes_per_second = 2.7},
                      .max_threads_per_unit = 2048,
                      .max_blocks_per_unit = 32,
                      .compute_capability = 90};

  const auto in_turn = [](int lanes) { return phases_in_turn(32, lanes, 32); };
  const std::array any_access = {in_turn(32), in_turn(16), in_turn(8), in_turn(8)};
  return {
      .target = target, .shared_reads = any_access, .shared_writes = any_access, .shared_granule_bytes = 128};
}

}  // namespace wavesmith::detail
