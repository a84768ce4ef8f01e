// A summary of the mask tensor, for each square cell of scores. With it a kernel skips the hidden cells at
// both ends of its walk, and reads the mask only where it changes a score. A padding or causal mask is then
// cheap.
#pragma once

#include "kernels/attention_backward/launches.hpp"
#include "kernels/attention_backward/score_gradients.hpp"

namespace wavesmith::kernels {

inline constexpr int mask_cell_size = 128;

// Adds the kernel that makes the summary, and its part of the workspace.
void add_mask_summary(const Target& target, const BackwardProblem& problem, MainKernels& main);

class MaskSummary {
 public:
  // Declares the parameters.
  explicit MaskSummary(const Builder& b);

  // Whether the mask changes any score of a tile, which has at most a cell's `queries` and `keys`.
  [[nodiscard]] Value changes(const ScoreTile& tile, int queries, int keys) const;
  // Narrows the rows that a cell of keys, or else of queries, meets in these heads. A whole wave calls it.
  [[nodiscard]] RowRange trimmed(const KeyItem& item, bool is_of_keys, const RowRange& rows) const;

  // The body of the kernel.
  void summarize(const MaskTensor& mask, bool is_boolean) const;

 private:
  [[nodiscard]] Value state_of(const Value& batch, const Value& head, const Value& query_cell,
                               const Value& key_cell) const;

  Builder b_;
  // u32 [batches, heads, query cells, key cells], whose first three sizes are 1 where the mask repeats. Each
  // byte is about a quarter of the cell's rows.
  Value states_;
  Value batches_, heads_, query_cells_, key_cells_;
};

}  // namespace wavesmith::kernels
