// A pass's consumers, and its kernel.
//
// A step has two groups of products: those that give S and dP, and those that add to the gradients. Between
// them lies the softmax.
#include "kernels/attention_backward/specialized_dq.hpp"
#include "kernels/attention_backward/specialized_loads.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// A gradient of the kept rows, which stays in registers throughout an item.
class KeptGradient {
 public:
  KeptGradient(const Builder& b, Scalar element, int columns, int step_rows)
      : product_(b, element, {pass_kept_rows, columns, step_rows},
                 {.team = pass_consumers, .whole_rows = true}),
        sums_(product_.zeros()) {}

  void start(const RegisterTile& weights, const SharedTile& rows) {
    product_.accumulate(sums_, weights, rows.transposed());
  }
  RegisterTile finish() { return product_.finish(sums_); }

 private:
  Mma product_;
  Accumulator sums_;
};

// One item, on the consumers.
class ItemConsumer {
 public:
  struct Shared {
    const BackwardInputs& in;
    const ScoreGradients& gradients;
    const std::optional<MaskSummary>& mask_summary;
    const BackwardPass& pass;
    PassLoads& loads;
    const hopper::Turns& turns;
    std::optional<DqSums>& dq_sums;
  };

  ItemConsumer(const Shared& shared, const PassItem& item)
      : in_(shared.in),
        gradients_(shared.gradients),
        mask_summary_(shared.mask_summary),
        pass_(shared.pass),
        loads_(shared.loads),
        turns_(shared.turns),
        dq_sums_(shared.dq_sums),
        b_(in_.b),
        item_(item),
        step_(b_, item),
        scores_(score_product(pass_.head_columns)),
        weight_gradients_(score_product(pass_.value_columns)) {
    const Scalar element = in_.problem.element;
    if (pass_.needs_ds()) of_scores_.emplace(b_, element, pass_.head_columns, pass_.step_rows);
    if (pass_.gives_dv) dv_.emplace(b_, element, pass_.value_columns, pass_.step_rows);
    if (!pass_.keeps_keys()) prepare_kept_queries();
  }

  void run() {
    // A foreign query of the kept tile spoils only its own row of dQ, which is not stored.
    if (pass_.keeps_keys()) clear_foreign_rows(loads_.kept(), item_.sequence.keys - item_.first_row);
    if (dq_sums_) {
      b_.when(item_.steps > 0, [&] {
        step(false);
        b_.for_range(1, item_.steps, [&](const Value&) { step(true); });
        add_last_dq(*dq_sums_);
      });
    } else {
      b_.for_range(0, item_.steps, [&](const Value&) { step(false); });
    }
    // The next item's tiles load while this one's gradients are stored.
    loads_.pop_item();
    store();
  }

 private:
  // P and dS, in the element type.
  struct Factors {
    RegisterTile weights, ds;
  };

  [[nodiscard]] Mma score_product(int columns) const {
    return {b_,
            in_.problem.element,
            {pass_kept_rows, pass_.step_rows, columns},
            {.team = pass_consumers, .whole_rows = true}};
  }

  void prepare_kept_queries() {
    const TileRows rows(b_, scores_.layout(), pass_consumers);
    const Value queries = rows.indices() + item_.first_row;
    const auto load = [&](const Value& totals) {
      const Value first = totals + in_.workspace_row(item_.sequence, item_.first_head);
      std::vector<Value> numbers(queries.type().length);
      for (int i = 0; i < std::ssize(numbers); ++i)
        numbers[i] = b_.load_if(queries[i] < item_.sequence.queries, first + queries[i]);
      return rows.spread(concat(numbers));
    };
    log_sums_ = load(in_.log_sums);
    deltas_ = load(in_.deltas);
    dropout_ = gradients_.dropout_of(item_.sequence, item_.first_head);
  }

  // In a variable-length batch the rows past a sequence's end are another's. Their weights are 0, but 0 · NaN
  // is NaN.
  void clear_foreign_rows(const ScoreOperands& tiles, const Value& own_rows) const {
    if (!in_.problem.is_variable_length) return;
    b_.when(own_rows < tiles.of_scores.format().shape.rows, [&] {
      clear_rows(b_, tiles.of_scores, own_rows, pass_consumers);
      if (tiles.of_gradients) clear_rows(b_, *tiles.of_gradients, own_rows, pass_consumers);
      hopper::fence_async_proxy(b_);
      pass_consumers.sync(b_);
    });
  }

  [[nodiscard]] ScoreTile score_tile() const {
    const Sequence& sequence = item_.sequence;
    const Value kept_row = not_hoisted(b_, item_.first_row);
    if (!pass_.keeps_keys()) return {sequence, item_.first_head, kept_row, step_.row, false, dropout_};
    return {sequence, step_.head, step_.row, kept_row, true, gradients_.dropout_of(sequence, step_.head)};
  }

  // A total of each query, for some of the slots.
  [[nodiscard]] Value totals_for(const RegisterTile& part, const Value& staged, const Value& held) const {
    const Value all = pass_.keeps_keys() ? load_for_columns(b_, staged, part.layout, pass_consumers) : held;
    return slice(all, part.first_slot, part.slots());
  }

  // Otherwise the conversion would sink into the turn, and keep twice the registers until then.
  [[nodiscard]] Value narrowed_here(const Value& values) const {
    const Value narrow = cast(values, in_.problem.element);
    return bitcast(compute_here(b_, bitcast(narrow, vector_of(f32, values.type().length / 2))),
                   narrow.type());
  }

  // `dp` is called after the first weights, or never if the pass needs no dS.
  [[nodiscard]] Factors softmax(const StepOperands& stage, const ScoreTile& tile, const RegisterTile& scores,
                                const std::function<Value()>& dp) const {
    const BackwardProblem& problem = in_.problem;
    // A whole tile's slopes, mask or dropout would not fit the registers.
    const bool works_in_parts = !problem.rules.empty() || (problem.mask && tile.reads_mask) || tile.dropout;
    const int part_slots = works_in_parts ? 8 : scores.slots();
    Value products;
    std::vector<Value> weights, ds;
    for (int slot = 0; slot < scores.slots(); slot += part_slots) {
      const RegisterTile part = scores.part(slot, part_slots);
      const ScoreGradients::Weights own =
          gradients_.weights(part, totals_for(part, stage.log_sums, log_sums_), tile);
      if (pass_.needs_ds()) {
        if (products.empty()) products = dp();
        const Value of_scores = gradients_.of_scores(own, slice(products, slot, part_slots),
                                                     totals_for(part, stage.deltas, deltas_));
        ds.push_back(narrowed_here(ScoreGradients::before_rules(own, of_scores)));
      }
      if (dv_) weights.push_back(narrowed_here(gradients_.after_dropout(own)));
    }
    // A factor that the pass lacks is never used.
    return {scores.with(concat(dv_ ? weights : ds)), scores.with(concat(ds.empty() ? weights : ds))};
  }

  [[nodiscard]] Factors softmax_by_summary(const StepOperands& stage, const ScoreTile& tile,
                                           const RegisterTile& scores, const Value& dp,
                                           const Value& mask_changes) const {
    const Value zeros = b_.constant(vector_of(in_.problem.element, scores.slots()), 0);
    Var weights = b_.var(zeros);
    Var ds = b_.var(zeros);
    const auto compute = [&](bool reads_mask) {
      ScoreTile own = tile;
      own.reads_mask = reads_mask;
      const Factors factors = softmax(stage, own, scores, [&] { return dp; });
      weights = factors.weights.values;
      ds = factors.ds.values;
    };
    b_.when(mask_changes, [&] { compute(true); }, [&] { compute(false); });
    return {scores.with(weights), scores.with(ds)};
  }

  [[nodiscard]] Factors factors_of(const StepOperands& stage) const {
    const ScoreOperands kept = loads_.kept();
    if (pass_.turns == PassTurns::products) turns_.take();
    Accumulator started_scores = scores_.multiply(kept.of_scores, stage.of_scores);
    Accumulator started_dp =
        pass_.needs_ds() ? weight_gradients_.multiply(kept.of_gradients.value(), stage.of_gradients.value())
                         : Accumulator();
    if (pass_.turns == PassTurns::products) turns_.pass();

    const ScoreTile tile = score_tile();
    const Shape shape =
        pass_.keeps_keys() ? Shape{pass_.step_rows, pass_kept_rows} : Shape{pass_kept_rows, pass_.step_rows};
    const Value mask_changes =
        mask_summary_ ? mask_summary_->changes(tile, shape.rows, shape.columns) : Value();
    const RegisterTile scores = scores_.finish(started_scores, pass_.needs_ds() ? 1 : 0);
    const auto dp = [&] { return pass_.needs_ds() ? weight_gradients_.finish(started_dp).values : Value(); };
    if (pass_.turns == PassTurns::softmax) turns_.take();
    Factors factors = mask_summary_ ? softmax_by_summary(stage, tile, scores, dp(), mask_changes)
                                    : softmax(stage, tile, scores, dp);
    if (pass_.turns == PassTurns::softmax) {
      // This wait passes at once, but ends a basic block. Otherwise ptxas moves the barrier ahead of most of
      // the softmax.
      std::ignore = loads_.step();
      turns_.pass();
    }
    return factors;
  }

  void add_to_kept(const StepOperands& stage, const Factors& factors) {
    const bool takes_turn = pass_.turns != PassTurns::softmax;
    if (takes_turn) turns_.take();
    if (dv_) dv_->start(factors.weights, stage.of_gradients.value());
    if (of_scores_) of_scores_->start(factors.ds, stage.of_scores);
    if (takes_turn) turns_.pass();
  }

  // When a warpgroup passes its turn on, its dS is fenced, and it has finished reading the other buffer.
  void add_to_all(const StepOperands& stage, const Factors& factors, bool adds_earlier_dq) {
    DqSums& dq_sums = dq_sums_.value();
    // If the other warpgroup can do nothing but wait, the turn ends before its last product, which keeps the
    // tensor cores busy until the next one begins. dS may then go early too, as the scores had a turn.
    const bool ends_early = pass_.turns == PassTurns::products;
    if (ends_early) dq_sums.write(factors.ds);
    turns_.take();
    std::optional<Accumulator> started;
    if (adds_earlier_dq) started.emplace(dq_sums.multiply(loads_.kept().of_scores));
    dv_.value().start(factors.weights, stage.of_gradients.value());
    const auto start_dk = [&] { of_scores_.value().start(factors.ds, stage.of_scores); };
    if (!ends_early) {
      dq_sums.write(factors.ds);
      start_dk();
    }
    hopper::fence_async_proxy(b_);
    std::optional<RegisterTile> dq;
    if (started) dq = dq_sums.finish(*started, ends_early ? 1 : 2);
    turns_.pass();
    if (ends_early) start_dk();
    if (dq) dq_sums.add(*dq);
    dq_sums.advance(in_.workspace_row(item_.sequence, step_.head) + cast(step_.row, i64));
  }

  void step(bool adds_earlier_dq) {
    const StepOperands stage = loads_.step();
    clear_foreign_rows(stage,
                       (pass_.keeps_keys() ? item_.sequence.queries : item_.sequence.keys) - step_.row);
    const Factors factors = factors_of(stage);
    if (dq_sums_) {
      add_to_all(stage, factors, adds_earlier_dq);
    } else {
      add_to_kept(stage, factors);
    }
    if (dv_) dv_->finish();
    if (of_scores_) of_scores_->finish();
    loads_.pop_step();
    step_.advance();
  }

  void add_last_dq(const DqSums& dq_sums) const {
    turns_.take();
    Accumulator started = dq_sums.multiply(loads_.kept().of_scores);
    const RegisterTile dq = dq_sums.finish(started, 0);
    turns_.pass();
    dq_sums.add(dq);
  }

  void store() {
    // Or the addresses would hold registers throughout the steps.
    BackwardInputs in = in_;
    for (TensorParam* tensor : {&in.dq, &in.dk, &in.dv})
      tensor->strides[2] = not_hoisted(b_, tensor->strides[2]);
    if (dv_) in.store_dv(item_, dv_->finish());
    if (!of_scores_) return;
    const RegisterTile sums = of_scores_->finish();
    if (pass_.gives_dk) return in.store_dk(item_, sums);
    store_tile(b_, in.query_view(in.dq, item_.sequence, item_.first_head, in_.problem.head_size),
               {quotient_of(item_.first_row, pass_kept_rows), 0},
               with_long_runs(cast(sums.with(sums.values * in_.scale), in_.problem.element)));
  }

  const BackwardInputs& in_;
  const ScoreGradients& gradients_;
  const std::optional<MaskSummary>& mask_summary_;
  const BackwardPass& pass_;
  PassLoads& loads_;
  const hopper::Turns& turns_;
  std::optional<DqSums>& dq_sums_;
  Builder b_;
  const PassItem& item_;
  StepCursor step_;
  Mma scores_, weight_gradients_;
  std::optional<KeptGradient> of_scores_;  // dK or dQ: that of the kept operand of S.
  std::optional<KeptGradient> dv_;
  // If the queries are kept: their totals for each slot, and their head's dropout.
  Value log_sums_, deltas_;
  std::optional<DropoutMask> dropout_;
};

std::string name_of_pass(const BackwardPass& pass) {
  return std::string("attention_backward_") + (pass.gives_dq ? "dq" : "") + (pass.gives_dk ? "dk" : "") +
         (pass.gives_dv ? "dv" : "");
}

}  // namespace

Kernel backward_pass_kernel(const Target& target, const BackwardProblem& problem, const BackwardPass& pass) {
  constexpr int producer_registers = 24;
  constexpr int consumer_registers = 240;
  const Builder b(name_of_pass(pass), target, {.threads = 384});
  const BackwardInputs in(b, problem, pass.row_padding);
  const ScoreGradients gradients(in);
  const PassItems items(in, gradients, pass);
  std::optional<DqMemory> dq_memory;
  if (pass.sums_dq()) dq_memory.emplace(in, pass);
  PassLoads loads(in, items, pass);
  follow_previous_kernel(b);

  const auto produce = [&] {
    hopper::set_registers(b, producer_registers);
    b.when(b.wave_id() == 0, [&] { loads.produce(); });
  };
  const auto consume = [&] {
    hopper::set_registers(b, consumer_registers);
    const hopper::Turns turns(b, pass_consumers);
    std::optional<DqSums> dq_sums;
    if (dq_memory) dq_sums.emplace(in, pass, *dq_memory);
    Value note;
    b.while_loop(
        [&] {
          note = loads.item_note();
          return note[0] >= 0;
        },
        [&] {
          const PassItem item = items.item_of(note);
          ItemConsumer({in, gradients, items.mask_summary(), pass, loads, turns, dq_sums}, item).run();
        });
    turns.finish();
    if (dq_sums) dq_sums->drain();
  };
  b.when(b.wave_id() < 4, produce, consume);
  return b.finish();
}

}  // namespace wavesmith::kernels
