#include "wavesmith/tile/layout.hpp"

#include <algorithm>
#include <map>

#include "tile/helpers.hpp"

namespace wavesmith {

using detail::Unchecked;

namespace {

constexpr int max_atom_bits = 16;
constexpr std::int64_t max_extent = 1 << 24;

bool is_padded(const Layout& layout) {
  return layout.threads() * layout.slots() != layout.shape().rows * layout.shape().columns &&
         !layout.digits();
}

}  // namespace

Layout::Layout(const std::vector<Cell<int>>& thread_bits, const std::vector<Cell<int>>& slot_bits,
               SourceLocation where) {
  const std::size_t bit_count = thread_bits.size() + slot_bits.size();
  if (bit_count > max_atom_bits)
    fail(where, "an atom has {} bits at most, not {}.\n  Repeat a smaller one.", max_atom_bits, bit_count);
  Pair reached = {0, 0};
  for (int side = 0; side < 2; ++side) {
    for (const Cell<int>& cell : side == 0 ? thread_bits : slot_bits) {
      atom_[0][side].push_back({cell.row, cell.column});
      reached = {reached[0] | cell.row, reached[1] | cell.column};
    }
    places_[side] = 1 << atom_[0][side].size();
  }

  // The inverse is linear too, so it is enough to find the place of each single bit of a cell.
  std::map<Pair, Pair> places;
  for (int thread = 0; thread < threads(); ++thread) {
    for (int slot = 0; slot < slots(); ++slot) places[map<int>(0, {thread, slot})] = {thread, slot};
  }
  const std::int64_t area = (reached[0] + 1LL) * (reached[1] + 1LL);
  if (std::min(reached[0], reached[1]) < 0 || area != 1LL << bit_count || std::ssize(places) != area) {
    fail(where, "these {} bits do not reach each cell of a rectangle exactly once.", bit_count);
  }
  cells_ = {reached[0] + 1, reached[1] + 1};
  for (int row = 1; row < cells_[0]; row *= 2) atom_[1][0].push_back(places.at({row, 0}));
  for (int column = 1; column < cells_[1]; column *= 2) atom_[1][1].push_back(places.at({0, column}));
}

Layout Layout::repeat(int coordinate, int count, Axis axis) const {
  const int along = static_cast<int>(axis);
  if (count < 1 || std::int64_t{count} * threads() * slots() > max_extent) {
    fail("a layout cannot be repeated {} times; it holds 1 to {} elements.", count, max_extent);
  }
  Layout result = *this;
  if (count > 1)
    result.repeats_.push_back({count, {coordinate, along}, {places_[coordinate], cells_[along]}});
  result.places_[coordinate] *= count;
  result.cells_[along] *= count;
  return result;
}

Layout Layout::replicate_threads(int count) const {
  Layout result = repeat(0, count, Axis::column);
  if (count > 1) result.repeats_.back().weight[1] = 0;
  result.cells_ = cells_;
  return result;
}

Layout Layout::of_digits(const std::vector<LayoutDigit>& digits, SourceLocation where) {
  Layout result;
  for (const LayoutDigit& digit : digits) {
    if (digit.count < 1 || std::int64_t{digit.count} * result.threads() * result.slots() > max_extent)
      fail(where, "a digit cannot count to {}; a layout holds 1 to {} elements.", digit.count, max_extent);
    if (digit.count == 1) continue;
    if (digit.weight < 0 || (digit.weight == 0 && !digit.is_thread))
      fail(where, "a digit cannot have a weight of {}.\n  It is positive, or for a thread's digit 0.",
           digit.weight);
    const int side = digit.is_thread ? 0 : 1;
    const int along = static_cast<int>(digit.weight == 0 ? Axis::column : digit.axis);
    result.repeats_.push_back({digit.count, {side, along}, {result.places_[side], digit.weight}});
    result.places_[side] *= digit.count;
  }
  std::vector<Repeat> by_weight = result.repeats_;
  std::ranges::sort(by_weight, {}, [](const Repeat& digit) { return digit.weight[1]; });
  for (const Repeat& digit : by_weight) {
    int& reached = result.cells_[digit.coordinate[1]];
    if (digit.weight[1] == 0) continue;
    if (digit.weight[1] != reached) {
      fail(where, "these digits do not reach each cell once: after {} {}s comes a weight of {}.", reached,
           digit.coordinate[1] == 0 ? "row" : "column", digit.weight[1]);
    }
    reached *= digit.count;
  }
  return result;
}

std::optional<std::vector<LayoutDigit>> Layout::digits() const {
  std::vector<LayoutDigit> digits;
  for (int side = 0; side < 2; ++side) {
    for (const auto [row, column] : atom_[0][side]) {
      if ((row != 0 && column != 0) || !is_power_of_two(row | column)) return std::nullopt;
      digits.push_back({side == 0, 2, row != 0 ? Axis::row : Axis::column, row | column});
    }
    int reached = 1 << atom_[0][side].size();
    for (const Repeat& digit : repeats_) {
      if (digit.coordinate[0] != side) continue;
      if (digit.weight[0] != reached) return std::nullopt;
      reached *= digit.count;
      const Axis axis = digit.weight[1] == 0 ? Axis::column : static_cast<Axis>(digit.coordinate[1]);
      for (int rest = digit.count, prime = 2; rest > 1; ++prime) {
        for (; rest % prime == 0; rest /= prime)
          digits.push_back({side == 0, prime, axis, digit.weight[1] * (digit.count / rest)});
      }
    }
    if (reached != places_[side]) return std::nullopt;
  }
  return digits;
}

std::string Layout::to_string() const {
  return fmt::format("{}×{} in {} threads of {} slots", cells_[0], cells_[1], threads(), slots());
}

Layout Layout::padded_to(int slots) const {
  if (slots < places_[1] || slots > max_extent / threads())
    fail("a layout of {} slots cannot be padded to {}.", places_[1], slots);
  Layout result = *this;
  result.places_[1] = slots;
  return result;
}

Layout Layout::transposed() const {
  Layout result = *this;
  for (std::vector<Pair>& bits : result.atom_[0]) {
    for (Pair& cell : bits) std::swap(cell[0], cell[1]);
  }
  std::swap(result.atom_[1][0], result.atom_[1][1]);
  for (Repeat& digit : result.repeats_) digit.coordinate[1] ^= 1;
  std::swap(result.cells_[0], result.cells_[1]);
  return result;
}

Shape Layout::period() const {
  Pair period = cells_;
  for (const Repeat& digit : repeats_) {
    if (digit.weight[1] * digit.count == cells_[digit.coordinate[1]])
      period[digit.coordinate[1]] = digit.weight[1];
  }
  return {period[0], period[1]};
}

int Layout::run() const {
  const auto holds = [&](int run) {
    if (slots() % run != 0 || cells_[1] % run != 0) return false;
    for (int slot = 1; slot < run; ++slot) {
      if (map<int>(0, {0, slot}) != Pair{0, slot}) return false;
    }
    // Nothing else may shift a group off its alignment, or reorder it.
    for (int side = 0; side < 2; ++side) {
      for (std::size_t bit = 0; bit < atom_[0][side].size(); ++bit) {
        if ((side == 0 || (1 << bit) >= run) && atom_[0][side][bit][1] % run != 0) return false;
      }
    }
    return std::ranges::all_of(repeats_, [&](const Repeat& digit) {
      const bool within_group = digit.coordinate == Pair{1, 1} && digit.weight[0] < run;
      if (within_group)
        return digit.weight[0] * digit.count % run == 0 || run % (digit.weight[0] * digit.count) == 0;
      return (digit.coordinate[0] == 0 || digit.weight[0] % run == 0) &&
             (digit.coordinate[1] == 0 || digit.weight[1] % run == 0);
    });
  };
  int run = 1;
  while (run < 16 && holds(2 * run)) run *= 2;
  return run;
}

bool Layout::is_separable() const {
  std::array<Pair, 2> reached{};
  for (int side = 0; side < 2; ++side) {
    for (const Pair& cell : atom_[0][side])
      reached[side] = {reached[side][0] | cell[0], reached[side][1] | cell[1]};
  }
  return (reached[0][0] & reached[1][0]) == 0 && (reached[0][1] & reached[1][1]) == 0;
}

// `from` is 0 to go from a place to its cell, and 1 to go back.
template <typename T>
std::array<T, 2> Layout::map(int from, const std::array<T, 2>& input) const {
  const T zero = detail::number_like(input[0], 0);
  // The weights of a coordinate's digits from `least` up. A digit that replicates has none on the cell's
  // side.
  const auto weights_from = [&](int coordinate, int least) {
    std::vector<int> weights;
    for (const Repeat& digit : repeats_) {
      if (digit.coordinate[from] == coordinate && digit.weight[from] >= least)
        weights.push_back(digit.weight[from]);
    }
    std::ranges::sort(weights);
    return weights;
  };
  // A coordinate without the digits from the weight `size` on, for a caller that goes on to take it modulo
  // that. Outer digits vanish in that by themselves, unless padding has given them an odd weight.
  const auto without_digits = [&](int coordinate, int size) {
    std::vector<int> weights;
    for (const int weight : weights_from(coordinate, size)) {
      if (weight % size != 0) weights.push_back(size = weight);
    }
    T rest = input[coordinate];
    for (; !weights.empty(); weights.pop_back()) rest = detail::remainder(rest, weights.back());
    return rest;
  };
  std::array<T, 2> output = {zero, zero};
  for (int out = 0; out < 2; ++out) {
    for (int in = 0; in < 2; ++in) {
      // Bits that move by the same distance go together, in one mask and one shift.
      std::array<int, 64> masks{};
      const std::vector<Pair>& bits = atom_[from][in];
      for (int bit = 0; bit < std::ssize(bits); ++bit) {
        for (auto targets = static_cast<unsigned>(bits[bit][out]); targets != 0; targets &= targets - 1) {
          masks.at(32 + std::countr_zero(targets) - bit) |= 1 << bit;
        }
      }
      const T own = without_digits(in, 1 << bits.size());
      for (int distance = -max_atom_bits; distance < 32; ++distance) {
        const int mask = masks.at(32 + distance);
        if (mask != 0)
          output[out] = output[out] ^ (distance < 0 ? (own & mask) >> -distance : (own & mask) << distance);
      }
    }
  }
  const int to = 1 - from;
  for (const Repeat& digit : repeats_) {
    if (digit.weight[1] == 0) continue;
    // The digit is cut out by the weight of the next one, which padding may have made larger than its own
    // range.
    const std::vector<int> outer = weights_from(digit.coordinate[from], digit.weight[from] + 1);
    T rest = input[digit.coordinate[from]];
    if (!outer.empty()) rest = detail::remainder(without_digits(digit.coordinate[from], outer[0]), outer[0]);
    const T value = detail::quotient(rest, digit.weight[from]);
    output[digit.coordinate[to]] = output[digit.coordinate[to]] + value * digit.weight[to];
  }
  return output;
}

Cell<int> Layout::element_at(int thread, int slot) const {
  const Cell<int> cell = Unchecked::element_at(*this, thread, slot);
  if (thread < 0 || thread >= threads() || slot < 0 || slot >= slots() ||
      (is_padded(*this) && Unchecked::place_of(*this, cell.row, cell.column).slot != slot)) {
    fail("a layout of {} threads and {} slots has no element in slot {} of thread {}.", threads(), slots(),
         slot, thread);
  }
  return cell;
}

Cell<Value> Layout::element_at(const Value& thread, const Value& slot) const {
  const SourceScope scope(detail::builder_of(thread), detail::Recorder::line_of(thread));
  Cell<Value> cell = Unchecked::element_at(*this, thread, slot);
  Value exists = detail::is_below(thread, threads()) && detail::is_below(slot, slots());
  if (is_padded(*this)) exists = exists && Unchecked::place_of(*this, cell.row, cell.column).slot == slot;
  const std::string message = fmt::format(
      "a layout of {} threads and {} slots has no element in slot {{}} of thread {{}}.", threads(), slots());
  return {detail::checked(cell.row, exists, message, {slot, thread}),
          detail::checked(cell.column, exists, message, {slot, thread})};
}

Place<int> Layout::place_of(int row, int column) const {
  if (row < 0 || row >= cells_[0] || column < 0 || column >= cells_[1])
    fail("a layout of {}×{} has no cell ({}, {}).", cells_[0], cells_[1], row, column);
  return Unchecked::place_of(*this, row, column);
}

Place<Value> Layout::place_of(const Value& row, const Value& column) const {
  const SourceScope scope(detail::builder_of(row), detail::Recorder::line_of(row));
  const Place<Value> place = Unchecked::place_of(*this, row, column);
  const Value exists = detail::is_below(row, cells_[0]) && detail::is_below(column, cells_[1]);
  const std::string message =
      fmt::format("a layout of {}×{} has no cell ({{}}, {{}}).", cells_[0], cells_[1]);
  return {detail::checked(place.thread, exists, message, {row, column}),
          detail::checked(place.slot, exists, message, {row, column})};
}

Cell<int> Unchecked::element_at(const Layout& layout, int thread, int slot) {
  const auto [row, column] = layout.map<int>(0, {thread, slot});
  return {row, column};
}

Cell<Value> Unchecked::element_at(const Layout& layout, const Value& thread, const Value& slot) {
  const SourceScope scope(builder_of(thread), Recorder::line_of(thread));
  const auto [row, column] = layout.map<Value>(0, {thread, slot});
  return {row, column};
}

Place<int> Unchecked::place_of(const Layout& layout, int row, int column) {
  const auto [thread, slot] = layout.map<int>(1, {row, column});
  return {thread, slot};
}

Place<Value> Unchecked::place_of(const Layout& layout, const Value& row, const Value& column) {
  const auto [thread, slot] = layout.map<Value>(1, {row, column});
  return {thread, slot};
}

bool detail::same_places(const Layout& a, const Layout& b, bool rows_only) {
  if (a == b) return true;
  const auto agrees = [&](int thread, int slot) {
    const Cell<int> one = Unchecked::element_at(a, thread, slot);
    const Cell<int> other = Unchecked::element_at(b, thread, slot);
    return one.row == other.row && (rows_only || one.column == other.column);
  };
  bool holds = a.threads() == b.threads() && a.slots() == b.slots() && a.is_separable() && b.is_separable();
  for (int thread = 0; holds && thread < a.threads(); ++thread) holds = agrees(thread, 0);
  for (int slot = 0; holds && slot < a.slots(); ++slot) holds = agrees(0, slot);
  return holds;
}

}  // namespace wavesmith
