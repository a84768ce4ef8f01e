// The parameters that every kernel of a projection has, and its epilogue.
#pragma once

#include "kernels/moe/routing.hpp"

namespace wavesmith::kernels::moe {

class Operands {
 public:
  Operands(const Builder& b, const Experts& experts, const Projection& projection);

  /// Declares the weights' gates or up projections as a tensor of their own, or else all of `down`.
  [[nodiscard]] TensorParam declare_half(int half, LaunchArguments& arguments) const;

  /// Of packed weights, and of fp8 weights' scales.
  void declare_weights_constant() const;

  /// The row of the weights that holds a channel's gate (half 0) or up projection. `down` has one for each.
  [[nodiscard]] Value weight_row(int half, const Value& channel) const;
  /// The first channel of a half of a tile, whose halves have `side` rows each.
  [[nodiscard]] Value first_channel(const ExpertTile& tile, int half, int side) const;
  /// The tiles that cover all channels.
  [[nodiscard]] int columns(int side) const;

  // Rows beyond the last count as the last.
  /// Points at the f32 scale of a row of fp8 weights, for a block of K.
  [[nodiscard]] Value block_scale(const Value& expert, const Value& row, const Operand& k_block) const;
  /// As f32, or empty if there is none.
  [[nodiscard]] Value bias(const Value& expert, const Value& row) const;

  /// Points at a packed expert's first word.
  [[nodiscard]] Value packed_expert(const Value& expert) const;

  /// The gated activation of f32 values.
  [[nodiscard]] Value activate(const Value& gate, const Value& up) const;
  /// From the accumulators of a tile's halves, whose rows are channels, to the results in their dtype.
  [[nodiscard]] RegisterTile finish(const ExpertTile& tile, std::array<RegisterTile, 2> halves) const;
  /// The rows of the output from a tile's first, transposed like the accumulators.
  [[nodiscard]] MatrixView output_of(const ExpertTile& tile, const Value& rows) const;

  TensorParam input;  ///< x, or what the first projection has written.
  TensorParam output;
  std::optional<TensorParam> input_scales;  ///< Of fp8 activations, for each row and block of K.

 private:
  Builder b_;
  const Experts& experts_;
  Projection projection_;
  std::optional<TensorParam> packed_;
  std::optional<TensorParam> scales_;
  std::optional<TensorParam> bias_;
};

/// A value for each slot of a tile, which is computed once for each i32 row or column that the thread has.
/// Those in one aligned `granule`, a power of two, share it.
Value along_axis(const Builder& b, const RegisterTile& like, Axis axis,
                 const std::function<Value(const Value& index)>& value_at, int granule = 1);

}  // namespace wavesmith::kernels::moe
