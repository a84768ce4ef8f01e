#include "wavesmith/support/literal.hpp"

#include <cmath>
#include <utility>

#include <fmt/core.h>

#include "support/bits.hpp"

namespace wavesmith {
namespace {

std::optional<std::uint64_t> fit(double value, Scalar scalar) {
  if (!is_float(scalar)) return std::nullopt;
  const std::uint64_t bits = encode(scalar, value);
  const double rounded = decode(scalar, bits);
  const bool overflows = is_fp8(scalar) ? std::abs(value) > decode(scalar, encode(scalar, HUGE_VAL))
                                        : std::isinf(rounded) && !std::isinf(value);
  return overflows ? std::nullopt : std::optional(bits);
}

template <std::integral T>
std::optional<std::uint64_t> fit(T value, Scalar scalar) {
  if (is_float(scalar)) {
    const std::uint64_t bits = encode(scalar, static_cast<double>(value));
    // long double holds every 64-bit integer.
    const bool exact = static_cast<long double>(decode(scalar, bits)) == static_cast<long double>(value);
    return exact ? std::optional(bits) : std::nullopt;
  }
  const int width = bit_width(scalar);
  const bool has_sign = is_signed_integer(scalar);
  const std::uint64_t highest = low_bits(has_sign ? width - 1 : width);
  const std::int64_t lowest = has_sign ? -static_cast<std::int64_t>(highest) - 1 : 0;
  if (std::cmp_less(value, lowest) || std::cmp_greater(value, highest)) return std::nullopt;
  return static_cast<std::uint64_t>(value) & low_bits(width);
}

}  // namespace

std::optional<std::uint64_t> Literal::bits_as(Scalar scalar) const {
  return std::visit([&](auto value) { return fit(value, scalar); }, value_);
}

std::string Literal::to_string() const {
  std::string text = std::visit([](auto value) { return fmt::format("{}", value); }, value_);
  const bool looks_integral = text.find_first_not_of("-0123456789") == std::string::npos;
  return std::holds_alternative<double>(value_) && looks_integral ? text + ".0" : text;
}

}  // namespace wavesmith
