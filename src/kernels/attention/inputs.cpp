#include "kernels/attention/inputs.hpp"

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

TensorFormat rows_format(const Target& target, const AttentionProblem& problem, Scalar element,
                         int alignment) {
  const bool is_near = target.has(Feature::buffer_instructions) && problem.near_rows;
  return {.element = element,
          .rank = 4,
          .alignment = alignment,
          .extent_multiple = 8,
          .max_pitch = is_near ? std::optional(near_row_limit) : std::nullopt};
}

}  // namespace

void clear_item_counter(const Builder& b, const AttentionConfig& config) {
  if (config.draws_items())
    b.store_if(b.block_id() == 0 && b.thread_id() == 0, b.param("counter", pointer_to(i32)), 0);
}

TensorFormat output_format(const Target& target, const AttentionProblem& problem) {
  return rows_format(target, problem, problem.output_element, problem.output_alignment);
}

Sequence packed_sequence(const Starts& of_queries, const Starts& of_keys, const Value& index) {
  const Value query_start = of_queries.at(index);
  const Value key_start = of_keys.at(index);
  return {index, query_start, max(of_queries.at(index + 1) - query_start, 0), key_start,
          max(of_keys.at(index + 1) - key_start, 0)};
}

Inputs::Inputs(const Builder& builder, const AttentionConfig& kernel_config)
    : b(builder),
      config(kernel_config),
      problem(config.problem),
      q(b.tensor_param("q",
                       rows_format(b.target(), problem, problem.query_element, problem.query_alignment))),
      k(b.tensor_param("k",
                       rows_format(b.target(), problem, problem.cache_element, problem.cache_alignment))),
      v(b.tensor_param("v", k.format)),
      o(b.tensor_param("o", output_format(b.target(), problem))),
      log_sum_exp(b.param("log_sum_exp", pointer_to(f32))),
      query_starts(b.param("query_starts", pointer_to(i32))),
      key_starts(b.param("key_starts", pointer_to(i32))),
      counter(b.param("counter", pointer_to(i32))),
      sequences(b.param("sequences", i32)),
      tiles(b.param("tiles_per_head", i32)),
      key_rows(b.param("key_rows", i32)),
      group(b.param("group", i32)),
      scoring{b,
              rules_of(config.options),
              b.param("scale", f32),
              problem.positive_scale,
              b.param("rule_data", pointer_to(f32)),
              config.options.tile_keys,
              problem.score_element()},
      heads(cast(q.extents[1], i32)),
      query_rows(cast(q.extents[2], i32)),
      pack(problem.packs_heads ? b.param("pack", i32) : b.constant(i32, 1)),
      splits(problem.splits_keys && !problem.is_paged() ? b.param("splits", i32) : b.constant(i32, 1)) {
  if (problem.has_tensor_scales) {
    const Value q_scale = cast(b.param("q_scale", f32), f64);
    exact_scale = cast(scoring.scale, f64) * q_scale * cast(b.param("k_scale", f32), f64);
    scoring.scale = cast(exact_scale, f32);
    v_scale = b.param("v_scale", f32);
  }
  if (problem.dropout > 0) {
    dropout.emplace(b, problem.dropout);
    const Value scale = b.constant(f32, dropout_scale(problem.dropout));
    v_scale = v_scale.empty() ? scale : v_scale * scale;
  }
  if (problem.splits_keys) {
    part_outputs = b.param("part_outputs", pointer_to(f32));
    part_totals = b.param("part_totals", pointer_to(f32));
  }
  if (problem.sinks) sinks = b.param("sinks", pointer_to(*problem.sinks));
  if (problem.is_paged()) {
    page_table = b.tensor_param("page_table", {.element = i32, .contiguous_axis = std::nullopt});
    schedule.emplace(b);
  }
  if (config.may_schedule_itself()) {
    own_units = b.param("own_units", i32);
    kv_lengths = b.param("kv_lengths", pointer_to(i32));
    kv_capacity = b.param("kv_capacity", i32);
    met_bad_page.emplace(b.var(false));
  }
  if (!problem.mask) return;
  scoring.mask = std::bind_front(&Mask::changed, &mask.emplace(b, config));
  scoring.mask_is_bias = !problem.mask->is_boolean();
}

Sequence Inputs::dense_sequence(const Value& index) const {
  return {index, b.constant(i32, 0), query_rows, b.constant(i32, 0), key_rows};
}

Sequence Inputs::scheduled_sequence(const Value& record) const {
  return {record[sequence_field], record[query_start_field], record[queries_field], b.constant(i32, 0),
          record[keys_field]};
}

Value Inputs::batch_of(const Value& sequence) const {
  return problem.batching == Batching::dense ? sequence : b.constant(i32, 0);
}

TileQueries Inputs::tile_of(const Sequence& sequence, const Value& first_head, const Value& first_row,
                            const Value& rows, const Value& heads_in_pack) const {
  const Value offset =
      config.options.causal == Causal::first_key ? b.constant(i32, 0) : sequence.keys - sequence.queries;
  return {sequence.index, first_head,           first_row, rows,
          heads_in_pack,  sequence.query_start, offset,    sequence.keys};
}

Value Inputs::row_offset(const TensorParam& tensor, const TileQueries& tile, const Value& row) const {
  return batch_of(tile.sequence) * tensor.strides[0] + tile.head_of(row) * tensor.strides[1] +
         (tile.query_start + tile.query_of(row)) * tensor.strides[2];
}

MatrixView Inputs::rows_view(const TensorParam& tensor, const TileQueries& tile, const Value& first_column,
                             int columns) const {
  const TensorFormat& format = tensor.format;
  if (!problem.packs_heads) {
    return MatrixView::strided(tensor.data + row_offset(tensor, tile, b.constant(i32, 0)) + first_column,
                               tile.rows, columns - first_column, tensor.strides[2],
                               {8, format.alignment, format.max_pitch});
  }
  const auto address = [=, this](const Value& row, const Value& column) {
    return ElementAddress{row_offset(tensor, tile, cast(row, i32)) + column,
                          cast(row, i32) < tile.rows && cast(column, i32) < columns - first_column};
  };
  return MatrixView::gathered(tensor.data + first_column, address, {8, format.alignment});
}

Value Inputs::log_sum_of(const TileQueries& tile, const Value& row) const {
  const Value query = tile.query_start + tile.query_of(row);
  if (problem.is_paged()) return log_sum_exp + (query * heads + tile.head_of(row));
  return log_sum_exp + (batch_of(tile.sequence) * heads + tile.head_of(row)) * q.extents[2] + query;
}

Value Inputs::sink_of(const Value& head) const { return cast(b.load(sinks + head), f32); }

Inputs::Drop Inputs::dropout_for(const TileQueries& tile) const {
  if (!dropout) return [](const RegisterTile& weights, const Value& /*block*/) { return weights; };
  return [drawn = dropout->mask_of(tile.sequence, tile.first_head), first_query = tile.first_row,
          tile_keys = config.options.tile_keys](const RegisterTile& weights, const Value& block) {
    return weights.with(select(drawn.keeps(weights, first_query, block * tile_keys), weights.values, 0));
  };
}

Inputs::Page Inputs::page_at(const Value& sequence, const Value& entry, const Value& is_wanted) const {
  const Value page = b.load_if(
      is_wanted, page_table.data + (sequence * page_table.strides[0] + entry * page_table.strides[1]));
  const Value exists = page >= 0 && page < k.extents[0];
  b.expect(exists || !is_wanted, "entry {} of sequence {}'s page table is {}, and the KV cache has {} pages.",
           {entry, sequence, page, k.extents[0]});
  return {select(exists, page, 0), exists && is_wanted, is_wanted};
}

void Inputs::report(const Value& sequence, const Page& page) const {
  const Value is_bad = page.is_wanted && !page.is_sound;
  if (met_bad_page) *met_bad_page = *met_bad_page || is_bad;
  b.when(met_bad_page ? is_bad && own_units == 0 : is_bad, [&] {
    b.atomic_store(schedule.value().sequences + sequence * record_length + +is_spoiled_field, 1);
  });
}

Value Inputs::key_offset(const TensorParam& cache, const Value& page, const Value& kv_head,
                         const Value& key) const {
  const Value row = problem.is_paged() ? cast(key, u32) % problem.page_size : cast(key, u32);
  return cast(page, u32) * cache.strides[0] + kv_head * cache.strides[1] + row * cache.strides[2];
}

void Inputs::redo(const TileScores& scores, const Value& key_start, const Value& row,
                  const Value& first_column, const Value& columns, int most_columns) const {
  const TileQueries& tile = scores.queries();
  const auto here = [&](TensorParam tensor) {
    for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] = not_hoisted(b, tensor.strides[axis]);
    return tensor;
  };
  const TensorParam keys = here(k);
  const TensorParam values = here(v);
  const Value kv_head = not_hoisted(b, tile.first_head) / not_hoisted(b, group);
  const auto locate = [&](const Value& key, const Value& is_wanted) {
    const Page page = problem.is_paged() ? page_at(tile.sequence, key / problem.page_size, is_wanted)
                                         : Page{batch_of(tile.sequence), b.constant(i1, true)};
    return KeyOffsets{key_offset(keys, page.index, kv_head, key_start + key),
                      key_offset(values, page.index, kv_head, key_start + key), page.is_sound};
  };
  std::optional<DropoutMask> drawn;
  if (dropout) drawn = dropout->mask_of(not_hoisted(b, tile.sequence), not_hoisted(b, tile.first_head));
  const Value log_sum = attend_in_f64(
      scores, {.row = row,
               .q = q.data + row_offset(here(q), tile, row),
               .o = o.data + row_offset(here(o), tile, row),
               .k = k.data,
               .v = v.data,
               .locate = locate,
               .head_size = problem.head_size,
               .alignment = std::min(problem.query_alignment / byte_size(problem.query_element),
                                     problem.cache_alignment / byte_size(problem.cache_element)),
               .scale = exact_scale.empty() ? cast(not_hoisted(b, scoring.scale), f64) : exact_scale,
               .v_scale = v_scale.empty() ? b.constant(f64, 1) : cast(not_hoisted(b, v_scale), f64),
               .sink = problem.sinks ? std::optional(sink_of(tile.head_of(row))) : std::nullopt,
               .dropout = drawn,
               .first_column = first_column,
               .end_column = min(first_column + columns, problem.value_size),
               .most_columns = most_columns});
  b.store_if(b.lane_id() == 0 && first_column == 0 && address_of(log_sum_exp) != 0, log_sum_of(tile, row),
             log_sum);
}

}  // namespace wavesmith::kernels
