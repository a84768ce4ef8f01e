#include "tile/arch/operand_layouts.hpp"

#include <algorithm>

namespace wavesmith::detail {

Layout mfma_operand_layout(int size, int depth, Scalar input) {
  // A lane holds 16 bytes in a row at most. The lanes cover the rows, then move along K.
  const int length = size * depth / 64;
  const int run = std::min(length, 16 / byte_size(input));
  return Layout()
      .repeat_slots(run, Axis::column)
      .repeat_threads(size, Axis::row)
      .repeat_threads(64 / size, Axis::column)
      .repeat_slots(length / run, Axis::column);
}

Layout mfma_sums_layout(int size, int columns) {
  return Layout()
      .repeat_slots(4, Axis::column)
      .repeat_threads(size, Axis::row)
      .repeat_threads(64 / size, Axis::column)
      .repeat_slots(size * columns / 256, Axis::column);
}

Layout hopper_fragment_layout(int rows, int columns) {
  return Layout()
      .repeat_slots(2, Axis::column)
      .repeat_threads(4, Axis::column)
      .repeat_threads(8, Axis::row)
      .repeat_slots(rows / 8, Axis::row)
      .repeat_slots(columns / 8, Axis::column);
}

}  // namespace wavesmith::detail
