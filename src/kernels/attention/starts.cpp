#include "kernels/attention/starts.hpp"

#include <limits>

#include "kernels/attention/problem.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {
namespace {

void fill_with_nan(const Builder& b, const PackedBatch& batch, int threads) {
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  const TensorParam& o = batch.o;
  const Value step = cast(b.grid_size(), i64) * threads;
  b.for_range(b.constant(i64, 0), o.extents[1], [&](const Value& head) {
    b.for_range(b.constant(i64, 0), o.extents[2], step, [&](const Value& first) {
      const Value query = first + cast(b.block_id() * threads + b.thread_id(), i64);
      const Value exists = query < o.extents[2];
      const Value row = o.data + (head * o.strides[1] + query * o.strides[2]);
      b.for_range(0, cast(o.extents[3], i32),
                  [&](const Value& column) { b.store_if(exists, row + column, nan); });
      b.store_if(exists && address_of(batch.log_sum_exp) != 0,
                 batch.log_sum_exp + (head * o.extents[2] + query), nan);
    });
  });
}

}  // namespace

Value Starts::at(const Value& sequence) const { return min(max(b.load(starts + sequence), 0), rows); }

Value Starts::first_tile(const Value& sequence, int tile_rows, const Operand& pack) const {
  return at(sequence) * pack / tile_rows + sequence;
}

std::pair<Value, Value> Starts::place_of(const Value& tile, int tile_rows, const Operand& pack) const {
  Var low = b.var(0);
  Var high = b.var(sequences);
  b.while_loop([&] { return high - low > 1; },
               [&] {
                 const Value middle = low + ((high - low) >> 1);
                 const Value is_before = first_tile(middle, tile_rows, pack) <= tile;
                 low = select(is_before, middle, low);
                 high = select(is_before, high, middle);
               });
  const int past_every_tile = max_attention_length / tile_rows + 1;
  const Value own_tile = min(cast(tile - first_tile(low, tile_rows, pack), u32), past_every_tile);
  return {low, cast(own_tile, i32) * tile_rows};
}

// Each wave reads all the starts, so that none need wait for another.
Value starts_are_sound(const Starts& of_queries, const Starts& of_keys) {
  const Builder& b = of_queries.b;
  constexpr int loads_in_flight = 4;
  const int lanes = b.target().wave_size;
  Var is_sound = b.var(b.constant(i1, true));
  b.for_range(0, of_queries.sequences, loads_in_flight * lanes, [&](const Value& first) {
    for (int ahead = 0; ahead < loads_in_flight; ++ahead) {
      const Value i = min(first + b.lane_id() + ahead * lanes, of_queries.sequences - 1);
      const auto check = [&](const std::string& name, const Value& starts, const Value& rows) {
        const Value start = b.load(starts + i);
        const Value end = b.load(starts + i + 1);
        const Value holds = start >= 0 && start <= end && end <= rows;
        is_sound = is_sound && holds;
        b.expect(holds,
                 name +
                     " gives sequence {} the rows from {} up to {}, of {}.\n  The starts must not decrease, "
                     "and must lie within the tensor.",
                 {i, start, end, rows});
      };
      check("query_starts", of_queries.starts, of_queries.rows);
      check("key_starts", of_keys.starts, of_keys.rows);
    }
  });
  return ballot(!is_sound) == 0;
}

Value check_starts_on_device(const Builder& b, const PackedBatch& batch, int threads) {
  Value is_sound = starts_are_sound({b, batch.query_starts, batch.sequences, cast(batch.o.extents[2], i32)},
                                    {b, batch.key_starts, batch.sequences, batch.key_rows});
  b.when(!is_sound, [&] { fill_with_nan(b, batch, threads); });
  return is_sound;
}

}  // namespace wavesmith::kernels
