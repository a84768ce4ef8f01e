#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {

using testing::AllOf;
using testing::HasSubstr;

// The standard distributions differ between libraries, and a seed must name the same case everywhere.
class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }
  std::vector<double> integers(std::int64_t count, int low, int high) {
    std::vector<double> values(count);
    for (double& value : values) value = between(low, high);
    return values;
  }

 private:
  std::mt19937 engine_;
};

class TileTest : public OnDevice {
 protected:
  // How many cases a sweep takes. A GPU gets few, because it has to compile each.
  [[nodiscard]] int sweep(int simulated, int on_gpu) const {
    return (device().is_simulated() ? simulated : on_gpu) * (is_long_run() ? 10 : 1);
  }

  // The device, which if it is simulated has another schedule for each `variant`. Even ones are checked, and
  // odd ones land their copies early.
  [[nodiscard]] Device scheduled(int variant) const {
    if (!device().is_simulated()) return device();
    return Device::open(device().name(), {.sim = {.check = variant % 2 == 0,
                                                  .seed = static_cast<std::uint64_t>(variant),
                                                  .resident = variant % 3,
                                                  .copies_land_early = variant % 2 == 1}});
  }

  // The simulator compiles nothing, so this is what shows that LLVM takes the kernel.
  void expect_compiles(const Kernel& kernel) const {
    if (device().is_simulated()) {
      EXPECT_THAT(compile(kernel).assembly, HasSubstr(kernel.name()));
    }
  }
};

// Like EXPECT_EQ, but it names the first difference, wherever that is.
template <typename T>
testing::AssertionResult same_elements(const std::vector<T>& actual, const std::vector<T>& expected) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  const auto [wrong, right] = std::ranges::mismatch(actual, expected);
  if (wrong == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << wrong - actual.begin() << " is " << *wrong << ", not "
                                     << *right;
}

inline std::pair<int, int> pair_of(Cell<int> cell) { return {cell.row, cell.column}; }

// Rows that allow every kind of copy.
inline TensorFormat aligned_rows(Scalar element, int contiguous_axis = 1) {
  return {.element = element,
          .contiguous_axis = contiguous_axis,
          .alignment = 16,
          .extent_multiple = 16 / byte_size(element),
          .max_pitch = 1 << 16};
}

}  // namespace wavesmith::test
