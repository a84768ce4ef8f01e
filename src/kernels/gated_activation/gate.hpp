// What the operators with a gated activation share: its attributes, its formula on the device, and its
// reference.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "wavesmith/builder/value.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

// Declares the attributes "activation", "limit" and "alpha".
void declare_gate(Signature& s);

// activation(gate) · up. With a limit, the gate is first capped at it, and up is clamped to ±limit.
struct Gate {
  enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, gpt_oss };

  // Reads the attributes of `declare_gate`.
  static Gate of(const Bindings& given);

  // Takes scalars or vectors of any float up to f32, and gives f32. NaN passes through the limit.
  [[nodiscard]] Value operator()(const Value& gate, const Value& up) const;
  // The exact result. Its error covers that of the operands and that of the device's formula.
  [[nodiscard]] Expected exactly(const Expected& gate, const Expected& up) const;

  // The derivatives of the result by the gate and by up. Beyond the limit they are 0, and at it they are not.
  [[nodiscard]] std::pair<Value, Value> slopes(const Value& gate, const Value& up) const;
  [[nodiscard]] std::pair<Expected, Expected> exact_slopes(double gate, double up) const;

  Activation activation = Activation::silu;
  std::optional<double> limit = {};
  double alpha = 1;  // SiLU and gpt-oss's form take the sigmoid of alpha · gate.
};

}  // namespace wavesmith::kernels
