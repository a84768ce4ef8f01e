#pragma once

#include <cstdint>
#include <functional>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// How a simulated device schedules a launch. A right kernel gives the same result under all of them.
struct SimOptions {
  /// Turns the checker on. A launch in which it finds anything throws an Error of kind `fault` when it is
  /// over, and `Device::report` has the findings and a profile. Copies then always land late.
  bool check = false;
  /// Picks the order of blocks and waves. With 0, blocks start in the order of their ids.
  std::uint64_t seed = 0;
  /// The most blocks that run at once, though never less than a cluster. 0 is as many as the chip holds.
  int resident = 0;
  /// By default an asynchronous copy spoils its destination at once, and lands only when it is waited for.
  bool copies_land_early = false;
  /// A launch is stopped as endless once its waves have made this many loop passes and none of them has
  /// ended.
  std::int64_t max_loop_passes = 1 << 24;
  /// Is called about ten times a second by a thread that simulates, or that waits for one. What it throws
  /// ends that call, and leaves a launch half done. Python raises KeyboardInterrupt so.
  std::function<void()> check_interrupt = nullptr;
};

}  // namespace wavesmith
