#pragma once

#include <algorithm>
#include <string>

#include "target/description.hpp"

namespace wavesmith {

// The wait states that AMD's matrix instructions need around them. `s_nop n` is n + 1 of them, and any other
// instruction is one. LLVM inserts them for compiled code, but does not look inside inline assembly.
struct MfmaHazards {
  int after_operand_write;  // From a vector instruction that writes an operand, to the MFMA.
  int before_result_use;    // From the MFMA to a read or write of its result, except as the next MFMA's sums.
  int before_other_mfma;    // From the MFMA to one of another kind that takes its result as sums.

  // `passes` of four cycles is how long the instruction takes.
  static MfmaHazards of(const Target& target, int passes) {
    const int extra = detail::description_of(target).extra_mfma_wait_states;
    return {.after_operand_write = 2,
            .before_result_use = passes + 3 + extra,
            .before_other_mfma = passes + 1 + extra};
  }
};

// Lines of assembly that make this many wait states.
inline std::string nops(int wait_states) {
  constexpr int longest = 16;
  std::string text;
  for (; wait_states > 0; wait_states -= longest)
    text += "\ts_nop " + std::to_string(std::min(wait_states, longest) - 1) + "\n";
  return text;
}

}  // namespace wavesmith
