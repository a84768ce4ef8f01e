#include "kernels/attention/fallback.hpp"

#include <algorithm>
#include <numbers>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {
namespace {

constexpr double masked_score = -std::numeric_limits<double>::infinity();
constexpr double unknown_score = std::numeric_limits<double>::quiet_NaN();

Value to_f64(const Value& x) { return cast(cast(x, f32), f64); }

// e^x for x <= 0, with f32's precision and f64's range: a weight of 1e-50 still counts beside a value of
// 1e38.
Value wide_exp(const Value& x) {
  const Value power = x * std::numbers::log2e;
  const Value whole = round_even(max(power, -1000.0));
  return cast(fast_exp2(cast(power - whole, f32)), f64) * bitcast((cast(whole, i64) + 1023) << 52, f64);
}

// Rules take f32, so a score beyond its range is judged by what they make of f32's largest number and of half
// that. If they keep both, as a bias does, the score stays. If they give one result for both, as a cap or a
// mask does, that is the result. Anything else is unknown. A score that is not finite would hide a mask that
// is added to it, so there the second probe is 0.
Value ruled_score(const TileScores& scores, const Value& score, const Value& row, const Value& key) {
  const Scoring& scoring = scores.scoring();
  if (!scoring.has_changing_rules() && !scoring.mask_is_bias) {
    // A boolean mask leaves a score all its precision.
    return scoring.mask
               ? select(scores.changed(scoring.b.constant(f32, 0), row, key) == 0, score, masked_score)
               : score;
  }
  constexpr double largest = std::numeric_limits<float>::max();
  const Value is_beyond = is_finite(score) && abs(score) > largest;
  const Value first = cast(select(is_beyond, min(max(score, -largest), largest), score), f32);
  const Value second = select(is_beyond, first * 0.5F, select(is_finite(score), first, 0.0F));
  const Value of_first = scores.changed(first, row, key);
  const Value of_second = scores.changed(second, row, key);
  const Value result = cast(of_first, f64);
  // A large negative bias takes the lowest f32 to minus infinity, and the true score is lower still.
  const Value stays = (of_first == first && of_second == second) || (first < 0 && result == masked_score);
  const Value beyond = select(of_first == of_second, result, select(stays, score, unknown_score));
  return select(is_beyond, beyond, select(cast(of_second, f64) == masked_score, masked_score, result));
}

Value dot_in_f64(const Builder& b, const FallbackQuery& query, const Value& key_row, const Value& is_wanted) {
  const int length = std::min(query.alignment, 4);
  Var dot = b.var(b.constant(f64, 0));
  b.for_range(0, query.head_size, length, [&](const Value& column) {
    const Value q = to_f64(b.load(query.q + column, length));
    const Value k = to_f64(b.load_if(is_wanted, key_row + column, length));
    for (int i = 0; i < length; ++i) dot = fma(q[i], k[i], dot);
  });
  return dot;
}

}  // namespace

Value not_hoisted(const Builder& b, const Value& number) {
  const Type words = vector_of(f32, byte_size(number.type().element) / byte_size(f32));
  return bitcast(compute_here(b, bitcast(number, words)), number.type());
}

// An online softmax again. For the scores each lane takes a key, and for the output each takes some columns.
Value attend_in_f64(const TileScores& scores, const FallbackQuery& query) {
  const Builder& b = scores.scoring().b;
  const int lanes = b.target().wave_size;
  const Value own_lane = not_hoisted(b, b.lane_id());
  const auto across_lanes = [&](Value value, const TileRows::Combine& combine) {
    for (int mask = 1; mask < lanes; mask *= 2) value = combine(value, shuffle(value, own_lane ^ mask));
    return value;
  };
  const int own_columns = static_cast<int>(ceil_div(query.most_columns, lanes));
  const auto column = [&](int i) { return own_lane + i * lanes + query.first_column; };
  const auto has_column = [&](int i) { return column(i) < query.end_column; };

  const TileScores::Range range = scores.range_of(query.row);
  Var first_key = b.var(range.begin);
  Var largest = b.var(query.sink ? cast(*query.sink, f64) : b.constant(f64, masked_score));
  Var sum = b.var(query.sink ? select(*query.sink < std::numeric_limits<float>::infinity(),
                                      b.constant(f64, 1), unknown_score)
                             : b.constant(f64, 0));
  Var output = b.var(b.constant(vector_of(f64, own_columns), 0));
  const auto take_keys = [&] {
    const Value key = first_key + own_lane;
    const Value is_seen = key < range.end;
    const KeyOffsets offsets = query.locate(key, is_seen);
    const Value is_read = is_seen && offsets.is_sound;
    const Value ruled = ruled_score(
        scores, dot_in_f64(b, query, query.k + offsets.key, is_read) * query.scale, query.row, key);
    const Value score = select(is_read, ruled, select(is_seen, b.constant(f64, unknown_score), masked_score));

    const Value next_largest = max(largest, across_lanes(score, [](Value x, Value y) { return max(x, y); }));
    const Value shift = select(next_largest == masked_score, 0.0, next_largest);
    const Value correction = wide_exp(largest - shift);
    const Value weight = wide_exp(score - shift);
    largest = next_largest;
    sum = fma(sum, correction, across_lanes(weight, std::plus<>()));
    output *= correction;
    // The values of masked or dropped keys are never read.
    Value counts = is_read && score != masked_score;
    if (query.dropout) counts = counts && query.dropout->keeps(scores.queries().query_of(query.row), key);
    Var waiting = b.var(ballot(counts));
    b.while_loop([&] { return waiting != 0; },
                 [&] {
                   const Value lane = cast(popcount(~waiting & (waiting - 1)), i32);
                   const Value row = query.v + shuffle(offsets.value, lane);
                   std::vector<Value> values;
                   for (int i = 0; i < own_columns; ++i)
                     values.push_back(b.load_if(has_column(i), row + column(i)));
                   output = fma(to_f64(concat(values)), shuffle(weight, lane), output);
                   waiting = waiting & (waiting - 1);
                 });
    first_key += lanes;
  };
  b.while_loop([&] { return ballot(first_key < range.end && is_finite(sum)) != 0; }, take_keys);

  const RunningSoftmax::Totals totals{cast(largest, f32), cast(sum, f32)};
  const Value result = cast(output * (cast(totals.inverse(), f64) * query.v_scale), f32);
  b.wave_barrier();
  for (int i = 0; i < own_columns; ++i)
    b.store_if(has_column(i), query.o + column(i), cast(result[i], query.o.type().element));
  return totals.log_sum_exp();
}

}  // namespace wavesmith::kernels
