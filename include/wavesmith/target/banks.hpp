#pragma once

#include <cstdint>
#include <vector>

#include "wavesmith/target/target.hpp"

namespace WAVESMITH_API wavesmith {

enum class SharedAccess { read, write, read_transposed };

/// Shared memory serves an instruction in phases, each for one group of lanes. Byte b is in bank (b / 4) %
/// `banks`. Two different words of one bank within a phase are a bank conflict.
struct BankPhases {
  int banks = 32;
  std::vector<std::uint64_t> phases;  ///< Each is a bit mask of the phase's lanes.
  bool assumed = false;               ///< True where we know of no measurement.
};

/// For lanes that each access 1, 2, 4, 8, 12 or 16 bytes.
const BankPhases& bank_phases(const Target& target, SharedAccess access, int bytes);

}  // namespace wavesmith
