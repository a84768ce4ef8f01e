#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "wavesmith/support/api.hpp"
#include "wavesmith/support/error.hpp"

namespace WAVESMITH_API wavesmith {

/// A number format. fp8 comes in two families whose bytes mean different values: OCP (`e4m3`, `e5m2`) on
/// every chip but gfx942, which has FNUZ.
enum class Scalar {
  // clang-format off
  i1, i8, i16, i32, i64, u8, u16, u32, u64,
  f16, bf16, f32, f64, e4m3, e5m2, e4m3fnuz, e5m2fnuz,
  // clang-format on
};
using enum Scalar;

constexpr bool is_float(Scalar scalar) { return scalar >= f16; }
constexpr bool is_fp8(Scalar scalar) { return scalar >= e4m3; }
constexpr bool is_integer(Scalar scalar) { return scalar >= i8 && scalar <= u64; }
constexpr bool is_signed_integer(Scalar scalar) { return scalar >= i8 && scalar <= i64; }

constexpr int bit_width(Scalar scalar) {
  switch (scalar) {
      // clang-format off
    case i1: return 1;
    case i16: case u16: case f16: case bf16: return 16;
    case i32: case u32: case f32: return 32;
    case i64: case u64: case f64: return 64;
    default: return 8;
      // clang-format on
  }
}
constexpr int byte_size(Scalar scalar) { return (bit_width(scalar) + 7) / 8; }

std::string_view name_of(Scalar scalar);
Scalar scalar_named(std::string_view name);

/// The format of a C++ arithmetic type.
template <typename T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr Scalar scalar_of() {
  if (std::same_as<T, bool>) return i1;
  if (std::floating_point<T>) return sizeof(T) == 4 ? f32 : f64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? i8 : u8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? i16 : u16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? i32 : u32;
  return std::is_signed_v<T> ? i64 : u64;
}

/// The bits of `value` in a format, as a kernel's `cast` gives them. Floats round to nearest even, and fp8
/// saturates. Integers round toward zero and saturate, and NaN becomes 0.
std::uint64_t encode(Scalar scalar, double value);
double decode(Scalar scalar, std::uint64_t bits);

/// `encode` and `decode` over arrays as they lie in memory.
std::vector<std::byte> encode(Scalar scalar, std::span<const double> values);
std::vector<double> decode(Scalar scalar, std::span<const std::byte> bytes);

/// The quotient rounded toward +∞. It is an Error if there is none, or if it does not fit.
constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t size, SourceLocation where = here()) {
  if (size == 0) throw Error(where, "`ceil_div` cannot divide by 0.\n  Pass a size > 0, or a negative one.");
  if (size == -1 && count == INT64_MIN) throw Error(where, "`ceil_div` of -2^63 by -1 does not fit i64.");
  const std::int64_t rest = count % size;
  return count / size + (rest != 0 && (rest < 0) == (size < 0) ? 1 : 0);
}

}  // namespace wavesmith
