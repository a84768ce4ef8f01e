#include "support/small_float.hpp"

#include <array>
#include <cmath>
#include <limits>
#include <mutex>
#include <vector>

#include "support/bits.hpp"

namespace wavesmith {
namespace {

using enum SmallFloat::Specials;

std::uint64_t sign_bit(const SmallFloat& format) { return 1ULL << (format.width() - 1); }

std::uint64_t largest_finite_code(const SmallFloat& format) {
  const std::uint64_t all_ones = sign_bit(format) - 1;
  if (format.specials == ieee) return all_ones - (1ULL << format.mantissa_bits);
  return format.specials == nan_only ? all_ones - 1 : all_ones;
}

// The code of a magnitude, as if the exponent had no upper limit.
std::uint64_t rounded_code(const SmallFloat& format, double magnitude) {
  const std::uint64_t bits = bits_of(magnitude);
  const int exponent = static_cast<int>(bits >> 52) - 1023 + format.bias;
  const int dropped = 52 - format.mantissa_bits + std::max(0, 1 - exponent);
  if (dropped > 53) return 0;
  const std::uint64_t significand = (bits & low_bits(52)) | (1ULL << 52);
  const std::uint64_t odd = (significand >> dropped) & 1;
  const std::uint64_t kept = (significand + low_bits(dropped - 1) + odd) >> dropped;
  // The leading one, and any carry out of the mantissa, add themselves to the exponent.
  return (static_cast<std::uint64_t>(std::max(0, exponent - 1)) << format.mantissa_bits) + kept;
}

}  // namespace

SmallFloat SmallFloat::of(Scalar scalar) {
  switch (scalar) {
    case f16: return {5, 10, 15, ieee};
    case bf16: return {8, 7, 127, ieee};
    case e4m3: return {4, 3, 7, nan_only};
    case e5m2: return {5, 2, 15, ieee};
    case e4m3fnuz: return {4, 3, 8, fnuz};
    default: return {5, 2, 16, fnuz};
  }
}

double SmallFloat::decode(std::uint64_t bits) const {
  const std::uint64_t code = bits & (sign_bit(*this) - 1);
  const double sign = (bits & sign_bit(*this)) != 0 ? -1.0 : 1.0;
  if (specials == ieee && code == largest_finite_code(*this) + 1) {
    return sign * std::numeric_limits<double>::infinity();
  }
  if (code > largest_finite_code(*this) || (specials == fnuz && code == 0 && sign < 0)) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  const int exponent = static_cast<int>(code >> mantissa_bits);
  const std::uint64_t significand =
      (code & low_bits(mantissa_bits)) + (exponent > 0 ? 1ULL << mantissa_bits : 0);
  return sign * static_cast<double>(significand) * power_of_two(std::max(exponent, 1) - bias - mantissa_bits);
}

std::uint64_t SmallFloat::encode(double value) const {
  if (std::isnan(value)) return specials == fnuz ? sign_bit(*this) : sign_bit(*this) - 1;
  const std::uint64_t overflow = largest_finite_code(*this) + (width() > 8 ? 1 : 0);
  const std::uint64_t code = std::min(rounded_code(*this, std::abs(value)), overflow);
  const bool negative = std::signbit(value) && (specials != fnuz || code != 0);
  return code | (negative ? sign_bit(*this) : 0);
}

const float* decode_table(Scalar scalar) {
  struct Table {
    std::once_flag filled;
    std::vector<float> values;
  };
  static std::array<Table, static_cast<int>(e5m2fnuz) + 1> tables;
  Table& table = tables.at(static_cast<int>(scalar));
  std::call_once(table.filled, [&] {
    const SmallFloat format = SmallFloat::of(scalar);
    for (std::uint64_t code = 0; code < 1ULL << format.width(); ++code) {
      table.values.push_back(static_cast<float>(format.decode(code)));
    }
  });
  return table.values.data();
}

}  // namespace wavesmith
