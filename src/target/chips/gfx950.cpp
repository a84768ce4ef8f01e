// AMD's CDNA4. The usual card is the MI355X.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_gfx950() {
  using enum Feature;
  const Target target{
      .chip = Chip::gfx950,
      .name = "gfx950",
      .wave_size = 64,
      .max_threads = 1024,
      .max_cluster = 1,
      .shared_bytes = 163840,
      .compute_units = 256,
      .chiplets = 8,
      .sector_bytes = 128,
      .native_e4m3 = e4m3,
      .native_e5m2 = e5m2,
      .async_copy_bytes = {4, 12, 16},
      // For each type, the instruction to prefer comes first, and CDNA3's last.
      .matrix_instructions = {{16, 16, 32, f16},  {16, 16, 32, bf16},  {32, 32, 16, f16},
                              {32, 32, 16, bf16}, {16, 16, 128, e4m3}, {16, 16, 128, e5m2},
                              {32, 32, 64, e4m3}, {32, 32, 64, e5m2},  {16, 16, 16, f16},
                              {16, 16, 16, bf16}, {32, 32, 8, f16},    {32, 32, 8, bf16},
                              {16, 16, 32, e4m3}, {16, 16, 32, e5m2},  {32, 32, 16, e4m3},
                              {32, 32, 16, e5m2}, {16, 16, 64, i8},    {32, 32, 32, i8},
                              {16, 16, 32, i8},   {32, 32, 16, i8},    {16, 16, 4, f32},
                              {32, 32, 2, f32},   {16, 16, 4, f64}},
      .vendor = Vendor::amd,
      .features = {mfma, mx_products, fp8_products, fp8_conversions, bf16_conversions, direct_to_lds,
                   buffer_instructions, transposed_lds_reads, scalar_registers, scheduling_hints},
      .registers_per_unit = 131072,
      .max_registers_per_thread = 512,
      // Each of up to 128 products keeps 13 bits below the largest one's exponent.
      .fp8_accumulation_error = 0x1p-6,
      .rates = {.megahertz = 2400,
                .products_per_cycle = 2048,
                .shared_bytes_per_cycle = 256,
                .terabytes_per_second = 6.4},
      .max_threads_per_unit = 2048,
      .max_blocks_per_unit = 32};

  const BankPhases one_word = assumed(phases_in_turn(64, 32, 32));
  const BankPhases wide_writes = assumed(phases_in_turn(64, 8, 32));
  return {.target = target,
          .shared_reads = {one_word, phases_in_turn(64, 32, 64),
                           phases_in_both_halves({0x00F0000F, 0x000F00F0, 0xF0000F00, 0x0F00F000}, 32),
                           phases_in_both_halves({0x0FF0F00F, 0xF00F0FF0}, 64)},
          .shared_writes = {one_word, phases_in_turn(64, 16, 32), wide_writes, wide_writes},
          .transposed_reads = assumed(phases_in_turn(64, 32, 64)),
          .shared_granule_bytes = 1280,
          .extra_mfma_wait_states = 1,
          .max_grid_threads = UINT32_MAX};
}

}  // namespace wavesmith::detail
