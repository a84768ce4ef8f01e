// Moves a tile's elements from one layout to another, by the cheapest way.
#pragma once

#include <functional>

#include "tile/distribution.hpp"

namespace wavesmith::detail {

struct PlacedTile {
  Distribution layout;
  Shape shape;
  Value slots;
  // Whether only the first of the threads that share an element has it.
  bool owners_only = false;
};

// From a cell of the result to the cell that it comes from, which may lie outside the source.
struct CellMap {
  template <typename Function>
  explicit CellMap(Function function) : on_host(function), on_device(function) {}
  CellMap() : CellMap([](const auto& cell) { return cell; }) {}

  std::function<Cell<int>(const Cell<int>&)> on_host;
  std::function<Cell<Value>(const Cell<Value>&)> on_device;
};

// The slots of a tile of `shape` in layout `to`. Those that have no source hold anything.
Value rearranged(const Builder& b, const PlacedTile& from, const Distribution& to, Shape shape,
                 const CellMap& source = {});
// The same tile, if that takes no instruction.
std::optional<Value> renamed(const Builder& b, const PlacedTile& from, const Distribution& to);
// For a layout that has the same cells in each thread, or that repeats them along an axis of size 1.
Value reordered(const Value& slots, const Distribution& from, const Distribution& to);

// Through shared memory, for layouts that have no digits.
Value converted(const Builder& b, const Value& slots, const Layout& from, const Layout& to, Shape shape);

}  // namespace wavesmith::detail
