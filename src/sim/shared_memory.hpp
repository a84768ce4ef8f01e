#pragma once

#include <map>
#include <span>
#include <vector>

#include "ir/function.hpp"

namespace wavesmith::sim {

// A shared pointer is the chip's 32-bit address: the block's rank in its cluster, then 24 bits of offset.
// Above that the simulator keeps the array that it came from, so that it cannot stray into a neighbour
// unseen.
struct SharedAddress {
  std::uint64_t bits;

  static SharedAddress of(int array, int rank, int offset) {
    return {static_cast<std::uint64_t>(array) << 32 | static_cast<std::uint64_t>(rank) << 24 |
            static_cast<std::uint64_t>(offset)};
  }
  [[nodiscard]] int array() const { return static_cast<int>(bits >> 32); }
  [[nodiscard]] bool is_spoiled() const { return array() < 0; }
  [[nodiscard]] int rank() const { return static_cast<int>((bits >> 24) & 0xFF); }
  [[nodiscard]] int offset() const { return static_cast<int>(bits & 0xFFFFFF); }
  [[nodiscard]] SharedAddress plus(std::uint64_t bytes) const {
    return {(bits & ~0xFFFFFFFFULL) | static_cast<std::uint32_t>(bits + bytes)};
  }
  [[nodiscard]] SharedAddress in_rank(int other) const { return of(array(), other, offset()); }
};

class SharedMemory {
 public:
  SharedMemory(std::span<const ir::SharedArray> arrays, int bytes, int rank);

  // Faults unless the pointer's own array holds the whole range.
  std::byte* access(SharedAddress address, int bytes) {
    if (address.is_spoiled()) require_unspoiled(address);
    const ir::SharedArray& array = arrays_[address.array()];
    const auto start =
        static_cast<std::int32_t>(address.bits - SharedAddress::of(0, rank_, array.offset).bits);
    if (start < 0 || start > array.bytes - bytes) refuse(array, start, bytes);
    return &bytes_[address.offset()];
  }
  // For an address that came through a descriptor, and so names no array.
  std::byte* access(int offset, int bytes) {
    if (offset + bytes > std::ssize(bytes_)) refuse(offset, bytes);
    return &bytes_[offset];
  }

  // The same address, but any use of it faults with `reason`, as a broken expectation.
  [[nodiscard]] SharedAddress spoiled(SharedAddress address, const std::string& reason);
  void require_unspoiled(SharedAddress address) const;

 private:
  [[noreturn]] static void refuse(const ir::SharedArray& array, int start, int bytes);
  [[noreturn]] void refuse(int offset, int bytes) const;

  std::span<const ir::SharedArray> arrays_;
  std::vector<std::byte> bytes_;
  int rank_;
  std::map<std::string, int> spoiled_arrays_;  // The negative array number for each reason.
};

// Where TMA and wgmma find a byte of a swizzled tile: bits 4 and up of the address are XORed with bits 7 and
// up.
constexpr int swizzled(int address, int swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ ((address >> 3) & (swizzle_bytes - 16));
}

[[noreturn]] void refuse_alignment(std::uint64_t address, int alignment, std::string_view what);

inline void check_alignment(std::uint64_t address, int alignment, std::string_view what) {
  if ((address & (alignment - 1)) != 0) refuse_alignment(address, alignment, what);
}

}  // namespace wavesmith::sim
