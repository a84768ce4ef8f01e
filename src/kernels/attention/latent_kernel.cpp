// The kernel for multi-head latent attention (MLA), whose values are the first columns of its keys.
//
// An output of 64×512 would fill a warpgroup's registers twice, so two consumer warpgroups hold half of its
// columns each. The first also computes the scores, and passes their weights on through shared memory.
#include "kernels/attention/producer.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// What the first warpgroup passes on.
struct Handover {
  explicit Handover(const Inputs& in)
      : per_row(in.b.shared("per_row", f32, 3L * in.config.options.tile_queries)),
        weights(in.b, "weights",
                {in.config.value_element(), {in.config.options.tile_queries, in.config.options.tile_keys}}) {}

  // Each is a stretch of `per_row`.
  enum Field : std::uint8_t { factors, largest, sum };

  Value per_row;
  SharedTile weights;
};

class LatentConsumer {
 public:
  LatentConsumer(const Inputs& inputs, Producer& producer, const Handover& handover)
      : in_(inputs),
        b_(inputs.b),
        producer_(producer),
        handover_(handover),
        items_(inputs),
        columns_(in_.config.tile_values / 2),
        products_(b_, in_.config, {.first_thread = consumers.first_thread, .threads = 128, .copies = 2},
                  columns_),
        softmax_(b_, products_.score_rows, in_.config.value_element(), in_.scoring.deferred_scale()),
        first_column_(uniform(consumers.thread(b_) / 128) * columns_),
        computes_scores_(first_column_ == 0) {}

  void run() {
    Var note = b_.var(producer_.queries().note());
    b_.when(!computes_scores_, [&] { hopper::named_barrier_arrive(b_, weights_are_free, both); });
    b_.while_loop([&] { return has_work(note); },
                  [&] {
                    attend(items_.item_of(note));
                    note = producer_.queries().note();
                  });
    b_.when(computes_scores_, [&] { hopper::named_barrier(b_, weights_are_free, both); });
  }

 private:
  // Named barriers, and the threads that meet at them.
  static constexpr int weights_are_free = 3;
  static constexpr int handed_over = 4;
  static constexpr int both = 256;

  [[nodiscard]] Value field(Handover::Field which) const {
    return handover_.per_row + which * in_.config.options.tile_queries;
  }

  void hand_over(Handover::Field which, const Value& per_row) const {
    products_.score_rows.for_each(
        per_row, [&](const Value& row, const Value& value) { b_.store(field(which) + row, value); });
  }

  [[nodiscard]] Value handed(Handover::Field which) const {
    const Value rows = products_.score_rows.indices();
    return concat({b_.load(field(which) + rows[0]), b_.load(field(which) + rows[1])});
  }

  void score(const TileScores& scores, const Inputs::Drop& drop, const SharedTile& queries,
             const SharedTile& keys, const KeyBlock& block, const Value& is_last) {
    // With a stage that it cannot tell is 0, LLVM does not hoist Q's 36 descriptors into registers.
    Accumulator started = products_.qk.multiply(queries.stage(block.index >> 31), keys);
    const RegisterTile dots = products_.qk.finish(started);
    b_.when(is_last, [&] { producer_.queries().pop(); });
    Var factors = b_.var(products_.score_rows.filled(1));
    const RegisterTile weights =
        softmax_.add(scores.apply(products_.score_rows, dots, block.index, block.mask),
                     [&](const Value& new_factors) { factors = new_factors; });
    hopper::named_barrier(b_, weights_are_free, both);
    store_shared(b_, handover_.weights, cast(drop(weights, block.index), in_.config.value_element()));
    hand_over(Handover::factors, factors);
    hopper::fence_async_proxy(b_);
  }

  void attend(Item item) {
    const TileScores scores = items_.scores(item);
    const SharedTile queries = producer_.queries().front();
    b_.when(!computes_scores_, [&] { producer_.queries().pop(); });
    softmax_.reset();
    Var output = b_.var(compute_here(b_, b_.constant(vector_of(f32, products_.pv.layout().slots()), 0)));
    Var previous = b_.var(Producer::end_block(item));
    const Inputs::Drop drop = in_.dropout_for(scores.queries());
    const auto step = [&] {
      const KeyBlock block = producer_.block_after(previous, scores, products_);
      const SharedTile keys = producer_.keys().front();
      b_.when(computes_scores_,
              [&] { score(scores, drop, queries, keys, block, block.index == item.blocks.first); });
      hopper::named_barrier(b_, handed_over, both);
      const Value factors = handed(Handover::factors);
      b_.when(ballot(factors[0] != 1 || factors[1] != 1) != 0,
              [&] { output = products_.scaled_output(output, factors).values; });
      Accumulator sums = products_.pv.starting_from(products_.output(output));
      products_.pv.accumulate(sums, handover_.weights, keys.columns(first_column_, columns_).transposed());
      output = products_.pv.finish(sums).values;
      producer_.keys().pop();
      b_.when(!computes_scores_, [&] { hopper::named_barrier_arrive(b_, weights_are_free, both); });
      previous = block.index;
    };
    b_.while_loop([&] { return previous > item.blocks.first; }, step);

    RunningSoftmax::Totals totals = softmax_.totals();
    b_.when(computes_scores_, [&] {
      hand_over(Handover::largest, totals.largest);
      hand_over(Handover::sum, totals.sum);
    });
    hopper::named_barrier(b_, handed_over, both);
    totals.largest = handed(Handover::largest);
    totals.sum = handed(Handover::sum);
    item.first_column = first_column_;
    items_.store(item, products_, output, totals);
  }

  const Inputs& in_;
  Builder b_;
  Producer& producer_;
  const Handover& handover_;
  Items items_;
  int columns_;
  Products products_;
  RunningSoftmax softmax_;
  Value first_column_;
  Value computes_scores_;
};

}  // namespace

void latent_attention(const Inputs& inputs) {
  Producer producer(inputs);
  const Handover handover(inputs);
  producer.run([&] { LatentConsumer(inputs, producer, handover).run(); });
}

}  // namespace wavesmith::kernels
