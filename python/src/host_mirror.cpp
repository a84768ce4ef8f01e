#include "host_mirror.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

namespace wavesmith::python {
namespace {

// Only the array's own elements: the memory between them may be another thread's.
void copy_elements(const Array& array, std::byte* to, const std::byte* from, int axis) {
  const int size = byte_size(array.element);
  if (axis == array.rank()) {
    std::memcpy(to, from, size);
  } else if (axis == array.rank() - 1 && array.strides[axis] == 1) {
    std::memcpy(to, from, array.extents[axis] * size);
  } else {
    const std::int64_t step = array.strides[axis] * size;
    for (std::int64_t index = 0; index < array.extents[axis]; ++index)
      copy_elements(array, to + index * step, from + index * step, axis + 1);
  }
}

}  // namespace

HostMirror::HostMirror(const Device& device, std::span<const Array> arrays)
    : arrays_(arrays), tensors_(arrays.size()) {
  std::vector<Span> each;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    if (array.is_empty()) {
      tensors_[index] = {device.wrap(nullptr, array.element, 0), array.extents, array.strides};
      continue;
    }
    const auto [lowest, highest] = reach_of(array);
    const int size = byte_size(array.element);
    each.push_back({array.data + lowest * size, array.data + (highest + 1) * size, {index}});
  }
  std::ranges::sort(each, {}, &Span::begin);
  for (const Span& one : each) {
    if (spans_.empty() || spans_.back().end <= one.begin) {
      spans_.push_back(one);
    } else {
      spans_.back().end = std::max(spans_.back().end, one.end);
      spans_.back().members.push_back(one.members.front());
    }
  }
  for (Span& span : spans_) upload(device, span);
}

void HostMirror::upload(const Device& device, Span& span) {
  constexpr int widest_access = 16;
  auto lead = static_cast<std::int64_t>(std::bit_cast<std::uintptr_t>(span.begin) % widest_access);
  lead -= lead % byte_size(arrays_[span.members.front()].element);  // NumPy allows any address.
  span.copy = device.allocate(u8, lead + (span.end - span.begin)).slice(lead, span.end - span.begin);
  span.copy.write(std::span(span.begin, span.end));
  for (const std::size_t index : span.members) {
    const Array& array = arrays_[index];
    const auto [lowest, highest] = reach_of(array);
    const int size = byte_size(array.element);
    const std::int64_t first = array.data + lowest * size - span.begin;
    if ((lead + first) % size != 0) {
      throw Error(fmt::format("\"{}\" overlaps another array, and its elements are not aligned.\n  Copy it.",
                              array.name));
    }
    tensors_[index] = {span.copy.slice(first, (highest - lowest + 1) * size).as(array.element), array.extents,
                       array.strides, -lowest};
  }
}

void HostMirror::copy_back() const {
  for (const Span& span : spans_) {
    std::vector<std::byte> bytes(span.copy.bytes());
    span.copy.read(bytes);
    if (std::memcmp(bytes.data(), span.begin, bytes.size()) == 0) continue;
    for (const std::size_t index : span.members) {
      const Array& array = arrays_[index];
      if (!array.is_read_only) copy_elements(array, array.data, &bytes[array.data - span.begin], 0);
    }
  }
}

}  // namespace wavesmith::python
