#pragma once

#include "wavesmith/builder/value.hpp"

namespace WAVESMITH_API wavesmith {

// All of these work on each element of a vector.

/// Of floats, NaN loses to a number, and -0 is below +0.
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

// Our own expansions, for floats up to f32. The bounds are in units in the last place of f32. They hold for
// every input, subnormals included; infinities and NaN give what C gives.
Value exp2(const Operand& x);   ///< 3 ulp
Value exp(const Operand& x);    ///< 3 ulp
Value log(const Operand& x);    ///< 2 ulp
Value rsqrt(const Operand& x);  ///< 3 ulp
Value tanh(const Operand& x);   ///< 3 ulp
Value erf(const Operand& x);    ///< 3 ulp
Value sin(const Operand& x);    ///< 2 ulp
Value cos(const Operand& x);    ///< 2 ulp

/// The chip's own single instruction: `exp2`, but results below 2^-126 are zero.
Value fast_exp2(const Operand& x);
/// 1 / (1 + e^-x), in four instructions. It errs by up to 4 + 2|x| ulp, and results below 2^-126 are zero.
Value fast_sigmoid(const Operand& x);

}  // namespace wavesmith
