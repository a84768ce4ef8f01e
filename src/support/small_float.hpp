#pragma once

#include <bit>
#include <cstdint>

#include "wavesmith/support/scalar.hpp"

namespace wavesmith {

// A floating-point format of 16 bits or fewer.
struct SmallFloat {
  enum class Specials : std::uint8_t {
    ieee,      // The top exponent holds the infinities and NaNs.
    nan_only,  // All ones is NaN.
    fnuz,      // The code of minus zero is NaN.
    none,
  };

  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  static SmallFloat of(Scalar scalar);

  [[nodiscard]] constexpr int width() const { return 1 + exponent_bits + mantissa_bits; }
  [[nodiscard]] double decode(std::uint64_t bits) const;
  // To nearest even. Formats of 8 bits or fewer saturate, as the chips' conversions are asked to.
  [[nodiscard]] std::uint64_t encode(double value) const;
};

inline constexpr SmallFloat fp6_e2m3{2, 3, 1, SmallFloat::Specials::none};
inline constexpr SmallFloat fp6_e3m2{3, 2, 3, SmallFloat::Specials::none};
inline constexpr SmallFloat fp4_e2m1{2, 1, 1, SmallFloat::Specials::none};

// For the exponent of a normal double.
inline double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

// What `decode_table(bf16)` holds, without the look-up, so that a loop of these becomes vector code.
inline float decode_bf16(std::uint32_t code) {
  const bool is_nan = (code & 0x7FFF) > 0x7F80;
  return std::bit_cast<float>(is_nan ? 0x7FC00000 : code << 16);
}

// What `encode` gives for any float but a NaN.
inline std::uint32_t round_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

// The value of every code of a float format of 8 or 16 bits, for loops that decode millions.
const float* decode_table(Scalar scalar);

}  // namespace wavesmith
