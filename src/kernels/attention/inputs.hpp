// The parameters of the attention kernels, and the addresses that follow from them.
#pragma once

#include "kernels/attention/dropout.hpp"
#include "kernels/attention/fallback.hpp"
#include "kernels/attention/mask.hpp"
#include "kernels/attention/schedule.hpp"
#include "kernels/attention/starts.hpp"
#include "wavesmith/tile/matrix_view.hpp"

namespace wavesmith::kernels {

// For the kernel that runs just before attention.
void clear_item_counter(const Builder& b, const AttentionConfig& config);

TensorFormat output_format(const Target& target, const AttentionProblem& problem);

// All are i32. The starts are rows of the tensors.
struct Sequence {
  Value index;
  Value query_start, queries;
  Value key_start, keys;
};

Sequence packed_sequence(const Starts& of_queries, const Starts& of_keys, const Value& index);

// Q and O are [batch, heads, queries, columns], with a batch of 1 unless it is dense. K and V are
// [batch, KV heads, keys, columns], or [pages, KV heads, page size, columns].
struct Inputs {
  Inputs(const Builder& builder, const AttentionConfig& kernel_config);
  // The scoring refers to the mask.
  Inputs(const Inputs&) = delete;
  Inputs& operator=(const Inputs&) = delete;

  [[nodiscard]] Sequence dense_sequence(const Value& index) const;
  // From a record of the schedule.
  [[nodiscard]] Sequence scheduled_sequence(const Value& record) const;
  // The index along the first axis of Q, and of K unless it is paged.
  [[nodiscard]] Value batch_of(const Value& sequence) const;
  [[nodiscard]] TileQueries tile_of(const Sequence& sequence, const Value& first_head, const Value& first_row,
                                    const Value& rows, const Value& heads_in_pack) const;

  // Of a tile's row in Q or O, in elements.
  [[nodiscard]] Value row_offset(const TensorParam& tensor, const TileQueries& tile, const Value& row) const;
  // A tile's rows of Q or O, from one column up to `columns`.
  [[nodiscard]] MatrixView rows_view(const TensorParam& tensor, const TileQueries& tile,
                                     const Value& first_column, int columns) const;
  [[nodiscard]] Value log_sum_of(const TileQueries& tile, const Value& row) const;
  [[nodiscard]] Value sink_of(const Value& head) const;
  // Sets to zero those of a block's weights that dropout takes. `v_scale` makes up for them.
  using Drop = std::function<RegisterTile(const RegisterTile& weights, const Value& block)>;
  [[nodiscard]] Drop dropout_for(const TileQueries& tile) const;

  // The page at an entry of a sequence's table. One that is not wanted is not read, and counts as unsound.
  struct Page {
    Value index, is_sound, is_wanted;
  };
  [[nodiscard]] Page page_at(const Value& sequence, const Value& entry, const Value& is_wanted) const;
  // A bad page marks its sequence, which the merge then fills with NaN.
  void report(const Value& sequence, const Page& page) const;
  // Of a key's row in K or V, in elements. `page` is the batch unless they are paged.
  [[nodiscard]] Value key_offset(const TensorParam& cache, const Value& page, const Value& kv_head,
                                 const Value& key) const;

  // Computes some columns of one row again in f64, for a whole wave. Those that start at 0 come with the
  // log-sum-exp.
  void redo(const TileScores& scores, const Value& key_start, const Value& row, const Value& first_column,
            const Value& columns, int most_columns) const;

  Builder b;
  const AttentionConfig& config;
  const AttentionProblem& problem;
  TensorParam q, k, v, o;
  Value log_sum_exp;  // It may be null.
  Value query_starts, key_starts, counter, sequences, tiles, key_rows, group;
  Scoring scoring;
  Value exact_scale;  // f64. With those of Q and K it may lie outside f32's range.
  Value v_scale;      // With dropout's scale.
  Value heads, query_rows;
  Value pack;    // The heads in a tile's rows: 1, or the group.
  Value splits;  // Of every tile of a dense batch.
  // The partial results of split-KV: f32 [rows, value size] and [rows, 2]. A query's splits are consecutive
  // rows. The pairs are the largest score and the sum, since as one log-sum-exp a large score would swallow
  // the sum.
  Value part_outputs, part_totals;
  Value sinks;
  TensorParam page_table;
  std::optional<Schedule> schedule;
  // Only if the blocks may schedule themselves. `own_units` is the most units then, or 0 after the planner.
  Value own_units, kv_lengths, kv_capacity;
  mutable std::optional<Var> met_bad_page;  // In this thread.
  std::optional<Mask> mask;
  std::optional<Dropout> dropout;
};

}  // namespace wavesmith::kernels
