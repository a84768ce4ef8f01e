// From the products Q·Kᵀ and dO·Vᵀ to the softmax weights P and the scores' gradient dS.
#pragma once

#include "kernels/attention_backward/inputs.hpp"

namespace wavesmith::kernels {

// From this magnitude on, the rounding of a log-sum-exp could show in the weights. With a bias, such a row
// has a correction in the workspace, which is subtracted from the base-2 logarithm of each weight.
inline constexpr float coarse_log_sum = 2048;
// Without a bias, only the products can make it this large. f32 then cannot give their weights again, so the
// row's gradients are NaN, and not merely wrong.
inline constexpr float unresolved_log_sum = 0x1p17F;

// Where a register tile of scores lies within its sequence. The values are i32.
struct ScoreTile {
  Sequence sequence;
  Value head;
  Value first_query, first_key;             // Of the layout's corner.
  bool keys_are_rows = true;                // As in Sᵀ = K·Qᵀ.
  std::optional<DropoutMask> dropout = {};  // From `ScoreGradients::dropout_of`.
  bool reads_mask = true;  // Otherwise the mask tensor is known to change none of its scores.
};

// Half-open, and within the sequence. `end` is not below `begin`.
struct RowRange {
  Value begin, end;
};

// All of its vectors have an element for each slot of the tile.
class ScoreGradients {
 public:
  struct Weights {
    Value softmax;                // P with its headroom. It is 0 where a score is masked.
    std::optional<Value> slopes;  // The derivative of the rules.
    std::optional<Value> keeps;   // i1: those that dropout leaves.
  };

  // Declares the parameters of the mask, the rules and dropout, so make it once, outside any branch.
  explicit ScoreGradients(const BackwardInputs& inputs, bool applies_corrections = true);

  // Nothing without dropout. It runs Philox, so call it once for each head, in a whole wave.
  [[nodiscard]] std::optional<DropoutMask> dropout_of(const Sequence& sequence, const Value& head) const;

  // The queries that may see any of `count` keys, and the reverse.
  [[nodiscard]] RowRange queries_seeing(const Sequence& sequence, const Value& first_key, int count) const;
  [[nodiscard]] RowRange keys_seen(const Sequence& sequence, const Value& first_query, int count) const;

  // Takes the f32 products Q·Kᵀ, and the workspace's `log_sums` for their queries. It branches, and only a
  // tile on an edge pays for the causal mask, the window and the end of the keys.
  [[nodiscard]] Weights weights(const RegisterTile& products, const Value& log_sums,
                                const ScoreTile& tile) const;
  // What multiplies dO to give dV.
  [[nodiscard]] Value after_dropout(const Weights& weights) const;
  // The gradient of the final scores, which is that of an additive mask. It takes dO·Vᵀ and the `deltas`.
  [[nodiscard]] Value of_scores(const Weights& weights, const Value& products, const Value& deltas) const;
  // Whether the sums of dO·Vᵀ may start from the `deltas`, which saves an addition. Pass empty ones then.
  [[nodiscard]] bool may_start_from_deltas() const;
  // dS: the same before the rules. Times the scale, it is the gradient of Q·Kᵀ.
  [[nodiscard]] static Value before_rules(const Weights& weights, const Value& of_scores);

  // What the workspace holds for a log-sum-exp, and for a delta.
  [[nodiscard]] static Value log_sum_for(const BackwardProblem& problem, const Value& log_sum_exp);
  [[nodiscard]] static Value delta_for(const BackwardProblem& problem, const Value& delta);

 private:
  [[nodiscard]] Value position_offset(const Sequence& sequence) const;
  [[nodiscard]] Value changed_scores(const RegisterTile& products, const ScoreTile& tile,
                                     Weights& weights) const;
  [[nodiscard]] Value is_on_edge(const Shape& shape, const ScoreTile& tile) const;
  [[nodiscard]] Value is_visible(const RegisterTile& products, const ScoreTile& tile) const;
  [[nodiscard]] Value corrections_for(const RegisterTile& products, const ScoreTile& tile) const;

  const BackwardInputs& in_;
  Value rule_data_, corrections_;
  std::optional<MaskTensor> mask_;
  std::optional<Dropout> dropout_;
};

// For each slot of a tile, the f32 that `numbers` holds for its column. The pointer is to global or shared
// memory, and is aligned to 16 bytes.
Value load_for_columns(const Builder& b, const Value& numbers, const Layout& layout, const Team& team = {});

}  // namespace wavesmith::kernels
