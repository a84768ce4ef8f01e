// The work of a pass: its items, the order in which blocks take them, and each item's steps.
#pragma once

#include "kernels/attention_backward/mask_summary.hpp"
#include "kernels/attention_backward/specialized_pass.hpp"

namespace wavesmith::kernels {

// A kept tile. One of queries has a single head, and no split.
struct PassItem : KeyItem {
  Value steps;
  Value first_step_row;
  Value row_change;  // From one tile of the steps to the next. It may be negative.
};

// The tile and the query head of an item's current step. The heads change fastest.
class StepCursor {
 public:
  StepCursor(const Builder& b, const PassItem& item);

  void advance();

  Var row, head;

 private:
  const PassItem& item_;
};

// Blocks draw tickets from a counter. A unit is the tiles of one head, or of one split of a GQA group, and
// the units go one after another, so that the blocks at work share what they load.
//
// Under a causal mask the tiles' lengths differ. A ticket is then for a long tile and a short one, whose
// steps go in opposite directions. That keeps all of a unit's blocks at two places, however large it is. The
// last units instead go a tile at a time and longest first, so that the blocks end together.
class PassItems {
 public:
  PassItems(const BackwardInputs& inputs, const ScoreGradients& gradients, const BackwardPass& pass);

  // Runs `body` for each item that this block gets. One warp calls it.
  void for_each(const std::function<void(const PassItem&)>& body) const;

  [[nodiscard]] const std::optional<MaskSummary>& mask_summary() const { return mask_summary_; }

  // An item as i32s, for the consumers. A first number of -1 says that there are no more.
  [[nodiscard]] int note_length() const;
  [[nodiscard]] Value note_of(PassItem item) const;
  [[nodiscard]] PassItem item_of(const Value& note) const;

 private:
  [[nodiscard]] bool is_triangular() const;
  // `rank` counts a unit's tiles from the longest.
  [[nodiscard]] PassItem item_at(const Value& unit, const Value& rank, const Value& is_reversed) const;
  [[nodiscard]] std::vector<Value*> noted_fields(PassItem& item) const;

  const BackwardInputs& in_;
  const ScoreGradients& gradients_;
  const BackwardPass& pass_;
  Value counters_, unit_tiles_, item_heads_;
  std::optional<MaskSummary> mask_summary_;
};

}  // namespace wavesmith::kernels
