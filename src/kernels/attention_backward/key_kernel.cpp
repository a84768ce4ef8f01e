// The portable kernel for dk and dv. It computes Sᵀ = K·Qᵀ and dPᵀ = V·dOᵀ, so Pᵀ and dSᵀ are already the
// register operands of dV += Pᵀ·dO and dK += dSᵀ·Q. Only dS passes through shared memory, for dQ.
#include "kernels/attention_backward/operands.hpp"
#include "kernels/attention_backward/score_gradients.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

// dQᵀ = Kᵀ·dSᵀ, which is added to the workspace. In the transpose, neighbouring lanes hold neighbouring
// columns of dQ, so each atomic instruction covers whole sectors. It runs one step behind, which saves a
// barrier.
class QuerySums {
 public:
  QuerySums(const BackwardInputs& in, const PortableTiling& tiling, const KeyItem& item, const HeldRows& keys)
      : in_(in),
        keys_(keys.shared()),
        product_(wave_product(in.b, in.problem.element,
                              {in.problem.head_columns(), tiling.step_rows, tiling.held_rows()},
                              {.whole_rows = keys_ == nullptr})),
        tiles_(in.b, "score_gradients", format_of(in, tiling), 2),
        row_(in.b.var(in.workspace_row(item.sequence, item.first_head))) {
    if (keys_ == nullptr) {
      held_ =
          load_tile(in.b, in.key_view(in.k, item.sequence, item.kv_head, in.problem.head_size).transposed(),
                    {0, item.first_row / tiling.held_rows()}, product_.operand());
    }
    // So the first step adds zeros.
    const SharedTile last = tiles_.stage(1);
    clear_rows(in.b, last.format().transposed ? last.transposed() : last, 0);
  }

  void keep(const RegisterTile& gradients, const Value& stage, const Value& workspace_row) {
    store_shared(in_.b, tiles_.stage(stage), gradients);
    row_ = workspace_row;
  }

  // Of what `keep` was last given, with a barrier between.
  [[nodiscard]] RegisterTile multiply(const Value& stage) const {
    const SharedTile gradients = tiles_.stage(stage).transposed();
    Accumulator sums = product_.zeros();
    if (held_) {
      product_.accumulate(sums, *held_, gradients);
    } else {
      accumulate_in_slices(product_, sums, keys_->transposed(), gradients);
    }
    return product_.finish(sums);
  }

  void add(const RegisterTile& tile) const {
    const Builder& b = in_.b;
    const int columns = in_.problem.head_columns();
    const auto offset_of = [&](const auto& cell) { return cell.column * columns + cell.row; };
    const Value own = in_.dq_sums + row_ * columns +
                      cast(offset_of(tile.layout.element_at(b.thread_id(), b.constant(i32, 0))), u32);
    for (int slot = 0; slot < tile.slots(); ++slot)
      b.atomic(AtomicOp::add, own + offset_of(tile.layout.element_at(0, slot)), tile.values[slot]);
  }

 private:
  static SharedFormat format_of(const BackwardInputs& in, const PortableTiling& tiling) {
    const Target& target = in.b.target();
    SharedFormat format{in.problem.element, {tiling.held_rows(), tiling.step_rows}};
    if (target.has(Feature::transposed_lds_reads)) {
      // A phase of such a read has rows that are 8 apart.
      if (tiling.step_rows == 32) format.row_bit_flips = {0, 1, 0, 2};
      if (tiling.step_rows == 64) format.row_bit_flips = {1, 4, 2, 2};
    } else if (!target.has(Feature::ldmatrix)) {
      format.transposed = true;  // Single elements are better written once than read by every wave.
    }
    return format;
  }

  const BackwardInputs& in_;
  const SharedTile* keys_;
  Mma product_;
  SharedTile tiles_;
  std::optional<RegisterTile> held_;
  Var row_;
};

// The gradients of one item's keys and values.
class KeyTileGradients {
 public:
  KeyTileGradients(const BackwardInputs& in, const ScoreGradients& scores, const PortableTiling& tiling,
                   KeyGradients wanted, const KeyItem& item)
      : in_(in),
        b_(in.b),
        scores_(scores),
        tiling_(tiling),
        wanted_(wanted),
        item_(item),
        unit_(in, item.sequence, item.kv_head),
        kq_(product(tiling.step_rows, in.problem.head_columns(), false)),
        vo_(product(tiling.step_rows, in.problem.value_columns(), false)),
        to_dk_(product(in.problem.head_columns(), tiling.step_rows, true)),
        to_dv_(product(in.problem.value_columns(), tiling.step_rows, true)),
        keys_(held("keys", kq_, in.k, in.problem.head_size, tiling.registers == HeldInRegisters::both)),
        queries_(b_, "queries", query_view(start_of(item.first_head)),
                 {tiling.step_rows, in.problem.head_columns()}),
        outputs_(b_, "output_gradients", output_view(start_of(item.first_head)),
                 {tiling.step_rows, in.problem.value_columns()}),
        numbers_(b_.shared("log_sums_and_deltas", f32, 2 * std::int64_t{b_.options().threads})),
        dk_(to_dk_.zeros()),
        dv_(to_dv_.zeros()),
        stage_(b_.var(0)) {
    if (wanted.dk)
      values_.emplace(
          held("values", vo_, in.v, in.problem.value_size, tiling.registers != HeldInRegisters::neither));
    if (wanted.dq) query_sums_.emplace(in, tiling, item, keys_);
  }

  void run() {
    const RowRange seeing = scores_.queries_seeing(item_.sequence, item_.first_row, tiling_.held_rows());
    b_.when(
        seeing.begin < seeing.end,
        [&] { run_steps(seeing.begin / tiling_.step_rows, ceil_div(seeing.end, tiling_.step_rows)); },
        [&] { await_tiles(b_); });
    if (wanted_.dk) in_.store_dk(item_, unit_.removed_from(to_dk_.finish(dk_)));
    if (wanted_.dv) in_.store_dv(item_, to_dv_.finish(dv_));
  }

 private:
  // Where a head's queries start.
  struct HeadStart {
    Value q, d_o, workspace_row;
  };
  struct Fetched {
    std::vector<Value> queries, outputs;
    Value number;
  };

  [[nodiscard]] Mma product(int n, int k, bool is_transposed) const {
    return wave_product(b_, in_.problem.element, {tiling_.held_rows(), n, k},
                        {.whole_rows = true, .transposed_w = is_transposed});
  }

  [[nodiscard]] HeldRows held(std::string_view name, const Mma& mma, const TensorParam& tensor, int columns,
                              bool in_registers) const {
    return {b_,
            name,
            mma,
            in_.key_view(tensor, item_.sequence, item_.kv_head, columns),
            item_.first_row / tiling_.held_rows(),
            in_registers};
  }

  [[nodiscard]] HeadStart start_of(const Value& head) const {
    const Sequence& sequence = item_.sequence;
    return {in_.row_of(in_.q, sequence, head, sequence.query_start),
            in_.row_of(in_.d_o, sequence, head, sequence.query_start), in_.workspace_row(sequence, head)};
  }

  [[nodiscard]] MatrixView query_view(const HeadStart& head) const {
    return BackwardInputs::view_from(in_.q, head.q, item_.sequence.queries, in_.problem.head_size);
  }

  [[nodiscard]] MatrixView output_view(const HeadStart& head) const {
    return BackwardInputs::view_from(in_.d_o, head.d_o, item_.sequence.queries, in_.problem.value_size);
  }

  // A stage has the log-sums and then the deltas. Further threads store copies, which spares a branch.
  [[nodiscard]] Value own_number() const { return b_.thread_id() & (2 * tiling_.step_rows - 1); }
  [[nodiscard]] Value numbers_at(const Value& stage) const { return numbers_ + stage * b_.options().threads; }

  [[nodiscard]] Fetched start_loads(const HeadStart& head, const Value& tile, const Value& stage) const {
    const Value own = select(own_number() < tiling_.step_rows, in_.log_sums, in_.deltas - tiling_.step_rows);
    return {queries_.start(query_view(head), tile, stage), outputs_.start(output_view(head), tile, stage),
            b_.load(own + own_number() + (head.workspace_row + tile * tiling_.step_rows))};
  }

  void commit(const Fetched& fetched, const Value& stage) const {
    queries_.commit(fetched.queries, stage);
    outputs_.commit(fetched.outputs, stage);
    b_.store(numbers_at(stage) + b_.thread_id(), fetched.number);
  }

  // From the last queries down, so that under a causal mask all of a head's blocks read the same tiles at
  // about the same time, and share them in L2.
  void run_steps(const Value& first_tile, const Value& end_tile) {
    const Value end_head = item_.first_head + item_.heads;
    commit(start_loads(start_of(item_.first_head), end_tile - 1, stage_), stage_);
    b_.for_range(item_.first_head, end_head, [&](const Value& head) {
      const std::optional<DropoutMask> dropout = scores_.dropout_of(item_.sequence, head);
      const HeadStart own = start_of(head);
      // The very last step loads a tile that nothing reads, which spares the loop a branch.
      const HeadStart after = start_of(min(head + 1, end_head - 1));
      b_.for_range(0, end_tile - first_tile, [&](const Value& done) {
        await_tiles(b_);
        const Value tile = end_tile - 1 - done;
        const Value is_last = tile == first_tile;
        const HeadStart next{select(is_last, after.q, own.q), select(is_last, after.d_o, own.d_o),
                             select(is_last, after.workspace_row, own.workspace_row)};
        step({item_.sequence, head, tile * tiling_.step_rows, item_.first_row, true, dropout}, own, next,
             max(select(is_last, end_tile, tile) - 1, 0));
      });
    });
    await_tiles(b_);
    if (query_sums_) query_sums_->add(unit_.removed_from(query_sums_->multiply(stage_ ^ 1)));
  }

  // Mixed up, the products need more registers. Reads and arithmetic may still move into their shadow.
  void keep_products_apart() const {
    using enum amd::Instructions;
    if (b_.target().has(Feature::scheduling_hints))
      amd::schedule_barrier(b_, vector | scalar | transcendental | lds_read);
  }

  void step(const ScoreTile& tile, const HeadStart& head, const HeadStart& next_head,
            const Value& next_tile) {
    const Value other = stage_ ^ 1;
    const SharedTile queries = queries_.at(stage_);
    const SharedTile outputs = outputs_.at(stage_);
    const auto numbers = [&](int first) {
      return load_for_columns(b_, numbers_at(stage_) + first, kq_.layout());
    };
    // On AMD a load is waited for together with every earlier atomic, and a SIMD has no other wave to fill a
    // gap. So the last step's dQ fills the wait for the scores, and is added later. Elsewhere it goes first,
    // which takes fewer registers.
    const bool overlaps_dq = b_.target().has(Feature::scheduling_hints);
    Fetched next;
    std::optional<RegisterTile> for_dq;
    const auto load_and_multiply = [&] {
      next = start_loads(next_head, next_tile, other);
      if (query_sums_) for_dq = unit_.removed_from(query_sums_->multiply(other));
    };
    if (!overlaps_dq) load_and_multiply();
    if (!overlaps_dq && for_dq) query_sums_->add(*for_dq);
    const RegisterTile products = keys_.times(queries);
    const Value log_sums = numbers(0);
    if (overlaps_dq) load_and_multiply();
    const ScoreGradients::Weights weights = scores_.weights(products, log_sums, tile);

    const Value deltas = numbers(tiling_.step_rows);
    const bool folds = scores_.may_start_from_deltas();
    const Value of_weights = values_ ? values_->times(outputs, folds ? deltas : Value()).values : Value();
    if (overlaps_dq && for_dq) query_sums_->add(*for_dq);
    keep_products_apart();
    if (wanted_.dv)
      to_dv_.accumulate(dv_,
                        as_operand(b_, products.with(scores_.after_dropout(weights)), in_.problem.element),
                        outputs.transposed());
    keep_products_apart();
    if (wanted_.dk) {
      const Value of_scores = scores_.of_scores(weights, of_weights, folds ? Value() : deltas);
      const RegisterTile gradients =
          unit_.rounded(products.with(ScoreGradients::before_rules(weights, of_scores)));
      to_dk_.accumulate(dk_, gradients, queries.transposed());
      if (query_sums_) query_sums_->keep(gradients, stage_, head.workspace_row + tile.first_query);
    }
    commit(next, other);
    stage_ = other;
  }

  const BackwardInputs& in_;
  Builder b_;
  const ScoreGradients& scores_;
  const PortableTiling& tiling_;
  KeyGradients wanted_;
  const KeyItem& item_;
  GradientUnit unit_;
  Mma kq_, vo_, to_dk_, to_dv_;
  HeldRows keys_;
  std::optional<HeldRows> values_;
  StreamedTiles queries_, outputs_;
  Value numbers_;
  std::optional<QuerySums> query_sums_;
  Accumulator dk_, dv_;
  Var stage_;
};

}  // namespace

Kernel build_key_gradients(const Target& target, const BackwardProblem& problem, const PortableTiling& tiling,
                           KeyGradients gradients) {
  const Builder b(gradients.dk ? "attention_backward" : "attention_backward_dv", target,
                  {.threads = tiling.waves * target.wave_size});
  const BackwardInputs in(b, problem, tiling.step_rows);
  const ScoreGradients scores(in);
  follow_previous_kernel(b);
  const KeyItem item = in.key_item(b.block_id(), tiling.held_rows());
  b.when(item.first_row < item.sequence.keys,
         [&] { KeyTileGradients(in, scores, tiling, gradients, item).run(); });
  return b.finish();
}

}  // namespace wavesmith::kernels
