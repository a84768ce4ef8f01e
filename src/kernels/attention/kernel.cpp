// Attention forward. An item of work is a tile of one head's queries, which meets its keys a block at a time.
#include <algorithm>

#include "kernels/attention/config.hpp"
#include "kernels/attention/fallback.hpp"
#include "kernels/attention/starts.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// All are i32. The starts are rows of the tensors, and `first_query` counts from its sequence's start.
struct Item {
  Value sequence, head, first_query;
  Value query_start, queries, key_start, keys;

  // A packed batch has up to one spare tile for each sequence.
  [[nodiscard]] Value is_empty() const { return first_query >= queries; }
};

TensorFormat format_of(const Target& target, const AttentionSpec& spec) {
  return {.element = spec.element,
          .rank = 4,
          .alignment = spec.alignment,
          .extent_multiple = 8,
          .max_pitch = target.has(Feature::buffer_instructions) && spec.near_rows
                           ? std::optional(near_row_limit)
                           : std::nullopt};
}

std::vector<ScoreRule> rules_of(const AttentionOptions& options) {
  std::vector<ScoreRule> rules = options.rules;
  if (options.causal != Causal::none)
    rules.push_back({.keys = [](const QueryPlace& place) { return KeyRange{.end = place.position + 1}; }});
  return rules;
}

// The parameters, in the order in which a plan passes them, and what both kernels do with them.
struct Problem {
  Problem(const Builder& builder, const AttentionSpec& problem_spec, const AttentionConfig& kernel_config)
      : b(builder),
        spec(problem_spec),
        config(kernel_config),
        tile{config.options.tile_queries, config.options.tile_keys, padded_head_size(spec.head_size)},
        q(b.tensor_param("q", format_of(b.target(), spec))),
        k(b.tensor_param("k", format_of(b.target(), spec))),
        v(b.tensor_param("v", format_of(b.target(), spec))),
        o(b.tensor_param("o", format_of(b.target(), spec))),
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
                spec.positive_scale,
                b.param("rule_data", pointer_to(f32)),
                tile.n,
                spec.element},
        heads(cast(q.extents[1], i32)),
        query_rows(cast(q.extents[2], i32)),
        items(cast(q.extents[0], i32) * heads * tiles) {}

  // A few heads at a time, so that their keys stay in L2; and among those the last queries first, since under
  // a causal mask they take longest.
  [[nodiscard]] Item item(const Value& index) const {
    const Cell<Value> place =
        banded_order(items - 1 - index, cast(q.extents[0], i32) * heads, tiles, config.heads_together);
    if (!spec.packed) return item_of(concat({place.row / heads, place.row % heads, place.column * tile.m}));

    // Bad starts end in an output of NaN. Until then they must not lead outside the tensors.
    const auto start = [&](const Value& starts, const Value& i, const Value& rows) {
      return min(max(b.load(starts + i), 0), rows);
    };
    // Sequence s has the tiles from start / size + s on, which is enough for any length.
    const auto first_tile = [&](const Value& i) { return start(query_starts, i, query_rows) / tile.m + i; };
    Var low = b.var(0);
    Var high = b.var(sequences);
    b.while_loop([&] { return high - low > 1; },
                 [&] {
                   const Value middle = low + ((high - low) >> 1);
                   const Value is_before = first_tile(middle) <= place.column;
                   low = select(is_before, middle, low);
                   high = select(is_before, high, middle);
                 });
    const int past_every_tile = max_attention_length / tile.m + 1;
    const Value query_start = start(query_starts, low, query_rows);
    const Value key_start = start(key_starts, low, key_rows);
    return {low,
            place.row,
            cast(min(cast(place.column - first_tile(low), u32), past_every_tile), i32) * tile.m,
            query_start,
            max(start(query_starts, low + 1, query_rows) - query_start, 0),
            key_start,
            max(start(key_starts, low + 1, key_rows) - key_start, 0)};
  }

  // An item as one vector, without what the parameters tell.
  [[nodiscard]] int note_length() const { return spec.packed ? 7 : 3; }
  [[nodiscard]] Value note_of(const Item& item) const {
    return slice(concat({item.sequence, item.head, item.first_query, item.query_start, item.queries,
                         item.key_start, item.keys}),
                 0, note_length());
  }
  [[nodiscard]] Item item_of(const Value& note) const {
    if (spec.packed) return {note[0], note[1], note[2], note[3], note[4], note[5], note[6]};
    return {note[0], note[1], note[2], b.constant(i32, 0), query_rows, b.constant(i32, 0), key_rows};
  }

  [[nodiscard]] Value batch(const Item& item) const {
    return spec.packed ? b.constant(i32, 0) : item.sequence;
  }
  [[nodiscard]] Value rows(const Item& item) const {
    return min(max(item.queries - item.first_query, 0), tile.m);
  }

  [[nodiscard]] TileScores scores(const Item& item) const {
    const Value offset =
        config.options.causal == Causal::first_key ? b.constant(i32, 0) : item.keys - item.queries;
    return {scoring, {item.sequence, item.head, item.first_query, rows(item), offset, item.keys}};
  }

  [[nodiscard]] Value row_of(const TensorParam& tensor, const Item& item, const Value& head,
                             const Value& row) const {
    return tensor.data + (cast(batch(item), i64) * tensor.strides[0] + cast(head, i64) * tensor.strides[1] +
                          cast(row, i64) * tensor.strides[2]);
  }
  [[nodiscard]] MatrixView view(const TensorParam& tensor, const Item& item, const Value& head,
                                const Value& first_row, const Value& row_count) const {
    return MatrixView::strided(row_of(tensor, item, head, first_row), row_count, spec.head_size,
                               tensor.strides[2], {8, tensor.format.alignment, tensor.format.max_pitch});
  }
  [[nodiscard]] MatrixView query_view(const TensorParam& tensor, const Item& item) const {
    return view(tensor, item, item.head, item.query_start + item.first_query, rows(item));
  }
  [[nodiscard]] MatrixView key_view(const TensorParam& tensor, const Item& item) const {
    return view(tensor, item, item.head / group, item.key_start, item.keys);
  }

  [[nodiscard]] Value log_sum_of(const Item& item, const Value& row) const {
    return log_sum_exp + cast(batch(item) * heads + item.head, i64) * q.extents[2] +
           (item.query_start + item.first_query) + row;
  }

  void store(const Item& item, const Products& products, const Value& output,
             const RunningSoftmax::Totals& totals) const {
    const RegisterTile result = cast(products.scaled_output(output, totals.inverse()), spec.element);
    const TileScores tile_scores = scores(item);
    const Value own_rows = products.score_rows.indices();
    const Value doubts = doubtful_rows(tile_scores, own_rows, totals, all_finite(result.values));
    const Value has_doubts = ballot(doubts != 0) != 0;

    store_tile(b, query_view(o, item), {0, 0}, with_long_runs(result));
    b.when(address_of(log_sum_exp) != 0, [&] {
      products.score_rows.for_each(totals.log_sum_exp(), [&](const Value& row, const Value& value) {
        b.store_if(row < rows(item), log_sum_of(item, row), value);
      });
    });
    b.when(has_doubts, [&] {
      b.for_range(0, rows(item), [&](const Value& row) {
        Value own = b.constant(i32, 0);
        for (int i = 0; i < own_rows.type().length; ++i) own = select(own_rows[i] == row, 1 << i, own);
        b.when(ballot((own & doubts) != 0) != 0, [&] { redo(item, tile_scores, row); });
      });
    });
  }

  // A bit for each of the rows of which this thread holds a part. `is_whole` says that those parts are
  // finite.
  [[nodiscard]] Value doubtful_rows(const TileScores& tile_scores, const Value& own_rows,
                                    const RunningSoftmax::Totals& totals, const Value& is_whole) const {
    const bool may_fall =
        std::ranges::any_of(config.options.rules, [](const ScoreRule& rule) { return !!rule.keys; });
    Value doubts = b.constant(i32, 0);
    for (int i = 0; i < own_rows.type().length; ++i) {
      const TileScores::Range range = tile_scores.range_of(own_rows[i]);
      Value is_right = is_whole && is_finite(totals.sum[i]) &&
                       (scoring.is_accurate(totals.largest[i]) || range.begin >= range.end);
      if (may_fall) is_right = is_right && tile_scores.expect_rising_range(own_rows[i]);
      doubts = doubts | select(is_right, 0, 1 << i);
    }
    return doubts;
  }

  void redo(const Item& item, const TileScores& tile_scores, const Value& row) const {
    const Value query = item.query_start + item.first_query + row;
    const auto here = [&](TensorParam tensor) {
      for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] = not_hoisted(b, tensor.strides[axis]);
      return tensor;
    };
    const TensorParam keys = here(k);
    const TensorParam values = here(v);
    const auto locate = [&](const Value& key, const Value&) {
      return KeyOffsets{cast(key, i64) * keys.strides[2], cast(key, i64) * values.strides[2]};
    };
    const Value log_sum =
        attend_in_f64(tile_scores, {.row = row,
                                    .q = row_of(here(q), item, item.head, query),
                                    .o = row_of(here(o), item, item.head, query),
                                    .k = row_of(keys, item, item.head / group, item.key_start),
                                    .v = row_of(values, item, item.head / group, item.key_start),
                                    .locate = locate,
                                    .head_size = spec.head_size,
                                    .alignment = spec.alignment / byte_size(spec.element),
                                    .scale = cast(not_hoisted(b, scoring.scale), f64)});
    b.store_if(b.lane_id() == 0 && address_of(log_sum_exp) != 0, log_sum_of(item, row), log_sum);
  }

  Builder b;
  const AttentionSpec& spec;
  const AttentionConfig& config;
  MmaShape tile;  // Queries, keys, head size.
  TensorParam q, k, v, o;
  Value log_sum_exp, query_starts, key_starts, counter, sequences, tiles, key_rows, group;
  Scoring scoring;
  Value heads, query_rows, items;
};

// A block takes one item, and every wave both loads and multiplies.
// Loads each block of keys and values only when its turn has come, so that none waits in registers.
void run_without_prefetch(const Builder& b, const TileLoader& keys, const TileLoader& values,
                          const Steps& blocks, const StepBody& body) {
  const std::vector<SharedTile> tiles = {{b, "keys", keys.format()}, {b, "values", values.format()}};
  b.for_range(blocks.begin, blocks.end, [&](const Value& block) {
    b.barrier();
    keys.commit(keys.fetch({block, 0}), tiles[0]);
    values.commit(values.fetch({0, block}), tiles[1]);
    b.barrier();
    body(tiles);
  });
}

void pipelined_attention(const Builder& b, const Problem& problem) {
  const Scalar element = problem.spec.element;
  constexpr int items_per_chiplet = 32;
  const Item item =
      problem.item(chiplet_order(b.block_id(), problem.items, b.target().chiplets, items_per_chiplet));
  const TileLoader keys(b, problem.key_view(problem.k, item), {problem.tile.n, problem.tile.k});
  const TileLoader values(b, problem.key_view(problem.v, item).transposed(),
                          {problem.tile.k, problem.tile.n});
  // Single elements of the widest heads take many registers beside the output.
  std::optional<Pipeline> pipeline;
  if (has_many_registers(b.target()) || keys.width() > 2 || problem.tile.k < 256)
    pipeline.emplace(b, std::vector{keys, values}, problem.config.options.stages);
  const Products products(b, element, element, problem.tile, {}, problem.config.wave_queries);
  const HeldQueries queries(b, products, problem.query_view(problem.q, item));

  b.when(!item.is_empty(), [&] {
    const TileScores scores = problem.scores(item);
    RunningSoftmax softmax(b, products.score_rows, element, problem.scoring.deferred_scale());
    Var output = b.var(b.constant(vector_of(f32, products.pv.layout().slots()), 0));
    Var block = b.var(scores.first_block());
    const StepBody attend = [&](const std::vector<SharedTile>& tiles) {
      const RegisterTile dots = queries.times(tiles[0]);
      const RegisterTile weights =
          softmax.add(scores.apply(products.score_rows, dots, block),
                      [&](const Value& factors) { output = products.scaled_output(output, factors).values; });
      Accumulator sums = products.pv.starting_from(products.output(output));
      products.pv.accumulate(sums, cast(weights, element), tiles[1]);
      output = products.pv.finish(sums).values;
      block += 1;
    };
    const Steps blocks{scores.first_block(), scores.end_block()};
    pipeline ? pipeline->run(blocks, {keys.column(0), values.row(0)}, attend)
             : run_without_prefetch(b, keys, values, blocks, attend);
    problem.store(item, products, output, softmax.totals());
  });
}

// The warp-specialised kernel. Its blocks stay, and draw items from a counter. One thread loads, and each
// further warpgroup has 64 of the queries. Blocks of keys go from last to first, and an item has at least
// one, masked if need be.
class SpecializedAttention {
 public:
  explicit SpecializedAttention(const Problem& problem)
      : b_(problem.b),
        problem_(problem),
        queries_(b_, problem.q, {problem.tile.m, problem.tile.k},
                 {problem.config.query_stages, consumers, problem.note_length()}),
        keys_(b_, problem.k, {problem.tile.n, problem.tile.k}, {problem.config.options.stages, consumers}),
        values_(b_, problem.v, {problem.tile.n, problem.tile.k}, {problem.config.options.stages, consumers}) {
  }

  void build() {
    // The producer gives its registers to the consumers. A single consumer has all that it can use already.
    const int warpgroups = consumers.size(b_) / 128;
    b_.when(
        b_.wave_id() < 4,
        [&] {
          const Value first = first_item();
          if (warpgroups > 1) hopper::set_registers(b_, warpgroups == 2 ? 24 : 32);
          b_.when(b_.thread_id() == 0, [&] { produce(first); });
        },
        [&] {
          if (warpgroups > 1) hopper::set_registers(b_, warpgroups == 2 ? 240 : 160);
          consume();
        });
  }

 private:
  static constexpr Team consumers{.first_thread = 128};

  static Value last_block(const TileScores& scores) {
    return max(scores.end_block() - 1, scores.first_block());
  }
  static Value has_work(const Value& note) { return note[0] >= 0; }

  // For the producer's whole warpgroup. Bad starts leave no item to do.
  [[nodiscard]] Value first_item() const {
    const Problem& problem = problem_;
    if (!problem.spec.packed) return b_.block_id();
    const PackedBatch batch{problem.query_starts, problem.key_starts, problem.sequences,
                            problem.key_rows,     problem.o,          problem.log_sum_exp};
    return select(check_starts_on_device(b_, batch, consumers.first_thread), b_.block_id(), problem.items);
  }

  // Tiles go out in the order in which the consumers want them: values one block behind keys.
  void produce(const Value& first) {
    const Problem& problem = problem_;
    Var index = b_.var(first);
    Var note = b_.var(b_.constant(vector_of(i32, problem.note_length()), -1));
    // Each item is followed by one draw, so the last draw is known, and leaves the counter at 0.
    const auto draw = [&] {
      const Value ticket = b_.atomic(AtomicOp::add, problem.counter, 1);
      b_.when(ticket == problem.items - 1, [&] { b_.atomic_store(problem.counter, 0); });
      index = b_.grid_size() + ticket;
    };
    const auto push_queries = [&] {
      note = b_.constant(vector_of(i32, problem.note_length()), -1);
      b_.while_loop([&] { return index < problem.items && !has_work(note); },
                    [&] {
                      const Item item = problem.item(index);
                      b_.when(item.is_empty(), draw, [&] { note = problem.note_of(item); });
                    });
      const Item item = problem.item_of(note);
      b_.when(
          has_work(note),
          [&] {
            queries_.push({problem.batch(item), item.head, item.query_start + item.first_query, 0}, note);
          },
          [&] { queries_.push_note(note); });
    };

    push_queries();
    b_.while_loop([&] { return has_work(note); },
                  [&] {
                    const Item item = problem.item_of(note);
                    const TileScores scores = problem.scores(item);
                    const Value key_head = item.head / problem.group;
                    const auto push = [&](hopper::TileQueue& queue, const Value& block) {
                      queue.push({problem.batch(item), key_head, item.key_start + block * problem.tile.n, 0});
                    };
                    const Value last = last_block(scores);
                    push(keys_, last);
                    b_.for_range(0, last - scores.first_block(), [&](const Value& step) {
                      push(keys_, last - step - 1);
                      push(values_, last - step);
                    });
                    draw();
                    push_queries();
                    push(values_, scores.first_block());
                  });
  }

  // In a packed batch the rows past a sequence's keys are another's. Their weights are 0, but 0 · NaN is NaN,
  // which would send this sequence to the fallback.
  void clear_foreign_values(const Item& item, const TileScores& scores) {
    const Value own_rows = item.keys - last_block(scores) * problem_.tile.n;
    b_.when(own_rows < problem_.tile.n, [&] {
      clear_rows(b_, values_.front(), own_rows, consumers);
      hopper::fence_async_proxy(b_);
      consumers.sync(b_);
    });
  }

  // Each step multiplies a block's scores, and the values of the block before it, and then does the block's
  // softmax while the other warpgroups have the tensor cores. The steps run on from one item into the next,
  // so those have work while an output is stored too.
  void consume() {
    const Problem& problem = problem_;
    const Scalar element = problem.spec.element;
    const Products products(b_, element, element, problem.tile, consumers, std::nullopt);
    const hopper::Turns turns(b_, consumers);
    RunningSoftmax softmax(b_, products.score_rows, element, problem.scoring.deferred_scale());
    const Value zeros = b_.constant(vector_of(f32, products.pv.layout().slots()), 0);
    Var output = b_.var(zeros);
    Var weights = b_.var(b_.constant(vector_of(element, products.qk.layout().slots()), 0));

    const auto start_values = [&] {
      Accumulator sums = products.pv.starting_from(products.output(output));
      products.pv.accumulate(sums, products.scores(weights), values_.front().transposed());
      return sums;
    };
    const auto finish_values = [&](Accumulator sums) {
      output = products.pv.finish(sums).values;
      values_.pop();
    };
    const auto rescale = [&](const Value& factors) {
      output = products.scaled_output(output, factors).values;
    };
    const auto step = [&](const SharedTile& queries, const TileScores& scores, const Value& block) {
      const SharedTile keys = keys_.front();
      turns.take();
      Accumulator started = products.qk.multiply(queries, keys);
      Accumulator sums = start_values();
      turns.pass();
      const RegisterTile dots = products.qk.finish(started, 1);
      keys_.pop();
      BlockScores ruled = scores.apply(products.score_rows, dots, block);
      finish_values(std::move(sums));
      return ruled;
    };

    Var note = b_.var(queries_.note());
    b_.when(has_work(note), [&] {
      const TileScores scores = problem.scores(problem.item_of(note));
      const SharedTile queries = queries_.front();
      Accumulator started = products.qk.multiply(queries, keys_.front());
      const RegisterTile dots = products.qk.finish(started);
      keys_.pop();
      const BlockScores ruled = scores.apply(products.score_rows, dots, last_block(scores));
      weights = cast(softmax.restart(ruled).values, element);
    });
    const auto finish_item = [&] {
      const Item item = problem.item_of(note);
      const TileScores scores = problem.scores(item);
      if (problem.spec.packed) clear_foreign_values(item, scores);
      output = compute_here(b_, zeros);
      const SharedTile queries = queries_.front();
      const Value last = last_block(scores);
      b_.for_range(0, last - scores.first_block(), [&](const Value& i) {
        weights = cast(softmax.add(step(queries, scores, last - 1 - i), rescale).values, element);
      });
      queries_.pop();

      const RunningSoftmax::Totals totals = softmax.totals();
      note = queries_.note();
      const auto start_next_item = [&] {
        const TileScores next = problem.scores(problem.item_of(note));
        weights = cast(softmax.restart(step(queries_.front(), next, last_block(next))).values, element);
      };
      b_.when(has_work(note), start_next_item, [&] { finish_values(start_values()); });
      problem.store(item, products, output, totals);
    };
    b_.while_loop([&] { return has_work(note); }, finish_item);
    turns.finish();
  }

  Builder b_;
  const Problem& problem_;
  hopper::TileQueue queries_, keys_, values_;
};

}  // namespace

Kernel build_attention(const Target& target, const AttentionSpec& spec, const AttentionConfig& config) {
  const Builder b("attention", target, {.threads = config.threads});
  overlap_launches(b);
  const Problem problem(b, spec, config);
  config.wave_queries ? pipelined_attention(b, problem) : SpecializedAttention(problem).build();
  return b.finish();
}

Kernel build_starts_check(const Target& target, const AttentionSpec& spec) {
  const Builder b("attention_check_starts", target, {.threads = 256});
  overlap_launches(b);
  check_starts_on_device(
      b,
      {b.param("query_starts", pointer_to(i32)), b.param("key_starts", pointer_to(i32)),
       b.param("sequences", i32), b.param("key_rows", i32), b.tensor_param("o", format_of(target, spec)),
       b.param("log_sum_exp", pointer_to(f32))},
      b.options().threads);
  return b.finish();
}

}  // namespace wavesmith::kernels
