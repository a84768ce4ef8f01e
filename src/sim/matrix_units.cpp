#include "sim/matrix_units.hpp"

#include "support/bits.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim {
namespace {

constexpr int k_bytes = 32;
constexpr int unit_bytes = 16;

}  // namespace

float factor_of(Scalar type, std::uint64_t bits) {
  if (type == i8) return static_cast<float>(sign_extend(bits, 8));
  if (type == f32) return as_float(bits & ~low_bits(13));
  return decode_table(type)[bits];
}

void multiply_add(const Matrix& a, const Matrix& b, Matrix& sums) {
  constexpr int strip = 8;  // Every N is a multiple, and a fixed width lets the compiler use vectors.
  for (int row = 0; row < sums.rows; ++row) {
    for (int column = 0; column < sums.columns; column += strip) {
      std::array<float, strip> partial{};
      std::memcpy(partial.data(), &sums[{row, column}], sizeof(partial));
      for (int k = 0; k < a.columns; ++k) {
        const float factor = a.values[row * a.columns + k];
        const float* others = &b.values[k * b.columns + column];
#pragma GCC unroll 8
        for (int i = 0; i < strip; ++i) partial[i] += factor * others[i];
      }
      std::memcpy(&sums[{row, column}], partial.data(), sizeof(partial));
    }
  }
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
  for (const int offset : units()) next = std::copy_n(shared.access(offset, unit_bytes), unit_bytes, next);
  return bytes;
}

Matrix WgmmaOperand::decode(std::span<const std::byte> bytes, Scalar type, bool k_first) const {
  const int depth = k_bytes / element_bytes;
  const float* table = type == i8 || type == f32 ? nullptr : decode_table(type);
  Matrix matrix = k_first ? Matrix(depth, count) : Matrix(count, depth);
  for (int row = 0; row < count; ++row) {
    for (int k = 0; k < depth; ++k) {
      const std::size_t index = transposed ? k * count + row : row * depth + k;
      const std::uint64_t bits = read_bits(&bytes[index * element_bytes], element_bytes);
      matrix[k_first ? Cell{k, row} : Cell{row, k}] = table != nullptr ? table[bits] : factor_of(type, bits);
    }
  }
  return matrix;
}

}  // namespace wavesmith::sim
