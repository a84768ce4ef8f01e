#include "kernels/gated_activation/gate.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// (1 + tanh(y)) / 2 is sigmoid(2y), and y is √(2/π) · (x + 0.044715 x³).
constexpr double gelu_linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715 * gelu_linear;

}  // namespace

void declare_gate(Signature& s) {
  s.choice("activation", {"silu", "gelu", "gelu_tanh", "gpt_oss"},
           "The function of the gate. gpt_oss is gate · sigmoid(alpha · gate) · (up + 1).");
  s.real(
       "limit", {},
       "Caps the gate at this, and clamps up to ± this, before the activation. For gpt_oss the default is 7.")
      .within(1e-30, 1e30);
  s.real("alpha", {}, "Multiplies the sigmoid's argument. The default is 1 for silu, and 1.702 for gpt_oss.")
      .within(1e-6, 1e6);
  s.require("!has_alpha || activation_is_silu || activation_is_gpt_oss",
            "\"alpha\" goes with the activations silu and gpt_oss.");
}

Gate Gate::of(const Bindings& given) {
  Gate gate{static_cast<Activation>(given.choice_index("activation"))};
  if (gate.activation == Activation::gpt_oss) gate = {Activation::gpt_oss, 7, 1.702};
  if (given.has("limit")) gate.limit = given.real("limit");
  if (given.has("alpha")) gate.alpha = given.real("alpha");
  return gate;
}

Value Gate::operator()(const Value& gate, const Value& up) const {
  Value g = cast(gate, f32), u = cast(up, f32);
  if (limit) {
    // `min` and `max` would turn NaN into the limit.
    g = select(g > *limit, *limit, g);
    u = select(u > *limit, *limit, select(u < -*limit, -*limit, u));
  }
  if (activation == Activation::gelu) return g * 0.5F * (erf(g * (1 / std::numbers::sqrt2)) + 1.0F) * u;
  if (activation == Activation::gelu_tanh)
    return g * fast_sigmoid(g * fma(g * g, gelu_cubic, gelu_linear)) * u;
  if (activation == Activation::gpt_oss) u = u + 1.0F;
  return g * fast_sigmoid(alpha == 1 ? g : g * alpha) * u;
}

Expected Gate::exactly(const Expected& gate, const Expected& up) const {
  constexpr long double ulp = 0x1p-23L, smallest = 0x1p-126L;
  long double g = gate.value, u = up.value;
  if (limit) {
    const long double top = static_cast<float>(*limit);
    g = std::min(g, top);
    u = std::clamp(u, -top, top);
  }
  if (activation == Activation::gpt_oss) u += 1;

  // Each activation is g times a share between 0 and 1, and has a slope of at most 1.13.
  long double share = std::erfc(-g / std::numbers::sqrt2_v<long double>) / 2, share_error = 4 * ulp;
  if (activation != Activation::gelu) {
    const long double logit =
        g * (activation == Activation::gelu_tanh ? gelu_linear + gelu_cubic * g * g : alpha);
    share = 1 / (1 + std::exp(-logit));
    share_error = std::min(8.0L, (4 + 5 * std::abs(logit)) * share) * ulp + smallest;
  }
  const long double activated = g * share;
  const long double error = 1.13L * gate.error + std::abs(g) * share_error + smallest;
  const long double value = activated * u;
  const bool is_uncertain = gate.may_be_non_finite || up.may_be_non_finite;
  if (!std::isfinite(value))
    return {value, 0, is_uncertain || (std::isinf(u) && std::abs(activated) <= error)};
  return {value,
          error * (std::abs(u) + up.error) + std::abs(activated) * up.error + 2 * ulp * std::abs(value) +
              smallest,
          is_uncertain};
}

}  // namespace wavesmith::kernels
