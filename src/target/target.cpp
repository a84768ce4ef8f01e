#include "wavesmith/target/target.hpp"

#include <array>

#include "support/fail.hpp"

namespace wavesmith {
namespace {

// Each table lists the instruction to prefer first.
std::vector<MatrixInstruction> cdna3_instructions(Scalar fp8, Scalar bf8) {
  return {{16, 16, 16, f16}, {16, 16, 16, bf16}, {32, 32, 8, f16},  {32, 32, 8, bf16},
          {16, 16, 32, fp8}, {16, 16, 32, bf8},  {32, 32, 16, fp8}, {32, 32, 16, bf8}};
}

std::vector<MatrixInstruction> cdna4_instructions() {
  std::vector<MatrixInstruction> table = {{16, 16, 32, f16},  {16, 16, 32, bf16},  {32, 32, 16, f16},
                                          {32, 32, 16, bf16}, {16, 16, 128, e4m3}, {16, 16, 128, e5m2},
                                          {32, 32, 64, e4m3}, {32, 32, 64, e5m2}};
  for (const MatrixInstruction& inherited : cdna3_instructions(e4m3, e5m2)) table.push_back(inherited);
  return table;
}

}  // namespace

std::optional<std::string> Target::fp8_mismatch(Scalar scalar) const {
  if (!is_fp8(scalar) || scalar == native_e4m3 || scalar == native_e5m2) return {};
  return fmt::format(
      "{} cannot compute with {}; its fp8 formats are {} and {}.\n"
      "  The two families give the same bytes different values, so convert the data.",
      name, name_of(scalar), name_of(native_e4m3), name_of(native_e5m2));
}

std::span<const Target> Target::all() {
  static const std::array<Target, 3> targets = {{
      {.chip = Chip::gfx942,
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
       .matrix_instructions = cdna3_instructions(e4m3fnuz, e5m2fnuz)},
      {.chip = Chip::gfx950,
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
       .matrix_instructions = cdna4_instructions()},
      {.chip = Chip::sm_90a,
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
       .matrix_instructions = {{16, 8, 16, f16}, {16, 8, 16, bf16}}},
  }};
  return targets;
}

const Target& Target::named(std::string_view name) {
  for (const Target& target : all()) {
    if (target.name == name) return target;
  }
  fail("\"{}\" is not a target.\n  The targets are {}.", name,
       joined(all(), [](const Target& target) { return target.name; }));
}

}  // namespace wavesmith
