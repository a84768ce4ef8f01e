#include "kernels/attention_backward/inputs.hpp"

#include <cmath>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/persistent.hpp"

namespace wavesmith::kernels {

TensorFormat backward_format(const Target& target, const BackwardProblem& problem) {
  const bool is_near = target.has(Feature::buffer_instructions) && problem.near_rows;
  return {.element = problem.element,
          .rank = 4,
          .alignment = problem.alignment,
          .extent_multiple = 8,
          .max_pitch = is_near ? std::optional(near_row_limit) : std::nullopt};
}

float weight_factor(const BackwardProblem& problem) {
  return static_cast<float>(std::ldexp(dropout_scale(problem.dropout), -problem.headroom()));
}

BackwardInputs::BackwardInputs(const Builder& builder, const BackwardProblem& backward_problem, int padding)
    : b(builder),
      problem(backward_problem),
      row_padding(padding),
      d_o(b.tensor_param("d_o", backward_format(b.target(), problem))),
      q(b.tensor_param("q", d_o.format)),
      k(b.tensor_param("k", d_o.format)),
      v(b.tensor_param("v", d_o.format)),
      dq(b.tensor_param("dq", d_o.format)),
      dk(b.tensor_param("dk", d_o.format)),
      dv(b.tensor_param("dv", d_o.format)),
      scale(b.param("scale", f32)),
      batches(cast(q.extents[0], i32)),
      sequences(b.param("sequences", i32)),
      heads(cast(q.extents[1], i32)),
      kv_heads(cast(k.extents[1], i32)),
      group(b.param("group", i32)),
      query_rows(cast(q.extents[2], i32)),
      key_rows(cast(k.extents[2], i32)),
      padded_rows(b.param("padded_rows", i32)),
      key_items(b.param("key_items", i32)),
      head_splits(b.param("head_splits", i32)),
      log_sums(b.param("log_sums", pointer_to(f32))),
      deltas(b.param("deltas", pointer_to(f32))),
      dq_sums(b.param("dq_sums", pointer_to(f32))),
      dk_parts(b.param("dk_parts", pointer_to(f32))),
      dv_parts(b.param("dv_parts", pointer_to(f32))) {
  if (needs_gradient_units(b.target(), problem)) units = b.param("units", pointer_to(f32));
  if (!problem.is_variable_length) return;
  query_starts = b.param("query_starts", pointer_to(i32));
  key_starts = b.param("key_starts", pointer_to(i32));
}

Value BackwardInputs::tiles_in(const Value& rows, int tile_rows) const {
  return problem.is_variable_length ? rows / tile_rows + sequences : ceil_div(rows, tile_rows);
}

Sequence BackwardInputs::sequence_at(const Value& index) const {
  if (problem.is_variable_length) return packed_sequence(starts_of_queries(), starts_of_keys(), index);
  return {index, b.constant(i32, 0), query_rows, b.constant(i32, 0), key_rows};
}

SequenceTile BackwardInputs::tile_along(bool is_of_keys, const Value& batch, const Value& index,
                                        int tile_rows) const {
  if (!problem.is_variable_length) return {sequence_at(batch), index * tile_rows};
  const auto [sequence, first_row] =
      (is_of_keys ? starts_of_keys() : starts_of_queries()).place_of(index, tile_rows);
  return {sequence_at(sequence), first_row};
}

SequenceTile BackwardInputs::query_tile(const Value& batch, const Value& index, int tile_rows) const {
  return tile_along(false, batch, index, tile_rows);
}

SequenceTile BackwardInputs::key_tile(const Value& batch, const Value& index, int tile_rows) const {
  return tile_along(true, batch, index, tile_rows);
}

// A few heads go side by side, so that their queries stay in L2. A multiple of 8 gives each of AMD's chiplets
// heads of its own. Uneven tiles take a wider band, since the last band's longest must start early.
KeyItem BackwardInputs::key_item(const Value& index, int tile_keys) const {
  const Cell<Value> place = banded_order(index, batches * kv_heads * head_splits,
                                         tiles_in(key_rows, tile_keys), problem.is_banded() ? 32 : 8);
  const Value split = place.row % head_splits;
  const Value kv_head = place.row / head_splits % kv_heads;
  const Value own_heads = group / head_splits;
  return {key_tile(place.row / head_splits / kv_heads, place.column, tile_keys), kv_head, split,
          kv_head * group + split * own_heads, own_heads};
}

Value BackwardInputs::batch_of(const Sequence& sequence) const {
  return problem.is_variable_length ? b.constant(i32, 0) : sequence.index;
}

Value BackwardInputs::row_of(const TensorParam& tensor, const Sequence& sequence, const Value& head,
                             const Value& row) const {
  return tensor.data +
         (batch_of(sequence) * tensor.strides[0] + head * tensor.strides[1] + row * tensor.strides[2]);
}

MatrixView BackwardInputs::view_from(const TensorParam& tensor, const Value& first, const Value& rows,
                                     int columns) {
  return narrow_view(MatrixView::strided(first, rows, columns, tensor.strides[2],
                                         {8, tensor.format.alignment, tensor.format.max_pitch}));
}

MatrixView BackwardInputs::query_view(const TensorParam& tensor, const Sequence& sequence, const Value& head,
                                      int columns) const {
  return view_from(tensor, row_of(tensor, sequence, head, sequence.query_start), sequence.queries, columns);
}

MatrixView BackwardInputs::key_view(const TensorParam& tensor, const Sequence& sequence, const Value& kv_head,
                                    int columns) const {
  return view_from(tensor, row_of(tensor, sequence, kv_head, sequence.key_start), sequence.keys, columns);
}

Value BackwardInputs::workspace_row(const Sequence& sequence, const Value& head) const {
  Value of_head = cast(batch_of(sequence) * heads + head, i64) * padded_rows;
  if (!problem.is_variable_length) return of_head;
  return of_head + (sequence.query_start / row_padding + sequence.index) * row_padding;
}

void BackwardInputs::store_key_sums(const KeyItem& item, const RegisterTile& sums, const TensorParam& tensor,
                                    const Value& parts, int columns) const {
  const Sequence& sequence = item.sequence;
  const TileIndex index{.row = 0, .column = 0, .shift = {item.first_row, 0}};
  const auto store_part = [&] {
    const Value head = cast(item.split * batches + batch_of(sequence), i64) * kv_heads + item.kv_head;
    store_tile(b,
               MatrixView::strided(parts + (head * key_rows + sequence.key_start) * columns, sequence.keys,
                                   columns, columns, {8, 16, columns}),
               index, sums);
  };
  b.when(head_splits > 1, store_part, [&] {
    store_tile(b, key_view(tensor, sequence, item.kv_head, columns), index,
               with_long_runs(cast(sums, problem.element)));
  });
}

void BackwardInputs::store_dk(const KeyItem& item, const RegisterTile& sums) const {
  store_key_sums(item, sums.with(sums.values * scale), dk, dk_parts, problem.head_size);
}

void BackwardInputs::store_dv(const KeyItem& item, const RegisterTile& sums) const {
  const float factor = weight_factor(problem);
  store_key_sums(item, factor == 1 ? sums : sums.with(sums.values * factor), dv, dv_parts,
                 problem.value_size);
}

}  // namespace wavesmith::kernels
