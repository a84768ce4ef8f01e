// The main kernels for every chip, on MFMAs or `mma.sync`. Each wave holds some rows of two matrices, and the
// block streams tiles of the other two past them.
#pragma once

#include "kernels/attention_backward/problem.hpp"

namespace wavesmith::kernels {

// Which of a wave's own rows stay in registers. The others are read from shared memory at every step.
enum class HeldInRegisters : std::uint8_t { automatic, neither, second, both };

inline std::vector<std::string_view> choices_of(HeldInRegisters /*held*/) {
  return {"automatic", "neither", "second", "both"};
}

struct PortableTiling {
  [[nodiscard]] int held_rows() const { return waves * wave_rows; }

  int waves = 0;
  int wave_rows = 0;
  int step_rows = 0;  // Of the tiles that stream past.
  HeldInRegisters registers = HeldInRegisters::automatic;
};

// The gradients that one launch of the keys' kernel gives.
struct KeyGradients {
  bool dk = true;
  bool dv = true;
  bool dq = true;  // By atomic additions. It goes with dk.
};

// A block holds keys and values, and meets tiles of Q and dO. Their height is the workspace's padding.
Kernel build_key_gradients(const Target& target, const BackwardProblem& problem, const PortableTiling& tiling,
                           KeyGradients gradients);
// A block holds Q and dO, and meets tiles of keys and values. It gives dq, and the gradient of the mask.
Kernel build_query_gradients(const Target& target, const BackwardProblem& problem,
                             const PortableTiling& tiling, int row_padding);

}  // namespace wavesmith::kernels
