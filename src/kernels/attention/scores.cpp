#include "kernels/attention/scores.hpp"

#include <algorithm>
#include <numbers>

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// Multiplying the numbers in pairs takes half an instruction for each. Products beyond f32 are false alarms,
// which only cost time.
Value overflow_probe(const Value& numbers) {
  Value probe = numbers[0] * numbers[1];
  for (int i = 2; i < numbers.type().length; i += 2) probe = fma(numbers[i], numbers[i + 1], probe);
  return probe;
}

}  // namespace

Value TileQueries::query_of(const Value& row) const {
  return cast(cast(first_row + row, u32) / cast(pack, u32), i32);
}

Value TileQueries::head_of(const Value& row) const {
  return first_head + (first_row + row - query_of(row) * pack);
}

std::vector<ScoreRule> rules_of(const AttentionOptions& options) {
  std::vector<ScoreRule> rules = options.rules;
  if (options.causal != Causal::none)
    rules.push_back({.keys = [](const QueryPlace& place) { return KeyRange{.end = place.position + 1}; }});
  return rules;
}

bool Scoring::has_changing_rules() const {
  return std::ranges::any_of(rules, [](const ScoreRule& rule) { return !!rule.change; });
}

// A positive scale keeps the order of the scores, so unless a rule looks at them it can wait for the softmax,
// where it costs nothing.
std::optional<Value> Scoring::deferred_scale() const {
  if (!scale_is_positive || has_changing_rules() || mask_is_bias) return std::nullopt;
  return scale;
}

Value Scoring::is_accurate(const RunningSoftmax::Totals& totals) const {
  // What a rule or a bias gives is an f32 by definition, and the overflow probe has watched what it was
  // given.
  if (has_changing_rules() || mask_is_bias) return b.constant(vector_of(i1, totals.sum.type().length), true);
  // From 2^16 powers of two on, rounding a score to f32 moves its weight more than rounding that to bf16
  // does.
  const Value is_resolved = abs(totals.largest) < 0x1p16F * std::numbers::ln2_v<float>;
  return mask ? is_resolved || totals.largest < no_score / 2 : is_resolved;
}

Value TileScores::changed_by_rules(const Value& score, const ScorePlace& place) const {
  Value result;
  for (const ScoreRule& rule : scoring_.rules) {
    if (!rule.change) continue;
    const Value next = rule.change(result.empty() ? score : result, place);
    if (next.type() != f32)
      throw Error(fmt::format("a rule must give one f32 for a score, not {}.", next.type().to_string()));
    result = result.empty() ? next : select(result == minus_infinity, minus_infinity, next);
  }
  return result.empty() ? score : result;
}

Value TileScores::changed(const Value& score, const Value& row, const Value& key) const {
  const ScorePlace place = place_of(row, key);
  const Value ruled = changed_by_rules(score, place);
  return scoring_.mask ? scoring_.mask(ruled, place, queries_.query_start) : ruled;
}

TileScores::TileScores(const Scoring& scoring, TileQueries queries)
    : scoring_(scoring), queries_(std::move(queries)) {
  const Range first = range_of(scoring.b.constant(i32, 0));
  const Range last = range_of(queries_.rows - 1);
  any_ = {first.begin, max(last.end, first.begin), first.has_begin};
  every_ = {last.begin, first.end};
}

QueryPlace TileScores::place_of(const Value& row) const {
  const Value query = queries_.query_of(row);
  return {scoring_.b, scoring_.data, queries_.sequence, query, query + queries_.position_offset};
}

ScorePlace TileScores::place_of(const Value& row, const Value& key) const {
  return {place_of(row), queries_.head_of(row), key, row < queries_.rows && key < queries_.keys};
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

Blocks TileScores::blocks() const {
  const auto block_of = [&](const Value& key) { return quotient_of(key, scoring_.tile_keys); };
  return {block_of(any_.begin), block_of(any_.end + (scoring_.tile_keys - 1))};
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

BlockScores TileScores::apply(const TileRows& rows, const RegisterTile& products, const Value& block,
                              const std::optional<MaskBlock>& mask) const {
  const Builder& b = scoring_.b;
  const Value first_key = block * scoring_.tile_keys;
  const bool has_rules = scoring_.has_changing_rules();
  // A small scale waits for the bias, and they take one instruction together.
  const bool scale_joins_bias = scoring_.mask_is_bias && scoring_.scale_is_positive && !has_rules;
  const RegisterTile scaled = scoring_.deferred_scale() || scale_joins_bias
                                  ? products
                                  : products.with(products.values * scoring_.scale);
  Var probe = b.var(0.0F);
  Var largest = b.var(rows.filled(0));
  // Last, so that the mask is computed after the probe. The other way round both are live, and Hopper spills.
  Var scores = b.var(scaled.values);
  // Where a score may change, the probe comes first.
  const bool probes_first = has_rules || (mask && !scoring_.deferred_scale());
  if (probes_first) probe = compute_here(b, overflow_probe(scores));
  if (has_rules) {
    const auto change = [&](const Value& score, const Cell<Value>& cell) {
      return changed_by_rules(score, place_of(cell.row, cell.column));
    };
    scores = map_cells(scaled, {b.constant(i32, 0), first_key}, change).values;
  }
  if (mask && probes_first) {
    const std::optional<Value> scale = scale_joins_bias ? std::optional(scoring_.scale) : std::nullopt;
    b.when(
        mask->changes, [&] { scores = mask->apply(products.with(scores), scale); },
        [&] {
          if (scale) scores *= *scale;
        });
  }
  // Otherwise each branch probes for itself, since the multiplications then fill the gaps between the maxima,
  // which issue at half rate. Products of f16 cannot overflow, and what the scale does shows in the largest.
  // Only a mask tensor could hide an infinite one from that.
  const bool probes_in_branch = !probes_first && (scoring_.element != f16 || mask);
  const auto larger = [](const Value& x, const Value& y) { return max(x, y); };
  const auto on_edge = [&] {
    if (probes_in_branch) {
      scores = compute_here(b, scores);  // Or LLVM hoists the two probes as one.
      probe = overflow_probe(scores);
    }
    if (mask && !probes_first) scores = mask->apply(products.with(scores), std::nullopt);
    scores = masked(rows, products.with(scores), first_key).values;
    largest = rows.reduce_own(products.with(scores), larger);
  };
  const auto inside = [&] {
    largest = rows.reduce_own(products.with(scores), larger);
    if (probes_in_branch) probe = overflow_probe(scores);
  };
  const Value is_edge = first_key < every_.begin || first_key + scoring_.tile_keys > every_.end;
  b.when(mask && !probes_first ? is_edge || mask->changes : is_edge, on_edge, inside);
  return {products.with(scores), largest,
          probes_first || probes_in_branch ? std::optional(probe.value()) : std::nullopt};
}

}  // namespace wavesmith::kernels
