#pragma once

#include <chrono>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// While an InterruptScope exists, `check` is called several times a second whenever this thread compiles,
/// times kernels or waits for a lock. An exception from it cancels that work, and reaches the caller.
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
