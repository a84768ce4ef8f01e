// The pipelined kernel. A block takes one item, and every wave both loads and multiplies.
#include <variant>

#include "kernels/attention/cache_tiles.hpp"
#include "kernels/attention/own_schedule.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// MLA's registers leave room for one wave on a SIMD, so nothing else hides the latency of its reads. Left
// alone, LLVM waits for each just after it starts.
void accumulate_after_reads(const Builder& b, const Mma& product, Accumulator& sums, const RegisterTile& a,
                            const SharedTile& w) {
  const Mma::Fragments fragments = product.read(a, w);
  amd::schedule_barrier(b);
  product.accumulate(sums, fragments);
}

// A tile of queries. They stay in registers, unless the output leaves too few of those. Make it outside any
// loop or branch.
class HeldQueries {
 public:
  HeldQueries(const Inputs& in, const Products& products, const RegisterTile& given)
      : in_(in), qk_(products.qk), score_rows_(products.score_rows), tile_(qk_.operand()) {
    const Builder& b = in.b;
    const RegisterTile model = qk_.operand();
    const RegisterTile loaded =
        in.config.scales_queries ? scaled_into_f16(in, given) : cast(given, in.config.key_element());
    if (in.config.holds_queries(b.target())) {
      tile_ = loaded;
      // Or LLVM waits for them at their first use, in the loop, and so for the keys in flight too.
      if (b.target().has(Feature::direct_to_lds)) amd::wait_lds_copies(b, 0);
      return;
    }
    const SharedTile shared(b, "queries", {in.config.key_element(), model.layout.shape()});
    store_shared(b, shared, loaded);
    b.barrier();
    tile_ = shared;
  }

  [[nodiscard]] RegisterTile times(const SharedTile& keys) const {
    Accumulator sums = multiply(keys);
    const RegisterTile dots = qk_.finish(sums);
    return row_scales_.empty() ? dots : dots.with(dots.values * score_rows_.spread(row_scales_));
  }

 private:
  [[nodiscard]] Accumulator multiply(const SharedTile& keys) const {
    if (!in_.config.reads_ahead)
      return std::visit([&](const auto& queries) { return qk_.multiply(queries, keys); }, tile_);
    Accumulator sums = qk_.zeros();
    accumulate_after_reads(in_.b, qk_, sums, std::get<RegisterTile>(tile_), keys);
    return sums;
  }

  // A power of two takes each row's largest element to 2^14 or more, and those within 2^-31 of it stay exact.
  // A row whose scores are so large that the rest could matter gets a scale of NaN, and so the fallback.
  [[nodiscard]] RegisterTile scaled_into_f16(const Inputs& in, const RegisterTile& queries) {
    const RegisterTile wide = cast(queries, f32);
    const TileRows rows(in.b, queries.layout);
    const Value largest =
        rows.reduce(wide.with(abs(wide.values)), [](const Value& x, const Value& y) { return max(x, y); });
    const Value exponent = max(bitcast(largest, vector_of(i32, largest.type().length)) >> 23, 15) - 14;
    const auto power_of_two = [&](const Value& biased) { return bitcast(biased << 23, largest.type()); };
    const float largest_key = in.problem.cache_element == e4m3 ? 448 : 57344;
    row_scales_ = select(largest * abs(in.scoring.scale) < 0x1p24F / largest_key, power_of_two(exponent),
                         std::numeric_limits<float>::quiet_NaN());
    return cast(wide.with(wide.values * rows.spread(power_of_two(254 - exponent))), f16);
  }

  const Inputs& in_;
  const Mma& qk_;
  const TileRows& score_rows_;
  Value row_scales_;
  std::variant<RegisterTile, SharedTile> tile_;
};

// The online softmax and the output of one item.
class Attending {
 public:
  Attending(const Inputs& in, const Item& item, const TileScores& scores, const Products& products,
            const HeldQueries& queries)
      : in_(in),
        b_(in.b),
        item_(item),
        scores_(scores),
        products_(products),
        queries_(queries),
        drop_(in.dropout_for(scores.queries())),
        softmax_(b_, products.score_rows, in.config.value_element(), in.scoring.deferred_scale()),
        output_(b_.var(b_.constant(vector_of(f32, products.pv.layout().slots()), 0))),
        block_(b_.var(item.blocks.first)) {}

  void run(const KeysAndValues& cache) {
    const AttentionConfig& config = in_.config;
    // A wave whose rows do not exist only loads.
    const bool may_idle = in_.problem.packs_heads && config.options.tile_queries > config.wave_queries;
    cache.for_each_block(item_.blocks, [&](const SharedTile& keys, const SharedTile& values) {
      if (may_idle) {
        b_.when(b_.wave_id() * config.wave_queries < scores_.queries().rows, [&] { step(keys, values); });
      } else {
        step(keys, values);
      }
      block_ += 1;
    });
  }

  // The two waves of a SIMD are in opposite phases. One does a block's softmax and reads its values, in the
  // shadow of the other's MFMAs: P·V, and then Q·Kᵀ of the next block.
  void run_in_turns(KeysAndValues& cache, const Blocks& blocks) {
    using enum amd::Instructions;
    const int tile_keys = in_.config.options.tile_keys;
    Var dots = b_.var(b_.constant(vector_of(f32, products_.qk.layout().slots()), 0));
    block_ = blocks.first;
    Mma::Fragments fragments;
    const auto softmax_phase = [&](const SharedTile& values) {
      // The first step has no scores yet, and takes a block that no row sees.
      const Value block = select(block_ == blocks.first, max_attention_length / tile_keys + 1, block_ - 1);
      fragments = products_.pv.read(weigh(products_.scores(dots), block, std::nullopt), values);
      // Or LLVM sinks the softmax into the other phase.
      for (Value& part : fragments.a)
        part = bitcast(compute_here(b_, bitcast(part, vector_of(f32, part.type().length / 2))), part.type());
      softmax_.sum_here();
      interleave(lds_read, vector | transcendental, 3, 2 * static_cast<int>(fragments.b.size()));
    };
    const auto matrix_phase = [&](const SharedTile& keys) {
      Accumulator sums = products_.pv.starting_from(products_.output(output_));
      products_.pv.accumulate(sums, fragments);
      output_ = products_.pv.finish(sums).values;
      dots = queries_.times(keys).values;
      // The keys take the registers that the values leave.
      interleave(matrix, lds_read, 1, static_cast<int>(fragments.b.size()));
      block_ += 1;
    };
    cache.for_each_block_in_turns(blocks, softmax_phase, matrix_phase);
  }

  void store(const Items& items) const { items.store(item_, products_, output_, softmax_.totals()); }

 private:
  // Asks the scheduler for one instruction of a kind and `count` of another, so many times.
  void interleave(amd::Instructions one, amd::Instructions other, int count, int times) const {
    for (int i = 0; i < times; ++i) {
      amd::schedule_group(b_, one, 1);
      amd::schedule_group(b_, other, count);
    }
  }

  [[nodiscard]] RegisterTile weigh(const RegisterTile& dots, const Value& block,
                                   const std::optional<TileScores::MaskBlock>& mask) {
    const auto rescale = [&](const Value& factors) {
      output_ = products_.scaled_output(output_, factors).values;
    };
    return cast(drop_(softmax_.add(scores_.apply(products_.score_rows, dots, block, mask), rescale), block),
                in_.config.value_element());
  }

  void step(const SharedTile& keys, const SharedTile& values) {
    const auto attend = [&](const std::optional<TileScores::MaskBlock>& mask) {
      const RegisterTile weights = weigh(queries_.times(keys), block_, mask);
      Accumulator sums = products_.pv.starting_from(products_.output(output_));
      if (in_.config.reads_ahead) {
        accumulate_after_reads(b_, products_.pv, sums, weights, values);
      } else {
        products_.pv.accumulate(sums, weights, values);
      }
      output_ = products_.pv.finish(sums).values;
    };
    if (!in_.mask) return attend(std::nullopt);
    const Value state = uniform(in_.mask->state(scores_.queries(), block_));
    b_.when(state != +hides_all,
            [&] { attend(in_.mask->fetch(products_, scores_.queries(), block_, state == +changes_some)); });
  }

  const Inputs& in_;
  Builder b_;
  const Item& item_;
  const TileScores& scores_;
  const Products& products_;
  const HeldQueries& queries_;
  Inputs::Drop drop_;
  RunningSoftmax softmax_;
  Var output_, block_;
};

}  // namespace

void pipelined_attention(const Inputs& inputs) {
  constexpr int items_per_chiplet = 32;
  const Builder& b = inputs.b;
  const AttentionConfig& config = inputs.config;
  const bool is_early = looks_up_early(inputs);
  if (is_early) {
    start_early_look_up(inputs);
  } else {
    follow_previous_kernel(b);
  }
  const Items items(inputs);
  const Value count = items.count();
  // A schedule is in the order in which its items should start.
  const bool orders_by_chiplet = !inputs.problem.is_paged() && b.target().chiplets > 1;
  const Item item = items.at(
      orders_by_chiplet ? chiplet_order(b.block_id(), count, b.param("chiplets", i32), items_per_chiplet)
                        : b.block_id(),
      count);
  const TileScores scores = items.scores(item);
  KeysAndValues cache(inputs, item, scores);
  const Products products(b, config, {}, config.tile_values);
  const auto look_up = [&] { b.when(!items.is_empty(item), [&] { cache.look_up(item.blocks); }); };
  if (is_early) {
    look_up();
    end_early_look_up(inputs, scores, item.blocks, items.is_empty(item));
  }
  const bool pages_in_turns = config.takes_turns && inputs.problem.is_paged();
  TileQueries rows = scores.queries();
  // Or the output shares the queries' offsets, which then hold registers throughout the main loop.
  if (pages_in_turns) rows.first_row = not_hoisted(b, rows.first_row);
  const RegisterTile given =
      load_tile(b, inputs.rows_view(inputs.q, rows, b.constant(i32, 0), inputs.problem.head_size), {0, 0},
                products.qk.operand());
  if (!is_early) look_up();  // While the queries are on their way.
  const HeldQueries queries(inputs, products, given);

  const auto attend = [&] {
    Attending attending(inputs, item, scores, products, queries);
    if (config.takes_turns) {
      cache.for_each_run(item.blocks, [&](const Blocks& held) { attending.run_in_turns(cache, held); });
    } else {
      attending.run(cache);
    }
    attending.store(items);
  };
  const auto only_load = [&] {
    const auto nothing = [](const SharedTile& /*tile*/) {};
    cache.for_each_run(item.blocks,
                       [&](const Blocks& held) { cache.for_each_block_in_turns(held, nothing, nothing); });
  };
  b.when(!items.is_empty(item), [&] {
    if (!pages_in_turns) return attend();
    // A mixed batch has many tiles of one token, whose other waves would only lower the clock.
    b.when(b.wave_id() * config.wave_queries < scores.queries().rows, attend, only_load);
  });
}

}  // namespace wavesmith::kernels
