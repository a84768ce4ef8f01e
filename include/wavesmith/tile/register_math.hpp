#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

/// The rows of register tiles of one layout, for softmax and its kin. A "per-row" value is a vector with an
/// element for each row of which this thread holds a part. It suits every tile whose rows lie the same way,
/// such as the sums of two `Mma`s that differ only in N and K. The threads that share a row must be in one
/// wave.
class TileRows {
 public:
  using Combine = std::function<Value(Value, Value)>;

  TileRows(const Builder& b, const Layout& layout, Team team = {}, SourceLocation where = here());

  /// The per-row value that is `number` in every row.
  [[nodiscard]] Value filled(float number) const;
  /// Per row, its i32 index in the tile.
  [[nodiscard]] Value indices() const;

  /// Per row, all its elements combined in a fixed order. `combine` works on each element of its vectors.
  [[nodiscard]] Value reduce(const RegisterTile& tile, const Combine& combine,
                             SourceLocation where = here()) const;
  // The two halves of `reduce`. A running sum needs the second, which crosses lanes, only at its end.
  [[nodiscard]] Value reduce_own(const RegisterTile& tile, const Combine& combine,
                                 SourceLocation where = here()) const;
  [[nodiscard]] Value reduce_across(const Operand& per_row, const Combine& combine) const;

  /// For each slot, the value of its row: `tile.with(tile.values - rows.spread(largest))`.
  [[nodiscard]] Value spread(const Operand& per_row) const;

  /// Columns from `begin` up to `end` stay, and the others become `fill`. The bounds are i32, per row or for
  /// all rows.
  [[nodiscard]] RegisterTile mask(const RegisterTile& tile, const std::optional<Operand>& begin,
                                  const Operand& end, const Operand& fill) const;

  /// Runs `body` once for each row, in one of the threads that share it.
  void for_each(const Operand& per_row, const std::function<void(Value row, Value value)>& body) const;

 private:
  void check_tile(const SourceScope& scope, const RegisterTile& tile) const;
  [[nodiscard]] Value per_row(const SourceScope& scope, const Operand& value, Scalar literal_type) const;
  [[nodiscard]] Cell<Value> first_cell() const;

  Builder b_;
  Layout layout_;
  Team team_;
  std::vector<int> rows_;         // Those of thread 0.
  std::vector<int> row_of_slot_;  // An index into `rows_`.
  int sharing_lanes_ = 0;         // The bits of the lane that do not change its rows.
};

/// Replaces each element by a function of it and of its i32 cell, which is counted from `origin`.
RegisterTile map_cells(const RegisterTile& tile, const Cell<Value>& origin,
                       const std::function<Value(Value element, const Cell<Value>& cell)>& function,
                       SourceLocation where = here());

/// The same tile with neighbouring lanes' columns exchanged, so that `store_tile` can move 16 bytes at once.
/// It does that for the sums of a Hopper `Mma` that are cast to 16 bits, and returns any other tile as it is.
RegisterTile with_long_runs(const RegisterTile& tile, SourceLocation where = here());

/// The same f32 values, computed here. Left free, a compiler puts arithmetic off until its result is needed,
/// which may be after the wait that it was meant to hide.
Value compute_here(const Builder& b, const Operand& values);

/// Copies a shared tile to another of the same shape and orientation, with each element `cast`. Barriers must
/// part it from the writers of `from` and the readers of `to`.
void convert_tile(const Builder& b, const SharedTile& from, const SharedTile& to, Team team = {},
                  SourceLocation where = here());
/// Sets a shared tile's rows to zero, from `first_row` on.
void clear_rows(const Builder& b, const SharedTile& tile, const Operand& first_row, Team team = {});

}  // namespace wavesmith
