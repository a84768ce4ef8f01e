// Two views overlap if some indices give both the same byte. That is a linear equation in bounded integers,
// which a search solves in a few steps when the strides nest, as those of sliced arrays do.
#include "wavesmith/runtime/overlap.hpp"

#include <algorithm>
#include <numeric>

#include "runtime/backend.hpp"
#include "support/fail.hpp"

namespace wavesmith {
namespace {

using Wide = __int128;

struct Axis {
  Wide step;  // In bytes.
  Wide last;  // The largest index.

  bool operator==(const Axis&) const = default;
};

// Visits the axes that have more than one element, outermost first.
template <typename Visit>
void for_each_axis(const StridedMemory& memory, const Visit& visit) {
  for (std::size_t axis = 0; axis < std::min(memory.extents.size(), memory.strides.size()); ++axis) {
    if (memory.extents[axis] > 1)
      visit(Axis{Wide{memory.strides[axis]} * memory.element_bytes, memory.extents[axis] - 1});
  }
  if (memory.run_length > 1) visit(Axis{memory.element_bytes, memory.run_length - 1});
}

bool has_no_elements(const StridedMemory& memory) {
  return memory.run_length < 1 ||
         std::ranges::any_of(memory.extents, [](std::int64_t extent) { return extent < 1; });
}

// The first and the last byte of a view that has elements.
struct ByteRange {
  explicit ByteRange(const StridedMemory& memory)
      : first(memory.address), last(first + memory.element_bytes - 1) {
    for_each_axis(memory, [&](const Axis& axis) {
      Wide reach = 0;
      is_absurd |= __builtin_mul_overflow(axis.step, axis.last, &reach) || reach > limit || reach < -limit;
      if (!is_absurd) (reach < 0 ? first : last) += reach;
    });
    is_absurd |= last - first > limit;
  }

  static constexpr Wide limit = Wide{1} << 61;
  Wide first;
  Wide last;
  bool is_absurd = false;  // No memory is so large. For any other view, 64 bits are enough.
};

// Finds whether a total is a sum of steps, each taken from 0 to `last` times.
class StepSearch {
 public:
  void add(const Axis& axis) {
    if (axis.step == 0 || axis.last == 0) return;
    terms_.push_back({std::abs(static_cast<std::int64_t>(axis.step)), static_cast<std::int64_t>(axis.last)});
  }

  [[nodiscard]] bool may_reach(std::int64_t total) {
    merge_terms();
    return search(terms_.size(), total);
  }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t last;
    std::int64_t reach = 0;  // The largest sum of this term and all smaller ones.
  };

  // Sorts by step. A term joins a smaller one if together they make every multiple of the smaller step.
  void merge_terms() {
    std::ranges::sort(terms_, {}, &Term::step);
    std::size_t count = 0;
    for (const Term term : terms_) {
      const auto kept = std::span(terms_).first(count);
      const auto smaller = std::ranges::find_if(kept, [&](const Term& one) {
        return term.step <= one.step * (one.last + 1) && term.step % one.step == 0;
      });
      if (smaller == kept.end()) {
        terms_[count++] = term;
      } else {
        smaller->last += term.step / smaller->step * term.last;
      }
    }
    terms_.resize(count);
    std::int64_t reach = 0;
    for (Term& term : terms_) term.reach = reach += term.step * term.last;
  }

  [[nodiscard]] std::int64_t reach_of(std::size_t count) const {
    return count == 0 ? 0 : terms_[count - 1].reach;
  }

  // With the `count` smallest terms.
  bool search(std::size_t count, std::int64_t total) {
    if (total < 0 || total > reach_of(count)) return false;
    if (count == 0 || --steps_left_ < 0) return true;
    // The larger terms only make multiples of their common divisor, and the smaller must make the remainder.
    std::int64_t divisor = 0;
    for (std::size_t smaller = count; smaller-- > 0;) {
      divisor = std::gcd(divisor, terms_[smaller].step);
      if (total % divisor > reach_of(smaller)) return false;
    }
    const Term& largest = terms_[count - 1];
    for (std::int64_t times = std::min(largest.last, total / largest.step);
         times >= 0 && total - times * largest.step <= reach_of(count - 1); --times) {
      if (search(count - 1, total - times * largest.step)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  int steps_left_ = 1'000'000;
};

// Whether each stride steps over all that the axes with shorter strides span.
bool do_axes_nest(const StridedMemory& memory) {
  bool nest = true;
  for_each_axis(memory, [&](const Axis& axis) {
    const Wide step = axis.step < 0 ? -axis.step : axis.step;
    Wide span = memory.element_bytes - step * axis.last;  // The loop below counts this axis too.
    for_each_axis(memory, [&](const Axis& other) {
      if (const Wide other_step = other.step < 0 ? -other.step : other.step; other_step <= step)
        span += other_step * other.last;
    });
    nest &= step >= span;
  });
  return nest;
}

// With neighbouring axes joined where they are one longer axis.
std::vector<Axis> joined_axes(const StridedMemory& memory) {
  std::vector<Axis> axes;
  for_each_axis(memory, [&](const Axis& axis) {
    if (axes.empty() || axis.step == 0 || axes.back().step != axis.step * (axis.last + 1))
      return axes.push_back(axis);
    axes.back() = {axis.step, (axes.back().last + 1) * (axis.last + 1) - 1};
  });
  return axes;
}

}  // namespace

StridedMemory StridedMemory::of(const Tensor& tensor) {
  return {tensor.address() + detail::RuntimeAccess::alias_shift(tensor.buffer),
          byte_size(tensor.buffer.element()), tensor.extents, tensor.strides,
          tensor.buffer.is_null() ? 0 : 1};
}

StridedMemory StridedMemory::of(const Buffer& buffer) {
  return {.address = buffer.address() + detail::RuntimeAccess::alias_shift(buffer),
          .element_bytes = byte_size(buffer.element()),
          .run_length = buffer.size()};
}

bool may_overlap(const StridedMemory& one, const StridedMemory& other) {
  if (has_no_elements(one) || has_no_elements(other)) return false;
  const ByteRange first(one);
  const ByteRange second(other);
  if (first.is_absurd || second.is_absurd) return true;
  if (first.last < second.first || second.last < first.first) return false;
  // Steps up from the first byte of one must meet steps down from the last byte of the other.
  StepSearch search;
  for (const StridedMemory* memory : {&one, &other})
    for_each_axis(*memory, [&](const Axis& axis) { search.add(axis); });
  search.add({1, one.element_bytes + other.element_bytes - 2});
  return search.may_reach(static_cast<std::int64_t>(second.last - first.first));
}

bool may_overlap_itself(const StridedMemory& memory) {
  if (has_no_elements(memory)) return false;
  if (ByteRange(memory).is_absurd) return true;
  if (do_axes_nest(memory)) return false;
  // Two indices first differ along some axis, by 1 to its `last`, and then along the others by up to ±`last`.
  std::vector<Axis> axes;
  for_each_axis(memory,
                [&](Axis axis) { axes.push_back({axis.step < 0 ? -axis.step : axis.step, axis.last}); });
  for (auto first = axes.begin(); first != axes.end(); ++first) {
    StepSearch search;
    search.add({first->step, first->last - 1});
    Wide total = -first->step;
    for (auto later = first + 1; later != axes.end(); ++later) {
      search.add({later->step, 2 * later->last});
      total += later->step * later->last;
    }
    if (search.may_reach(static_cast<std::int64_t>(total))) return true;
  }
  return false;
}

bool is_same_view(const StridedMemory& one, const StridedMemory& other) {
  if (has_no_elements(one) || has_no_elements(other)) return has_no_elements(one) && has_no_elements(other);
  if (one.address != other.address || one.element_bytes != other.element_bytes) return false;
  if (one.run_length == other.run_length && std::ranges::equal(one.extents, other.extents) &&
      std::ranges::equal(one.strides, other.strides))
    return true;
  return !ByteRange(one).is_absurd && !ByteRange(other).is_absurd && joined_axes(one) == joined_axes(other);
}

void check_output(std::string_view name, const StridedMemory& output) {
  if (!may_overlap_itself(output)) return;
  fail(
      "the elements of {} overlap: it has extents ({}) and strides ({}).\n  Give each element its own "
      "memory.",
      name, joined(output.extents), joined(output.strides));
}

void check_output(std::string_view name, const StridedMemory& output, std::string_view other_name,
                  const StridedMemory& other, InPlace in_place) {
  const bool may_be_in_place = in_place == InPlace::allowed;
  if ((may_be_in_place && is_same_view(output, other)) || !may_overlap(output, other)) return;
  fail(
      "{0} overlaps {1}: some of their elements are the same memory, and {0} is written.\n  Give {0} memory "
      "of its own{2}.",
      name, other_name, may_be_in_place ? fmt::format(", or the very same view as {}", other_name) : "");
}

}  // namespace wavesmith
