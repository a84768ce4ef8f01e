#pragma once

#include <functional>

namespace wavesmith::detail {

// The cores that this process may run on.
int usable_cores();

// Calls `work` with each index below `count`, on all cores. The calling thread heeds interrupts, and tells
// `progress` how many are done. After the first exception no more work starts, and that one is thrown.
void for_each_in_parallel(int count, const std::function<void(int index)>& work,
                          const std::function<void(int done)>& progress = nullptr);

}  // namespace wavesmith::detail
