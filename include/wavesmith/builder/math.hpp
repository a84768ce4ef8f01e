#pragma once

#include "wavesmith/builder/value.hpp"

namespace WAVESMITH_API wavesmith {

// All of these work elementwise on vectors.

/// For floats, these return the other operand if one is NaN, and treat -0 as less than +0.
Value min(const Operand& a, const Operand& b);
Value max(const Operand& a, const Operand& b);
Value abs(const Operand& x);
Value popcount(const Operand& x);
/// The zero bits above an integer's highest one. For 0 it is the type's width.
Value clz(const Operand& x);
/// The upper half of two integers' full product.
Value mul_hi(const Operand& a, const Operand& b);
/// Of 32-bit integers. Byte i of the result is the byte that hex digit i of `selector` names: 0 to 3 are
/// those of `low`, and 4 to 7 those of `high`. A digit counts modulo 8. A constant selector makes one
/// instruction.
Value permute_bytes(const Operand& low, const Operand& high, const Operand& selector);
/// Of any float, fp8 included. They give i1.
Value isnan(const Operand& x);
Value isinf(const Operand& x);
/// The quotient of two integers, rounded toward +∞.
Value ceil_div(const Operand& count, const Operand& size);

// Correctly rounded in f32 and f64. Here and below, 16-bit floats compute in f32 and round once more.
Value floor(const Operand& x);
Value ceil(const Operand& x);
Value round_even(const Operand& x);
Value sqrt(const Operand& x);
Value fma(const Operand& a, const Operand& b, const Operand& c);

// Our own approximations, for floats up to f32. The error bounds are in units in the last place (ulp) of f32,
// and hold for every input, including subnormals. Infinities and NaN give the same results as in C.
Value exp2(const Operand& x);   ///< 3 ulp
Value exp(const Operand& x);    ///< 3 ulp
Value log(const Operand& x);    ///< 2 ulp
Value log2(const Operand& x);   ///< 2 ulp, and exact for a power of two
Value rsqrt(const Operand& x);  ///< 3 ulp
Value tanh(const Operand& x);   ///< 3 ulp
Value erf(const Operand& x);    ///< 3 ulp
Value sin(const Operand& x);    ///< 2 ulp
Value cos(const Operand& x);    ///< 2 ulp
/// 4 ulp. A negative base needs a whole exponent, and pow(x, 0) and pow(1, y) are 1 even for NaN, as in C.
Value pow(const Operand& base, const Operand& exponent);

/// The hardware's exp2 instruction. It differs from `exp2` in that results below 2^-126 are flushed to zero.
Value fast_exp2(const Operand& x);
/// 1 / (1 + e^-x) in four instructions. The error is at most 4 + 2|x| ulp, and results below 2^-126 are
/// flushed to zero.
Value fast_sigmoid(const Operand& x);

// More of the chips' own approximations, in one or two instructions. Subnormal inputs, and results below
// 2^-126, may count as zero.
Value fast_exp(const Operand& x);         ///< 3 + 2|x| ulp
Value fast_log2(const Operand& x);        ///< 3 ulp or 2^-22, whichever is more
Value fast_log(const Operand& x);         ///< 5 ulp or 2^-21, whichever is more
Value fast_sqrt(const Operand& x);        ///< 3 ulp
Value fast_rsqrt(const Operand& x);       ///< 3 ulp
Value fast_reciprocal(const Operand& x);  ///< 2 ulp
/// a · fast_reciprocal(b): 4 ulp while |b| is within [2^-126, 2^126].
Value fast_divide(const Operand& a, const Operand& b);

/// The formats of four bits. Two lie in a byte, the earlier in its low half.
enum class Format4 {
  int4,   ///< -8 to 7, in two's complement.
  uint4,  ///< 0 to 15.
  e2m1,   ///< OCP's fp4: ±0, 0.5, 1, 1.5, 2, 3, 4 and 6.
};

/// The 4-bit numbers in an integer or a vector of integers, lowest first, as a vector of f16, bf16 or f32.
/// It is exact.
Value unpack4(const Operand& packed, Format4 format, Scalar to);
/// An even number of f16, bf16 or f32 as half as many u8. It rounds to nearest even and saturates, and NaN
/// becomes 0.
Value pack4(const Operand& values, Format4 format);

}  // namespace wavesmith
