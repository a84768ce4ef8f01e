#include "rounding.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "messages.hpp"
#include "shape.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::cli {
namespace {

// Only integers beyond 2^53 change. On their way to a narrower format they are rounded to odd, so that
// rounding the result gives what rounding the integer would.
std::uint64_t bits_of_double(long double value, Scalar destination) {
  const auto nearest = static_cast<double>(value);
  const auto bits = std::bit_cast<std::uint64_t>(nearest);
  if (destination == f64 || nearest == value || std::isnan(nearest) || bits % 2 == 1) return bits;
  return std::abs(nearest) < std::abs(value) ? bits + 1 : bits - 1;
}

}  // namespace

std::vector<std::byte> round_elements(const NpyArray& array, Scalar format, const std::string& path) {
  if (format == array.header.element && !array.header.big_endian) {
    const auto stored = std::as_bytes(std::span(array.data));
    return {stored.begin(), stored.end()};
  }
  const std::int64_t count = element_count(array.header.extents);
  const int size = byte_size(format);
  std::vector<std::byte> bytes(count * size);
  for (std::int64_t position = 0; position < count; ++position) {
    const long double value = array.value(position);
    const std::optional<std::uint64_t> bits = convert_element(f64, bits_of_double(value, format), format);
    if (!bits) {
      refuse(
          "\"{}\" holds {} at index {}, which overflows {}, whose largest value is {:g}.\n  Scale the input "
          "down, or use --dtype {}.",
          path, static_cast<double>(value), tuple_text(array.header.index_of(position)), name_of(format),
          largest_value(format), format == bf16 || format == f32 ? "f64 in gemm" : "bf16");
    }
    std::memcpy(&bytes[position * size], &*bits, size);
  }
  return bytes;
}

}  // namespace wavesmith::cli
