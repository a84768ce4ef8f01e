// AMD's CDNA3. The usual card is the MI300X.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_gfx942() {
  using enum Feature;
  const Target target{.chip = Chip::gfx942,
                      .name = "gfx942",
                      .wave_size = 64,
                      .max_threads = 1024,
                      .max_cluster = 1,
                      .shared_bytes = 65536,
                      .compute_units = 304,
                      .chiplets = 8,
                      .sector_bytes = 128,
                      .native_e4m3 = e4m3fnuz,
                      .native_e5m2 = e5m2fnuz,
                      .async_copy_bytes = {4},
                      // The instruction to prefer comes first.
                      .matrix_instructions = {{16, 16, 16, f16},
                                              {16, 16, 16, bf16},
                                              {32, 32, 8, f16},
                                              {32, 32, 8, bf16},
                                              {16, 16, 32, e4m3fnuz},
                                              {16, 16, 32, e5m2fnuz},
                                              {32, 32, 16, e4m3fnuz},
                                              {32, 32, 16, e5m2fnuz},
                                              {16, 16, 32, i8},
                                              {32, 32, 16, i8},
                                              {16, 16, 4, f32},
                                              {32, 32, 2, f32},
                                              {16, 16, 8, f32, true},
                                              {32, 32, 4, f32, true},
                                              {16, 16, 4, f64}},
                      .vendor = Vendor::amd,
                      .features = {mfma, fp8_products, fp8_conversions, direct_to_lds, buffer_instructions,
                                   scalar_registers, scheduling_hints},
                      .registers_per_unit = 131072,
                      .max_registers_per_thread = 512,
                      .fp8_accumulation_error = 0,
                      .rates = {.megahertz = 2100,
                                .products_per_cycle = 1024,
                                .shared_bytes_per_cycle = 128,
                                .terabytes_per_second = 4.2},
                      .max_threads_per_unit = 2048,
                      .max_blocks_per_unit = 32};

  const auto in_turn = [](int lanes) { return assumed(phases_in_turn(64, lanes, 32)); };
  const BankPhases wide_reads =
      assumed(phases_in_both_halves({0x00F0000F, 0x000F00F0, 0xF0000F00, 0x0F00F000}, 32));
  return {.target = target,
          .shared_reads = {in_turn(32), in_turn(16), wide_reads, wide_reads},
          .shared_writes = {in_turn(32), in_turn(16), in_turn(8), in_turn(8)},
          .shared_granule_bytes = 512,
          .max_grid_threads = UINT32_MAX};
}

}  // namespace wavesmith::detail
