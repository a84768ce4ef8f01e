// How "attention_backward" is launched. An implementation gives the main kernels, and shares the small ones
// that run before and after them.
#pragma once

#include "kernels/attention_backward/problem.hpp"

namespace wavesmith::kernels {

struct MainKernels {
  // Their parameters are those of `BackwardInputs` and `ScoreGradients`, and any that they give a value
  // themselves. Their formulas may use the signature's axes, `key_items`, `definitions`, and
  // the place of each part of the workspace, as in `dq_sums_offset`.
  std::vector<BundleLaunch> launches;
  int row_padding = 0;  // As in `BackwardInputs`: a multiple of 16.
  int tile_keys = 0;    // Of a `KeyItem`.
  // Whether they add to `dq_sums`. Otherwise they store dq themselves, for every row of every sequence.
  bool sums_dq = false;
  int head_splits = 0;  // The most that a GQA group is split into. 0 leaves it to each run's sizes.
  int counters = 0;     // How many i32s the parameter "counters" points to. They start as zeros.
  Definitions definitions = {};
  Definitions workspace = {};  // More parts of it: a pointer parameter's name, and its 32-bit words.
};

// The main kernels run only if there are queries, keys and sequences.
std::vector<BundleVariant> backward_variants(const Target& target, const Specialization& spec,
                                             const MainKernels& main);

// The tiles of one head, as `BackwardInputs` numbers them.
Formula query_tiles_formula(const BackwardProblem& problem, int tile_rows);
Formula key_tiles_formula(const BackwardProblem& problem, int tile_rows);

}  // namespace wavesmith::kernels
