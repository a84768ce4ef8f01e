#pragma once

#include <functional>
#include <optional>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

/// Who takes an item of work.
enum class Taker { block, thread };

/// A counter that hands out work in the order in which it is asked for.
struct WorkCounter {
  Value counters;  ///< A global i64*. The one in use must be 0 at the first launch.
  Operand index = 0;
  int increment = 1;  ///< The items that one fetch takes.
  Taker taker = Taker::block;
  /// A shared i64*, through which a block of several waves learns what its first thread drew. Unset, one is
  /// allocated.
  Value slot = {};
  /// How many blocks draw from this counter. Unset, all of the grid.
  std::optional<Operand> blocks = {};
};

/// One fetch: the first of `increment` items, as i64. For a block, all its threads must call it, and get the
/// same.
Value fetch_work(const Builder& b, const WorkCounter& counter, SourceLocation where = here());

/// Runs `body` once for each i64 item below `count`, dealt out in turn among the blocks or threads along x.
void persistent_loop(const Builder& b, const Operand& count, const std::function<void(Value item)>& body,
                     Taker taker = Taker::block);

/// The same, with the items drawn from a counter, which suits uneven work. It leaves the counter at 0.
void persistent_loop(const Builder& b, const Operand& count, const WorkCounter& counter,
                     const std::function<void(Value item)>& body);

// Orders of tiles. Each is a permutation of [0, count) for any size. Indices may be of either signed type.

/// Goes down bands of `band` rows, a column at a time, so that the tiles in flight share operands in L2.
Cell<Value> banded_order(const Operand& index, const Operand& rows, const Operand& columns, int band);

/// AMD deals blocks to its chiplets in turn, and each has its own L2. This renumbers them so that a chiplet
/// gets `run` consecutive indices at a time. A last round that is not complete stays as it is.
Value chiplet_order(const Operand& index, const Operand& count, int chiplets, int run);

}  // namespace wavesmith
