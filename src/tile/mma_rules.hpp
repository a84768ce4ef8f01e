// What the matrix instructions can take. `Mma` refuses anything else, and `dot` pads and stages to suit.
#pragma once

#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {

inline constexpr int wgmma_rows = 64;
inline constexpr int max_sums_per_thread = 256;

inline bool wgmma_takes(const Target& target, Scalar input, bool tf32) {
  return target.has(Feature::wgmma) &&
         (input == f16 || input == bf16 || is_fp8(input) || input == i8 || (input == f32 && tf32));
}

inline bool wgmma_has_columns(Scalar input, int columns) {
  return columns <= 256 && columns % (input == i8 && columns > 32 ? 16 : 8) == 0;
}

// Whether a descriptor can stand for each `part` of a tile's `rows`.
inline bool wgmma_can_address(const SharedFormat& format, int part, int rows) {
  const int swizzle = format.swizzle_bytes.value_or(0);
  return swizzle > 0 && format.row_bit_flips.empty() &&
         (!format.transposed || part == rows || part * byte_size(format.element) % swizzle == 0);
}

// One wave's part of the sums, where fused multiply-adds stand in for a matrix instruction.
Layout fma_sums_layout(const Target& target);

}  // namespace wavesmith::detail
