#include "precision.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

constexpr double whole_numbers_of_f64 = 0x1p53;

// The rows of one matrix of a batch, or its columns.
std::vector<std::vector<double>> lines_of(const NpyArray& array, std::int64_t batch, bool takes_columns) {
  const std::vector<std::int64_t>& extents = array.header.extents;
  const std::vector<std::int64_t> strides = array.header.strides();
  const std::size_t across = extents.size() - (takes_columns ? 1 : 2);
  const std::size_t along = extents.size() - (takes_columns ? 2 : 1);
  const std::int64_t start = extents.size() == 3 && extents[0] > 1 ? batch * strides[0] : 0;
  std::vector lines(extents[across], std::vector<double>(extents[along]));
  for (std::int64_t line = 0; line < extents[across]; ++line) {
    for (std::int64_t i = 0; i < extents[along]; ++i)
      lines[line][i] = static_cast<double>(array.value(start + line * strides[across] + i * strides[along]));
  }
  return lines;
}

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

long double largest_magnitude(const NpyArray& array) {
  long double largest = 0;
  for (std::int64_t position = 0, count = element_count(array.header.extents); position < count; ++position)
    largest = std::max(largest, std::abs(array.value(position)));
  return largest;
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

void require_exact_product(const NpyArray& a, const NpyArray& b) {
  const long double largest_term = largest_magnitude(a) * largest_magnitude(b);
  if (largest_term * static_cast<long double>(a.header.extents.back()) <= whole_numbers_of_f64) return;
  const auto batches_of = [](const NpyArray& array) {
    return array.header.extents.size() == 3 ? array.header.extents[0] : 1;
  };
  for (std::int64_t batch = 0; batch < std::max(batches_of(a), batches_of(b)); ++batch) {
    const std::vector<std::vector<double>> rows = lines_of(a, batch, false);
    const std::vector<std::vector<double>> columns = lines_of(b, batch, true);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      for (std::size_t j = 0; j < columns.size(); ++j) {
        if (is_exact_in_any_order(rows[i], columns[j])) continue;
        refuse(
            "the sum for batch {}, row {}, column {} can pass 2^53, so it would be inexact in f64, the type "
            "that integers are multiplied in.\n  To accept the rounding, pass --dtype f64.",
            batch, i, j);
      }
    }
  }
}

}  // namespace wavesmith::cli
