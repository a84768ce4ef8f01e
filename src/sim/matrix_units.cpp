#include "sim/matrix_units.hpp"

#include <cmath>

#include "sim/wide_vectors.hpp"
#include "support/bits.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim {
namespace {

constexpr int k_bytes = 32;
constexpr int unit_bytes = 16;

constexpr int strip_width = 8;  // Every N is a multiple.
using Strip [[gnu::vector_size(strip_width * sizeof(float))]] = float;

// Four rows of one or two strips stay in registers for the whole of K.
template <int strips>
void multiply_add_patch(const Product& product, int first_row, int first_column) {
  constexpr int count = 4 * strips;
  const auto place = [&](int i) {
    return product.sums + (first_row + i / strips) * product.columns + first_column +
           i % strips * strip_width;
  };
  Strip sums[count];  // NOLINT(modernize-avoid-c-arrays): a template's argument would lose the attribute.
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) std::memcpy(&sums[i], place(i), sizeof(Strip));
  const float* a = product.a + first_row * product.a_row_stride;
  const float* b = product.b + first_column;
  for (int k = 0; k < product.depth; ++k, a += product.a_k_stride, b += product.columns) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      Strip factors;
      std::memcpy(&factors, b + i % strips * strip_width, sizeof(Strip));
      sums[i] += a[i / strips * product.a_row_stride] * factors;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) std::memcpy(place(i), &sums[i], sizeof(Strip));
}

}  // namespace

float factor_of(Scalar type, std::uint64_t bits) {
  if (type == i8) return static_cast<float>(sign_extend(bits, 8));
  if (type == f32) return as_float(bits & ~low_bits(13));
  return decode_table(type)[bits];
}

bool flushes_subnormals(const Target& target, Scalar input) {
  return target.chip == Chip::gfx90a && (input == f16 || input == bf16);
}

const float* flushing_table(Scalar input) {
  const auto flushed = [](Scalar format) {
    std::vector values(decode_table(format), decode_table(format) + (1 << 16));
    for (float& value : values) {
      if (std::abs(value) < (format == f16 ? 0x1p-14F : 0x1p-126F)) value = std::copysign(0.0F, value);
    }
    return values;
  };
  static const std::array tables = {flushed(f16), flushed(bf16)};
  return tables[input == f16 ? 0 : 1].data();
}

void multiply_add(const Product& product) {
  with_wide_vectors([product] {
    for (int row = 0; row < product.rows; row += 4) {
      int column = 0;
      for (; column + 2 * strip_width <= product.columns; column += 2 * strip_width)
        multiply_add_patch<2>(product, row, column);
      if (column < product.columns) multiply_add_patch<1>(product, row, column);
    }
  });
}

void multiply_add(const Matrix& a, const Matrix& b, Matrix& sums) {
  multiply_add({a.values.data(), a.columns, 1, b.values.data(), sums.values.data(), sums.rows, sums.columns,
                a.columns});
}

std::vector<int> WgmmaOperand::units() const {
  const auto field = [&](int shift) { return static_cast<int>((descriptor >> shift) & 0x3FFF) << 4; };
  const int start = field(0);
  const int leading = field(16);
  const int stride = field(32);
  const int width = std::array{0, 128, 64, 32}.at(descriptor >> 62);

  std::vector<int> offsets;
  offsets.reserve(count * k_bytes / unit_bytes);
  const auto take = [&](int offset) { offsets.push_back(swizzled(start + offset, width)); };
  if (!transposed) {
    for (int row = first; row < first + count; ++row) {
      for (int k = 0; k < k_bytes; k += unit_bytes) {
        take(row / 8 * stride +
             (width == 0 ? row % 8 * unit_bytes + k / unit_bytes * leading : row % 8 * width + k));
      }
    }
    return offsets;
  }
  for (int k = 0; k < k_bytes / element_bytes; ++k) {
    for (int row = first * element_bytes; row < (first + count) * element_bytes; row += unit_bytes) {
      take(width == 0 ? row / unit_bytes * stride + k % 8 * unit_bytes + k / 8 * leading
                      : row / width * leading + row % width + k % 8 * width + k / 8 * stride);
    }
  }
  return offsets;
}

std::vector<std::byte> WgmmaOperand::gather(SharedMemory& shared) const {
  std::vector<std::byte> bytes(static_cast<std::size_t>(count) * k_bytes);
  std::byte* next = bytes.data();
  for (const int offset : units()) {
    std::memcpy(next, shared.access(offset, unit_bytes), unit_bytes);
    next += unit_bytes;
  }
  return bytes;
}

Matrix WgmmaOperand::decode(std::span<const std::byte> bytes, Scalar type, bool k_first) const {
  const int depth = k_bytes / element_bytes;
  const float* table = type == i8 || type == f32 ? nullptr : decode_table(type);
  Matrix matrix = k_first ? Matrix(depth, count) : Matrix(count, depth);
  // The bytes are `lines` runs of `length` elements.
  const int lines = transposed ? depth : count;
  const int length = transposed ? count : depth;
  const int line_stride = transposed == k_first ? length : 1;
  const int element_stride = transposed == k_first ? 1 : lines;
  const auto fill = [&](auto size, auto value_of) {
    const std::byte* next = bytes.data();
    for (int line = 0; line < lines; ++line) {
      float* to = &matrix.values[std::size_t{1} * line * line_stride];
      for (int i = 0; i < length; ++i, next += size, to += element_stride)
        *to = value_of(read_bits(next, size));
    }
  };
  const auto look_up = [table](std::uint64_t bits) { return table[bits]; };
  if (table == nullptr) {
    fill(element_bytes, [type](std::uint64_t bits) { return factor_of(type, bits); });
  } else if (element_bytes == 2) {
    fill(std::integral_constant<int, 2>(), look_up);
  } else {
    fill(std::integral_constant<int, 1>(), look_up);
  }
  return matrix;
}

}  // namespace wavesmith::sim
