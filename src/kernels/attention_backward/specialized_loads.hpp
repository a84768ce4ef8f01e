// What a pass's producer loads by TMA, and how the consumers get it. Unlike in a `TileQueue`, all the tiles
// of a stage share one pair of mbarriers, and nothing small lies between the tiles, which fill shared memory.
#pragma once

#include "kernels/attention_backward/specialized_items.hpp"
#include "wavesmith/builder/hopper.hpp"

namespace wavesmith::kernels {

// One side's operands of the two products that give S and dP: Q and dO, or K and V.
struct ScoreOperands {
  SharedTile of_scores;
  std::optional<SharedTile> of_gradients;
};

struct StepOperands : ScoreOperands {
  Value log_sums, deltas;  // Shared f32*, in a step of queries.
};

// The stages of one side's operands.
class OperandStages {
 public:
  OperandStages(const BackwardInputs& inputs, const BackwardPass& pass, bool is_kept);

  [[nodiscard]] int bytes() const;
  // `row` counts within the item's sequence.
  void load(const PassItem& item, const Value& query_head, const Value& row, const Value& stage,
            const Value& landed) const;
  [[nodiscard]] ScoreOperands at(const Value& stage) const;

 private:
  const BackwardInputs& in_;
  bool is_of_keys_;
  std::vector<std::pair<SharedTile, hopper::TensorMap>> sources_;
};

// Which stage of a ring comes next, and the mbarriers that say when it is full and when it is free.
class StageRing {
 public:
  StageRing(const Builder& b, std::string_view name, int stages);

  using Fill = std::function<void(const Value& stage, const Value& landed)>;

  // Waits for a free stage. The whole warp runs `fill`, and then one lane runs `load`, which starts TMA
  // copies of `bytes`.
  void push(int bytes, const Fill& fill, const Fill& load);
  // Waits for the oldest stage, and gives its index.
  [[nodiscard]] Value front() const;
  [[nodiscard]] Value stage() const { return stage_; }
  // Frees it. Its wgmmas must have been waited for.
  void pop();

 private:
  void advance();

  Builder b_;
  int stages_;
  Value full_, free_;
  Var stage_, parity_;
};

class PassLoads {
 public:
  // Make it outside any loop or branch.
  PassLoads(const BackwardInputs& inputs, const PassItems& items, const BackwardPass& pass);

  // Loads all of the block's items. One warp calls it.
  void produce();

  // For the consumers.
  [[nodiscard]] Value item_note() const;
  // After `item_note`. Call it for each product, or the compiler holds all their descriptors in registers.
  [[nodiscard]] ScoreOperands kept() const;
  void pop_item() { item_ring_.pop(); }
  [[nodiscard]] StepOperands step() const;
  void pop_step() { step_ring_.pop(); }

 private:
  void push_item(const PassItem& item);
  void push_step(const PassItem& item, const StepCursor& step);
  void copy_row_totals(const Value& workspace_row, const Value& stage) const;
  void write_note(const Value& stage, const Value& note) const;

  const BackwardInputs& in_;
  const PassItems& items_;
  const BackwardPass& pass_;
  OperandStages kept_, stepped_;
  StageRing item_ring_, step_ring_;
  Value notes_;
  Value row_totals_;  // For each stage of queries, its log-sums and then its deltas.
};

}  // namespace wavesmith::kernels
