#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "sim/global_memory.hpp"
#include "sim/shared_memory.hpp"

namespace wavesmith::sim {

// What the simulator keeps in a tensor map's 128 bytes. Axes run innermost first.
struct TensorMap {
  std::uint64_t base = 0;
  std::array<std::uint64_t, 5> stride_bytes{};  // The first is the size of an element.
  std::array<std::uint32_t, 5> extents{};
  std::array<int, 5> box{};
  int rank = 0;  // 0 in the map of an empty tensor, which no copy may use.
  int swizzle_bytes = 0;
  bool is_f32 = false;  // `tma_add` takes its arithmetic from the map.

  // In im2col mode, the box is the channels and the pixels, and these describe the axes from the second on.
  bool is_im2col = false;
  std::array<std::uint8_t, 3> traversal_strides{};
  std::array<std::int16_t, 3> lower_corner{};
  std::array<std::int16_t, 3> upper_corner{};
};
static_assert(sizeof(TensorMap) <= 128);

// One TMA copy of a box.
struct TensorCopy {
  TensorMap map;
  std::array<int, 5> corner{};
  SharedAddress shared{};
  std::array<int, 3> offsets{};  // In im2col mode.

  [[nodiscard]] int bytes() const;
  // Faults on what the chip refuses.
  void validate(SharedMemory& memory, bool is_store) const;
  // Visits the part of each of the box's rows that lies in the tensor. A store rounds it up to 16 bytes.
  void for_each_global_row(bool is_store,
                           const std::function<void(std::uint64_t address, int bytes)>& visit) const;
  void load(GlobalMemory& from, SharedMemory& to) const;
  void store(SharedMemory& from, GlobalMemory& to) const;
};

}  // namespace wavesmith::sim
