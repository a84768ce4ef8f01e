#include "wavesmith/kernels/epilogue.hpp"

#include <numbers>

#include "kernels/math_f64.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith {
namespace {

bool is_f64(const Value& x) { return x.type().element == f64; }

// x · sigmoid(y)
Value gated_by_sigmoid(const Value& x, const Value& y) {
  return x * (is_f64(x) ? kernels::sigmoid_f64(y) : fast_sigmoid(y));
}

}  // namespace

Epilogue Epilogue::gelu() {
  return {[](const EpilogueValues& v) {
    if (is_f64(v.x)) return v.x * kernels::normal_cdf_f64(v.x);
    return v.x * 0.5F * (erf(v.x * (1 / std::numbers::sqrt2)) + 1.0F);
  }};
}

Epilogue Epilogue::gelu_tanh() {
  // (1 + tanh(y)) / 2 is sigmoid(2y), and y is √(2/π) · (x + 0.044715 x³).
  constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {[](const EpilogueValues& v) {
    return gated_by_sigmoid(v.x, v.x * fma(v.x * v.x, 0.044715 * linear, linear));
  }};
}

Epilogue Epilogue::silu() {
  return {[](const EpilogueValues& v) { return gated_by_sigmoid(v.x, v.x); }};
}

Epilogue Epilogue::residual() {
  return {.function = [](const EpilogueValues& v) { return v.x + v.inputs[0]; }, .inputs = 1};
}

Epilogue Epilogue::swiglu() {
  return {.function = [](const EpilogueValues& v) { return gated_by_sigmoid(v.x, v.x) * v.up; },
          .gated = true};
}

}  // namespace wavesmith
