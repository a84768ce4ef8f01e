#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

// One shared-memory instruction of one warp, repeated in a loop.
struct BankPattern {
  enum class Instruction : std::uint8_t { load, store, ldmatrix, stmatrix };

  std::string name;
  Instruction instruction;
  int bytes;                  // That each lane points at.
  int (*position)(int lane);  // In units of `bytes`.

  [[nodiscard]] Kernel kernel() const;
  void run(const Device& device, const Program& program, int passes) const;
};

std::vector<BankPattern> bank_patterns();

}  // namespace wavesmith::test
