#pragma once

#include "wavesmith/builder/value.hpp"

namespace WAVESMITH_API wavesmith {

// All of these work elementwise on vectors.

/// For floats, these return the other operand if one is NaN, and treat -0 as less than +0.
Value min(const Operand& a, const Operand& b);
Value max(const Operand& a, const Operand& b);
Value abs(const Operand& x);
Value popcount(const Operand& x);
/// The quotient of two integers, rounded toward +∞.
Value ceil_div(const Operand& count, const Operand& size);

// Correctly rounded in f32 and f64. Here and below, 16-bit floats compute in f32 and round once more.
Value floor(const Operand& x);
Value round_even(const Operand& x);
Value sqrt(const Operand& x);
Value fma(const Operand& a, const Operand& b, const Operand& c);

// Our own approximations, for floats up to f32. The error bounds are in units in the last place (ulp) of f32,
// and hold for every input, including subnormals. Infinities and NaN give the same results as in C.
Value exp2(const Operand& x);   ///< 3 ulp
Value exp(const Operand& x);    ///< 3 ulp
Value log(const Operand& x);    ///< 2 ulp
Value rsqrt(const Operand& x);  ///< 3 ulp
Value tanh(const Operand& x);   ///< 3 ulp
Value erf(const Operand& x);    ///< 3 ulp
Value sin(const Operand& x);    ///< 2 ulp
Value cos(const Operand& x);    ///< 2 ulp

/// The hardware's exp2 instruction. It differs from `exp2` in that results below 2^-126 are flushed to zero.
Value fast_exp2(const Operand& x);
/// 1 / (1 + e^-x) in four instructions. The error is at most 4 + 2|x| ulp, and results below 2^-126 are
/// flushed to zero.
Value fast_sigmoid(const Operand& x);

}  // namespace wavesmith
