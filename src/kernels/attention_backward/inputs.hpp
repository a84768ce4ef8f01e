// The parameters that every kernel of "attention_backward" has, and the addresses that follow from them.
#pragma once

#include "kernels/attention/inputs.hpp"
#include "kernels/attention_backward/problem.hpp"

namespace wavesmith::kernels {

// A tile of one sequence's queries or keys. A variable-length batch has spare tiles, whose first row lies
// past their sequence's last.
struct SequenceTile {
  Sequence sequence;
  Value first_row;  // Among the sequence's.
};

// A tile of keys, and the query heads whose queries it meets: all those of its KV head, or a split's share.
struct KeyItem : SequenceTile {
  Value kv_head, split, first_head, heads;
};

// The tensors are [batch, heads or KV heads, rows, columns], with a batch of 1 if it has variable lengths.
//
// The workspace has a row for each query of each head, and pads every sequence to a multiple of `row_padding`
// rows. So a tile of queries whose height divides that is aligned there, and needs no check of bounds.
struct BackwardInputs {
  BackwardInputs(const Builder& builder, const BackwardProblem& backward_problem, int padding);

  [[nodiscard]] Sequence sequence_at(const Value& index) const;
  // `index` counts the tiles of one head: `query_tiles_formula` or `key_tiles_formula` of them.
  [[nodiscard]] SequenceTile query_tile(const Value& batch, const Value& index, int tile_rows) const;
  [[nodiscard]] SequenceTile key_tile(const Value& batch, const Value& index, int tile_rows) const;
  // One of the `key_items`. Under a causal mask the longest come first.
  [[nodiscard]] KeyItem key_item(const Value& index, int tile_keys) const;

  [[nodiscard]] Starts starts_of_queries() const { return {b, query_starts, sequences, query_rows}; }
  [[nodiscard]] Starts starts_of_keys() const { return {b, key_starts, sequences, key_rows}; }
  // The tiles of one head, as i32.
  [[nodiscard]] Value tiles_in(const Value& rows, int tile_rows) const;

  // The index along the tensors' first axis.
  [[nodiscard]] Value batch_of(const Sequence& sequence) const;
  // A pointer to a row, which is counted from the start of the tensor.
  [[nodiscard]] Value row_of(const TensorParam& tensor, const Sequence& sequence, const Value& head,
                             const Value& row) const;
  // One head of one sequence, in a tensor with a row for each query, or for each key.
  [[nodiscard]] MatrixView query_view(const TensorParam& tensor, const Sequence& sequence, const Value& head,
                                      int columns) const;
  [[nodiscard]] MatrixView key_view(const TensorParam& tensor, const Sequence& sequence, const Value& kv_head,
                                    int columns) const;
  // The same, from a pointer to its first row.
  [[nodiscard]] static MatrixView view_from(const TensorParam& tensor, const Value& first, const Value& rows,
                                            int columns);
  // The i64 row of the workspace for a head's first query in this sequence.
  [[nodiscard]] Value workspace_row(const Sequence& sequence, const Value& head) const;

  // Stores f32 sums for the item's keys: into dk or dv, or else among the splits' partial sums.
  // The first applies the scale, and the second `weight_factor`.
  void store_dk(const KeyItem& item, const RegisterTile& sums) const;
  void store_dv(const KeyItem& item, const RegisterTile& sums) const;

  Builder b;
  const BackwardProblem& problem;
  int row_padding;
  TensorParam d_o, q, k, v, dq, dk, dv;
  Value scale;
  Value query_starts, key_starts;                    // Only for variable lengths.
  Value batches, sequences, heads, kv_heads, group;  // i32, as are the next two lines.
  Value query_rows, key_rows, padded_rows;           // Of one head of a tensor, and of the workspace.
  Value key_items;
  Value head_splits;  // It divides `group`.
  // f32 [workspace rows], in the forms that `ScoreGradients` takes. A log-sum is +∞ for padding and for a
  // query that sees no key. A delta is rowsum(dO ∘ O), less the gradient of the log-sum-exp.
  Value log_sums, deltas;
  Value dq_sums;  // f32 [workspace rows, head_columns]: dS·K without the scale. It starts as zeros.
  // f32 [head_splits, batch, KV heads, keys, head size or value size], if there are several splits.
  Value dk_parts, dv_parts;
  Value units;  // f32 [sequences, KV heads], if `needs_gradient_units`.

 private:
  [[nodiscard]] SequenceTile tile_along(bool is_of_keys, const Value& batch, const Value& index,
                                        int tile_rows) const;
  void store_key_sums(const KeyItem& item, const RegisterTile& sums, const TensorParam& tensor,
                      const Value& parts, int columns) const;
};

// What the weights still need: dropout's scale, and the undoing of their headroom.
float weight_factor(const BackwardProblem& problem);
// The format of q, k, v, o and their gradients.
TensorFormat backward_format(const Target& target, const BackwardProblem& problem);

}  // namespace wavesmith::kernels
