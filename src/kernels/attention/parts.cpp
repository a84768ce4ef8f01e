#include "kernels/attention/parts.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include <fmt/core.h>

#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

ScoreRule sliding_window(int before, int after) {
  if (before < 0 || after < 0) {
    throw Error(fmt::format("a sliding window must extend 0 or more keys to each side, not {} and {}.",
                            before, after));
  }
  return {.keys = [=](const QueryPlace& place) {
    return KeyRange{place.position - std::min(before, kernels::max_attention_length),
                    place.position + (std::min(after, kernels::max_attention_length) + 1)};
  }};
}

ScoreRule soft_cap(float cap) {
  if (!std::isnormal(cap) || cap < 0)
    throw Error(fmt::format("a soft cap is a positive number, not {}.", cap));
  return {.change = [=](const Value& score, const ScorePlace&) { return tanh(score * (1 / cap)) * cap; }};
}

ScoreRule alibi(int heads) {
  if (heads < 1) throw Error(fmt::format("ALiBi needs the number of query heads, not {}.", heads));
  // The largest power of two of the heads get 2^(-8/n), 2^(-16/n), ...; the rest get the slopes between
  // those.
  const int regular = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
  return {.change = [=](const Value& score, const ScorePlace& place) {
    const Value halves = select(place.head < regular, 2 * place.head + 2, 2 * (place.head - regular) + 1);
    const Value slope = fast_exp2(cast(halves, f32) * (-4.0 / regular));
    return fma(abs(cast(place.key - place.position, f32)), -slope, score);
  }};
}

namespace kernels {
namespace {

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

// Not minus infinity, which subtracted from a masked score would give NaN.
constexpr float first_reference = std::numeric_limits<float>::lowest();
// A row keeps its reference until a score outweighs that by this power of two, so most blocks rescale
// nothing.
constexpr int slack_bits = 5;

Value larger(const Value& a, const Value& b) { return max(a, b); }
Value added(const Value& a, const Value& b) { return a + b; }

MmaOptions whole_rows(const Builder& b, Scalar input, MmaShape shape, Team team,
                      std::optional<int> wave_rows) {
  MmaOptions options{team, Shape{team.size(b) / (wave_rows ? b.target().wave_size : 128), 1}};
  if (!wave_rows) return options;
  // Both products must lay their rows out alike, so the size of the instruction is not left to `Mma`.
  for (const MatrixInstruction& candidate : b.target().matrix_instructions) {
    if (candidate.input != input || candidate.m != *wave_rows || shape.k % candidate.k != 0) continue;
    options.instruction = candidate;
    return options;
  }
  throw Error(fmt::format("{} cannot multiply {} in steps of {}.", b.target().name, name_of(input), shape.k));
}

Mma product(const Builder& b, Scalar input, MmaShape shape, Team team, std::optional<int> wave_rows) {
  return {b, input, shape, whole_rows(b, input, shape, team, wave_rows)};
}

// Multiplying the numbers in pairs takes half an instruction for each. Products beyond f32 are false alarms,
// which only cost time.
Value overflow_probe(const Value& numbers) {
  Value probe = numbers[0] * numbers[1];
  for (int i = 2; i < numbers.type().length; i += 2) probe = fma(numbers[i], numbers[i + 1], probe);
  return probe;
}

}  // namespace

Value is_finite(const Value& number) { return abs(number) < std::numeric_limits<float>::infinity(); }

Value all_finite(const Value& numbers) {
  // x - x is +0 or NaN, and takes one instruction for two.
  // NOLINTNEXTLINE(misc-redundant-expression)
  const Value words = bitcast(numbers - numbers, vector_of(u32, numbers.type().length / 2));
  Value bits = words[0];
  for (int i = 1; i < words.type().length; ++i) bits = bits | words[i];
  return bits == 0;
}

void overlap_launches(const Builder& b) {
  if (!b.target().has(Feature::programmatic_dependent_launch)) return;
  hopper::wait_for_previous_kernel(b);
  hopper::let_next_kernel_start(b);
}

Products::Products(const Builder& b, Scalar keys, Scalar values, MmaShape shape, Team threads,
                   std::optional<int> wave_rows)
    : team(threads),
      qk(product(b, keys, shape, team, wave_rows)),
      pv(product(b, values, {shape.m, shape.k, shape.n}, team, wave_rows)),
      score_rows(b, qk.layout(), team),
      output_rows(b, pv.layout(), team) {}

HeldQueries::HeldQueries(const Builder& b, const Products& products, const MatrixView& view)
    : qk_(products.qk), tile_(qk_.operand()) {
  const RegisterTile model = qk_.operand();
  if (has_many_registers(b.target()) || model.layout.shape().columns <= 128) {
    tile_ = load_tile(b, view, {0, 0}, model);
    // Or LLVM waits for them at their first use, in the loop, and so for the keys in flight too.
    if (b.target().has(Feature::direct_to_lds)) amd::wait_lds_copies(b, 0);
    return;
  }
  const TileLoader loader(b, view, model.layout.shape(), {.method = CopyMethod::registers});
  const SharedTile shared(b, "queries", loader.format());
  loader.commit(loader.fetch({0, 0}), shared);
  b.barrier();
  tile_ = shared;
}

RegisterTile HeldQueries::times(const SharedTile& keys) const {
  Accumulator sums = std::visit([&](const auto& queries) { return qk_.multiply(queries, keys); }, tile_);
  return qk_.finish(sums);
}

bool Scoring::changes_scores() const {
  return std::ranges::any_of(rules, [](const ScoreRule& rule) { return !!rule.change; });
}

// A positive scale keeps the order of the scores, so unless a rule looks at them it can wait for the softmax,
// where it costs nothing.
std::optional<Value> Scoring::deferred_scale() const {
  if (!scale_is_positive || changes_scores()) return std::nullopt;
  return scale;
}

Value Scoring::is_accurate(const Value& largest) const {
  // What a rule gives is an f32 by definition, and the overflow probe has watched what it was given.
  if (changes_scores()) return b.constant(i1, true);
  // From 2^16 powers of two on, rounding a score to f32 moves its weight more than rounding that to bf16
  // does.
  return abs(largest) < 0x1p16F * std::numbers::ln2_v<float>;
}

Value Scoring::changed(const Value& score, const ScorePlace& place) const {
  Value result;
  for (const ScoreRule& rule : rules) {
    if (!rule.change) continue;
    const Value next = rule.change(result.empty() ? score : result, place);
    if (next.type() != f32)
      throw Error(fmt::format("a rule must give one f32 for a score, not {}.", next.type().to_string()));
    result = result.empty() ? next : select(result == minus_infinity, minus_infinity, next);
  }
  return result.empty() ? score : result;
}

TileScores::TileScores(const Scoring& scoring, TileQueries queries)
    : scoring_(scoring), queries_(std::move(queries)) {
  const Range first = range_of(scoring.b.constant(i32, 0));
  const Range last = range_of(queries_.rows - 1);
  any_ = {first.begin, max(last.end, first.begin), first.has_begin};
  every_ = {last.begin, first.end};
}

QueryPlace TileScores::place_of(const Value& row) const {
  const Value query = queries_.rows_are_heads ? queries_.query : queries_.query + row;
  return {scoring_.b, scoring_.data, queries_.batch, query, query + queries_.position_offset};
}

ScorePlace TileScores::place_of(const Value& row, const Value& key) const {
  return {place_of(row), queries_.rows_are_heads ? queries_.head + row : queries_.head, key,
          row < queries_.rows && key < queries_.keys};
}

TileScores::Range TileScores::range_of(const Value& row) const {
  Range range{scoring_.b.constant(i32, 0), queries_.keys};
  for (const ScoreRule& rule : scoring_.rules) {
    if (!rule.keys) continue;
    const KeyRange keys = rule.keys(place_of(min(row, queries_.rows - 1)));
    if (keys.begin) range.begin = min(max(range.begin, *keys.begin), queries_.keys);
    if (keys.end) range.end = max(min(range.end, *keys.end), 0);
    range.has_begin = range.has_begin || keys.begin;
  }
  return range;
}

Value TileScores::first_block() const { return cast(cast(any_.begin, u32) / scoring_.tile_keys, i32); }

Value TileScores::end_block() const {
  return cast(cast(any_.end + (scoring_.tile_keys - 1), u32) / scoring_.tile_keys, i32);
}

Value TileScores::expect_rising_range(const Value& row) const {
  const Range range = range_of(row);
  Value holds = range.begin >= any_.begin && range.begin <= every_.begin && range.end >= every_.end &&
                range.end <= any_.end;
  scoring_.b.expect(
      holds,
      "the rules give query {} the keys from {} up to {}, and near it a bound decreases from one query to "
      "the next.\n  That is very slow; mask such keys in the rule's `change` instead.",
      {place_of(row).query, range.begin, range.end});
  return holds;
}

RegisterTile TileScores::masked(const TileRows& rows, const RegisterTile& scores,
                                const Value& first_key) const {
  const Value indices = rows.indices();
  std::vector<Value> begins, ends;
  for (int i = 0; i < indices.type().length; ++i) {
    const Range range = range_of(indices[i]);
    begins.push_back(range.begin - first_key);
    ends.push_back(range.end - first_key);
  }
  return rows.mask(scores, any_.has_begin ? std::optional<Operand>(concat(begins)) : std::nullopt,
                   concat(ends), minus_infinity);
}

BlockScores TileScores::apply(const TileRows& rows, const RegisterTile& products, const Value& block) const {
  const Builder& b = scoring_.b;
  const Value first_key = block * scoring_.tile_keys;
  const RegisterTile scaled =
      scoring_.deferred_scale() ? products : products.with(products.values * scoring_.scale);
  Var probe = b.var(0.0F);
  Var largest = b.var(rows.filled(0));
  // Last, so that the mask is computed after the probe. The other way round both are live, and Hopper spills.
  Var scores = b.var(scaled.values);
  const bool has_rules = scoring_.changes_scores();
  if (has_rules) {
    probe = compute_here(b, overflow_probe(scores));
    const auto change = [&](const Value& score, const Cell<Value>& cell) {
      return scoring_.changed(score, place_of(cell.row, cell.column));
    };
    scores = map_cells(scaled, {b.constant(i32, 0), first_key}, change).values;
  }
  // Otherwise each branch probes for itself, since the multiplications then fill the gaps between the maxima,
  // which issue at half rate. Products of f16 cannot overflow, and what the scale does shows in the largest.
  const bool probes_in_branch = !has_rules && scoring_.element != f16;
  const auto on_edge = [&] {
    if (probes_in_branch) {
      scores = compute_here(b, scores);  // Or LLVM hoists the two probes as one.
      probe = overflow_probe(scores);
    }
    scores = masked(rows, products.with(scores), first_key).values;
    largest = rows.reduce_own(products.with(scores), larger);
  };
  const auto inside = [&] {
    largest = rows.reduce_own(products.with(scores), larger);
    if (probes_in_branch) probe = overflow_probe(scores);
  };
  b.when(first_key < every_.begin || first_key + scoring_.tile_keys > every_.end, on_edge, inside);
  return {products.with(scores), largest,
          has_rules || probes_in_branch ? std::optional(probe.value()) : std::nullopt};
}

RunningSoftmax::RunningSoftmax(const Builder& b, const TileRows& rows, Scalar weight_type,
                               const std::optional<Value>& scale)
    : b_(b),
      rows_(rows),
      headroom_(weight_type == f16 ? 15 - slack_bits : 32),
      unit_(scale ? std::optional(*scale * log2_e) : std::nullopt),
      reference_(b.var(rows.filled(first_reference))),
      own_sum_(b.var(rows.filled(0))) {}

Value RunningSoftmax::as_reference(const Value& scores) const {
  return unit_ ? fma(scores, *unit_, -headroom_) : scores;
}

// With a unit, one fma scales and subtracts. The reference is then a rounded product, which leaves a factor
// in all of a row's weights; it is near 1 as far as `Scoring::is_accurate` goes. Without a unit the
// subtraction comes first, and is accurate at any magnitude.
Value RunningSoftmax::power(const Value& scores, const Value& reference) const {
  return unit_ ? fma(scores, *unit_, -reference) : fma(scores - reference, log2_e, headroom_);
}

RegisterTile RunningSoftmax::weigh(const BlockScores& scores) {
  RegisterTile weights = scores.tile.with(fast_exp2(power(scores.tile.values, rows_.spread(reference_))));
  if (scores.overflow_probe) own_sum_ = fma(*scores.overflow_probe, 0, own_sum_);
  own_sum_ += rows_.reduce_own(weights, added);
  return weights;
}

RegisterTile RunningSoftmax::restart(const BlockScores& scores) {
  reference_ = max(as_reference(rows_.reduce_across(scores.own_largest, larger)), first_reference);
  own_sum_ = rows_.filled(0);
  return weigh(scores);
}

RegisterTile RunningSoftmax::add(const BlockScores& scores,
                                 const std::function<void(const Value& factors)>& rescale) {
  const auto outgrows = [&](const Value& largest) {
    return power(largest, reference_) > headroom_ + slack_bits;
  };
  const Value per_row = outgrows(scores.own_largest);
  Value any = per_row[0];
  for (int i = 1; i < per_row.type().length; ++i) any = any || per_row[i];
  b_.when(ballot(any) != 0, [&] {
    // Each row decides for itself, so that its bits do not depend on its neighbours.
    const Value largest = rows_.reduce_across(scores.own_largest, larger);
    const Value next = select(outgrows(largest), as_reference(largest), reference_);
    const Value factors = fast_exp2(unit_ ? reference_ - next : (reference_ - next) * log2_e);
    reference_ = next;
    own_sum_ *= factors;
    rescale(factors);
  });
  return weigh(scores);
}

RunningSoftmax::Totals RunningSoftmax::totals() const {
  return {unit_ ? (reference_ + headroom_) * std::numbers::ln2_v<float> : reference_.value(),
          rows_.reduce_across(own_sum_, added), headroom_};
}

Value RunningSoftmax::Totals::inverse() const {
  // A division would be a call on Hopper, around which ptxas serialises wgmma.
  const Value root = rsqrt(sum);
  return select(sum == 0, 0, root * root);
}

Value RunningSoftmax::Totals::sum_without_headroom() const { return sum * std::ldexp(1.0F, -headroom); }

Value RunningSoftmax::Totals::log_sum_exp() const { return largest + log(sum_without_headroom()); }

}  // namespace kernels
}  // namespace wavesmith
