// Packed weights: what `pack_weights` writes, and what `quantized_linear` and `moe` read.
//
// A packed tensor is i32 [experts, words]. One expert's N×K matrix has these sections, each on a 128-byte
// line:
//
//     tag     4 words that name the layout, N and K. Kernels give NaN for any other tag than they expect.
//     codes   [row group][chunk][8 rows][64 bytes]. A chunk has 128 elements of K in 4 bits, or 64 in 8 bits.
//     scales  [step][row][the step's groups], where a step is 128 elements of K.
//     order   With act-order, the column of x that each of the K positions multiplies, as i32.
//
// The four lanes that share a row of the matrix instruction's A operand each read a quarter of its 64 bytes.
// A quarter holds 8 elements of every 32 in the chunk, in the order in which that lane needs them.
//
// Integer codes are unsigned, and a weight is (code - zero point) · scale. A scale's entry is the scale, and
// then, if there are zero points, an unsigned integer of the same size. Without them the zero point is 8, or
// 128. MXFP4's entry is its exponent byte. Rows are padded to a multiple of 16, and K to whole steps. Padding
// may hold any code, but its scales must be finite, and its columns in `order` below K.
#pragma once

#include <array>
#include <random>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

enum class WeightCode { int4, int8, mxfp4 };

struct PackedFormat {
  WeightCode code = WeightCode::int4;
  /// 32, 64 or 128. A checkpoint's larger groups, and scales by channel, are repeated for each 128.
  int group = 128;
  Scalar scale = bf16;  ///< bf16, f16 or f32; u8 for MXFP4.
  bool has_zero_points = false;
  bool has_order = false;
};

struct PackedLayout {
  static constexpr int step = 128;      ///< Elements of K.
  static constexpr int run = 32;        ///< Elements of K, of which each quarter has 8.
  static constexpr int group_rows = 8;  ///< Rows of a row group.
  static constexpr int row_bytes = 64;  ///< Of one row in a chunk.
  static constexpr int chunk_bytes = group_rows * row_bytes;
  static constexpr int codes_offset = 128;

  PackedLayout(const Target& target, const PackedFormat& of, std::int64_t rows, std::int64_t columns);

  [[nodiscard]] int bits() const { return format.code == WeightCode::int8 ? 8 : 4; }
  [[nodiscard]] std::int64_t padded_rows() const { return (n + 15) / 16 * 16; }
  [[nodiscard]] std::int64_t steps() const { return (k + step - 1) / step; }
  [[nodiscard]] int chunks_per_step() const { return bits() / 4; }
  [[nodiscard]] int groups_per_step() const { return step / format.group; }
  [[nodiscard]] int entry_bytes() const { return byte_size(format.scale) * (format.has_zero_points ? 2 : 1); }
  /// Of one row's entries for one step.
  [[nodiscard]] int step_scale_bytes() const { return groups_per_step() * entry_bytes(); }
  [[nodiscard]] std::int64_t row_group_bytes() const { return steps() * chunks_per_step() * chunk_bytes; }

  // In bytes, from the start of an expert.
  [[nodiscard]] std::int64_t scales_offset() const;
  [[nodiscard]] std::int64_t order_offset() const;
  [[nodiscard]] std::int64_t bytes() const;

  /// The position in its run of a quarter's element, from 0 to 7.
  [[nodiscard]] int position_in_run(int quarter, int element) const;
  /// Which nibble or byte of the quarter's 4 or 8 bytes for that run holds the element.
  [[nodiscard]] int place_of(int element) const;
  [[nodiscard]] std::array<std::int32_t, 4> tag() const;

  PackedFormat format;
  std::int64_t n = 0;
  std::int64_t k = 0;
  bool has_spread_pairs = false;   ///< A quarter has pairs that lie 8 apart, and otherwise 8 neighbours.
  bool has_plain_nibbles = false;  ///< Otherwise nibbles j and j + 4 are a pair, which one mask extracts.
};

/// Declares the attributes that describe packed weights: `weight_format`, `group_size`, `scale_dtype`,
/// `zero_points` and `act_order`. If `other_formats` is not empty, those choices of `weight_format` come
/// first.
void declare_packed_format(Signature& s, std::vector<std::string> other_formats = {});
/// It is empty if `weight_format` is one of the others.
std::optional<PackedFormat> packed_format_of(const Bindings& bindings);
/// The words of one expert, for a signature that has called `declare_packed_format`.
Formula packed_words(const Formula& n, const Formula& k);

/// Whether the expert at this i32 pointer has the layout's tag. If it has not, a simulator stops.
Value has_tag(const Builder& b, const PackedLayout& layout, const Value& expert);

/// One row of exact weights, by the columns of x. `packed` has both its axes. A wrong tag gives NaN.
std::vector<double> dequantized_row(const PackedLayout& layout, const HostTensor& packed, std::int64_t expert,
                                    std::int64_t row);
/// The words of random experts whose weights are mostly below 1, for samples.
std::vector<double> random_packed_words(const PackedLayout& layout, std::int64_t experts,
                                        std::mt19937_64& random);

}  // namespace wavesmith::kernels
