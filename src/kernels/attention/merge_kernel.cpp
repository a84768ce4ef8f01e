// The merge of split-KV's partial results, which is a softmax again, over their largest scores. The grid's x
// is the queries. A wave takes some columns of one head, and `part_lanes` of its lanes share each column's
// splits. For a paged batch it also fills the rows that attention left out.
#include <algorithm>
#include <bit>

#include "kernels/attention/own_schedule.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

constexpr int few_parts = 3;

// One query's place.
struct MergedQuery {
  Sequence sequence;
  Value query;
  Value splits;
  Value first_part;  // Of the sequence.
  Value is_filled;   // Whether it is set to `fill`, and not merged.
  Value fill;
};

// Attention lets this kernel start only after its own wait, so no running kernel writes what a schedule is
// made from. The next kernel may start at once too, and load its weights while attention runs.
Value own_or_planned_record(const Inputs& in, const Value& sequence) {
  const Builder& b = in.b;
  const bool starts_early = b.target().has(Feature::programmatic_dependent_launch);
  if (starts_early) {
    declare_constant(in.kv_lengths);
    declare_constant(in.scoring.data);
  }
  Var record = b.var(b.constant(vector_of(i32, record_length), 0));
  b.when(
      in.own_units > 0,
      [&] {
        if (starts_early) hopper::let_next_kernel_start(b);
        record = OwnSchedule(in).sequence_record(sequence);
      },
      [&] {
        follow_previous_kernel(b);
        record = b.load(in.schedule.value().sequences + sequence * record_length, record_length);
      });
  return record;
}

MergedQuery merged_query(const Inputs& in) {
  const Builder& b = in.b;
  const Value token = b.block_id();
  if (!in.schedule) {
    const Value batch = token / in.query_rows;
    return {in.dense_sequence(batch),
            token % in.query_rows,
            in.splits,
            batch * in.query_rows * in.heads * in.splits,
            b.constant(i1, false),
            b.constant(f32, 0)};
  }
  const Value owner = in.problem.has_query_starts ? b.load(in.schedule->owners + token) : token;
  const Value record =
      uniform(in.own_units.empty()
                  ? b.load_if(owner >= 0, in.schedule->sequences + owner * record_length, record_length)
                  : own_or_planned_record(in, owner));
  // A token of no sequence is padding, unless a bad start may have left it out.
  const Value is_spoiled =
      (record[is_spoiled_field] | b.load_if(owner < 0, in.schedule->header + +has_bad_starts)) != 0;
  const Value is_filled = owner < 0 || is_spoiled;
  const Sequence sequence = in.scheduled_sequence(record);
  return {sequence,
          token - sequence.query_start,
          select(is_filled, 0, record[splits_field]),
          record[first_part_field],
          is_filled,
          select(is_spoiled, not_a_number, b.constant(f32, 0))};
}

// The weighted sum of four columns over some splits.
class PartSums {
 public:
  explicit PartSums(const Builder& b)
      : largest_(b.var(no_score)), sum_(b.var(0.0F)), columns_(b.var(b.constant(vector_of(f32, 4), 0))) {}

  // Each of `totals` is a largest score and a sum. A split without keys has a sum of 0, and may hold
  // anything.
  void add(const std::vector<Value>& totals, const std::vector<Value>& outputs) {
    Value next = largest_;
    for (const Value& total : totals) next = max(next, select(total[1] == 0, no_score, total[0]));
    rescale(next);
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const Value is_empty = totals[i][1] == 0;
      const Value weight =
          select(is_empty, 0, fast_exp2(fma(totals[i][0] - next, log2_e, headroom)) * totals[i][1]);
      sum_ += weight;
      columns_ = fma(select(is_empty, 0, outputs[i]), weight, columns_);
    }
  }

  // Adds up the lanes that lie a multiple of `distance` apart.
  void add_lanes(const Value& distance, int least_distance, int lanes) {
    const auto across = [&](Value value, const TileRows::Combine& combine) {
      for (int mask = least_distance; mask < lanes; mask *= 2)
        value = select(mask >= distance, combine(value, shuffle_xor(value, mask)), value);
      return value;
    };
    rescale(across(largest_, [](const Value& x, const Value& y) { return max(x, y); }));
    sum_ = across(sum_, std::plus<>());
    columns_ = across(columns_, std::plus<>());
  }

  [[nodiscard]] RunningSoftmax::Totals totals() const { return {largest_, sum_, headroom}; }
  [[nodiscard]] Value columns() const { return columns_; }

 private:
  // As in `RunningSoftmax`, it keeps small weights from underflowing.
  static constexpr int headroom = 32;

  void rescale(const Value& largest) {
    // In two halves, since the sums have room for a factor that would underflow by itself.
    const Value root = fast_exp2((largest_ - largest) * (log2_e / 2));
    sum_ = sum_ * root * root;
    columns_ = columns_ * root * root;
    largest_ = largest;
  }

  Var largest_, sum_, columns_;
};

void merge_columns(const Inputs& in, const MergedQuery& query, const Value& head, const Value& first_column,
                   const Value& part_lanes) {
  const Builder& b = in.b;
  const int lanes = b.target().wave_size;
  const int size = in.problem.value_size;
  const Value column_lanes = lanes >> popcount(part_lanes - 1);
  const Value column = first_column + 4 * (b.lane_id() & (column_lanes - 1));
  const Value own_split = b.lane_id() >> popcount(column_lanes - 1);
  const Value first_part = cast(query.first_part + (query.query * in.heads + head) * query.splits, i64);

  if (!in.schedule || !in.own_units.empty()) follow_previous_kernel(b);
  PartSums sums(b);
  const auto add_parts = [&](const Value& first, int count) {
    std::vector<Value> totals, outputs;
    for (int i = 0; i < count; ++i) {
      const Value split = first + own_split + i * part_lanes;
      totals.push_back(b.load_if(split < query.splits, in.part_totals + 2 * (first_part + split), 2));
      outputs.push_back(b.load_if(split < query.splits && column < size,
                                  in.part_outputs + (first_part + split) * size + column, 4));
    }
    sums.add(totals, outputs);
  };
  // Many rows come with few splits, and are bound by their instructions.
  b.when(
      query.splits <= few_parts * part_lanes, [&] { add_parts(b.constant(i32, 0), few_parts); },
      [&] {
        b.for_range(0, query.splits, part_lanes * parts_in_flight,
                    [&](const Value& first) { add_parts(first, parts_in_flight); });
      });
  b.when(part_lanes > 1, [&] { sums.add_lanes(column_lanes, lanes / most_part_lanes, lanes); });

  const RunningSoftmax::Totals of_keys = sums.totals();
  RunningSoftmax::Totals totals = of_keys;
  Value merged = sums.columns() * totals.inverse();
  if (in.problem.sinks) merged = merged * totals.add_sink(in.sink_of(head));
  if (!in.v_scale.empty()) merged = merged * in.v_scale;
  const Value result = cast(select(query.is_filled, query.fill, merged), in.problem.output_element);

  const Value zero = b.constant(i32, 0);
  const Value one = b.constant(i32, 1);
  const TileScores scores(in.scoring, in.tile_of(query.sequence, head, query.query, one, one));
  const Value row = in.o.data + in.row_offset(in.o, scores.queries(), zero) + column;
  const int length = std::min(4, in.problem.output_alignment / 2);
  for (int i = 0; i < 4; i += length)
    b.store_if(own_split == 0 && column < size, row + i, slice(result, i, length));
  b.store_if(b.lane_id() == 0 && first_column == 0 && address_of(in.log_sum_exp) != 0,
             in.log_sum_of(scores.queries(), zero),
             select(query.is_filled, query.fill + minus_infinity, totals.log_sum_exp()));

  const Value is_ordinary = all_finite(result) && is_finite(of_keys.sum) && in.scoring.is_accurate(of_keys);
  b.when(ballot(!is_ordinary && !query.is_filled) != 0,
         [&] { in.redo(scores, zero, zero, first_column, 4 * column_lanes, 4 * lanes); });
}

}  // namespace

int least_part_lanes(const Target& target, const AttentionConfig& config) {
  return std::clamp(
      4 * target.wave_size / static_cast<int>(std::bit_ceil<unsigned>(config.problem.value_size)), 1,
      most_part_lanes);
}

Kernel build_merge(const Target& target, const AttentionConfig& config) {
  const Builder b("attention_merge", target, {.threads = merge_waves * target.wave_size});
  const Inputs in(b, config);
  const Value most_lanes = b.param("most_part_lanes", i32);
  // A dense batch's places follow from the parameters, and are worked out before the wait.
  if (in.schedule && in.own_units.empty()) follow_previous_kernel(b);
  const MergedQuery query = merged_query(in);
  Value part_lanes = b.constant(i32, least_part_lanes(target, config));
  for (int lanes = 2; lanes <= most_part_lanes; lanes *= 2)
    part_lanes = select(query.splits > lanes / 2 * parts_in_flight, max(part_lanes, min(most_lanes, lanes)),
                        part_lanes);
  const Value width = 4 * target.wave_size >> popcount(part_lanes - 1);
  const Value chunks = (config.problem.value_size + width - 1) >> popcount(width - 1);
  const Value is_done = in.own_units.empty() ? query.splits == 1 : query.splits == 1 && in.own_units == 0;
  b.for_range(b.block_id(1) * merge_waves + b.wave_id(), select(is_done, 0, in.heads * chunks),
              b.grid_size(1) * merge_waves, [&](const Value& task) {
                merge_columns(in, query, task / chunks, task % chunks * width, part_lanes);
              });
  return b.finish();
}

}  // namespace wavesmith::kernels
