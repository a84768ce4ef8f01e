#include "threads.hpp"

#include <chrono>
#include <thread>

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

namespace wavesmith::python {
namespace {

namespace nb = nanobind;

// The GIL guards these.
int calls_in_progress = 0;
thread_local int own_calls_in_progress = 0;
bool has_run_exit_handlers = false;
std::thread::id exiting_thread;

[[noreturn]] void sleep_for_ever() {
  for (;;) pause();
}

// As Python 3.14 does itself.
template <typename TakeGil>
void take_gil_or_sleep(const TakeGil& take) noexcept {
  try {
    take();
  } catch (const abi::__forced_unwind&) {
    sleep_for_ever();
  }
}

void leave_if_exiting() {
  if (exiting_thread == std::thread::id() || exiting_thread == std::this_thread::get_id()) return;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

// The exit goes on to destroy LLVM's globals, so no other thread should be compiling by then. One that waits
// for a GPU, or in its own callback, must not hold the exit up for ever.
void wait_for_other_calls(void* /*capsule*/) noexcept {
  using namespace std::chrono_literals;
  if (!has_run_exit_handlers) return;  // They were only cleared, as multiprocessing does in a child.
  exiting_thread = std::this_thread::get_id();
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (calls_in_progress > own_calls_in_progress && std::chrono::steady_clock::now() < deadline)
    run_without_gil([](void*) { std::this_thread::sleep_for(1ms); }, nullptr);
}

}  // namespace

CallInProgress::CallInProgress() {
  leave_if_exiting();
  ++calls_in_progress;
  ++own_calls_in_progress;
}

CallInProgress::~CallInProgress() {
  --calls_in_progress;
  --own_calls_in_progress;
}

GilReleased::~GilReleased() {
  take_gil_or_sleep([&] { PyEval_RestoreThread(state_); });
}

GilHeld::GilHeld() {
  take_gil_or_sleep([&] { state_ = PyGILState_Ensure(); });
}

void run_without_gil(void (*work)(void*), void* argument) noexcept {
  PyThreadState* const state = PyEval_SaveThread();
  work(argument);
  take_gil_or_sleep([&] { PyEval_RestoreThread(state); });
}

void check_interrupt() {
  const GilHeld held;
  // This thread may be waiting for the device with the GIL, while the one that has the device is in here.
  run_without_gil([](void*) {}, nullptr);
  leave_if_exiting();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void prepare_for_exit() {
  // atexit drops its arguments once all its handlers have run, and those may still need other threads.
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle /*capsule*/) { has_run_exit_handlers = true; }),
      nb::capsule(&has_run_exit_handlers, wait_for_other_calls));
  pthread_atfork(nullptr, nullptr, [] { calls_in_progress = own_calls_in_progress; });
  // A forced unwinding, out of Python code that we called, has no exception_ptr.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    if (!thrown) sleep_for_ever();
    std::rethrow_exception(thrown);
  });
}

}  // namespace wavesmith::python
