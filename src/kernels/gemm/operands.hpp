// What a GEMM's operands are: their sizes, their scales, and whether the loaders can take them as they lie.
#pragma once

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::kernels {

// Tile coordinates are 32-bit, and the last tile may reach past the edge.
inline constexpr std::int64_t max_gemm_extent = (1LL << 31) - 4096;
// With pitches up to this, a tile of 256 rows of f32 spans less than 2 GiB, so buffer instructions can
// reach all of it.
inline constexpr std::int64_t usual_pitch_limit = 1 << 21;
inline constexpr int max_epilogue_inputs = 8;
inline constexpr int scale_block = 128;
inline constexpr int mx_block = 32;

constexpr bool is_mx(Scaling scaling) { return scaling >= Scaling::mx_fp8; }
constexpr bool varies_along_k(Scaling scaling) { return scaling >= Scaling::row_block; }

// Of one element of the product's operand, which for packed formats is not one of its tensor.
constexpr int element_bits(Scalar stored, Scaling scaling) {
  if (scaling <= Scaling::mx_fp8) return bit_width(stored);
  return scaling == Scaling::mx_e2m1 ? 4 : 6;
}

// Of a format with three axes, counted from the front. 0 also stands for none, as neither is of use to a
// loader.
inline int contiguous_axis_of(const TensorFormat& format) {
  return (format.contiguous_axis.value_or(0) + 3) % 3;
}

inline bool uses_tf32(const GemmSpec& spec) {
  return spec.tf32 && spec.a.element == f32 && spec.accumulator() == f32;
}

// Whether the products need all the bits of f32 or f64.
inline bool is_wide(const GemmSpec& spec) {
  return (spec.a.element == f32 || spec.accumulator() == f64) && !uses_tf32(spec);
}

// Whether a wide product goes to the kernel of fma.cpp, which takes any strides and mixed types, but is slow.
bool uses_general_kernel(const GemmSpec& spec);
inline constexpr std::int64_t least_wide_side = 128;  // It does if N or K is below this.

// Whether one warpgroup loads with TMA while the others multiply with wgmma. Otherwise the kernel is
// pipelined: every wave both loads and multiplies.
inline bool is_warp_specialized(const Target& target, const GemmSpec& spec) {
  return target.has(Feature::tma) && target.has(Feature::wgmma) && !is_wide(spec);
}

// Whether the pipelined kernel is that of multistage.cpp, for cp.async, ldmatrix and mma.sync.
inline bool is_multistage(const Target& target, const GemmSpec& spec) {
  return target.has(Feature::cp_async) && !is_warp_specialized(target, spec) && !is_wide(spec);
}

// Of the sums that blocks pass to each other. Only an i32 result needs those of i8 to stay integers.
inline Scalar partial_sum_type(const GemmSpec& spec) {
  return spec.c.element == i32 ? i32 : spec.accumulator();
}

// Whether the second half of a gated B may start in the middle of a block of scales.
inline bool straddles_scale_blocks(const GemmSpec& spec) {
  return spec.epilogue.gated && spec.b_scaling == Scaling::block && spec.n / 2 % scale_block != 0;
}

// The most that a kernel may assume of a tensor with three axes.
TensorFormat format_of(const Tensor& tensor, Scalar element, std::optional<int> contiguous_axis = {});

// Refuses a spec that no kernel can meet on this chip.
void check_spec(const Target& target, const GemmSpec& spec);

enum class Side : std::uint8_t { a, b };

// Whether an operand is first copied into aligned rows along K.
bool needs_packing(const Target& target, const GemmSpec& spec, Side side);
// The spec as the kernel that multiplies sees it: with the copies in place of their operands, and without the
// promises that it has no use for, so that a plan accepts all that it can run.
GemmSpec packed_spec(const Target& target, GemmSpec spec);

}  // namespace wavesmith::kernels
