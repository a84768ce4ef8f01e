#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "wavesmith/builder/value.hpp"

namespace wavesmith::detail {
struct Unchecked;
}

namespace WAVESMITH_API wavesmith {

struct Shape {
  int rows = 0;
  int columns = 0;

  bool operator==(const Shape&) const = default;
};

/// The coordinates of an element in a tile. T is `int` on the host, and an i32 `Value` in a kernel.
template <typename T>
struct Cell {
  T row{};
  T column{};
};

/// Where an element is stored: a thread, and an index (slot) among that thread's values. In shared memory the
/// thread is 0, and the slot is the offset.
template <typename T>
struct Place {
  T thread{};
  T slot{};
};

enum class Axis { row, column };

/// One digit of the thread's or the slot's index, which runs from 0 to `count` - 1.
struct LayoutDigit {
  bool is_thread = false;
  int count = 1;
  Axis axis = Axis::column;
  /// How far each step moves along the axis. With 0, the threads that differ in it hold the same elements.
  int weight = 0;

  bool operator==(const LayoutDigit&) const = default;
};

/// A map between a tile's elements and the places that hold them. It starts from an XOR-linear atom: each bit
/// of the thread and of the slot stands for a cell, and the cells of the set bits are XORed. The atom is then
/// repeated any number of times along either axis, so a tile's size need not be a power of two. docs/tiles.md
/// has a worked example.
class Layout {
 public:
  /// A single element.
  Layout() = default;
  /// The bits are listed lowest first, and their combinations must cover each cell of a rectangle exactly
  /// once.
  Layout(const std::vector<Cell<int>>& thread_bits, const std::vector<Cell<int>>& slot_bits,
         SourceLocation where = here());

  /// The digits of the thread and of the slot each come lowest first. Those that move along an axis must
  /// reach each of its cells once.
  static Layout of_digits(const std::vector<LayoutDigit>& digits, SourceLocation where = here());

  /// `count` copies side by side along `axis`, held by further slots, or by further threads.
  [[nodiscard]] Layout repeat_slots(int count, Axis axis) const { return repeat(1, count, axis); }
  [[nodiscard]] Layout repeat_threads(int count, Axis axis) const { return repeat(0, count, axis); }
  /// `count` times the threads, which hold the same elements again. `place_of` gives the first of them.
  [[nodiscard]] Layout replicate_threads(int count) const;
  /// With unused slots at the end, so that later repeats lie `slots` apart.
  [[nodiscard]] Layout padded_to(int slots) const;
  [[nodiscard]] Layout transposed() const;

  [[nodiscard]] Shape shape() const { return {cells_[0], cells_[1]}; }
  [[nodiscard]] int threads() const { return places_[0]; }
  [[nodiscard]] int slots() const { return places_[1]; }
  /// Moving by a multiple of this moves every element's place by the same amount.
  [[nodiscard]] Shape period() const;
  /// The vector width: the largest power of two such that each aligned group of that many columns is in
  /// consecutive slots.
  [[nodiscard]] int run() const;
  /// Whether an element's cell is always the sum of its thread's and its slot's.
  [[nodiscard]] bool is_separable() const;
  /// Its digits, each with a prime count, those of the thread first. A layout with XORs or padding has none.
  [[nodiscard]] std::optional<std::vector<LayoutDigit>> digits() const;
  /// "16×64 in 128 threads of 8 slots"
  [[nodiscard]] std::string to_string() const;

  // A place or a cell that is out of range is refused if it is constant, and otherwise stops the simulator.
  [[nodiscard]] Cell<int> element_at(int thread, int slot) const;
  [[nodiscard]] Cell<Value> element_at(const Value& thread, const Value& slot) const;
  [[nodiscard]] Place<int> place_of(int row, int column) const;
  [[nodiscard]] Place<Value> place_of(const Value& row, const Value& column) const;

  /// Whether both were made in the same way.
  bool operator==(const Layout&) const = default;

 private:
  friend struct detail::Unchecked;
  using Pair = std::array<int, 2>;
  using Bits = std::array<std::vector<Pair>, 2>;
  // One digit, shared by a coordinate of the place and one of the cell. Index 0 is the place's side.
  struct Repeat {
    int count;
    Pair coordinate;
    Pair weight;

    bool operator==(const Repeat&) const = default;
  };

  [[nodiscard]] Layout repeat(int coordinate, int count, Axis axis) const;
  template <typename T>
  std::array<T, 2> map(int from, const std::array<T, 2>& input) const;

  std::array<Bits, 2> atom_;  // From place to cell, and back.
  std::vector<Repeat> repeats_;
  Pair places_ = {1, 1};
  Pair cells_ = {1, 1};
};

}  // namespace wavesmith
