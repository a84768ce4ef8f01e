#pragma once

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

// The value of every code of a float format of 8 or 16 bits, for loops that decode millions.
const float* decode_table(Scalar scalar);

}  // namespace wavesmith
