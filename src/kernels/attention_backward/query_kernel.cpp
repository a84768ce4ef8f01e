// The portable kernel for dq alone. It computes the scores a second time, and in return needs no atomics.
#include "kernels/attention_backward/operands.hpp"
#include "kernels/attention_backward/score_gradients.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/persistent.hpp"

namespace wavesmith::kernels {
namespace {

class QueryTileGradients {
 public:
  QueryTileGradients(const BackwardInputs& in, const ScoreGradients& scores, const PortableTiling& tiling,
                     const SequenceTile& tile, const Value& head, const std::optional<TensorParam>& d_mask)
      : in_(in),
        b_(in.b),
        scores_(scores),
        tiling_(tiling),
        tile_(tile),
        head_(head),
        d_mask_(d_mask),
        dropout_(scores.dropout_of(tile.sequence, head)),
        unit_(in, tile.sequence, head / in.group),
        qk_(product(tiling.step_rows, in.problem.head_columns(), false)),
        ov_(product(tiling.step_rows, in.problem.value_columns(), false)),
        to_dq_(product(in.problem.head_columns(), tiling.step_rows, true)),
        queries_(b_, "queries", qk_, in.query_view(in.q, tile.sequence, head, in.problem.head_size),
                 own_index(), tiling.registers == HeldInRegisters::both),
        outputs_(b_, "output_gradients", ov_,
                 in.query_view(in.d_o, tile.sequence, head, in.problem.value_size), own_index(),
                 tiling.registers != HeldInRegisters::neither),
        key_view_(in.key_view(in.k, tile.sequence, head / in.group, in.problem.head_size)),
        value_view_(in.key_view(in.v, tile.sequence, head / in.group, in.problem.value_size)),
        keys_(b_, "keys", key_view_, {tiling.step_rows, in.problem.head_columns()}),
        values_(b_, "values", value_view_, {tiling.step_rows, in.problem.value_columns()}),
        log_sums_(for_rows(in.log_sums, -minus_infinity)),
        deltas_(for_rows(in.deltas, 0)),
        dq_(to_dq_.zeros()) {}

  void run() {
    // The mask's gradient needs its zeros too.
    const RowRange seen = d_mask_ ? RowRange{b_.constant(i32, 0), tile_.sequence.keys}
                                  : scores_.keys_seen(tile_.sequence, tile_.first_row, tiling_.held_rows());
    const Value first = seen.begin / tiling_.step_rows;
    const Value end = ceil_div(seen.end, tiling_.step_rows);
    Var stage = b_.var(0);
    load_around(first, stage, [] {});
    b_.for_range(first, end, [&](const Value& index) {
      await_tiles(b_);
      // The last step loads its own tiles again, which spares the loop a branch.
      load_around(min(index + 1, end - 1), stage ^ 1,
                  [&] { step(index, keys_.at(stage), values_.at(stage)); });
      stage = stage ^ 1;
    });
    await_tiles(b_);
    const RegisterTile sums = unit_.removed_from(to_dq_.finish(dq_));
    store_tile(b_, in_.query_view(in_.dq, tile_.sequence, head_, in_.problem.head_size), {own_index(), 0},
               with_long_runs(cast(sums.with(sums.values * in_.scale), in_.problem.element)));
  }

 private:
  [[nodiscard]] Mma product(int n, int k, bool is_transposed) const {
    return wave_product(b_, in_.problem.element, {tiling_.held_rows(), n, k},
                        {.whole_rows = true, .transposed_w = is_transposed});
  }

  [[nodiscard]] Value own_index() const { return tile_.first_row / tiling_.held_rows(); }

  // The workspace's number for each slot's query.
  [[nodiscard]] Value for_rows(const Value& numbers, float past_the_end) const {
    const TileRows rows(b_, qk_.layout());
    const Value queries = rows.indices() + tile_.first_row;
    std::vector<Value> loaded;
    for (int i = 0; i < queries.type().length; ++i) {
      const Value exists = queries[i] < tile_.sequence.queries;
      const Value number =
          b_.load_if(exists, numbers + in_.workspace_row(tile_.sequence, head_) + queries[i]);
      loaded.push_back(select(exists, number, past_the_end));
    }
    return rows.spread(concat(loaded));
  }

  void load_around(const Value& index, const Value& stage, const Builder::Body& meanwhile) const {
    const std::vector<Value> keys = keys_.start(key_view_, index, stage);
    const std::vector<Value> values = values_.start(value_view_, index, stage);
    pin_order(b_);
    meanwhile();
    pin_order(b_);
    keys_.commit(keys, stage);
    values_.commit(values, stage);
  }

  void step(const Value& index, const SharedTile& keys, const SharedTile& values) {
    const Sequence& sequence = tile_.sequence;
    const RegisterTile products = queries_.times(keys);
    const ScoreGradients::Weights weights = scores_.weights(
        products, log_sums_, {sequence, head_, tile_.first_row, index * tiling_.step_rows, false, dropout_});
    const bool folds = scores_.may_start_from_deltas();
    const Value of_weights = outputs_.times(values, folds ? deltas_ : Value()).values;
    const Value of_scores = scores_.of_scores(weights, of_weights, folds ? Value() : deltas_);
    if (d_mask_) {
      const MatrixView view = MatrixView::strided(in_.row_of(*d_mask_, sequence, head_, sequence.query_start),
                                                  sequence.queries, sequence.keys, d_mask_->strides[2]);
      store_tile(b_, view, {own_index(), index}, cast(products.with(of_scores), d_mask_->format.element));
    }
    to_dq_.accumulate(dq_, unit_.rounded(products.with(ScoreGradients::before_rules(weights, of_scores))),
                      keys.transposed());
  }

  const BackwardInputs& in_;
  Builder b_;
  const ScoreGradients& scores_;
  const PortableTiling& tiling_;
  const SequenceTile& tile_;
  Value head_;
  const std::optional<TensorParam>& d_mask_;
  std::optional<DropoutMask> dropout_;
  GradientUnit unit_;
  Mma qk_, ov_, to_dq_;
  HeldRows queries_, outputs_;
  MatrixView key_view_, value_view_;
  StreamedTiles keys_, values_;
  Value log_sums_, deltas_;
  Accumulator dq_;
};

}  // namespace

Kernel build_query_gradients(const Target& target, const BackwardProblem& problem,
                             const PortableTiling& tiling, int row_padding) {
  constexpr int heads_together = 8;
  const Builder b("attention_backward_dq", target, {.threads = tiling.waves * target.wave_size});
  const BackwardInputs in(b, problem, row_padding);
  const ScoreGradients scores(in);
  std::optional<TensorParam> d_mask;
  if (problem.wants_mask_gradient)
    d_mask = b.tensor_param("d_mask", {.element = problem.mask.value().element, .rank = 4});
  follow_previous_kernel(b);
  // From the end, since under a causal mask the last queries take longest.
  const Cell<Value> place = banded_order(b.grid_size() - 1 - b.block_id(), in.batches * in.heads,
                                         in.tiles_in(in.query_rows, tiling.held_rows()), heads_together);
  const SequenceTile tile = in.query_tile(place.row / in.heads, place.column, tiling.held_rows());
  b.when(tile.first_row < tile.sequence.queries,
         [&] { QueryTileGradients(in, scores, tiling, tile, place.row % in.heads, d_mask).run(); });
  return b.finish();
}

}  // namespace wavesmith::kernels
