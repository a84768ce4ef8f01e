// The weights' side of the warp-specialized kernel: how each format gets into shared memory, and from there
// into wgmma's A operand.
#pragma once

#include "kernels/moe/operands.hpp"

namespace wavesmith::kernels::moe {

class WeightStages {
 public:
  static constexpr int side = 128;  ///< The rows of a half, of which each of two warpgroups has 64.

  struct Row {
    Value codes;  ///< Packed words, or else a pointer to the thread's first fp8.
    Value scales;
  };
  using Rows = std::array<Row, 4>;  ///< Two of each half.

  /// The elements of K in a step.
  static int depth(const Experts& experts);
  static int stage_bytes(const Experts& experts);

  WeightStages(const Builder& b, const Experts& experts, const Projection& projection,
               const Operands& operands, int stages, LaunchArguments& arguments);

  void declare_constant() const;
  void prefetch_maps() const;
  /// One thread calls this. `stage_bytes` arrive on the barrier.
  void load(const ExpertTile& tile, const Value& step, const Value& stage, const Value& barrier,
            bool evicts_first) const;

  /// Whether wgmma reads the weights as they are. Otherwise the threads dequantize them.
  [[nodiscard]] bool are_read_in_place() const { return !layout_ && experts_.weight == experts_.operand; }
  /// Points at the 64 rows of a half that belong to this warpgroup.
  [[nodiscard]] Value rows_of(const Value& stage, int half) const;
  /// This thread's fp8 scale for each half.
  [[nodiscard]] Value block_scales(const ExpertTile& tile, const Value& step) const;
  /// Reads this thread's part of a stage, for `dequantize`.
  [[nodiscard]] Rows read(const Value& stage, const Value& block_scales) const;
  /// The A fragments for 32 elements of K: both halves' for the first 16, and then both for the others.
  [[nodiscard]] std::array<Value, 4> dequantize(const Rows& rows, int run) const;

 private:
  void declare_packed(LaunchArguments& arguments);
  /// The first of this thread's two rows in a half. The other is 8 further on.
  [[nodiscard]] Value own_row() const;
  [[nodiscard]] Row read_packed(const Value& stage, int half, const Value& row) const;
  // This thread's 8 weights of a run, in the order of K.
  [[nodiscard]] Value widened_run(const Row& row, int run) const;
  [[nodiscard]] Value unpacked_run(const Row& row, int run) const;

  Builder b_;
  const Experts& experts_;
  Projection projection_;
  const Operands& operands_;
  std::optional<PackedLayout> layout_;
  std::vector<hopper::TensorMap> maps_;  // Of the two halves, or else of the codes and the scales.
  std::vector<Value> parameters_;
  Value codes_;
  Value scales_;
};

}  // namespace wavesmith::kernels::moe
