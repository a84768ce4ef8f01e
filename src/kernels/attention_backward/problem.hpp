// What the kernels of "attention_backward" are compiled for.
#pragma once

#include "kernels/attention/definition.hpp"

namespace wavesmith::kernels {

inline constexpr int max_backward_head_size = 256;

// A score rule together with the derivative of its `change`, which gets the score before and after it. An
// empty `slope` stands for 1.
struct DifferentiableRule {
  ScoreRule rule;
  std::function<Value(const Value& score, const Value& changed, const ScorePlace&)> slope = nullptr;
  bool may_mask = false;  // Whether it can give minus infinity, as any of the caller's can.
};

struct BackwardProblem {
  [[nodiscard]] int head_columns() const { return padded_head_size(head_size); }
  [[nodiscard]] int value_columns() const { return padded_head_size(value_size); }
  // P is computed times this power of two, which keeps a long row's weights within f16's normal range.
  [[nodiscard]] int headroom() const { return element == f16 ? 14 : 0; }
  // Whether a mask or a rule of the caller's may add anything to a score.
  [[nodiscard]] bool has_any_bias() const { return (mask && !mask->is_boolean()) || has_own_changes(); }
  [[nodiscard]] bool has_own_changes() const {
    return std::ranges::any_of(rules,
                               [](const DifferentiableRule& one) { return one.may_mask && one.rule.change; });
  }
  // Whether some queries see more keys than others, as far as a kernel skips tiles for it.
  [[nodiscard]] bool is_banded() const { return window.before || window.after; }

  Scalar element = bf16;
  int head_size = 128;
  int value_size = 128;
  int alignment = 16;      // Every row of q, k, v, o and their gradients starts at a multiple of these bytes.
  bool near_rows = false;  // Whether their row strides lie in [0, near_row_limit].
  bool is_variable_length = false;
  bool aligns_first_key = false;
  Window window = {};  // A causal mask is one whose `after` is 0. Both are at most `max_attention_length`.
  std::vector<DifferentiableRule> rules = {};  // The soft cap, ALiBi and the caller's own, in that order.
  std::optional<MaskForm> mask = {};
  std::optional<Scalar> sinks = {};  // Only if their gradient is wanted.
  double dropout = 0;
  bool wants_mask_gradient = false;
  bool is_deterministic = false;
  bool is_batch_invariant = false;  // It is then deterministic too.
};

// Some matrix instructions flush subnormal operands, and in f16 most of dS can be that small. It is then
// multiplied by a power of two, its unit, which a kernel of its own finds for each sequence and KV head.
inline bool needs_gradient_units(const Target& target, const BackwardProblem& problem) {
  return problem.element == f16 && target.has(Feature::flushed_subnormals);
}

// The specialisation holds a `BackwardProblem`.
Implementation specialized_backward();
Implementation portable_backward();
Reference attention_backward_reference();

}  // namespace wavesmith::kernels
