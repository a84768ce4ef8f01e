// The end of an item: its output or its partial results.
#include <algorithm>

#include "kernels/attention/items.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// A per-row value, from a function of each of this thread's rows.
Value map_rows(const Value& own_rows, const std::function<Value(const Value& row, int place)>& function) {
  std::vector<Value> results(own_rows.type().length);
  for (int i = 0; i < std::ssize(results); ++i) results[i] = function(own_rows[i], i);
  return concat(results);
}

bool ranges_may_fall(const AttentionConfig& config) {
  return std::ranges::any_of(config.options.rules, [](const ScoreRule& rule) { return !!rule.keys; });
}

}  // namespace

void Items::store(const Item& item, const Products& products, const Value& output,
                  const RunningSoftmax::Totals& totals) const {
  const auto whole = [&] { store_whole(item, products, output, totals); };
  if (!in_.problem.splits_keys) return whole();
  const Value is_merged = in_.own_units.empty() ? item.splits > 1 : item.splits > 1 || in_.own_units > 0;
  in_.b.when(is_merged, [&] { store_part(item, products, output, totals); }, whole);
}

// A bit for each of the rows of which this thread holds a part. `is_whole` says that those parts are finite.
Value Items::rows_in_doubt(const TileScores& scores, const Value& own_rows,
                           const RunningSoftmax::Totals& totals, const Value& is_whole) const {
  const Value is_accurate = in_.scoring.is_accurate(totals);
  Value doubts = in_.b.constant(i32, 0);
  for (int i = 0; i < own_rows.type().length; ++i) {
    const TileScores::Range range = scores.range_of(own_rows[i]);
    Value is_right = is_whole && is_finite(totals.sum[i]) && (is_accurate[i] || range.begin >= range.end);
    if (ranges_may_fall(in_.config)) is_right = is_right && scores.expect_rising_range(own_rows[i]);
    doubts = doubts | select(is_right, 0, 1 << i);
  }
  return doubts;
}

void Items::store_whole(const Item& item, const Products& products, const Value& output,
                        RunningSoftmax::Totals totals) const {
  const Builder& b = in_.b;
  const TileScores tile_scores = scores(item);
  const TileQueries& tile = tile_scores.queries();
  const Value own_rows = products.score_rows.indices();
  const RunningSoftmax::Totals of_keys = totals;
  Value factors = totals.inverse();
  if (in_.problem.sinks) {
    factors = factors * totals.add_sink(map_rows(own_rows, [&](const Value& row, int) {
      return in_.sink_of(tile.head_of(min(row, tile.rows - 1)));
    }));
  }
  RegisterTile normalized = products.scaled_output(output, factors);
  // Apart from the factors, whose product with it could underflow.
  if (!in_.v_scale.empty()) normalized = normalized.with(normalized.values * in_.v_scale);
  const RegisterTile result = cast(normalized, in_.problem.output_element);
  const Value doubts = rows_in_doubt(tile_scores, own_rows, of_keys, all_finite(result.values));
  const Value has_doubts = ballot(doubts != 0) != 0;

  store_tile(b, in_.rows_view(in_.o, tile, item.first_column, in_.problem.value_size), {0, 0},
             with_long_runs(result));
  b.when(address_of(in_.log_sum_exp) != 0 && item.first_column == 0, [&] {
    products.score_rows.for_each(totals.log_sum_exp(), [&](const Value& row, const Value& value) {
      b.store_if(row < tile.rows, in_.log_sum_of(tile, row), value);
    });
  });
  const int columns = result.layout.shape().columns;
  b.when(has_doubts, [&] {
    b.for_range(0, tile.rows, [&](const Value& row) {
      Value own = b.constant(i32, 0);
      for (int i = 0; i < own_rows.type().length; ++i) own = select(own_rows[i] == row, 1 << i, own);
      b.when(ballot((own & doubts) != 0) != 0, [&] {
        in_.redo(tile_scores, item.sequence.key_start, row, item.first_column, b.constant(i32, columns),
                 columns);
      });
    });
  });
}

// The merge judges the result. A sum of NaN tells it of a range that fell, or of a bad page.
void Items::store_part(const Item& item, const Products& products, const Value& output,
                       const RunningSoftmax::Totals& totals) const {
  const Builder& b = in_.b;
  const TileScores tile_scores = scores(item);
  const TileQueries& tile = tile_scores.queries();
  const int size = in_.problem.value_size;
  const auto part_of = [&](const Value& row) {
    return cast(item.first_part + (tile.query_of(row) * in_.heads + tile.head_of(row)) * item.splits, i64);
  };
  const auto address = [&](const Value& row, const Value& column) {
    return ElementAddress{part_of(cast(row, i32)) * size + column,
                          cast(row, i32) < tile.rows && cast(column, i32) < size - item.first_column};
  };
  store_tile(b, MatrixView::gathered(in_.part_outputs + item.first_column, address, {4, 16}), {0, 0},
             with_long_runs(products.scaled_output(output, totals.inverse())));

  Value sums = totals.sum_without_headroom();
  if (ranges_may_fall(in_.config)) {
    sums = map_rows(products.score_rows.indices(), [&](const Value& row, int place) {
      return select(tile_scores.expect_rising_range(row), sums[place],
                    std::numeric_limits<float>::quiet_NaN());
    });
  }
  if (in_.met_bad_page)
    sums = select(ballot(*in_.met_bad_page) != 0, std::numeric_limits<float>::quiet_NaN(), sums);
  const auto store_total = [&](const Value& per_row, int field) {
    products.score_rows.for_each(per_row, [&](const Value& row, const Value& value) {
      b.store_if(row < tile.rows && item.first_column == 0, in_.part_totals + 2 * part_of(row) + field,
                 value);
    });
  };
  store_total(totals.largest, 0);
  store_total(sums, 1);
}

}  // namespace wavesmith::kernels
