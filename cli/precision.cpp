#include "precision.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "messages.hpp"
#include "shape.hpp"
#include "wavesmith/operator/verify.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::cli {
namespace {

constexpr double whole_numbers_of_f64 = 0x1p53;

// Of a whole number other than 0: how many times 2 divides it.
int trailing_zeros(double number) {
  int exponent = 0;
  const double fraction = std::frexp(std::abs(number), &exponent);
  return exponent - 53 + std::countr_zero(static_cast<std::uint64_t>(std::ldexp(fraction, 53)));
}

// Every partial sum lies between the sums of the negative and the positive terms, and is a multiple of the
// power of two that divides all terms.
bool is_exact_in_any_order(const std::vector<double>& row, const std::vector<double>& column) {
  long double positive = 0;
  long double negative = 0;
  int shared_zeros = 128;
  for (std::size_t i = 0; i < row.size(); ++i) {
    const long double term = static_cast<long double>(row[i]) * column[i];
    if (term == 0) continue;
    positive += std::max(term, 0.0L);
    negative -= std::min(term, 0.0L);
    if (shared_zeros > 0)
      shared_zeros = std::min(shared_zeros, trailing_zeros(row[i]) + trailing_zeros(column[i]));
  }
  return std::max(positive, negative) <= std::ldexp(whole_numbers_of_f64, shared_zeros);
}

double largest_magnitude(const Tensor& tensor) {
  double largest = 0;
  for (const double value : tensor.buffer.values()) largest = std::max(largest, std::abs(value));
  return largest;
}

// Only integers beyond 2^53 change. On their way to a narrower format they are rounded to odd, so that
// rounding the result gives what rounding the integer would.
std::uint64_t bits_of_double(long double value, Scalar destination) {
  const auto nearest = static_cast<double>(value);
  const auto bits = std::bit_cast<std::uint64_t>(nearest);
  if (destination == f64 || nearest == value || std::isnan(nearest) || bits % 2 == 1) return bits;
  return std::abs(nearest) < std::abs(value) ? bits + 1 : bits - 1;
}

}  // namespace

NpyHeader with_known_type(NpyHeader header, std::optional<Scalar> dtype, const std::string& path) {
  if (header.raw_dtype.empty()) return header;
  const bool is_byte = byte_size(header.element) == 1;
  // ml_dtypes writes e5m2 as '<f1', so its '<V1' is one of the others.
  const bool may_be_e5m2 = header.raw_dtype != "<V1";
  if (dtype && (is_byte ? is_fp8(*dtype) && (dtype != e5m2 || may_be_e5m2) : dtype == bf16)) {
    header.element = *dtype;
    header.raw_dtype.clear();
    return header;
  }
  if (!is_byte) {
    refuse(
        "\"{}\" has an unsupported dtype: '{}', raw bytes of no known type.\n  If they are bfloat16, pass "
        "--dtype bf16.",
        path, header.raw_dtype);
  }
  refuse(
      "\"{}\" has an ambiguous dtype: '{}', which is how NumPy saves many 8-bit types.\n  Name the one that "
      "it holds with --dtype: e4m3 (float8_e4m3fn), {}e4m3fnuz or e5m2fnuz. Or convert the array with "
      "astype.",
      path, header.raw_dtype, may_be_e5m2 ? "e5m2, " : "");
}

Scalar common_type(Scalar a, Scalar b) {
  if (!is_float(a) || !is_float(b)) return f64;
  if (a == b) return a;
  // Each format holds all that are narrower, and the next width holds two that are equally wide.
  if (byte_size(a) != byte_size(b)) return byte_size(a) > byte_size(b) ? a : b;
  return is_fp8(a) ? f16 : f32;
}

void require_exact_in_f64(const NpyArray& array, const std::string& path) {
  if (array.header.element != i64 && array.header.element != u64) return;
  for (std::int64_t position = 0, count = element_count(array.header.extents); position < count; ++position) {
    const long double value = array.value(position);
    if (static_cast<double>(value) == value) continue;
    refuse(
        "\"{}\" holds {:.0f} at index {}, which is inexact in f64, the type that integers are multiplied "
        "in.\n  To round it, pass --dtype f64.",
        path, value, tuple_text(array.header.index_of(position)));
  }
}

void require_exact_product(const Tensor& a, const Tensor& b) {
  const long double largest_term = static_cast<long double>(largest_magnitude(a)) * largest_magnitude(b);
  if (largest_term * static_cast<long double>(a.extents[2]) <= whole_numbers_of_f64) return;
  const HostTensor left = HostTensor::download(a);
  const HostTensor right = HostTensor::download(b.transposed());
  for (std::int64_t batch = 0; batch < a.extents[0]; ++batch) {
    std::vector<std::vector<double>> columns(b.extents[2]);
    for (std::int64_t j = 0; j < b.extents[2]; ++j) columns[j] = right.row({batch, j});
    for (std::int64_t i = 0; i < a.extents[1]; ++i) {
      const std::vector<double> row = left.row({batch, i});
      for (std::size_t j = 0; j < columns.size(); ++j) {
        if (is_exact_in_any_order(row, columns[j])) continue;
        refuse(
            "the sum for batch {}, row {}, column {} can pass 2^53, so it would be inexact in f64, the type "
            "that integers are multiplied in.\n  To accept the rounding, pass --dtype f64.",
            batch, i, j);
      }
    }
  }
}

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
