#pragma once

#include <cstdint>
#include <functional>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// How a simulated device schedules a launch. A correct kernel gives the same result under any of these
/// options.
struct SimOptions {
  /// Turns the checker on. A launch with findings throws an Error of kind `fault` when it ends, and
  /// `Device::report` returns the findings and a profile. Asynchronous copies then always complete as late as
  /// possible.
  bool check = false;
  /// Picks the order of blocks and waves. With 0, blocks start in the order of their ids.
  std::uint64_t seed = 0;
  /// The maximum number of resident blocks, which is at least one cluster. 0 means as many as the chip holds.
  int resident = 0;
  /// By default an asynchronous copy fills its destination with garbage at once, and delivers its data only
  /// when it is waited for.
  bool copies_land_early = false;
  /// A launch is stopped as an endless loop once its waves have run this many loop iterations without any of
  /// them exiting.
  std::int64_t max_loop_passes = 1 << 24;
  /// It is called about ten times a second by a thread that simulates, or that waits for a simulation. An
  /// exception from it ends that call, and leaves the launch half done. Python uses it to raise
  /// KeyboardInterrupt.
  std::function<void()> check_interrupt = nullptr;
};

}  // namespace wavesmith
