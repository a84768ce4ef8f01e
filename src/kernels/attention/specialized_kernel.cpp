// The warp-specialised kernel, in which each consumer warpgroup has 64 of the rows.
//
// Each step multiplies a block's scores, and the values of the block before it, and then does the block's
// softmax while the other warpgroups have the tensor cores. The steps run on from one item into the next, so
// those have work while an output is stored too.
#include "kernels/attention/producer.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

class PingPongConsumer {
 public:
  PingPongConsumer(const Inputs& inputs, Producer& producer)
      : in_(inputs),
        b_(inputs.b),
        producer_(producer),
        items_(inputs),
        element_(in_.config.value_element()),
        products_(b_, in_.config, consumers, in_.config.tile_values),
        turns_(b_, consumers),
        softmax_(b_, products_.score_rows, element_, in_.scoring.deferred_scale()),
        zeros_(b_.constant(vector_of(f32, products_.pv.layout().slots()), 0)),
        output_(b_.var(zeros_)),
        weights_(b_.var(b_.constant(vector_of(element_, products_.qk.layout().slots()), 0))),
        note_(b_.var(producer.queries().note())) {}

  void run() {
    b_.when(has_work(note_), [&] {
      const Item item = items_.item_of(note_);
      const TileScores scores = items_.scores(item);
      const KeyBlock block = producer_.block_after(Producer::end_block(item), scores, products_);
      const SharedTile queries = producer_.queries().front();
      Accumulator started = products_.qk.multiply(queries, producer_.keys().front());
      const RegisterTile dots = products_.qk.finish(started);
      producer_.keys().pop();
      start_softmax(scores, block, scores.apply(products_.score_rows, dots, block.index, block.mask));
    });
    b_.while_loop([&] { return has_work(note_); }, [&] { finish_item(); });
    turns_.finish();
  }

 private:
  void start_softmax(const TileScores& scores, const KeyBlock& block, const BlockScores& ruled) {
    const Inputs::Drop drop = in_.dropout_for(scores.queries());
    weights_ = cast(drop(softmax_.restart(ruled), block.index).values, element_);
  }

  [[nodiscard]] Accumulator start_values() {
    Accumulator sums = products_.pv.starting_from(products_.output(output_));
    products_.pv.accumulate(sums, products_.scores(weights_), producer_.values().front().transposed());
    return sums;
  }

  void finish_values(Accumulator sums) {
    output_ = products_.pv.finish(sums).values;
    producer_.values().pop();
  }

  [[nodiscard]] BlockScores step(const SharedTile& queries, const TileScores& scores, const KeyBlock& block) {
    const SharedTile keys = producer_.keys().front();
    turns_.take();
    Accumulator started = products_.qk.multiply(queries, keys);
    Accumulator sums = start_values();
    turns_.pass();
    const RegisterTile dots = products_.qk.finish(started, 1);
    producer_.keys().pop();
    BlockScores ruled = scores.apply(products_.score_rows, dots, block.index, block.mask);
    finish_values(std::move(sums));
    return ruled;
  }

  // A warpgroup whose rows do not exist only keeps in step, and leaves the tensor cores to the others.
  void idle_step() {
    std::ignore = producer_.keys().front();
    turns_.take();
    turns_.pass();
    producer_.keys().pop();
    std::ignore = producer_.values().front();
    producer_.values().pop();
  }

  // In a variable-length batch the rows past a sequence's keys are another's. Their weights are 0, but
  // 0 · NaN is NaN, which would send this sequence to the fallback.
  void clear_foreign_values(const Item& item) {
    const int tile_keys = in_.config.options.tile_keys;
    const Value own_rows = item.sequence.keys - (Producer::end_block(item) - 1) * tile_keys;
    b_.when(own_rows < tile_keys, [&] {
      clear_rows(b_, producer_.values().front(), own_rows, consumers);
      hopper::fence_async_proxy(b_);
      consumers.sync(b_);
    });
  }

  // The steps after the item's first.
  void run_blocks(const Item& item) {
    const TileScores scores = items_.scores(item);
    const SharedTile queries = producer_.queries().front();
    Var previous = b_.var(Producer::end_block(item) - 1);
    if (in_.problem.packs_heads && in_.config.options.tile_queries > 64) {
      const Value is_idle = uniform(consumers.thread(b_) / 128 * 64 >= scores.queries().rows);
      b_.while_loop([&] { return is_idle && previous > item.blocks.first; },
                    [&] {
                      const KeyBlock block = producer_.block_after(previous, scores, products_);
                      idle_step();
                      producer_.skip_mask(block);
                      previous = block.index;
                    });
    }
    const auto rescale = [&](const Value& factors) {
      output_ = products_.scaled_output(output_, factors).values;
    };
    const Inputs::Drop drop = in_.dropout_for(scores.queries());
    b_.while_loop([&] { return previous > item.blocks.first; },
                  [&] {
                    const KeyBlock block = producer_.block_after(previous, scores, products_);
                    const RegisterTile weights = softmax_.add(step(queries, scores, block), rescale);
                    weights_ = cast(drop(weights, block.index).values, element_);
                    previous = block.index;
                  });
  }

  void finish_item() {
    const Item item = items_.item_of(note_);
    if (producer_.loads_foreign_values()) clear_foreign_values(item);
    output_ = compute_here(b_, zeros_);
    run_blocks(item);
    producer_.queries().pop();

    const RunningSoftmax::Totals totals = softmax_.totals();
    note_ = producer_.queries().note();
    const auto start_next_item = [&] {
      const Item next = items_.item_of(note_);
      const TileScores scores = items_.scores(next);
      const KeyBlock block = producer_.block_after(Producer::end_block(next), scores, products_);
      start_softmax(scores, block, step(producer_.queries().front(), scores, block));
    };
    b_.when(has_work(note_), start_next_item, [&] { finish_values(start_values()); });
    items_.store(item, products_, output_, totals);
  }

  const Inputs& in_;
  Builder b_;
  Producer& producer_;
  Items items_;
  Scalar element_;  // Of the weights.
  Products products_;
  hopper::Turns turns_;
  RunningSoftmax softmax_;
  Value zeros_;
  Var output_, weights_, note_;
};

}  // namespace

void specialized_attention(const Inputs& inputs) {
  Producer producer(inputs);
  producer.run([&] { PingPongConsumer(inputs, producer).run(); });
}

}  // namespace wavesmith::kernels
