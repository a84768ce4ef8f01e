// Attention for one query in f64, without matrix instructions. The kernels fall back to it where their own
// result cannot be trusted: f32 overflowed, the scores are too large for its precision, or a masked key's NaN
// or infinity was multiplied by a weight of 0. It is very slow, and ordinary inputs never get here.
#pragma once

#include "kernels/attention/dropout.hpp"
#include "kernels/attention/scores.hpp"

namespace wavesmith::kernels {

// Where one key and its value start, as i64 elements from `FallbackQuery::k` and `v`.
struct KeyOffsets {
  Value key, value;
  Operand is_sound = true;  // If not, nothing is read, and the query's result is NaN.
};

// Every value is the same throughout the wave.
struct FallbackQuery {
  Value row;   // Of the tile.
  Value q, o;  // The query's own rows.
  Value k, v;
  // Each lane calls it with a key of its own. It may read memory only where `is_wanted`.
  std::function<KeyOffsets(const Value& key, const Value& is_wanted)> locate;
  int head_size;
  int alignment;                   // Of the rows of Q and K, in elements.
  Value scale;                     // f64
  Value v_scale;                   // f64
  std::optional<Value> sink = {};  // f32
  std::optional<DropoutMask> dropout = {};
  // The columns of the output that this wave stores, and the most that there can be.
  Value first_column, end_column;
  int most_columns;
};

// The same number of 32 or 64 bits. What is computed from it stays in the fallback's branch: hoisted out of a
// kernel's loop, it would take registers from the usual path.
Value not_hoisted(const Builder& b, const Value& number);

// For a whole wave. Stores the output over whatever the wave stored there before, and gives the f32
// log-sum-exp.
Value attend_in_f64(const TileScores& scores, const FallbackQuery& query);

}  // namespace wavesmith::kernels
