// The loads of the weight stream: where a lane's codes and scales are, and their two ways into its registers.
#pragma once

#include "kernels/quantized_linear/stream_sizes.hpp"

namespace wavesmith::kernels {

/// One step of one row.
struct RowStep {
  Var codes;
  Var scales;
};

class WeightLoads {
 public:
  /// `ring` is the shared memory for staged steps.
  WeightLoads(const Builder& b, const StreamProblem& problem, const StreamSizes& sizes,
              const StreamBlock& block, Value ring);

  /// A row beyond the last repeats the last.
  void add_row(const Value& wanted);

  /// Straight to registers, for each of the lane's rows.
  [[nodiscard]] std::vector<RowStep> load_step(const Value& step) const;
  /// To a slot of the ring, by cp.async. A wait and a wave barrier must come before `read_step`.
  void copy_weights(const Value& slot, const Value& step) const;
  [[nodiscard]] std::vector<RowStep> read_step(const Value& slot) const;

 private:
  struct Row {
    Value index;
    Value codes;  // A u8 pointer to its first chunk.
  };

  [[nodiscard]] int chunk_stride() const;
  [[nodiscard]] Value chunk_address(const Row& row, const Value& step, int chunk) const;
  [[nodiscard]] Value is_within_k(const Value& step, int chunk) const;
  [[nodiscard]] Value load_codes(const Row& row, const Value& step) const;
  [[nodiscard]] Value scale_address(const Value& row, const Value& step) const;
  [[nodiscard]] Value load_scales(const Row& row, const Value& step) const;
  [[nodiscard]] Value ring_place(const Value& slot, const Value& thread, int first, int words) const;
  [[nodiscard]] int first_scale_word(int row) const;
  void copy_scales(const Value& slot, const Value& step) const;
  [[nodiscard]] bool has_half_word_scales() const;

  const Builder& b_;
  const StreamProblem& problem_;
  const StreamSizes& sizes_;
  const StreamBlock& block_;
  Value ring_;
  std::optional<PackedLayout> layout_ = problem_.layout(b_.target());
  int chunks_ = problem_.bits() / 4;  // Of a step.
  Value quarter_ = sizes_.quarter(b_);
  Value bytes_ = bitcast(block_.weights, pointer_to(u8));
  std::vector<Row> rows_;
};

}  // namespace wavesmith::kernels
