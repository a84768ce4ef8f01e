// Division of counts and indices, which are never negative.
#pragma once

#include <concepts>

#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {

// As `ceil_div`, in the type of `count`.
template <std::integral T>
constexpr T divided_up(T count, std::integral auto size) {
  return static_cast<T>(ceil_div(count, size));
}

// Of an i32. Unsigned division is cheaper, and by a power of two it is a shift.
inline Value quotient_of(const Value& x, int divisor) { return cast(cast(x, u32) / divisor, i32); }
inline Value remainder_of(const Value& x, int divisor) { return cast(cast(x, u32) % divisor, i32); }

}  // namespace wavesmith::kernels
