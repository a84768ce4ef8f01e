// The parts of the operator "sample".
//
// A row's token is the kept one with the largest logit / temperature + Gumbel noise, where the noise depends
// on the seed, the position and the token alone. That is an exact draw, and it is the same however the work
// is divided. A first kernel summarises each group of tokens, with the whole chip. A second has a block for
// each row, and goes back to the logits only where a filter needs it, and only in the groups that can matter.
#pragma once

#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

struct SampleSpec {
  int vector = 1;  // Logits to a load.

  void fields(auto visit) { visit("vector", vector); }
};

// A group is the consecutive tokens that one wave holds, with this many in each lane.
inline constexpr int tokens_per_lane = 8;
inline int group_size_on(const Target& target) { return tokens_per_lane * target.wave_size; }

// Each wave takes `groups_per_wave` consecutive groups of one row.
Kernel build_sample_summary(const Target& target, const Specialization& spec, int threads,
                            int groups_per_wave);
Kernel build_sample_choice(const Target& target, const Specialization& spec);
Reference sample_reference();

}  // namespace wavesmith::kernels
