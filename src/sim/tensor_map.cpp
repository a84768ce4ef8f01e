#include "sim/tensor_map.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sim/fault.hpp"
#include "sim/tensor_addition.hpp"

namespace wavesmith::sim {
namespace {

constexpr int tma_unit_bytes = 16;

using Position = std::array<std::int64_t, 5>;

// Of the bounding box, along a spatial axis.
std::int64_t last_position(const TensorMap& map, int axis) {
  return std::int64_t{map.extents[axis]} - 1 + map.upper_corner[axis - 1];
}

// Moves on to the next row of the box. An axis that runs out starts again, and carries into the next one.
void advance(const TensorCopy& copy, Position& position) {
  const TensorMap& map = copy.map;
  for (int axis = 1; axis < map.rank - 1; ++axis) {
    if (map.is_im2col) {
      position[axis] += map.traversal_strides[axis - 1];
      if (position[axis] <= last_position(map, axis)) return;
      position[axis] = map.lower_corner[axis - 1];
    } else {
      if (++position[axis] - copy.corner[axis] < map.box[axis]) return;
      position[axis] = copy.corner[axis];
    }
  }
  ++position[map.rank - 1];
}

// What the chip does with a start between the positions is not documented, so that faults too.
void validate_walk(const TensorCopy& copy) {
  const TensorMap& map = copy.map;
  constexpr std::array names = {"width", "height", "depth"};
  const int most_offset = std::array{65535, 255, 31}.at(map.rank - 3);
  for (int i = 0; i < map.rank - 2; ++i) {
    const std::int64_t start = copy.corner[i + 1];
    const int first = map.lower_corner[i];
    const int stride = map.traversal_strides[i];
    if (start < first || start > last_position(map, i + 1) || (start - first) % stride != 0) {
      fault("an im2col load starts at {} along the {}, where its bounding box has {} to {} in steps of {}.",
            start, names[i], first, last_position(map, i + 1), stride);
    }
    if (copy.offsets[i] < 0 || copy.offsets[i] > most_offset) {
      fault("an im2col load's offset along the {} must be 0 to {}, not {}.", names[i], most_offset,
            copy.offsets[i]);
    }
  }
}

// Visits each 16-byte unit of the box with its place in shared memory, its global address, and how many of
// its bytes lie inside the tensor.
template <typename Visit>
void for_each_unit(const TensorCopy& copy, Visit visit) {
  const TensorMap& map = copy.map;
  const auto element_bytes = static_cast<std::int64_t>(map.stride_bytes[0]);
  const int row_bytes = map.box[0] * static_cast<int>(element_bytes);
  Position position{};
  std::ranges::copy(copy.corner, position.begin());
  const int rows = copy.bytes() / row_bytes;
  for (int row = 0; row < rows; ++row, advance(copy, position)) {
    std::uint64_t row_address = map.base;
    bool inside = true;
    for (int axis = 1; axis < map.rank; ++axis) {
      const std::int64_t coordinate = position[axis] + (axis < map.rank - 1 ? copy.offsets[axis - 1] : 0);
      inside = inside && coordinate >= 0 && coordinate < map.extents[axis];
      row_address += coordinate * map.stride_bytes[axis];
    }
    for (int byte = 0; byte < row_bytes; byte += tma_unit_bytes) {
      const std::int64_t start = copy.corner[0] * element_bytes + byte;
      const std::int64_t left = inside && start >= 0 ? map.extents[0] * element_bytes - start : 0;
      visit(swizzled(copy.shared.offset() + row * row_bytes + byte, map.swizzle_bytes), row_address + start,
            std::clamp<std::int64_t>(left, 0, tma_unit_bytes));
    }
  }
}

}  // namespace

int TensorCopy::bytes() const {
  int total = static_cast<int>(map.stride_bytes[0]);
  for (int axis = 0; axis < map.rank; ++axis) total = std::min(total * map.box[axis], 1 << 22);
  return total;
}

void TensorCopy::validate(SharedMemory& memory, bool is_store) const {
  if (map.rank == 0) fault("a TMA copy uses the map of a tensor that has no elements.");
  check_alignment(shared.offset(), 128, "a TMA copy's shared memory");
  check_alignment(corner[0] * map.stride_bytes[0], tma_unit_bytes,
                  "a TMA box's corner along the contiguous axis");
  memory.access(shared, bytes());
  if (map.is_im2col) validate_walk(*this);
  if (is_store && std::ranges::min(corner) < 0) fault("a TMA store cannot start at a negative coordinate.");
}

void TensorCopy::for_each_global_row(bool is_store,
                                     const std::function<void(std::uint64_t, int)>& visit) const {
  std::uint64_t start = 0;
  int bytes = 0;
  for_each_unit(*this, [&](int /*unit*/, std::uint64_t address, std::int64_t inside) {
    if (inside == 0) return;
    if (bytes > 0 && address != start + bytes) visit(start, std::exchange(bytes, 0));
    if (bytes == 0) start = address;
    bytes += is_store ? tma_unit_bytes : static_cast<int>(inside);
  });
  if (bytes > 0) visit(start, bytes);
}

void TensorCopy::load(GlobalMemory& from, SharedMemory& to) const {
  GlobalMemory::Cursor global(from);
  for_each_unit(*this, [&](int unit, std::uint64_t address, std::int64_t inside) {
    std::byte* place = to.access(unit, tma_unit_bytes);
    if (inside == tma_unit_bytes)
      return void(std::memcpy(place, global.access(address, inside), tma_unit_bytes));
    std::memset(place, 0, tma_unit_bytes);
    if (inside > 0) std::memcpy(place, global.access(address, inside), inside);
  });
}

void TensorCopy::store(SharedMemory& from, GlobalMemory& to) const {
  for_each_unit(*this, [&](int unit, std::uint64_t address, std::int64_t inside) {
    if (inside > 0)
      std::memcpy(to.access(address, tma_unit_bytes), from.access(unit, tma_unit_bytes), tma_unit_bytes);
  });
}

void add_box(const TensorCopy& copy, SharedMemory& from, GlobalMemory& to) {
  for_each_unit(copy, [&](int unit, std::uint64_t address, std::int64_t inside) {
    if (inside == 0) return;
    std::array<float, tma_unit_bytes / sizeof(float)> sums{}, terms{};
    std::byte* place = to.access(address, tma_unit_bytes);
    std::memcpy(sums.data(), place, tma_unit_bytes);
    std::memcpy(terms.data(), from.access(unit, tma_unit_bytes), tma_unit_bytes);
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
    std::memcpy(place, sums.data(), tma_unit_bytes);
  });
}

}  // namespace wavesmith::sim
