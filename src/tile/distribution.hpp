#pragma once

#include <span>
#include <vector>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/tile/layout.hpp"

namespace wavesmith::detail {

inline int& along(Shape& shape, Axis axis) { return axis == Axis::row ? shape.rows : shape.columns; }
inline int along(const Shape& shape, Axis axis) { return axis == Axis::row ? shape.rows : shape.columns; }
template <typename T>
T& along(Cell<T>& cell, Axis axis) {
  return axis == Axis::row ? cell.row : cell.column;
}
template <typename T>
const T& along(const Cell<T>& cell, Axis axis) {
  return axis == Axis::row ? cell.row : cell.column;
}
inline Axis other(Axis axis) { return axis == Axis::row ? Axis::column : Axis::row; }
inline Shape resized(Shape shape, Axis axis, int size) {
  along(shape, axis) = size;
  return shape;
}

// A layout as a list of digits with prime counts, which is the form in which tile values reason about it. An
// element's cell is its thread's plus its slot's.
class Distribution {
 public:
  struct Digit : LayoutDigit {
    int step = 1;  // Its weight in the index of the thread or the slot.

    [[nodiscard]] bool moves_along(Axis wanted) const { return weight > 0 && axis == wanted; }
    [[nodiscard]] int of(int index) const { return index / step % count; }
    bool operator==(const Digit&) const = default;
  };

  // Those of the thread and of the slot each come lowest first. Any counts will do.
  explicit Distribution(const std::vector<LayoutDigit>& digits);
  // Nothing for a layout with XORs or padding.
  static std::optional<Distribution> of(const Layout& layout);
  [[nodiscard]] Layout layout() const;

  // The thread's come first.
  [[nodiscard]] const std::vector<Digit>& digits() const { return digits_; }
  [[nodiscard]] std::vector<LayoutDigit> plain_digits() const { return {digits_.begin(), digits_.end()}; }
  // Those that move along an axis, by rising weight.
  [[nodiscard]] std::vector<Digit> digits_along(Axis axis) const;
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] int slots() const { return slots_; }
  [[nodiscard]] Shape shape() const { return shape_; }

  [[nodiscard]] Cell<int> thread_cell(int thread) const { return cell(true, thread); }
  [[nodiscard]] Cell<int> slot_cell(int slot) const { return cell(false, slot); }
  // The highest of any thread.
  [[nodiscard]] Cell<int> last_thread_cell() const { return thread_cell(threads_ - 1); }
  [[nodiscard]] int slot_of(Cell<int> cell) const;
  // The thread that holds a cell, and is `like` in the digits that replicate.
  [[nodiscard]] int thread_of(Cell<int> cell, int like) const;
  // How many adjacent slots hold adjacent cells, in every aligned group of that many. A power of two.
  [[nodiscard]] int run(Axis axis) const;
  // How many adjacent cells one access of `length` slots covers in a wave.
  [[nodiscard]] int wave_run(Axis axis, int length, int wave_size) const;

  // For a smaller shape: without the slots that lie past it, and replicated over the threads that do.
  [[nodiscard]] Distribution trimmed(Shape shape) const;
  // As a reduction along the axis leaves it.
  [[nodiscard]] Distribution collapsed(Axis axis) const { return trimmed(resized(shape_, axis, 1)); }
  [[nodiscard]] Distribution transposed() const;
  // Each element becomes `count` neighbours along the axis, in adjacent slots.
  [[nodiscard]] Distribution expanded(Axis axis, int count) const;
  // The reverse, if each such group lies in one thread.
  [[nodiscard]] std::optional<Distribution> contracted(Axis axis, int count) const;
  // `count` copies side by side, in further slots.
  [[nodiscard]] Distribution repeated(Axis axis, int count) const;
  // The same cells in each thread, with the slots running along this axis first.
  [[nodiscard]] Distribution with_slots_along(Axis axis) const;
  // The same places for the same row-major order, if digits can say that.
  [[nodiscard]] std::optional<Distribution> reshaped(Shape shape) const;

  // In a kernel, for the thread that runs it.
  [[nodiscard]] Cell<Value> thread_cell(const Builder& b) const;
  [[nodiscard]] Value thread_of(const Builder& b, const Cell<Value>& cell, const Value& like) const;
  [[nodiscard]] Value slot_of(const Builder& b, const Cell<Value>& cell) const;
  // Whether this thread is the first of those that hold the same elements.
  [[nodiscard]] Value is_owner(const Builder& b) const;
  // Whether the element in a slot lies before `extent`. It is a constant if all threads agree.
  [[nodiscard]] Value is_before(const Builder& b, int slot, Axis axis, int extent) const;
  [[nodiscard]] Value is_inside(const Builder& b, int slot, Shape shape) const;

  bool operator==(const Distribution&) const = default;

 private:
  [[nodiscard]] Cell<int> cell(bool is_thread, int index) const;

  std::vector<Digit> digits_;
  int threads_ = 1;
  int slots_ = 1;
  Shape shape_ = {1, 1};
};

// Σ digit × weight over some digits of this thread's index.
Value weighted_digits(const Builder& b, std::span<const Distribution::Digit> digits);
// The number that some digits of this thread's index spell, lowest first.
Value packed_digits(const Builder& b, std::vector<Distribution::Digit> digits);
int count_of(std::span<const Distribution::Digit> digits);
// Whether shuffles can reach the threads that differ in this digit.
bool is_lane_digit(const Builder& b, const Distribution::Digit& digit);

}  // namespace wavesmith::detail
