#pragma once

#include <cstdint>
#include <vector>

#include "wavesmith/target/target.hpp"

namespace WAVESMITH_API wavesmith {

enum class SharedAccess { read, write, read_transposed };

/// How shared memory serves one instruction: a group of lanes at a time. Byte b is in bank (b / 4) % `banks`,
/// and two different words of one bank within a phase conflict.
struct BankPhases {
  int banks = 32;
  std::vector<std::uint64_t> phases;  ///< Each has a bit for its lanes.
  bool assumed = false;               ///< True where we know of no measurement.
};

/// For lanes that each access 1, 2, 4, 8, 12 or 16 bytes.
const BankPhases& bank_phases(const Target& target, SharedAccess access, int bytes);

}  // namespace wavesmith
