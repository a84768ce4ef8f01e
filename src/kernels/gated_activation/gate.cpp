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
constexpr double normal_density_at_zero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
constexpr long double gate_ulp = 0x1p-23L, gate_smallest = 0x1p-126L;

// Each activation is g times a share between 0 and 1, which but for the exact GELU is a logit's sigmoid.
Value logit_of(const Gate& gate, const Value& g) {
  if (gate.activation == Gate::Activation::gelu_tanh) return g * fma(g * g, gelu_cubic, gelu_linear);
  return gate.alpha == 1 ? g : g * gate.alpha;
}

Value normal_share(const Value& g) { return 0.5F * (erf(g * (1 / std::numbers::sqrt2)) + 1.0F); }

long double exact_logit(const Gate& gate, long double g) {
  return g * (gate.activation == Gate::Activation::gelu_tanh ? gelu_linear + gelu_cubic * g * g : gate.alpha);
}

Expected exact_sigmoid(long double logit) {
  const long double share = 1 / (1 + std::exp(-logit));
  return {share, std::min(8.0L, (4 + 5 * std::abs(logit)) * share) * gate_ulp + gate_smallest};
}

Expected exact_share(const Gate& gate, long double g) {
  if (gate.activation != Gate::Activation::gelu) return exact_sigmoid(exact_logit(gate, g));
  return {std::erfc(-g / std::numbers::sqrt2_v<long double>) / 2, 4 * gate_ulp};
}

// The gate and the factor that its activation multiplies.
std::pair<Value, Value> limited(const Gate& gate, const Value& given_gate, const Value& given_up) {
  Value g = cast(given_gate, f32), u = cast(given_up, f32);
  if (const std::optional<double> limit = gate.limit) {
    // `min` and `max` would turn NaN into the limit.
    g = select(g > *limit, *limit, g);
    u = select(u > *limit, *limit, select(u < -*limit, -*limit, u));
  }
  return {g, gate.activation == Gate::Activation::gpt_oss ? u + 1.0F : u};
}

std::pair<long double, long double> limited(const Gate& gate, long double g, long double u) {
  if (gate.limit) {
    const long double top = static_cast<float>(*gate.limit);
    g = std::min(g, top);
    u = std::clamp(u, -top, top);
  }
  return {g, gate.activation == Gate::Activation::gpt_oss ? u + 1 : u};
}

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
  const auto [g, u] = limited(*this, gate, up);
  return g * (activation == Activation::gelu ? normal_share(g) : fast_sigmoid(logit_of(*this, g))) * u;
}

std::pair<Value, Value> Gate::slopes(const Value& gate, const Value& up) const {
  const auto [g, u] = limited(*this, gate, up);
  Value share, bell, stretch;  // The share's derivative times g is bell · stretch.
  if (activation == Activation::gelu) {
    share = normal_share(g);
    bell = exp(g * g * -0.5F);
    stretch = g * normal_density_at_zero;
  } else {
    const Value logit = logit_of(*this, g);
    share = fast_sigmoid(logit);
    bell = share * fast_sigmoid(-logit);  // 1 − share would cancel.
    stretch = activation == Activation::gelu_tanh ? g * fma(g * g, 3 * gelu_cubic, gelu_linear) : logit;
  }
  // Far out, the stretch may overflow.
  const Value by_gate = select(bell == 0.0F, share, fma(bell, stretch, share)) * u, by_up = g * share;
  if (!limit) return {by_gate, by_up};
  return {select(cast(gate, f32) > *limit, 0.0F, by_gate), select(abs(cast(up, f32)) > *limit, 0.0F, by_up)};
}

std::pair<Expected, Expected> Gate::exact_slopes(double gate, double up) const {
  const auto [g, u] = limited(*this, gate, up);
  const Expected share = exact_share(*this, g);
  long double exponent = g * g / 2, bell = std::exp(-exponent), stretch = g * normal_density_at_zero;
  if (activation != Activation::gelu) {
    exponent = exact_logit(*this, g);
    bell = share.value * exact_sigmoid(-exponent).value;
    stretch = activation == Activation::gelu_tanh ? g * (gelu_linear + 3 * gelu_cubic * g * g) : exponent;
  }
  const long double bend = bell == 0 ? 0 : bell * stretch;
  const long double bend_error = bell == 0 ? 0 : std::abs(bend) * (16 + 6 * std::abs(exponent)) * gate_ulp;
  const long double error = share.error + bend_error + 2 * gate_ulp * share.value + 0x1p10L * gate_smallest;
  Expected by_gate{(share.value + bend) * u, error * std::abs(u) + gate_smallest};
  Expected by_up{g * share.value, std::abs(g) * (share.error + gate_ulp * share.value) + gate_smallest};
  if (limit && gate > static_cast<float>(*limit)) by_gate = {};
  if (limit && std::abs(up) > static_cast<float>(*limit)) by_up = {};
  return {by_gate, by_up};
}

Expected Gate::exactly(const Expected& gate, const Expected& up) const {
  const auto [g, u] = limited(*this, gate.value, up.value);
  const Expected share = exact_share(*this, g);
  // No activation has a slope of more than 1.13.
  const long double activated = g * share.value;
  const long double error = 1.13L * gate.error + std::abs(g) * share.error + gate_smallest;
  const long double value = activated * u;
  const bool is_uncertain = gate.may_be_non_finite || up.may_be_non_finite;
  if (!std::isfinite(value))
    return {value, 0, is_uncertain || (std::isinf(u) && std::abs(activated) <= error)};
  return {value,
          error * (std::abs(u) + up.error) + std::abs(activated) * up.error + 2 * gate_ulp * std::abs(value) +
              gate_smallest,
          is_uncertain};
}

}  // namespace wavesmith::kernels
