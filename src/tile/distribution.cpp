#include "tile/distribution.hpp"

#include <algorithm>
#include <utility>

#include "tile/helpers.hpp"

namespace wavesmith::detail {

Distribution::Distribution(const std::vector<LayoutDigit>& digits) {
  for (const bool is_thread : {true, false}) {
    int& places = is_thread ? threads_ : slots_;
    for (LayoutDigit digit : digits) {
      if (digit.is_thread != is_thread) continue;
      if (digit.weight == 0) digit.axis = Axis::column;
      if (digit.weight > 0) along(shape_, digit.axis) *= digit.count;
      for (int rest = digit.count, prime = 2; rest > 1; ++prime) {
        for (; rest % prime == 0; rest /= prime) {
          digits_.push_back({{is_thread, prime, digit.axis, digit.weight}, places});
          digit.weight *= prime;
          places *= prime;
        }
      }
    }
  }
}

std::optional<Distribution> Distribution::of(const Layout& layout) {
  const std::optional<std::vector<LayoutDigit>> digits = layout.digits();
  return digits ? std::optional(Distribution(*digits)) : std::nullopt;
}

Layout Distribution::layout() const { return Layout::of_digits(plain_digits()); }

std::vector<Distribution::Digit> Distribution::digits_along(Axis axis) const {
  std::vector<Digit> found;
  std::ranges::copy_if(digits_, std::back_inserter(found),
                       [&](const Digit& digit) { return digit.moves_along(axis); });
  std::ranges::sort(found, {}, &Digit::weight);
  return found;
}

Cell<int> Distribution::cell(bool is_thread, int index) const {
  Cell<int> sum;
  for (const Digit& digit : digits_) {
    if (digit.is_thread == is_thread) along(sum, digit.axis) += digit.of(index) * digit.weight;
  }
  return sum;
}

int Distribution::slot_of(Cell<int> cell) const {
  int slot = 0;
  for (const Digit& digit : digits_) {
    if (!digit.is_thread) slot += along(cell, digit.axis) / digit.weight % digit.count * digit.step;
  }
  return slot;
}

int Distribution::thread_of(Cell<int> cell, int like) const {
  int thread = 0;
  for (const Digit& digit : digits_) {
    if (!digit.is_thread) break;
    thread += digit.step *
              (digit.weight == 0 ? digit.of(like) : along(cell, digit.axis) / digit.weight % digit.count);
  }
  return thread;
}

int Distribution::run(Axis axis) const {
  int length = 1;
  for (const Digit& digit : digits_along(axis)) {
    if (digit.is_thread || digit.count != 2 || digit.step != length) break;
    length *= 2;
  }
  return length;
}

int Distribution::wave_run(Axis axis, int length, int wave_size) const {
  int covered = 1;
  for (const Digit& digit : digits_along(axis)) {
    if (digit.is_thread ? digit.step >= wave_size : digit.weight >= length) break;
    covered *= digit.count;
  }
  return covered;
}

Distribution Distribution::trimmed(Shape shape) const {
  std::vector<LayoutDigit> kept = plain_digits();
  for (LayoutDigit& digit : kept) {
    const int extent = along(shape, digit.axis);
    if (!digit.is_thread) {
      digit.count = std::min(digit.count, static_cast<int>(ceil_div(extent, digit.weight)));
    } else if (digit.weight >= extent) {
      digit.weight = 0;
    }
  }
  return Distribution(kept);
}

Distribution Distribution::transposed() const {
  std::vector<LayoutDigit> swapped = plain_digits();
  for (LayoutDigit& digit : swapped) digit.axis = other(digit.axis);
  return Distribution(swapped);
}

Distribution Distribution::expanded(Axis axis, int count) const {
  std::vector<LayoutDigit> digits = {{false, count, axis, 1}};
  for (LayoutDigit digit : plain_digits()) {
    if (digit.axis == axis) digit.weight *= count;
    digits.push_back(digit);
  }
  return Distribution(digits);
}

std::optional<Distribution> Distribution::contracted(Axis axis, int count) const {
  std::vector<LayoutDigit> kept;
  int dropped = 1;
  for (Digit digit : digits_) {
    if (digit.moves_along(axis) && digit.weight < count) {
      if (digit.is_thread) return std::nullopt;
      dropped *= digit.count;
      continue;
    }
    if (digit.axis == axis) digit.weight /= count;
    kept.push_back(static_cast<const LayoutDigit&>(digit));
  }
  return dropped == count ? std::optional(Distribution(kept)) : std::nullopt;
}

Distribution Distribution::repeated(Axis axis, int count) const {
  std::vector<LayoutDigit> digits = plain_digits();
  digits.push_back({false, count, axis, along(shape_, axis)});
  return Distribution(digits);
}

Distribution Distribution::with_slots_along(Axis axis) const {
  std::vector<LayoutDigit> digits = plain_digits();
  const auto slots = std::ranges::find(digits, false, &LayoutDigit::is_thread);
  std::ranges::sort(slots, digits.end(), {},
                    [&](const LayoutDigit& digit) { return std::pair(digit.axis != axis, digit.weight); });
  return Distribution(digits);
}

std::optional<Distribution> Distribution::reshaped(Shape shape) const {
  if (shape.rows * shape.columns != shape_.rows * shape_.columns) return std::nullopt;
  std::vector<LayoutDigit> digits = plain_digits();
  for (LayoutDigit& digit : digits) {
    const int distance = digit.weight * (digit.axis == Axis::row ? shape_.columns : 1);
    if (distance == 0) continue;
    const bool is_row = distance % shape.columns == 0;
    if (!is_row && shape.columns % (distance * digit.count) != 0) return std::nullopt;
    digit.axis = is_row ? Axis::row : Axis::column;
    digit.weight = is_row ? distance / shape.columns : distance;
  }
  return Distribution(digits);
}

Value weighted_digits(const Builder& b, std::span<const Distribution::Digit> digits) {
  Value sum = b.constant(i32, 0);
  for (std::size_t first = 0, end = 0; first < digits.size(); first = end) {
    // Digits that follow on from each other on both sides are cut out together.
    const Distribution::Digit& low = digits[first];
    int count = 1;
    for (; end < digits.size() && digits[end].step == low.step * count &&
           digits[end].weight == low.weight * count;
         ++end)
      count *= digits[end].count;
    const Value rest = quotient(b.thread_id(), low.step);
    sum = sum + (low.step * count == b.options().threads ? rest : remainder(rest, count)) * low.weight;
  }
  return sum;
}

Value packed_digits(const Builder& b, std::vector<Distribution::Digit> digits) {
  int weight = 1;
  for (Distribution::Digit& digit : digits) {
    digit.weight = weight;
    weight *= digit.count;
  }
  return weighted_digits(b, digits);
}

int count_of(std::span<const Distribution::Digit> digits) {
  int count = 1;
  for (const Distribution::Digit& digit : digits) count *= digit.count;
  return count;
}

bool is_lane_digit(const Builder& b, const Distribution::Digit& digit) {
  const int wave_size = b.target().wave_size;
  return digit.is_thread && digit.count == 2 && is_power_of_two(digit.step) && digit.step < wave_size &&
         b.options().threads % wave_size == 0;
}

Cell<Value> Distribution::thread_cell(const Builder& b) const {
  const auto coordinate = [&](Axis axis) {
    std::vector<Digit> moving = digits_along(axis);
    std::erase_if(moving, [](const Digit& digit) { return !digit.is_thread; });
    return weighted_digits(b, moving);
  };
  return {coordinate(Axis::row), coordinate(Axis::column)};
}

Value Distribution::thread_of(const Builder& b, const Cell<Value>& cell, const Value& like) const {
  Value thread = b.constant(i32, 0);
  for (const Digit& digit : digits_) {
    if (!digit.is_thread) break;
    const Value rest =
        digit.weight == 0 ? quotient(like, digit.step) : quotient(along(cell, digit.axis), digit.weight);
    thread = thread + remainder(rest, digit.count) * digit.step;
  }
  return thread;
}

Value Distribution::slot_of(const Builder& b, const Cell<Value>& cell) const {
  Value slot = b.constant(i32, 0);
  for (const Digit& digit : digits_) {
    if (!digit.is_thread)
      slot = slot + remainder(quotient(along(cell, digit.axis), digit.weight), digit.count) * digit.step;
  }
  return slot;
}

Value Distribution::is_owner(const Builder& b) const {
  std::vector<Digit> copies;
  for (Digit digit : digits_) {
    if (std::exchange(digit.weight, digit.step) == 0) copies.push_back(digit);
  }
  return weighted_digits(b, copies) == 0;
}

Value Distribution::is_before(const Builder& b, int slot, Axis axis, int extent) const {
  const int room = extent - along(slot_cell(slot), axis);
  if (room <= 0 || room > along(last_thread_cell(), axis)) return b.constant(i1, room > 0);
  return along(thread_cell(b), axis) < room;
}

Value Distribution::is_inside(const Builder& b, int slot, Shape shape) const {
  return is_before(b, slot, Axis::row, shape.rows) && is_before(b, slot, Axis::column, shape.columns);
}

}  // namespace wavesmith::detail
