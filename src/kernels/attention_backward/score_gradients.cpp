#include "kernels/attention_backward/score_gradients.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/core.h>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {
namespace {

// What a rule or a bias gives may be as large as f32 allows, so the log-sum-exp is subtracted from it first.
// Otherwise one fma scales and subtracts, in powers of two.
bool subtracts_first(const BackwardProblem& problem) { return problem.mask || !problem.rules.empty(); }

Value clamped(const Value& number, const Operand& least, const Operand& most) {
  return min(max(number, least), most);
}

Cell<Value> first_cell_of(const Builder& b, const Layout& layout, const Team& team) {
  return layout.element_at(team.thread(b), b.constant(i32, 0));
}

}  // namespace

ScoreGradients::ScoreGradients(const BackwardInputs& inputs, bool applies_corrections)
    : in_(inputs), rule_data_(in_.b.param("rule_data", pointer_to(f32))) {
  if (in_.problem.mask) mask_.emplace(in_.b, *in_.problem.mask, false);
  if (applies_corrections && in_.problem.has_any_bias())
    corrections_ = in_.b.param("corrections", pointer_to(f32));
  if (in_.problem.dropout > 0) dropout_.emplace(in_.b, in_.problem.dropout);
}

std::optional<DropoutMask> ScoreGradients::dropout_of(const Sequence& sequence, const Value& head) const {
  return dropout_ ? std::optional(dropout_->mask_of(sequence.index, head)) : std::nullopt;
}

Value ScoreGradients::log_sum_for(const BackwardProblem& problem, const Value& log_sum_exp) {
  Value kept = subtracts_first(problem) ? log_sum_exp : fma(log_sum_exp, log2_e, -problem.headroom());
  if (!problem.has_any_bias())
    kept = select(abs(log_sum_exp) < unresolved_log_sum, kept, std::numeric_limits<float>::quiet_NaN());
  return select(log_sum_exp == minus_infinity, -minus_infinity, kept);
}

Value ScoreGradients::delta_for(const BackwardProblem& problem, const Value& delta) {
  return -delta * std::ldexp(1.0F, -problem.headroom());
}

Value ScoreGradients::position_offset(const Sequence& sequence) const {
  return in_.problem.aligns_first_key ? in_.b.constant(i32, 0) : sequence.keys - sequence.queries;
}

// Every term is within ±2^30, and no sum here has more than two of one sign.
RowRange ScoreGradients::queries_seeing(const Sequence& sequence, const Value& first_key, int count) const {
  const Window& window = in_.problem.window;
  const Value offset = position_offset(sequence);
  RowRange range{in_.b.constant(i32, 0), sequence.queries};
  if (window.after) range.begin = clamped(first_key - offset - *window.after, 0, sequence.queries);
  if (window.before) {
    const Value end = min(min(first_key + count, sequence.keys) - offset, sequence.queries);
    range.end = clamped(end + *window.before, range.begin, sequence.queries);
  }
  return range;
}

RowRange ScoreGradients::keys_seen(const Sequence& sequence, const Value& first_query, int count) const {
  const Window& window = in_.problem.window;
  const Value offset = position_offset(sequence);
  RowRange range{in_.b.constant(i32, 0), sequence.keys};
  if (window.before) range.begin = clamped(first_query + offset - *window.before, 0, sequence.keys);
  if (window.after) {
    const Value end = min(first_query + count, sequence.queries) + offset;
    range.end = clamped(end + *window.after, range.begin, sequence.keys);
  }
  return range;
}

Value ScoreGradients::is_on_edge(const Shape& shape, const ScoreTile& tile) const {
  const Window& window = in_.problem.window;
  const int keys = tile.keys_are_rows ? shape.rows : shape.columns;
  const int queries = tile.keys_are_rows ? shape.columns : shape.rows;
  const Value distance = tile.first_key - (tile.first_query + position_offset(tile.sequence));
  Value is_edge = tile.first_key + keys > tile.sequence.keys;
  if (window.after) is_edge = is_edge || distance > *window.after - (keys - 1);
  if (window.before) is_edge = is_edge || distance < (queries - 1) - *window.before;
  return is_edge;
}

// With the thread's own cell on the side of each bound, a slot compares a constant.
Value ScoreGradients::is_visible(const RegisterTile& products, const ScoreTile& tile) const {
  const Builder& b = in_.b;
  const Window& window = in_.problem.window;
  const auto key_first = [&](const auto& cell) {
    return tile.keys_are_rows ? std::pair(cell.row, cell.column) : std::pair(cell.column, cell.row);
  };
  const auto [own_key, own_query] = key_first(first_cell_of(b, products.layout, products.team));
  std::vector<Value> keys, distances;
  for (int slot = 0; slot < products.slots(); ++slot) {
    const auto [key, query] = key_first(products.layout.element_at(0, products.first_slot + slot));
    keys.push_back(b.constant(i32, key));
    distances.push_back(b.constant(i32, key - query));
  }
  const Value key = tile.first_key + own_key;
  const Value distance = key - (tile.first_query + own_query + position_offset(tile.sequence));
  Value is_seen = concat(keys) < tile.sequence.keys - key;
  if (window.after) is_seen = is_seen && concat(distances) <= *window.after - distance;
  if (window.before) is_seen = is_seen && concat(distances) >= -*window.before - distance;
  return is_seen;
}

Value ScoreGradients::changed_scores(const RegisterTile& products, const ScoreTile& tile,
                                     Weights& weights) const {
  const Sequence& sequence = tile.sequence;
  const Value offset = position_offset(sequence);
  std::vector<Value> slopes;
  const auto change = [&](const Value& scaled, const Cell<Value>& cell) {
    const Value query = tile.keys_are_rows ? cell.column : cell.row;
    const Value key = tile.keys_are_rows ? cell.row : cell.column;
    const ScorePlace place{{in_.b, rule_data_, sequence.index, query, query + offset},
                           tile.head,
                           key,
                           query < sequence.queries && key < sequence.keys};
    Value score = scaled;
    Value slope;
    bool may_be_masked = false;
    for (const auto& [rule, slope_of, may_mask] : in_.problem.rules) {
      if (rule.change) {
        const Value next = rule.change(score, place);
        if (next.type() != f32)
          throw Error(fmt::format("a rule must give one f32 for a score, not {}.", next.type().to_string()));
        if (slope_of)
          slope = slope.empty() ? slope_of(score, next, place) : slope * slope_of(score, next, place);
        score = may_be_masked ? select(score == minus_infinity, minus_infinity, next) : next;
      }
      if (rule.keys) {
        // As in the forward pass, it is asked only about queries that exist.
        const Value asked = min(query, sequence.queries - 1);
        const KeyRange keys = rule.keys({in_.b, rule_data_, sequence.index, asked, asked + offset});
        if (keys.begin) score = select(key >= *keys.begin, score, minus_infinity);
        if (keys.end) score = select(key < *keys.end, score, minus_infinity);
      }
      may_be_masked = may_be_masked || may_mask;
    }
    // The caller's rules may give anything where there is no score.
    if (may_be_masked) score = select(place.exists, score, minus_infinity);
    if (!slope.empty()) slopes.push_back(may_be_masked ? select(score == minus_infinity, 0, slope) : slope);
    return mask_ && tile.reads_mask ? mask_->changed(score, place, sequence.query_start) : score;
  };
  Cell<Value> origin = tile.keys_are_rows ? Cell<Value>{tile.first_key, tile.first_query}
                                          : Cell<Value>{tile.first_query, tile.first_key};
  // Or the addresses of the mask's bytes would hold registers throughout the main loop.
  if (mask_ && tile.reads_mask && in_.problem.mask.value().is_boolean())
    origin = {not_hoisted(in_.b, origin.row), not_hoisted(in_.b, origin.column)};
  Value scores = map_cells(products.with(products.values * in_.scale), origin, change).values;
  if (!slopes.empty()) weights.slopes = concat(slopes);
  return scores;
}

Value ScoreGradients::corrections_for(const RegisterTile& products, const ScoreTile& tile) const {
  const auto query_of = [&](const auto& cell) { return tile.keys_are_rows ? cell.column : cell.row; };
  const Value own_query =
      not_hoisted(in_.b, tile.first_query + query_of(first_cell_of(in_.b, products.layout, products.team)));
  // Or the address would hold registers throughout the main loop.
  const Value own =
      corrections_ + in_.workspace_row(tile.sequence, not_hoisted(in_.b, tile.head)) + own_query;
  std::map<int, Value> of_queries;
  std::vector<Value> slots;
  for (int slot = 0; slot < products.slots(); ++slot) {
    const int query = query_of(products.layout.element_at(0, products.first_slot + slot));
    if (!of_queries.contains(query))
      of_queries[query] = in_.b.load_if(query < tile.sequence.queries - own_query, own + query);
    slots.push_back(of_queries[query]);
  }
  return concat(slots);
}

ScoreGradients::Weights ScoreGradients::weights(const RegisterTile& products, const Value& log_sums,
                                                const ScoreTile& tile) const {
  const Builder& b = in_.b;
  Weights result;
  Var powers = b.var(subtracts_first(in_.problem) ? fma(changed_scores(products, tile, result) - log_sums,
                                                        log2_e, in_.problem.headroom())
                                                  : fma(products.values, in_.scale * log2_e, -log_sums));
  Value is_unusual = is_on_edge(products.layout.shape(), tile);
  const bool corrects = !corrections_.empty() && (tile.reads_mask || in_.problem.has_own_changes());
  if (corrects) {
    Value largest = abs(log_sums[0]);
    for (int slot = 1; slot < products.slots(); ++slot) largest = max(largest, abs(log_sums[slot]));
    is_unusual = ballot(is_unusual || largest >= coarse_log_sum) != 0;
  }
  b.when(is_unusual, [&] {
    if (corrects) powers -= corrections_for(products, tile);
    // Or LLVM turns the branch into selects, which every tile would pay for.
    powers = compute_here(b, select(is_visible(products, tile), powers, minus_infinity));
  });
  result.softmax = fast_exp2(powers);
  if (dropout_) {
    result.keeps = tile.dropout.value().keeps(products, tile.first_query, tile.first_key,
                                              tile.keys_are_rows ? Axis::column : Axis::row);
  }
  return result;
}

Value ScoreGradients::after_dropout(const Weights& weights) const {
  return weights.keeps ? select(*weights.keeps, weights.softmax, 0) : weights.softmax;
}

Value ScoreGradients::of_scores(const Weights& weights, const Value& products, const Value& deltas) const {
  const float factor = weight_factor(in_.problem);
  if (deltas.empty()) return weights.softmax * products;
  const Value kept = weights.keeps ? select(*weights.keeps, products, 0) : products;
  return weights.softmax * (factor == 1 ? kept + deltas : fma(kept, factor, deltas));
}

bool ScoreGradients::may_start_from_deltas() const { return weight_factor(in_.problem) == 1 && !dropout_; }

Value ScoreGradients::before_rules(const Weights& weights, const Value& of_scores) {
  return weights.slopes ? of_scores * *weights.slopes : of_scores;
}

Value load_for_columns(const Builder& b, const Value& numbers, const Layout& layout, const Team& team) {
  const int run = std::min(layout.run(), 4);
  const Value own = numbers + first_cell_of(b, layout, team).column;
  std::map<int, Value> runs;
  std::vector<Value> parts;
  for (int slot = 0; slot < layout.slots(); slot += run) {
    const int column = layout.element_at(0, slot).column;
    if (!runs.contains(column)) runs[column] = b.load(own + column, run);
    parts.push_back(runs[column]);
  }
  return concat(parts);
}

}  // namespace wavesmith::kernels
