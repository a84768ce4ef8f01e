// What the epilogues need in f64, where the chips have no approximate instructions to start from.
#pragma once

#include "wavesmith/builder/value.hpp"

namespace wavesmith::kernels {

// 1 / (1 + e^-x)
Value sigmoid_f64(const Value& x);
// The standard normal distribution function, (1 + erf(x / √2)) / 2, without cancellation where x < 0.
Value normal_cdf_f64(const Value& x);

}  // namespace wavesmith::kernels
