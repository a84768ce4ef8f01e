#include "sim/shared_memory.hpp"

#include "sim/fault.hpp"

namespace wavesmith::sim {

SharedMemory::SharedMemory(std::span<const ir::SharedArray> arrays, int bytes, int rank)
    : arrays_(arrays), bytes_(bytes, std::byte{poison}), rank_(rank) {}

void SharedMemory::refuse(const ir::SharedArray& array, int start, int bytes) {
  fault("out of bounds: {} bytes at offset {} of shared \"{}\", which has {} bytes.", bytes, start,
        array.name, array.bytes);
}

void SharedMemory::refuse(int offset, int bytes) const {
  fault("out of bounds: {} bytes at offset {} of the block's {} bytes of shared memory.", bytes, offset,
        bytes_.size());
}

SharedAddress SharedMemory::spoiled(SharedAddress address, const std::string& reason) {
  // A masked loop could give a new reason in every pass.
  constexpr std::size_t most_reasons = 1 << 14;
  const auto [entry, is_new] = spoiled_arrays_.try_emplace(
      spoiled_arrays_.size() < most_reasons ? reason
                                            : "this pointer lies outside the tile that it came from.",
      -1 - static_cast<int>(spoiled_arrays_.size()));
  return SharedAddress::of(entry->second, address.rank(), address.offset());
}

void SharedMemory::require_unspoiled(SharedAddress address) const {
  if (!address.is_spoiled()) return;
  for (const auto& [reason, array] : spoiled_arrays_) {
    if (array == address.array()) throw BrokenExpectation(reason);
  }
  throw BrokenExpectation("this pointer lies outside the tile that it came from.");
}

void refuse_alignment(std::uint64_t address, int alignment, std::string_view what) {
  fault("misaligned: {} needs a multiple of {} bytes, and its address is {} past one.", what, alignment,
        address & (alignment - 1));
}

}  // namespace wavesmith::sim
