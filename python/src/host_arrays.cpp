// Where an array's elements lie, and copies of those that lie on the host.

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "arrays.hpp"

namespace wavesmith::python {
namespace {

// Calls `visit(first element, row number)` for each run along the last axis, in row-major order.
template <typename Visit>
void for_each_row(const Array& array, const Visit& visit) {
  if (array.is_empty()) return;
  const int size = byte_size(array.element);
  Sizes index(std::max(array.rank() - 1, 0));
  std::int64_t offset = 0;
  for (std::int64_t row = 0;; ++row) {
    visit(array.data + offset * size, row);
    int axis = array.rank() - 2;
    for (; axis >= 0 && ++index[axis] == array.extents[axis]; --axis) {
      offset -= (index[axis] - 1) * array.strides[axis];
      index[axis] = 0;
    }
    if (axis < 0) return;
    offset += array.strides[axis];
  }
}

std::int64_t row_length(const Array& array) { return array.rank() > 0 ? array.extents.back() : 1; }
std::int64_t step_bytes(const Array& array) {
  return (array.rank() > 0 ? array.strides.back() : 1) * byte_size(array.element);
}

std::uint64_t bits_at(const std::byte* element, int size) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, element, size);
  return bits;
}

// The bytes of an array, modulo `period`, lie within this many from its lowest.
std::int64_t width_within(const Array& array, std::int64_t period) {
  const int size = byte_size(array.element);
  std::int64_t width = size;
  for (int axis = 0; axis < array.rank(); ++axis) {
    const std::int64_t step = std::abs(array.strides[axis]) * size;
    if (step % period != 0) width += step * (array.extents[axis] - 1);
  }
  return width;
}

}  // namespace

std::pair<std::int64_t, std::int64_t> reach_of(const Array& array) {
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (int axis = 0; axis < array.rank(); ++axis)
    (array.strides[axis] < 0 ? lowest : highest) += array.strides[axis] * (array.extents[axis] - 1);
  return {lowest, highest};
}

bool may_share_memory(const Array& first, const Array& second) {
  if (first.is_empty() || second.is_empty()) return false;
  const auto bytes_of = [](const Array& array) {
    const auto [lowest, highest] = reach_of(array);
    const auto start = std::bit_cast<std::int64_t>(array.data);
    const int size = byte_size(array.element);
    return std::pair(start + lowest * size, start + (highest + 1) * size);
  };
  const auto [first_begin, first_end] = bytes_of(first);
  const auto [second_begin, second_end] = bytes_of(second);
  if (first_end <= second_begin || second_end <= first_begin) return false;
  for (const std::int64_t stride : first.strides) {
    const std::int64_t period = std::abs(stride) * byte_size(first.element);
    if (period == 0) continue;
    const std::int64_t gap = ((second_begin - first_begin) % period + period) % period;
    if (width_within(first, period) <= gap && gap + width_within(second, period) <= period) return false;
  }
  return true;
}

Tensor upload_rounded(const Device& device, const Array& array, Scalar element) {
  // What is broadcast is copied once. Rows stay whole, because attention needs them contiguous.
  Array distinct{
      .data = array.data, .element = array.element, .extents = array.extents, .strides = array.strides};
  std::int64_t count = row_length(array);
  for (int axis = 0; axis < array.rank() - 1; ++axis) {
    if (array.strides[axis] == 0) distinct.extents[axis] = std::min<std::int64_t>(array.extents[axis], 1);
    count *= distinct.extents[axis];
  }
  Tensor copy = Tensor::dense(device.allocate(element, count), distinct.extents);
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (distinct.extents[axis] != array.extents[axis]) copy.strides[axis] = 0;
  }
  copy.extents = array.extents;

  const int from_size = byte_size(array.element);
  const int size = byte_size(element);
  const std::int64_t length = row_length(array);
  const std::int64_t step = step_bytes(array);
  std::vector<std::byte> bytes(copy.buffer.bytes());
  for_each_row(distinct, [&](const std::byte* from, std::int64_t row) {
    std::byte* to = &bytes[row * length * size];
    if (element == array.element && step == size) {
      std::memcpy(to, from, length * size);
      return;
    }
    for (std::int64_t column = 0; column < length; ++column) {
      std::uint64_t bits = bits_at(from + column * step, from_size);
      if (element != array.element) {
        const double value = decode(array.element, bits);
        bits = encode(element, value);
        if (std::isfinite(value) && std::isinf(decode(element, bits))) {
          throw Error(fmt::format("{} holds {}, which overflows {}.\n  Scale the input down.", array.name,
                                  value, name_of(element)));
        }
      }
      std::memcpy(to + column * size, &bits, size);
    }
  });
  copy.buffer.write(bytes);
  return copy;
}

void download_into(const Array& array, const Tensor& dense) {
  const Scalar element = dense.buffer.element();
  const int from_size = byte_size(element);
  const int size = byte_size(array.element);
  const std::int64_t length = row_length(array);
  const std::int64_t step = step_bytes(array);
  std::vector<std::byte> bytes(dense.buffer.bytes());
  dense.buffer.read(bytes);
  for_each_row(array, [&](std::byte* to, std::int64_t row) {
    const std::byte* from = &bytes[row * length * from_size];
    if (element == array.element && step == size) {
      std::memcpy(to, from, length * size);
      return;
    }
    for (std::int64_t column = 0; column < length; ++column) {
      std::uint64_t bits = bits_at(from + column * from_size, from_size);
      if (element != array.element) bits = encode(array.element, decode(element, bits));
      std::memcpy(to + column * step, &bits, size);
    }
  });
}

}  // namespace wavesmith::python
