// The arithmetic of the weight stream: a wave's product for one step, and its accumulators.
//
// With mma.sync the weights are the A operand, and a lane has two rows of a tile. With MFMA they are B, and
// it has one. Either way a lane's accumulators belong to the rows that it loads, and so to the scales that it
// has.
#pragma once

#include "kernels/quantized_linear/weight_loads.hpp"

namespace wavesmith::kernels {

class StepProduct {
 public:
  StepProduct(const Builder& b, const StreamProblem& problem, const StreamConfig& config,
              const StreamSizes& sizes);

  /// `step_start` is the first token's x for this step, in shared memory.
  void multiply_step(const std::vector<RowStep>& loaded, const Value& step_start);
  /// Keeps the compiler from moving the scaling of earlier steps past this point.
  void finish_scaling();
  /// The four f32 accumulators for one tile and one instruction's tokens.
  [[nodiscard]] Value totals(int tile, int atom) const { return totals_[tile * atoms_ + atom]; }
  [[nodiscard]] int atoms() const { return atoms_; }

 private:
  [[nodiscard]] Value no_sums() const;
  [[nodiscard]] Value read_x(const Value& step_start, int atom, int run) const;
  [[nodiscard]] Value weights_of(const RowStep& loaded, int run) const;
  [[nodiscard]] Value add_product(const std::vector<Value>& weights, const Value& x, const Value& sums) const;
  [[nodiscard]] Value by_row(const std::vector<RowStep>& loaded, int tile,
                             const std::function<Value(const Value&)>& number) const;

  const Builder& b_;
  const StreamProblem& problem_;
  const StreamConfig& config_;
  const StreamSizes& sizes_;
  std::optional<PackedLayout> layout_ = problem_.layout(b_.target());
  bool is_mfma_ = sizes_.lane_rows == 1;
  int run_words_ = problem_.bits() / 4;
  int atoms_ = (config_.tokens + sizes_.atom_tokens - 1) / sizes_.atom_tokens;
  int runs_per_group_ = (problem_.packed ? problem_.packed->group : PackedLayout::step) / PackedLayout::run;
  Value lane_ = b_.lane_id();
  Value quarter_ = sizes_.quarter(b_);
  std::vector<Var> totals_;
};

}  // namespace wavesmith::kernels
