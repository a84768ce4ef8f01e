// Rules about values that a helper is given. A constant that breaks one is refused. Any other value stops the
// simulator, as `Builder::expect` does, and compiled code leaves the check out.
#pragma once

#include <string_view>

#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {

// `value`, if `holds`. Each `{}` of the message stands for one of the integers. Unlike `expect` this is no
// statement, so it cannot change the order of the compiled code. A shared pointer that breaks the rule is
// reported only where it is used, since a mask may leave it unused.
Value checked(const Value& value, const Value& holds, std::string_view message,
              const std::vector<Value>& integers);

// Whether an integer of any type lies in [0, count).
Value is_below(const Value& index, const Operand& count);
// Whether an i64 fits an i32.
Value fits_i32(const Value& wide);

// A count or an index of any integer type, as `type`, which must hold it.
Value integer(const Builder& b, const Operand& number, Scalar type);

// `Team::thread`, for code that only the team may run.
Value member_of(const Builder& b, const Team& team);

// For the helpers' own cells and places, which are in range by construction or are masked.
struct Unchecked {
  static Cell<int> element_at(const Layout& layout, int thread, int slot);
  static Cell<Value> element_at(const Layout& layout, const Value& thread, const Value& slot);
  static Place<int> place_of(const Layout& layout, int row, int column);
  static Place<Value> place_of(const Layout& layout, const Value& row, const Value& column);
  static Value at(const SharedTile& tile, const Value& row, const Value& column, Cell<int> shift = {});
  // A tile in memory that is allocated already. The format must be `resolved`.
  static SharedTile placed(const SharedFormat& format, const Value& allocation);
  static SharedTile as_pipelined(SharedTile tile) {
    tile.is_pipelined_ = true;
    return tile;
  }
  static bool is_pipelined(const SharedTile& tile) { return tile.is_pipelined_; }
  static SharedTile stage(const SharedTile& tile, const Value& index);
};

}  // namespace wavesmith::detail
