#include "kernels/attention/parts.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include <fmt/core.h>

#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith {

ScoreRule sliding_window(int before, int after) {
  if (before < 0 || after < 0) {
    throw Error(fmt::format("a window reaches 0 or more keys to each side, not {} and {}.", before, after));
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

}  // namespace

void overlap_launches(const Builder& b) {
  if (b.target().is_amd()) return;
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
  if (b.target().is_amd() || model.layout.shape().columns <= 128) {
    tile_ = load_tile(b, view, {0, 0}, model);
    // Or LLVM waits for them at their first use, in the loop, and so for the keys in flight too.
    if (b.target().is_amd()) amd::wait_lds_copies(b, 0);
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

// A positive scale keeps the order of the scores, so unless a rule looks at them it can wait for the softmax,
// where it costs nothing.
bool Scoring::scales_first() const {
  return !scale_is_positive ||
         std::ranges::any_of(rules, [](const ScoreRule& rule) { return !!rule.change; });
}

Value Scoring::unit() const { return scales_first() ? b.constant(f32, 1) : scale * log2_e; }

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

void TileScores::expect_rising_ranges(const TileRows& rows) const {
  const Value indices = rows.indices();
  for (int i = 0; i < indices.type().length; ++i) {
    const Range range = range_of(indices[i]);
    scoring_.b.expect(range.begin >= any_.begin && range.begin <= every_.begin && range.end >= every_.end &&
                          range.end <= any_.end,
                      "the rules give query {} the keys from {} up to {}, and a bound falls from one query "
                      "to the next near "
                      "it.\n  Mask such keys in the rule's `change` instead.",
                      {place_of(indices[i]).query, range.begin, range.end});
  }
}

RegisterTile TileScores::apply(const TileRows& rows, const RegisterTile& products, const Value& block) const {
  const Builder& b = scoring_.b;
  const Value first_key = block * scoring_.tile_keys;
  Var scores = b.var(products.values);
  if (scoring_.scales_first()) {
    scores = map_cells(products, {b.constant(i32, 0), first_key},
                       [&](const Value& product, const Cell<Value>& cell) {
                         const ScorePlace place{
                             place_of(cell.row),
                             queries_.rows_are_heads ? queries_.head + cell.row : queries_.head, cell.column,
                             cell.row < queries_.rows && cell.column < queries_.keys};
                         Value score = product * scoring_.scale;
                         for (const ScoreRule& rule : scoring_.rules) {
                           if (rule.change) score = rule.change(score, place);
                           if (score.type() != f32)
                             throw Error(fmt::format("a rule must give one f32 for a score, not {}.",
                                                     score.type().to_string()));
                         }
                         return score * log2_e;
                       })
                 .values;
  }
  b.when(first_key < every_.begin || first_key + scoring_.tile_keys > every_.end, [&] {
    const Value indices = rows.indices();
    std::vector<Value> begins, ends;
    for (int i = 0; i < indices.type().length; ++i) {
      const Range range = range_of(indices[i]);
      begins.push_back(range.begin - first_key);
      ends.push_back(range.end - first_key);
    }
    scores = rows.mask(products.with(scores),
                       any_.has_begin ? std::optional<Operand>(concat(begins)) : std::nullopt, concat(ends),
                       minus_infinity)
                 .values;
  });
  return products.with(scores);
}

RunningSoftmax::RunningSoftmax(const Builder& b, const TileRows& rows)
    : rows_(rows), largest_(b.var(rows.filled(minus_infinity))), own_sum_(b.var(rows.filled(0))) {}

void RunningSoftmax::restart() {
  largest_ = rows_.filled(minus_infinity);
  own_sum_ = rows_.filled(0);
}

RunningSoftmax::Block RunningSoftmax::add(const RegisterTile& scores, const Operand& unit) {
  const Value largest = max(largest_, rows_.reduce(scores, larger) * unit);
  // While a row has seen no key, subtracting its largest score would give NaN.
  const Value shift = select(largest == minus_infinity, 0, -largest);
  const Value correction = fast_exp2(largest_ + shift);
  const RegisterTile weights = scores.with(fast_exp2(fma(scores.values, unit, rows_.spread(shift))));
  largest_ = largest;
  own_sum_ = fma(own_sum_, correction, rows_.reduce_own(weights, added));
  return {weights, correction};
}

RunningSoftmax::Totals RunningSoftmax::totals() const {
  return {largest_, rows_.reduce_across(own_sum_, added)};
}

Value RunningSoftmax::Totals::inverse() const {
  // A division would be a call on Hopper, around which ptxas serialises wgmma.
  const Value root = rsqrt(sum);
  return select(sum == 0, 0, root * root);
}

Value RunningSoftmax::Totals::log_sum_exp() const {
  return fma(largest, std::numbers::ln2_v<float>, log(sum));
}

}  // namespace kernels
}  // namespace wavesmith
