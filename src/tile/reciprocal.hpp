// Division by a number that a kernel learns at run time, and then uses many times.
#pragma once

#include "wavesmith/builder/math.hpp"

namespace wavesmith::detail {

// Less than 2^32 / divisor, by under 2, for a u32 divisor below 2^31. A kernel's first load waits for several
// of these, and this takes a third of a division's instructions.
inline Value quick_reciprocal(const Value& divisor) {
  // The factor outweighs the roundings. The mantissa is shifted by hand, as a conversion would saturate.
  const Value bits = bitcast(fast_reciprocal(cast(divisor, f32)) * (1 - 0x1p-20F), u32);
  const Value rough = ((bits << 8) | (1U << 31)) >> (126 - (bits >> 23));
  return rough + mul_hi(rough, -divisor * rough);  // A step of Newton's method.
}

// Of an i32 that is not negative.
inline Value quotient_by_reciprocal(const Value& number, const Value& divisor, const Value& reciprocal) {
  // The reciprocal is rounded down, so this is right or one short.
  const Value guess = cast((cast(cast(number, u32), u64) * cast(reciprocal, u64)) >> 32, i32);
  return guess + cast(number - guess * divisor >= divisor, i32);
}

}  // namespace wavesmith::detail
