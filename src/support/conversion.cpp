#include "wavesmith/support/conversion.hpp"

#include <cmath>

#include "support/bits.hpp"
#include "support/fail.hpp"
#include "wavesmith/support/literal.hpp"

namespace wavesmith {
namespace {

// Integers do not go by way of doubles, which would lose the low bits of large ones.
Literal literal_of_element(Scalar format, std::uint64_t bits) {
  if (is_float(format)) return decode(format, bits);
  if (is_signed_integer(format)) return sign_extend(bits, bit_width(format));
  return bits;
}

std::optional<std::uint64_t> round_to_float(double value, Scalar to) {
  const std::uint64_t bits = encode(to, value);
  if (!is_fp8(to)) {
    if (std::isfinite(value) && std::isinf(decode(to, bits))) return std::nullopt;
    return bits;
  }
  // `encode` saturates fp8. Of those only e5m2 has an infinity, which is the code after its largest number.
  if (std::isinf(value)) return to == e5m2 ? std::optional(bits + 1) : std::nullopt;
  // Halving is exact, and shows how the value would round if the exponent had room.
  if (2 * decode(to, encode(to, std::abs(value) / 2)) > largest_value(to)) return std::nullopt;
  return bits;
}

std::optional<std::uint64_t> whole_number_bits(double value, Scalar to) {
  if (value != std::trunc(value) || value < -0x1p63 || value >= 0x1p64) return std::nullopt;
  if (value < 0) return Literal(static_cast<std::int64_t>(value)).bits_as(to);
  return Literal(static_cast<std::uint64_t>(value)).bits_as(to);
}

[[noreturn]] void refuse_element(Scalar from, std::uint64_t bits, Scalar to, std::string_view name) {
  const std::string value = literal_of_element(from, bits).to_string();
  if (!is_float(to)) {
    fail(
        "{} holds numbers that do not fit {}, such as {}.\n  It takes whole numbers from {} to {}. Round or "
        "clip them first, or choose another type.",
        name, name_of(to), value, literal_of_element(to, encode(to, -HUGE_VAL)).to_string(),
        literal_of_element(to, encode(to, HUGE_VAL)).to_string());
  }
  if (!is_float(from) && bit_width(to) >= 32) {
    fail(
        "{} holds the integer {}, which is inexact in {}.\n  To round it, convert it to floating point "
        "first.",
        name, value, name_of(to));
  }
  fail(
      "{} holds {}, which overflows {}, whose largest value is {:g}.\n  Scale the input down, or choose a "
      "wider "
      "type.",
      name, value, name_of(to), largest_value(to));
}

}  // namespace

double largest_value(Scalar format) {
  // fp8 saturates. In the others, infinity is the code after the largest number.
  const std::uint64_t top = encode(format, HUGE_VAL);
  return decode(format, is_fp8(format) ? top : top - 1);
}

std::optional<std::uint64_t> convert_element(Scalar from, std::uint64_t bits, Scalar to) {
  if (from == to) return bits;
  if (is_float(from) && !is_float(to)) return whole_number_bits(decode(from, bits), to);
  if (is_float(to) && (is_float(from) || bit_width(to) < 32)) return round_to_float(decode(from, bits), to);
  return literal_of_element(from, bits).bits_as(to);
}

std::vector<std::byte> convert_elements(Scalar from, std::span<const std::byte> elements, Scalar to,
                                        std::string_view name) {
  if (from == to) return {elements.begin(), elements.end()};
  const int from_size = byte_size(from);
  const int to_size = byte_size(to);
  const std::size_t count = elements.size() / from_size;
  std::vector<std::byte> converted(count * to_size);
  for (std::size_t index = 0; index < count; ++index) {
    const std::uint64_t given = read_bits(&elements[index * from_size], from_size);
    const std::optional<std::uint64_t> bits = convert_element(from, given, to);
    if (!bits) refuse_element(from, given, to, name);
    write_bits(&converted[index * to_size], to_size, *bits);
  }
  return converted;
}

}  // namespace wavesmith
