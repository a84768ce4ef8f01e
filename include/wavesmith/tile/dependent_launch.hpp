// Programmatic dependent launch (PDL) for portable kernels. On a chip without it, these do nothing.
#pragma once

#include "wavesmith/builder/hopper.hpp"

namespace wavesmith {

/// When the next kernel in the stream may start: after this kernel's wait, or already before it. The second
/// hides more of a short kernel's launch, but lets the next one start while the previous one still runs.
enum class NextKernel { after_wait, before_wait };

/// Waits for the previous kernel in the stream, and lets the next one start. Call it before the first access
/// to global memory.
inline void follow_previous_kernel(const Builder& b, NextKernel next = NextKernel::after_wait,
                                   SourceLocation where = here()) {
  if (!b.target().has(Feature::programmatic_dependent_launch)) return;
  if (next == NextKernel::before_wait) hopper::let_next_kernel_start(b, where);
  hopper::wait_for_previous_kernel(b, where);
  if (next == NextKernel::after_wait) hopper::let_next_kernel_start(b, where);
}

}  // namespace wavesmith
