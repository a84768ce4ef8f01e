// The warp-specialised kernels, for chips with TMA and wgmma. Each is one pass over the scores. A block keeps
// a tile of keys and values, and steps through the queries and dO; or the other way round. One warp loads,
// and each of two consumer warpgroups has half of the kept rows.
#pragma once

#include "kernels/attention_backward/problem.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith::kernels {

inline constexpr int pass_kept_rows = 128;
inline constexpr Team pass_consumers{.first_thread = 128};

// What the warpgroups take turns at, so that one's softmax hides under the other's products.
enum class PassTurns {
  automatic,
  products,   // Both groups of a step's products. The warpgroups stay closest, which suits a short ring.
  gradients,  // The second group alone.
  softmax,    // Not in a pass that sums dQ, whose turns must order the accesses to dS.
};
inline std::vector<std::string_view> choices_of(PassTurns /*turns*/) {
  return {"automatic", "products", "gradients", "softmax"};
}

struct BackwardPass {
  [[nodiscard]] bool keeps_keys() const { return gives_dk || gives_dv; }
  // Whether other blocks add to the same rows of dQ.
  [[nodiscard]] bool sums_dq() const { return gives_dq && keeps_keys(); }
  [[nodiscard]] bool needs_ds() const { return gives_dq || gives_dk; }

  bool gives_dq = false, gives_dk = false, gives_dv = false;
  int head_columns = 0, value_columns = 0;
  int step_rows = 0;
  int stages = 2, kept_stages = 1;
  PassTurns turns = PassTurns::products;
  bool adds_by_tma = true;  // Otherwise each thread adds its part of dQ with atomics.
  int row_padding = 0;      // As in `BackwardInputs`.
  int counter = 0;          // Which of the workspace's counters gives out its tickets.
};

Kernel backward_pass_kernel(const Target& target, const BackwardProblem& problem, const BackwardPass& pass);

}  // namespace wavesmith::kernels
