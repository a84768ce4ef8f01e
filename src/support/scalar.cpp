#include "wavesmith/support/scalar.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/bits.hpp"
#include "support/fail.hpp"
#include "support/small_float.hpp"

namespace wavesmith {
namespace {

constexpr auto names =
    std::to_array<std::string_view>({"i1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16",
                                     "bf16", "f32", "f64", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"});

std::uint64_t encode_integer(Scalar scalar, double value) {
  if (std::isnan(value)) return 0;
  const int width = bit_width(scalar);
  const bool has_sign = is_signed_integer(scalar);
  const int magnitude_bits = has_sign ? width - 1 : width;
  const double limit = std::ldexp(1.0, magnitude_bits);
  if (value >= limit) return low_bits(magnitude_bits);
  if (!has_sign) return value > 0 ? static_cast<std::uint64_t>(value) : 0;
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(std::max(value, -limit))) & low_bits(width);
}

}  // namespace

std::string_view name_of(Scalar scalar) { return names.at(static_cast<int>(scalar)); }

Scalar scalar_named(std::string_view name) {
  const auto* found = std::ranges::find(names, name);
  if (found == names.end())
    fail("\"{}\" is not a number format.\n  The formats are {}.", name, joined(names));
  return static_cast<Scalar>(found - names.begin());
}

std::uint64_t encode(Scalar scalar, double value) {
  if (scalar == f64) return bits_of(value);
  if (scalar == f32) return bits_of(static_cast<float>(value));
  if (scalar == i1) return value != 0 ? 1 : 0;
  return is_float(scalar) ? SmallFloat::of(scalar).encode(value) : encode_integer(scalar, value);
}

double decode(Scalar scalar, std::uint64_t bits) {
  if (scalar == f64) return std::bit_cast<double>(bits);
  if (scalar == f32) return as_float(bits);
  const int width = bit_width(scalar);
  if (is_float(scalar)) return decode_table(scalar)[bits & low_bits(width)];
  if (is_signed_integer(scalar)) return static_cast<double>(sign_extend(bits, width));
  return static_cast<double>(bits & low_bits(width));
}

std::vector<std::byte> encode(Scalar scalar, std::span<const double> values) {
  const int size = byte_size(scalar);
  std::vector<std::byte> bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i)
    write_bits(&bytes[i * size], size, encode(scalar, values[i]));
  return bytes;
}

std::vector<double> decode(Scalar scalar, std::span<const std::byte> bytes) {
  const int size = byte_size(scalar);
  std::vector<double> values(bytes.size() / size);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = decode(scalar, read_bits(&bytes[i * size], size));
  return values;
}

}  // namespace wavesmith
