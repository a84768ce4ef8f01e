// Beside a large bias, an f32 log-sum-exp has no bits left for the sum of the weights. In the extreme, every
// key of a row that is masked by the lowest float would get a weight of 1. This kernel sums such rows again.
#include "kernels/attention_backward/operands.hpp"
#include "kernels/attention_backward/score_gradients.hpp"
#include "kernels/attention_backward/small_kernels.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int correction_keys = 16;

Value is_coarse(const Value& log_sums) { return abs(log_sums) >= coarse_log_sum && !isinf(log_sums); }

// For each of this thread's rows, the sum of its weights, as the main kernels would compute them.
Value sum_weights(const BackwardInputs& in, const ScoreGradients& scores, const Mma& product,
                  const SequenceTile& tile, const Value& head, const Value& log_sums) {
  const Builder& b = in.b;
  const Sequence& sequence = tile.sequence;
  const TileRows rows(b, product.layout());
  const HeldRows queries(b, "queries", product, in.query_view(in.q, sequence, head, in.problem.head_size),
                         tile.first_row / correction_queries, true);
  const MatrixView view = in.key_view(in.k, sequence, head / in.group, in.problem.head_size);
  const StreamedTiles keys(b, "keys", view, {correction_keys, in.problem.head_columns()});
  const RowRange seen = scores.keys_seen(sequence, tile.first_row, correction_queries);
  const Value first = seen.begin / correction_keys;
  const std::optional<DropoutMask> dropout = scores.dropout_of(sequence, head);
  Var sums = b.var(rows.filled(0));
  keys.commit(keys.start(view, first, first & 1), first & 1);
  b.for_range(first, ceil_div(seen.end, correction_keys), [&](const Value& index) {
    await_tiles(b);
    const std::vector<Value> next = keys.start(view, index + 1, ~index & 1);
    const RegisterTile products = queries.times(keys.at(index & 1));
    const ScoreTile place{sequence, head, tile.first_row, index * correction_keys, false, dropout};
    sums += rows.reduce_own(products.with(scores.weights(products, rows.spread(log_sums), place).softmax),
                            std::plus<>());
    keys.commit(next, ~index & 1);
  });
  await_tiles(b);
  return rows.reduce_across(sums, std::plus<>()) * std::ldexp(1.0F, -in.problem.headroom());
}

}  // namespace

Kernel build_log_sum_corrections(const Target& target, const BackwardProblem& problem,
                                 const MainKernels& main, std::optional<Scalar> sink_type) {
  const Builder b("attention_backward_correct_sums", target,
                  {.threads = correction_queries / 16 * target.wave_size});
  const BackwardInputs in(b, problem, main.row_padding);
  const ScoreGradients scores(in, false);
  const Value corrections = b.param("corrections", pointer_to(f32));
  const Value sinks = sink_type ? b.param("sinks", pointer_to(*sink_type)) : Value();
  follow_previous_kernel(b);
  const Value tiles = in.tiles_in(in.query_rows, correction_queries);
  const Value head = b.block_id() / tiles % in.heads;
  const SequenceTile tile =
      in.query_tile(b.block_id() / tiles / in.heads, b.block_id() % tiles, correction_queries);
  const Value first = in.workspace_row(tile.sequence, head) + tile.first_row;
  const auto exists = [&](const Value& row) { return row < tile.sequence.queries - tile.first_row; };
  const auto log_sum_of = [&](const Value& row) {
    return select(exists(row), b.load_if(exists(row), in.log_sums + first + row), -minus_infinity);
  };
  // Each wave looks at all the rows, so that they agree.
  Value has_coarse_rows = b.constant(i1, false);
  for (int row = 0; row < correction_queries; row += target.wave_size)
    has_coarse_rows = has_coarse_rows || is_coarse(log_sum_of(b.lane_id() + row));

  const Mma product =
      wave_product(b, problem.element, {correction_queries, correction_keys, problem.head_columns()},
                   {.whole_rows = true});
  const TileRows rows(b, product.layout());
  Var found = b.var(rows.filled(0));
  b.when(ballot(has_coarse_rows) != 0, [&] {
    std::vector<Value> own(rows.indices().type().length);
    for (int i = 0; i < std::ssize(own); ++i) own[i] = log_sum_of(rows.indices()[i]);
    const Value log_sums = concat(own);
    Value sums = sum_weights(in, scores, product, tile, head, log_sums);
    if (sink_type) sums = sums + exp(cast(b.load(sinks + head), f32) - log_sums);
    // Only what rounding explains is corrected, since the log-sum-exp may cover more keys than this call has.
    const Value most = abs(log_sums) * 0x1p-21F;
    found = select(is_coarse(log_sums) && sums > 0, min(max(log2(sums), -most), most), 0);
  });
  rows.for_each(found, [&](const Value& row, const Value& value) {
    b.store_if(exists(row), corrections + first + row, value);
  });
  return b.finish();
}

}  // namespace wavesmith::kernels
