// dQ in a pass that keeps keys. Its product dS·K sums over the keys of both warpgroups, so dS goes through
// shared memory. The product is a step late, so that neither warpgroup waits for the other's softmax.
#pragma once

#include "kernels/attention_backward/inputs.hpp"
#include "kernels/attention_backward/specialized_pass.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith::kernels {

// Declares a parameter and shared memory, so make it outside any loop or branch.
struct DqMemory {
  DqMemory(const BackwardInputs& inputs, const BackwardPass& pass);

  SharedTile ds;          // Keys by queries.
  Value staged;           // For each warp, its part of a tile of dQ.
  hopper::TensorMap map;  // Of `dq_box_view`.
};

// The view of the workspace's sums of dQ that the parameter "dq_boxes" takes, given its rows and columns.
BundleView dq_box_view(const Formula& offset_bytes, const Formula& rows, int columns);

// A consumer's side.
class DqSums {
 public:
  DqSums(const BackwardInputs& inputs, const BackwardPass& pass, const DqMemory& memory);

  // Writes this step's dSᵀ. A proxy fence and a barrier of both warpgroups must come before its product.
  void write(const RegisterTile& ds) const;
  // Ends a step, whose first query has this i64 row of the workspace.
  void advance(const Value& workspace_row);

  // These are about the step that ended last. `later` is as for `Mma::finish`.
  [[nodiscard]] Accumulator multiply(const SharedTile& keys) const;
  [[nodiscard]] RegisterTile finish(Accumulator& started, int later) const;
  void add(const RegisterTile& dq) const;

  // Call it before the kernel ends.
  void drain() const;

 private:
  void add_by_tma(const RegisterTile& dq) const;
  void add_by_atomics(const RegisterTile& dq) const;

  const BackwardInputs& in_;
  const BackwardPass& pass_;
  const DqMemory& memory_;
  Mma product_;
  Var buffer_;       // Of the two for dS, this step's.
  Var ended_group_;  // Of eight rows of the workspace.
};

}  // namespace wavesmith::kernels
