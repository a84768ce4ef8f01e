#include "rounding.hpp"

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

double largest_finite(Scalar format) {
  // fp8 saturates. In the others, infinity is the code after the largest number.
  const std::uint64_t top = encode(format, std::numeric_limits<double>::infinity());
  return decode(format, is_fp8(format) ? top : top - 1);
}

// For a value beyond `largest`, its bits, unless it overflows.
std::optional<std::uint64_t> encode_large(Scalar format, double value, double largest) {
  const std::uint64_t bits = encode(format, value);
  if (std::isinf(value)) {
    if (format == e5m2) return bits + 1;  // The one fp8 with an infinity, which `encode` stops just short of.
    return is_fp8(format) ? std::nullopt : std::optional(bits);
  }
  // Halving is exact, and shows how the value would round if the exponent had room.
  const double rounded = 2 * decode(format, encode(format, std::abs(value) / 2));
  return rounded <= largest ? std::optional(bits) : std::nullopt;
}

}  // namespace

std::vector<std::byte> round_elements(const NpyArray& array, Scalar format, const std::string& path) {
  const std::int64_t count = element_count(array.header.extents);
  const int size = byte_size(format);
  const double largest = largest_finite(format);
  std::vector<std::byte> bytes(count * size);
  for (std::int64_t position = 0; position < count; ++position) {
    const double value = array.value(position);
    const auto bits =
        std::abs(value) > largest ? encode_large(format, value, largest) : encode(format, value);
    if (!bits) {
      refuse(
          "\"{}\" holds {} at index {}, which overflows {}, whose largest value is {:g}.\n  Scale the input "
          "down{}.",
          path, value, tuple_text(array.header.index_of(position)), name_of(format), largest,
          format == bf16 ? "" : ", or use --dtype bf16");
    }
    std::memcpy(&bytes[position * size], &*bits, size);
  }
  return bytes;
}

}  // namespace wavesmith::cli
