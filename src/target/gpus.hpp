// Which target an NVIDIA GPU gets, and with what limits.
#pragma once

#include "wavesmith/target/target.hpp"

namespace wavesmith::detail {

// The latest target that the GPU runs, with the GPU's own limits. Null if there is none.
const Target* nearest_target(const GpuLimits& gpu);
// `older` on this GPU, with the lesser of each of their limits.
const Target& target_held_to(const Target& older, const GpuLimits& gpu);
// With no more shared memory than every GPU has that runs this target's code.
const Target& portable_target(const Target& target);
// The library's own object for a target, so that an edited copy cannot claim what the chip lacks.
const Target& original_of(const Target& target);

}  // namespace wavesmith::detail
