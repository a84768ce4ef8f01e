// One block plans the batch, with a thread for each sequence. A larger batch takes several rounds, each of
// which plans for its share of the chip.
#include "kernels/attention/schedule.hpp"

#include "kernels/attention/inputs.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int planner_threads = 512;
// Sequences are sorted into this many classes by the length of their units, two for each power of two.
constexpr int length_classes = 32;

// The ways to split that are compared. The first `most_rounds` fill the chip once, twice and so on, and round
// each sequence's splits down. The others round up, and fill less and less of one round, which evens out
// sequences of different lengths.
constexpr int splittings = 2 * most_rounds;

struct Splitting {
  explicit Splitting(const Value& index)
      : rounds(select(index < most_rounds, cast(index + 1, f32), 1 - 0.06F * cast(index - most_rounds, f32))),
        rounding(cast(index >= most_rounds, f32) * 0.99F) {}

  Value rounds, rounding;
};

// Calls `body` with a lane's `data` and each number below its `count`. The whole wave helps with a long
// range.
void for_each_below(const Builder& b, const Value& count, const Value& data,
                    const std::function<void(const Value& data, const Value& index)>& body) {
  const Value is_long = count > 4;
  b.for_range(0, select(is_long, 0, count), [&](const Value& i) { body(data, i); });
  Var waiting = b.var(ballot(is_long));
  b.while_loop([&] { return waiting != 0; },
               [&] {
                 const Value lane = cast(popcount(~waiting & (waiting - 1)), i32);
                 const Value theirs = shuffle(data, lane);
                 b.for_range(b.lane_id(), shuffle(count, lane), b.target().wave_size,
                             [&](const Value& i) { body(theirs, i); });
                 waiting = waiting & (waiting - 1);
               });
}

// What the choice of splits knows of a sequence, as f32.
struct Workload {
  static Workload of(const Value& vector) { return {vector[0], vector[1], vector[2], vector[3]}; }
  [[nodiscard]] Value as_vector() const { return concat({items, blocks, longest, rows}); }

  Value items;    // Its tiles, for all KV heads.
  Value blocks;   // Of keys, in its average tile.
  Value longest;  // The same in its longest tile.
  Value rows;     // Its queries, for all heads.
};

class Planner {
 public:
  Planner(const Builder& b, const AttentionConfig& config)
      : b_(b),
        config_(config),
        schedule_(b),
        lengths_(b.param("kv_lengths", pointer_to(i32))),
        starts_(config.problem.has_query_starts ? b.param("q_starts", pointer_to(i32)) : Value()),
        batch_(b.param("batch", i32)),
        tokens_(b.param("tokens", i32)),
        kv_heads_(b.param("kv_heads", i32)),
        group_(b.param("group", i32)),
        capacity_(b.param("kv_capacity", i32)),
        workers_(b.param("workers", i32)),
        rounds_(b.param("rounds", i32)),
        part_rows_(b.param("part_rows", i32)),
        scoring_{b,
                 rules_of(config.options),
                 b.constant(f32, 1),
                 true,
                 b.param("rule_data", pointer_to(f32)),
                 config.options.tile_keys,
                 f32},
        totals_(b.shared("totals", i32, total_count)),
        work_(b.shared("work", u64, 1)),
        class_units_(b.shared("class_units", i32, length_classes)),
        workloads_(b.shared("workloads", f32, 4L * planner_threads)),
        estimates_(b.shared("estimates", f32, splittings)) {}

  void build() const {
    b_.store_if(b_.thread_id() < +total_count, totals_ + b_.thread_id(), 0);
    follow_previous_kernel(b_);
    clear_item_counter(b_, config_);
    // The lengths load ahead, so that they arrive together with the starts.
    const auto length_in_round = [&](const Value& first) {
      return b_.load_if(first + place() < batch_, lengths_ + first + place());
    };
    Var length = b_.var(length_in_round(b_.constant(i32, 0)));
    if (!starts_.empty()) check_starts();
    Var units = b_.var(0);
    b_.for_range(0, batch_, planner_threads, [&](const Value& first) {
      units += plan_round(first, length, units);
      length = length_in_round(first + planner_threads);
    });
    b_.when(b_.thread_id() == 0, [&] {
      b_.store(schedule_.header + +unit_count, units);
      b_.store(schedule_.header + +has_bad_starts, b_.load(totals_ + +bad_starts));
    });
  }

 private:
  enum Total : std::uint8_t { bad_starts, used_part_rows, total_count };
  struct Rows {
    Value start, end, is_sound;
  };

  [[nodiscard]] Rows claimed_rows(const Value& sequence) const {
    const Value index = min(max(sequence, 0), batch_ - 1);
    const Value start = b_.load(starts_ + index);
    const Value end = b_.load(starts_ + index + 1);
    return {start, end, start >= 0 && start <= end && end <= tokens_};
  }

  void check_starts() const {
    b_.barrier();
    b_.for_range(b_.thread_id(), batch_, planner_threads, [&](const Value& sequence) {
      const Rows rows = claimed_rows(sequence);
      b_.expect(
          rows.is_sound,
          "q_starts gives sequence {} the tokens from {} up to {}, of {}.\n  The starts must not decrease, "
          "and must lie within q.",
          {sequence, rows.start, rows.end, tokens_});
      b_.when(!rows.is_sound, [&] { b_.atomic_store(totals_ + +bad_starts, 1, {.scope = Scope::block}); });
    });
    b_.for_range(b_.thread_id(), tokens_, planner_threads,
                 [&](const Value& token) { b_.store(schedule_.owners + token, -1); });
  }

  // A bad start also shifts a neighbour's rows, which may then overlap those of others. Of two sequences that
  // overlap, one that lies beside a bad one gives way; and if both do or neither does, both give way.
  [[nodiscard]] Rows rows_of(const Value& sequence) const {
    if (starts_.empty()) return {sequence, sequence + 1, b_.constant(i1, true)};
    const Rows own = claimed_rows(sequence);
    Var is_sound = b_.var(own.is_sound);
    b_.for_range(0, b_.load(totals_ + +bad_starts) * batch_, [&](const Value& other) {
      const auto is_suspect = [&](const Value& i) {
        return !claimed_rows(i - 1).is_sound || !claimed_rows(i + 1).is_sound;
      };
      const Rows theirs = claimed_rows(other);
      const Value overlaps =
          other != sequence && theirs.is_sound && max(own.start, theirs.start) < min(own.end, theirs.end);
      is_sound = is_sound && !(overlaps && (is_suspect(sequence) || !is_suspect(other)));
    });
    return {own.start, own.end, is_sound};
  }

  [[nodiscard]] Value blocks_of(const Value& sequence, const Value& queries, const Value& keys,
                                const Value& tile) const {
    const Value zero = b_.constant(i32, 0);
    const Value first_row = tile * config_.options.tile_queries;
    const Value rows = min(max(queries * group_ - first_row, 1), config_.options.tile_queries);
    const Blocks blocks =
        TileScores(scoring_, {sequence, zero, first_row, rows, group_, zero, keys - queries, keys}).blocks();
    return cast(max(blocks.end - blocks.first, 1), f32);
  }

  // `per_block` is the splits that a block of keys earns in one round.
  [[nodiscard]] Value splits_of(const Workload& load, const Value& per_block, const Splitting& way) const {
    const Value most =
        min(load.blocks * (1.0F / static_cast<float>(config_.least_split_blocks())), most_chosen_splits);
    return max(floor(min(fma(load.blocks, per_block * way.rounds, way.rounding), most)), 1);
  }

  // A wave estimates how long the batch takes, in blocks of keys.
  // The long items take whole turns of the chip, and the short ones fill the gaps.
  [[nodiscard]] Value estimate(const Value& count, const Value& per_block, const Splitting& way,
                               const Value& workers, const Value& part_rows) const {
    Var sums = b_.var(b_.constant(vector_of(f32, 4), 0));
    Var slowest = b_.var(0.0F);
    b_.for_range(b_.lane_id(), count, b_.target().wave_size, [&](const Value& i) {
      const Workload load = Workload::of(b_.load(workloads_ + 4 * i, 4));
      const Value splits = splits_of(load, per_block, way);
      // Starting an item costs about a block, and a whole tile of partial results about two more.
      const Value fullness = fast_divide(load.rows, max(load.items, 1) * config_.options.tile_queries);
      const Value length =
          ceil(fast_divide(load.blocks, splits) - 0.001F) + select(splits > 1, 1 + 2 * fullness, 1);
      const Value items = load.items * splits;
      const Value long_items = select(2 * length * per_block * way.rounds > 1, items, 0);
      sums += concat(
          {items * length, long_items, long_items * length, select(splits > 1, load.rows * splits, 0)});
      slowest = max(slowest, select(items > 0, length, 0));
    });
    const Value all = wave_reduce(sums, std::plus<>());
    const Value turns = ceil(fast_divide(all[1], workers) - 0.001F) * fast_divide(all[2], max(all[1], 1));
    const Value time = max(max(fast_divide(all[0], workers), turns),
                           wave_reduce(slowest, [](const Value& x, const Value& y) { return max(x, y); }));
    // A finer split must win clearly.
    return select(all[3] < part_rows && way.rounds <= cast(rounds_, f32),
                  time * fma(ceil(way.rounds), 0.01F, 1), -minus_infinity);
  }

  [[nodiscard]] Value chosen_splits(const Workload& load, const Value& count) const {
    // Integers add up alike in any order, so the same lengths always get the same splits.
    const Value own_work = wave_reduce(cast(load.items * load.blocks, u64), std::plus<>());
    b_.when(b_.lane_id() == 0 && own_work != 0,
            [&] { b_.atomic(AtomicOp::add, work_, own_work, {.scope = Scope::block}); });
    b_.store(workloads_ + 4 * place(), load.as_vector());
    b_.barrier();
    const Value share = fast_divide(cast(count, f32), cast(batch_, f32));
    const Value workers = cast(workers_, f32) * share;
    const Value per_block = fast_divide(workers * 1.0001F, max(cast(b_.load(work_), f32), 1));
    b_.for_range(b_.wave_id(), splittings, planner_threads / b_.target().wave_size, [&](const Value& i) {
      const Value time =
          estimate(count, per_block, Splitting(i), workers, cast(part_rows_, f32) * share * 0.99F);
      b_.store_if(b_.lane_id() == 0, estimates_ + i, time);
    });
    b_.barrier();
    // The first always fits the workspace, and wins a tie.
    const Value time = b_.load(estimates_ + min(b_.lane_id(), splittings - 1));
    const Value best =
        ballot(time == wave_reduce(time, [](const Value& x, const Value& y) { return min(x, y); }));
    return cast(splits_of(load, per_block, Splitting(cast(popcount(~best & (best - 1)), i32))), i32);
  }

  // Gives where a sequence's units start among the round's, and how many the round has. The order within a
  // class is left to chance, and changes no result.
  [[nodiscard]] std::pair<Value, Value> sorted(const Value& units, const Value& length) const {
    const Value half_octaves = (bitcast(max(length, 1), i32) >> 22) - (127 << 1);
    const Value own_class = max(length_classes - 1 - half_octaves, 0);
    Var within = b_.var(0);
    b_.when(units > 0, [&] {
      within = b_.atomic(AtomicOp::add, class_units_ + own_class, units, {.scope = Scope::block});
    });
    b_.barrier();
    const Value lane = b_.lane_id();
    const Value counted = b_.load_if(lane < length_classes, class_units_ + lane);
    Value through = counted;
    for (int distance = 1; distance < length_classes; distance *= 2)
      through = through + select(lane >= distance, shuffle_up(through, distance), 0);
    return {shuffle(through - counted, own_class) + within, shuffle(through, length_classes - 1)};
  }

  // This thread's sequence within a round. Neighbours go to different waves, since a wave writes its
  // sequences' units one sequence at a time.
  [[nodiscard]] Value place() const {
    return b_.lane_id() * (planner_threads / b_.target().wave_size) + b_.wave_id();
  }

  // Gives the number of units that it has added.
  [[nodiscard]] Value plan_round(const Value& first_sequence, const Value& claimed_keys,
                                 const Value& first_unit) const {
    const Value count = min(batch_ - first_sequence, planner_threads);
    const Value exists = place() < count;
    const Value sequence = first_sequence + min(place(), count - 1);
    b_.store_if(b_.thread_id() < length_classes, class_units_ + b_.thread_id(), 0);
    b_.store_if(b_.thread_id() == 0, work_, 0);
    b_.barrier();

    const Rows rows = rows_of(sequence);
    const Value queries = select(exists && rows.is_sound, rows.end - rows.start, 0);
    const Value fits = claimed_keys >= 0 && claimed_keys <= capacity_;
    b_.expect(fits || queries == 0, "sequence {} has a KV length of {}, and its pages allow 0 to {}.",
              {sequence, claimed_keys, capacity_});
    const Value keys = select(fits, claimed_keys, 0);
    const Value tiles = select(fits, ceil_div(queries * group_, config_.options.tile_queries), 0);
    const Value in_last = blocks_of(sequence, queries, keys, max(tiles - 1, 0));
    const Value in_first =
        starts_.empty() ? in_last : blocks_of(sequence, queries, keys, b_.constant(i32, 0));
    const Workload load{cast(tiles * kv_heads_, f32), floor((in_first + in_last) * 0.5F),
                        max(in_first, in_last), cast(queries * group_ * kv_heads_, f32)};

    const int fixed = config_.options.splits;
    const Value wanted = fixed > 0
                             ? select(queries <= most_queries_to_split, min(cast(load.blocks, i32), fixed), 1)
                             : chosen_splits(load, count);
    const Value splits = select(tiles > 0, wanted, 1);
    Var first_part = b_.var(0);
    b_.when(splits > 1, [&] {
      first_part = b_.atomic(AtomicOp::add, totals_ + +used_part_rows, queries * group_ * kv_heads_ * splits,
                             {.scope = Scope::block});
    });
    const auto [own_unit, all_units] = sorted(tiles * splits, fast_divide(load.longest, cast(splits, f32)));

    const Value record = concat({rows.start, queries, keys, splits, first_part.value(), sequence});
    b_.store_if(exists, schedule_.sequences + sequence * record_length,
                concat({record, cast(!fits, i32), b_.constant(i32, 0)}));
    // Under a causal mask the last tiles take longest. The tiles of one split run together, and share L2.
    for_each_below(b_, tiles * splits, concat({record, tiles, first_unit + own_unit}),
                   [&](const Value& data, const Value& i) {
                     const Value split = cast(cast(i, u32) / cast(data[6], u32), i32);
                     const Value tile = (split + 1) * data[6] - 1 - i;
                     b_.store(schedule_.units + cast(data[7] + i, i64) * record_length,
                              concat({slice(data, 0, 6), tile * config_.options.tile_queries, split}));
                   });
    if (!starts_.empty()) {
      for_each_below(b_, queries, concat({rows.start, sequence}), [&](const Value& data, const Value& i) {
        b_.store(schedule_.owners + data[0] + i, data[1]);
      });
    }
    b_.barrier();
    return all_units;
  }

  Builder b_;
  const AttentionConfig& config_;
  Schedule schedule_;
  Value lengths_, starts_, batch_, tokens_, kv_heads_, group_, capacity_;
  Value workers_;    // The units that the chip runs at once, times the KV heads.
  Value rounds_;     // How many times the splits may fill it.
  Value part_rows_;  // How many partial results the workspace holds.
  Scoring scoring_;
  Value totals_, work_, class_units_, workloads_, estimates_;
};

}  // namespace

Kernel build_schedule(const Target& target, const AttentionConfig& config) {
  const Builder b("attention_schedule", target, {.threads = planner_threads});
  Planner(b, config).build();
  return b.finish();
}

}  // namespace wavesmith::kernels
