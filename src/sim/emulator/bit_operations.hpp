#pragma once

#include "sim/emulator/instruction.hpp"
#include "support/bits.hpp"

// What the scalar and the vector unit both compute.
namespace wavesmith::sim::emu {

template <typename T>
constexpr T reversed(T value) {
  T result = 0;
  for (std::size_t bit = 0; bit < 8 * sizeof(T); ++bit) result = result << 1 | ((value >> bit) & 1);
  return result;
}

// These give -1 where there is no such bit.
template <typename T>
constexpr I32 lowest_one(T value) {
  return value == 0 ? -1 : std::countr_zero(value);
}
template <typename T>
constexpr I32 highest_one_from_top(T value) {
  return value == 0 ? -1 : std::countl_zero(value);
}
template <typename T>
constexpr I32 first_unlike_sign(T value) {
  return highest_one_from_top(static_cast<std::make_unsigned_t<T>>(value < 0 ? ~value : value));
}

template <typename T>
constexpr T bit_field(T value, U32 offset, U32 width) {
  if (width == 0) return 0;
  const int bits = static_cast<int>(std::min<U32>(width, 8 * sizeof(T)));
  const U64 field = static_cast<U64>(value >> (offset % (8 * sizeof(T)))) & low_bits(bits);
  return static_cast<T>(std::is_signed_v<T> ? sign_extend(field, bits) : field);
}

}  // namespace wavesmith::sim::emu
