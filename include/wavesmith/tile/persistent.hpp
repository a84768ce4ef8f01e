#pragma once

#include <functional>
#include <optional>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

/// Whether a work item goes to a whole block or to one thread.
enum class Taker { block, thread };

/// An atomic counter for dynamic scheduling. It hands out work items in the order in which they are
/// requested.
struct WorkCounter {
  Value counters;  ///< A global i64*. The one in use must be 0 at the first launch.
  Operand index = 0;
  int increment = 1;  ///< The items that one fetch takes.
  Taker taker = Taker::block;
  /// A shared i64*, through which the first thread of a block with several waves broadcasts what it fetched.
  /// By default one is allocated.
  Value slot = {};
  /// How many blocks fetch from this counter. By default, the whole grid does.
  std::optional<Operand> blocks = {};
};

/// Fetches `increment` items, and returns the first as i64. For `Taker::block`, all threads of the block must
/// call it, and they get the same result.
Value fetch_work(const Builder& b, const WorkCounter& counter, SourceLocation where = here());

/// Runs `body` once for each i64 item below `count`. The items are assigned round-robin to the blocks or
/// threads along x.
void persistent_loop(const Builder& b, const Operand& count, const std::function<void(Value item)>& body,
                     Taker taker = Taker::block);

/// The same, but the items are fetched from a counter, which balances uneven work. It leaves the counter at
/// 0.
void persistent_loop(const Builder& b, const Operand& count, const WorkCounter& counter,
                     const std::function<void(Value item)>& body);

// Tile rasterisation orders. Each is a permutation of [0, count) for any count. Indices may be i32 or i64.

/// Traverses bands of `band` rows column by column, so that concurrent tiles share operands in L2. Triton
/// calls this grouped ordering.
Cell<Value> banded_order(const Operand& index, const Operand& rows, const Operand& columns, int band);

/// AMD assigns blocks to its chiplets (XCDs) round-robin, and each has its own L2. This renumbers the blocks
/// so that each chiplet gets `run` consecutive indices at a time. An incomplete last round is left unchanged.
/// `chiplets` may be a parameter, such as a bundle's `device.chiplets`.
Value chiplet_order(const Operand& index, const Operand& count, const Operand& chiplets, int run);

}  // namespace wavesmith
