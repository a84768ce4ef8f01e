// AMD's CDNA2. The usual card is the MI210. An MI250 has two such chips, and each is a device of its own.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_gfx90a() {
  using enum Feature;
  const Target target{.chip = Chip::gfx90a,
                      .name = "gfx90a",
                      .wave_size = 64,
                      .max_threads = 1024,
                      .max_cluster = 1,
                      .shared_bytes = 65536,
                      .compute_units = 104,
                      .chiplets = 1,
                      .sector_bytes = 64,
                      // No instruction knows fp8, so it takes the formats that checkpoints have.
                      .native_e4m3 = e4m3,
                      .native_e5m2 = e5m2,
                      .async_copy_bytes = {4},
                      // The instruction to prefer comes first.
                      .matrix_instructions = {{16, 16, 16, f16},
                                              {16, 16, 16, bf16},
                                              {32, 32, 8, f16},
                                              {32, 32, 8, bf16},
                                              {16, 16, 16, i8},
                                              {32, 32, 8, i8},
                                              {16, 16, 4, f32},
                                              {32, 32, 2, f32},
                                              {16, 16, 4, f64}},
                      .vendor = Vendor::amd,
                      .features = {mfma, flushed_subnormals, direct_to_lds, buffer_instructions,
                                   scalar_registers, scheduling_hints},
                      .registers_per_unit = 131072,
                      .max_registers_per_thread = 512,
                      .fp8_accumulation_error = 0,
                      .rates = {.megahertz = 1700,
                                .products_per_cycle = 512,
                                .shared_bytes_per_cycle = 128,
                                .terabytes_per_second = 1.3},
                      .max_threads_per_unit = 2048,
                      .max_blocks_per_unit = 32};

  // Its LDS is taken to be CDNA3's.
  ChipDescription description = describe_gfx942();
  description.target = target;
  description.shortest_mfma_passes = 8;
  description.has_scope_bits = false;
  return description;
}

}  // namespace wavesmith::detail
