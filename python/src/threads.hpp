#pragma once

// Living with Python's threads: the GIL, Ctrl-C, and the interpreter's exit. Up to 3.13, a daemon thread that
// wants the GIL during the exit is unwound by force, which aborts the process if C++ is on its stack. So use
// these in place of nanobind's guards.

#include <nanobind/nanobind.h>

#include "wavesmith/support/interrupt.hpp"

namespace wavesmith::python {

/// Marks a call that the interpreter's exit waits for. Once that has begun, making one in another thread
/// raises SystemExit, which ends the thread quietly. It needs the GIL.
class CallInProgress {
 public:
  CallInProgress();
  CallInProgress(const CallInProgress&) = delete;
  CallInProgress& operator=(const CallInProgress&) = delete;
  ~CallInProgress();
};

/// Runs Python's signal handlers, and throws what they raise.
void check_interrupt();

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased();

 private:
  CallInProgress call_;
  InterruptScope interrupts_{check_interrupt};
  PyThreadState* state_ = PyEval_SaveThread();
};

class GilHeld {
 public:
  GilHeld();
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_LOCKED;
};

/// Runs `work`, which must not throw, without the GIL. Unlike GilReleased, it may be used in a destructor.
void run_without_gil(void (*work)(void*), void* argument) noexcept;

/// Call it last, so that its translator of exceptions is tried first.
void prepare_for_exit();

}  // namespace wavesmith::python
