// The starts of a packed batch lie on the device, so only a kernel can check them.
#pragma once

#include "wavesmith/builder/builder.hpp"

namespace wavesmith::kernels {

// The row at which each sequence starts, followed by the end of the last. All numbers are i32.
struct Starts {
  // Bad starts end in an output of NaN. Until then they must not lead outside the tensors.
  [[nodiscard]] Value at(const Value& sequence) const;
  // Sequence s has the tiles from its first row / the tile's rows + s on, which is enough for any length.
  // Each row counts `pack` times.
  [[nodiscard]] Value first_tile(const Value& sequence, int tile_rows, const Operand& pack = 1) const;
  // The sequence that has a tile, and the tile's first row among the sequence's.
  [[nodiscard]] std::pair<Value, Value> place_of(const Value& tile, int tile_rows,
                                                 const Operand& pack = 1) const;

  Builder b;
  Value starts;
  Value sequences;
  Value rows;  // Of the tensor.
};

// Whether the starts rise and lie within their tensors. It is for a whole wave.
Value starts_are_sound(const Starts& of_queries, const Starts& of_keys);

struct PackedBatch {
  Value query_starts, key_starts;
  Value sequences, key_rows;  // i32
  TensorParam o;
  Value log_sum_exp;  // It may be null.
};

// For the first `threads` of every block; gives whether the starts rise and lie within their tensors. If not,
// no row can be told to belong to a sequence, so the grid fills all of O and the log-sum-exp with NaN.
Value check_starts_on_device(const Builder& b, const PackedBatch& batch, int threads);

}  // namespace wavesmith::kernels
