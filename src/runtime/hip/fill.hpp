// On ROCm 7.0 a captured hipMemsetAsync writes whatever later kernels left in its place (rocm-systems pull
// request 1068). So a captured fill is a kernel of our own.
#pragma once

#include "runtime/hip/driver.hpp"
#include "wavesmith/target/target.hpp"

namespace wavesmith::hip {

// The GPU of that ordinal must be current.
void fill_with_kernel(int ordinal, const Target& target, Address address, std::uint64_t bytes,
                      std::uint8_t value, Handle stream);

}  // namespace wavesmith::hip
