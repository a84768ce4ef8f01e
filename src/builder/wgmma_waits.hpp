#pragma once

#include "ir/function.hpp"

namespace wavesmith::detail {

// As the attribute of a `wgmma_commit`, this asks `add_wgmma_waits` to protect the group's registers.
inline constexpr std::int64_t guarded_commit = 1;

// As the second attribute of a `wgmma_wait`, this says that only its accumulator needs the wait: something
// else protects the group's tiles in shared memory.
inline constexpr std::int64_t deferrable_wait = 1;

// Where a loop does nothing with an accumulator but add products to it, moves its deferrable wait after the
// loop.
void defer_wgmma_waits(ir::Function& function);

// ptxas keeps a wgmma's registers from other values until the wait that covers it, but it lets the next pass
// of a loop write them again. So this adds a wait after each guarded group that could otherwise be in flight
// at the end of a pass. A group with A in shared memory may stay in flight, if the loop carries its
// accumulator in place. It takes the marks off.
void add_wgmma_waits(ir::Function& function);

}  // namespace wavesmith::detail
