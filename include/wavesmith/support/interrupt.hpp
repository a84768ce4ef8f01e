#pragma once

#include <chrono>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// While one lives, `check` is called several times a second whenever this thread compiles, times contenders,
/// or waits for a lock. What it throws ends that work, and reaches the caller.
class InterruptScope {
 public:
  using Check = void (*)();

  explicit InterruptScope(Check check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  Check outer_;
};

/// Calls this thread's check, if it has one that may be called now. Long work does so every `wait_slice`.
void heed_interrupt();
inline constexpr std::chrono::milliseconds wait_slice(50);
bool can_be_interrupted();

void sleep_heeding_interrupts(std::chrono::duration<double> time);

}  // namespace wavesmith
