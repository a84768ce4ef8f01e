#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

/// Row reductions, broadcasts and masks for register tiles, as online softmax needs. A "per-row" value is a
/// vector with one element for each row that this thread holds a part of. One TileRows serves every tile
/// whose rows are distributed in the same way, such as the accumulators of two `Mma`s that differ only in N
/// and K. The threads that share a row must be in one wave.
class TileRows {
 public:
  using Combine = std::function<Value(Value, Value)>;

  TileRows(const Builder& b, const Layout& layout, Team team = {}, SourceLocation where = here());

  /// The per-row value that is `number` in every row.
  [[nodiscard]] Value filled(float number) const;
  /// The per-row value that holds each row's i32 index in the tile.
  [[nodiscard]] Value indices() const;

  /// Reduces each row in a fixed order, and returns a per-row value. `combine` must work elementwise on
  /// vectors.
  [[nodiscard]] Value reduce(const RegisterTile& tile, const Combine& combine,
                             SourceLocation where = here()) const;
  // The two halves of `reduce`: within a thread, and then across lanes. A running sum needs the second only
  // once, at the end.
  [[nodiscard]] Value reduce_own(const RegisterTile& tile, const Combine& combine,
                                 SourceLocation where = here()) const;
  [[nodiscard]] Value reduce_across(const Operand& per_row, const Combine& combine) const;

  /// Broadcasts a per-row value to the tile's slots, as in `tile.with(tile.values - rows.spread(largest))`.
  [[nodiscard]] Value spread(const Operand& per_row) const;

  /// Keeps the columns in [begin, end), and replaces the others with `fill`. Each bound is i32, and is either
  /// a per-row value or a scalar.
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

/// Exchanges columns between neighbouring lanes, so that `store_tile` can write 16 bytes at once. It applies
/// to the accumulator of a Hopper `Mma` that was cast to 16 bits. On AMD it only reorders each thread's
/// slots, as a product with `transposed_w` needs. Other tiles come back unchanged.
RegisterTile with_long_runs(const RegisterTile& tile, SourceLocation where = here());
/// The same for 16-bit results of AMD's 16×16 MFMAs, or a part of them, where a wave has pairs of blocks side
/// by side. Lanes that are 16 apart exchange runs of four columns, which takes gfx950 two instructions a
/// store.
RegisterTile with_paired_runs(const RegisterTile& tile, SourceLocation where = here());

/// Writes a register tile to a shared tile of its shape and type. A barrier must precede the reads.
void store_shared(const Builder& b, const SharedTile& to, const RegisterTile& tile,
                  SourceLocation where = here());

/// The reverse: a tile with the layout of `like`, and the shared tile's type.
RegisterTile load_shared(const Builder& b, const SharedTile& from, const RegisterTile& like,
                         SourceLocation where = here());

/// Returns the same f32 values, and forces them to be computed at this point. Otherwise the compiler may sink
/// the arithmetic to its first use, which can be after the wait that it was meant to overlap.
Value compute_here(const Builder& b, const Operand& values);

/// Copies a shared tile to another of the same shape and orientation, and casts each element. Barriers must
/// separate it from the writes to `from` and from the reads of `to`.
void convert_tile(const Builder& b, const SharedTile& from, const SharedTile& to, Team team = {},
                  SourceLocation where = here());
/// Sets a shared tile's rows to zero, from `first_row` on.
void clear_rows(const Builder& b, const SharedTile& tile, const Operand& first_row, Team team = {});

}  // namespace wavesmith
