#include "wavesmith/support/interrupt.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "support/fork_safe_mutex.hpp"

namespace wavesmith {
namespace {

thread_local InterruptScope::Check current_check = nullptr;

}  // namespace

InterruptScope::InterruptScope(Check check) : outer_(std::exchange(current_check, check)) {}

InterruptScope::~InterruptScope() { current_check = outer_; }

bool can_be_interrupted() { return current_check != nullptr && !ForkDelay::is_held(); }

void heed_interrupt() {
  if (can_be_interrupted()) current_check();
}

void sleep_heeding_interrupts(std::chrono::duration<double> time) {
  do {
    heed_interrupt();
    std::this_thread::sleep_for(std::min<std::chrono::duration<double>>(time, wait_slice));
    time -= wait_slice;
  } while (time.count() > 0);
}

}  // namespace wavesmith
