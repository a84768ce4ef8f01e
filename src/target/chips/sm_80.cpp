// NVIDIA's Ampere. The usual card is the A100 SXM with 80 GB.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_sm_80() {
  using enum Feature;
  const Target target{.chip = Chip::sm_80,
                      .name = "sm_80",
                      .wave_size = 32,
                      .max_threads = 1024,
                      .max_cluster = 1,
                      .shared_bytes = 166912,
                      .compute_units = 108,
                      .chiplets = 1,
                      .sector_bytes = 32,
                      .native_e4m3 = e4m3,
                      .native_e5m2 = e5m2,
                      .async_copy_bytes = {4, 8, 16},
                      // That of f64 is made of four instructions of 8×8×4.
                      .matrix_instructions = {{16, 8, 16, f16},
                                              {16, 8, 16, bf16},
                                              {16, 8, 32, i8},
                                              {16, 8, 8, f32, true},
                                              {16, 8, 8, f64}},
                      .vendor = Vendor::nvidia,
                      .features = {mma_sync, bf16_conversions, bf16_arithmetic, cp_async, l2_prefetch,
                                   ldmatrix, named_barriers, cumulative_release},
                      .registers_per_unit = 65536,
                      .max_registers_per_thread = 255,
                      .fp8_accumulation_error = 0,
                      .rates = {.megahertz = 1410,
                                .products_per_cycle = 1024,
                                .shared_bytes_per_cycle = 128,
                                .terabytes_per_second = 1.6},
                      .max_threads_per_unit = 2048,
                      .max_blocks_per_unit = 32,
                      .compute_capability = 80};

  const auto in_turn = [](int lanes) { return phases_in_turn(32, lanes, 32); };
  const std::array any_access = {in_turn(32), in_turn(16), in_turn(8), in_turn(8)};
  return {.target = target,
          .shared_reads = any_access,
          .shared_writes = any_access,
          .shared_granule_bytes = 128,
          .runs_on_later_gpus = true};
}

}  // namespace wavesmith::detail
