#pragma once

#include "builder/recorder.hpp"
#include "support/bits.hpp"
#include "tile/checks.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {

inline constexpr int warpgroup_threads = 128;

template <typename... Args>
void require(const SourceScope& scope, bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) scope.fail(fmt::vformat(format, fmt::make_format_args(args...)));
}

// Calls the author's own code from inside a helper, so that it keeps its own lines.
template <typename Signature, typename... Args>
auto call_back(const Builder& b, const std::function<Signature>& function, Args&&... args) {
  if (!function) Call(b, here()).fail("a function is needed here, and this one is empty.");
  const SourceScope scope(b, std::nullopt);
  return function(std::forward<Args>(args)...);
}

inline Builder builder_of(const Operand& value) { return Call{value}.builder(); }

// Of numbers that are not negative. Unsigned division is cheaper, and by a power of two it is a shift.
inline int quotient(int x, int divisor) { return x / divisor; }
inline int remainder(int x, int divisor) { return x % divisor; }
inline Value quotient(const Value& x, int divisor) { return cast(cast(x, u32) / divisor, i32); }
inline Value remainder(const Value& x, int divisor) { return cast(cast(x, u32) % divisor, i32); }

// The named barrier of this thread's copy of a team.
inline Value barrier_of(const Builder& b, const Team& team) {
  if (team.copies == 1) return b.constant(i32, team.barrier);
  return quotient(b.thread_id() - team.first_thread, team.size(b)) + team.barrier;
}

// Waits for every thread of the cluster to have started, and orders only the `mbarrier_init`s that have been
// fenced. `cluster_barrier` would also fence all memory, which takes a trip to L2.
inline void cluster_start_barrier(const Builder& b) {
  Call(b, here()).effect(ir::Opcode::cluster_start_barrier);
}

// A number, in the same form as `model`: for formulas that run both on the host and in a kernel.
inline int number_like(int /*model*/, int number) { return number; }
inline Value number_like(const Value& model, int number) { return builder_of(model).constant(i32, number); }

inline Shape flipped(Shape shape, bool flip = true) {
  return flip ? Shape{shape.columns, shape.rows} : shape;
}

template <typename T>
Cell<T> flipped(const Cell<T>& cell, bool flip = true) {
  return flip ? Cell<T>{cell.column, cell.row} : cell;
}

// The tile as it is stored: its rows are contiguous.
inline SharedTile as_stored(const SharedTile& tile) {
  return tile.format().transposed ? tile.transposed() : tile;
}

// Whether each place holds the same cell in both layouts, or with `rows_only`, a cell of the same row.
bool same_places(const Layout& a, const Layout& b, bool rows_only = false);

// The same format with its swizzle made explicit, once it is found to be possible.
SharedFormat resolved(SharedFormat format, SourceLocation where);
bool same_format(const SharedFormat& a, const SharedFormat& b);
std::string describe(const SharedFormat& format);

// The line that errors name at this point, for checks that take a SourceLocation.
inline SourceLocation blamed(const Builder& b, SourceLocation where) { return Call(b, where).where(); }

}  // namespace wavesmith::detail
