#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "sim/shared_memory.hpp"

// Which lane and register holds which element, for each matrix instruction. This is written from the manuals
// and shares nothing with `tile`, so that a wrong layout there cannot cancel itself out.
namespace wavesmith::sim {

struct Cell {
  int row;
  int column;
};

struct Matrix {
  Matrix(int row_count, int column_count)
      : rows(row_count), columns(column_count), values(std::size_t{1} * rows * columns) {}

  float& operator[](Cell cell) { return values[cell.row * columns + cell.column]; }

  int rows;
  int columns;
  std::vector<float> values;
};

// B and the sums are row-major, with no gaps. The rows are a multiple of 4, and the columns of 8.
struct Product {
  const float* a;
  int a_row_stride;
  int a_k_stride;
  const float* b;
  float* sums;
  int rows;
  int columns;
  int depth;
};

// sums += a · b, in f32 and in the order of K. The chips' own order and rounding are not documented.
void multiply_add(const Product& product);
void multiply_add(const Matrix& a, const Matrix& b, Matrix& sums);

// CDNA2's MFMAs of f16 and bf16 flush subnormals to zero in their operands and results, whatever the mode.
bool flushes_subnormals(const Target& target, Scalar input);
// `decode_table(input)`, with the subnormals flushed.
const float* flushing_table(Scalar input);
constexpr std::uint32_t flushed_f32(std::uint32_t bits) {
  return (bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits;
}

// A of an MFMA that is `size` wide, with `length` elements in a lane. B is its transpose.
constexpr Cell mfma_operand(int size, int length, int bits, int lane, int element) {
  const int group = lane / size;
  if (length == 32 && bits == 8) {  // f8f6f4 holds bytes in two runs of 16, half of K apart.
    return {lane % size, (1024 / size) * (element / 16) + 16 * group + element % 16};
  }
  return {lane % size, length * group + element};
}

constexpr Cell mfma_sums(int size, int lane, int element) {
  return {8 * (element / 4) + 4 * (lane / size) + element % 4, lane % size};
}

constexpr Cell mfma_f64_sums(int lane, int element) { return {4 * element + lane / 16, lane % 16}; }

// One warp's 16 rows of a wgmma or mma.sync: its sums, or its A. `run` elements in a row are adjacent: 2 of
// the sums, and of an operand as many as fill a register.
constexpr Cell hopper_fragment(int run, int lane, int element) {
  return {lane / 4 + 8 * (element / run % 2),
          4 * run * (element / (2 * run)) + run * (lane % 4) + element % run};
}

constexpr Cell mma_sync_b(int run, int lane, int element) {
  return {4 * run * (element / run) + run * (lane % 4) + element % run, lane / 4};
}

// An element of a matrix instruction's operand. f32 is read as tf32, which drops 13 bits of the mantissa.
float factor_of(Scalar type, std::uint64_t bits);

// A wgmma operand in shared memory: `count` of its rows (M or N) from `first`, by 32 bytes of K.
struct WgmmaOperand {
  std::uint64_t descriptor;
  int element_bytes;
  bool transposed;
  int first;
  int count;

  // The offsets of its units of 16 bytes, and the bytes there.
  [[nodiscard]] std::vector<int> units() const;
  [[nodiscard]] std::vector<std::byte> gather(SharedMemory& shared) const;
  // What `gather` gave, as rows × K, or as K × rows.
  [[nodiscard]] Matrix decode(std::span<const std::byte> bytes, Scalar type, bool k_first) const;
};

}  // namespace wavesmith::sim
