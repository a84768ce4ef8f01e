#pragma once

#include <atomic>
#include <cstdint>

#include "support/fork_safe_mutex.hpp"

namespace wavesmith::gpu {

using Result = int;    // 0 is success.
using Handle = void*;  // A context, module, function, stream, event or graph.
using Address = std::uint64_t;

// CUDA and HIP agree on these.
inline constexpr Result error_out_of_memory = 2;
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr int capture_status_none = 0;
inline constexpr int capture_status_active = 1;
inline constexpr unsigned user_object_no_destructor_sync = 1;
inline constexpr unsigned graph_takes_user_object = 1;

inline constexpr Result error_forked = -1;  // Our own.

// An illegal address, then a timeout, an assertion, and the range from a stack error to a failed launch.
constexpr bool is_fault(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

// A driver's threads and mappings do not survive a fork, so in the child its calls may crash or hang.
inline int forks_above_this_process = 0;
[[noreturn]] void fail_after_fork(const char* call);

// A function of a driver that is opened at run time. Calling it throws unless it succeeds.
template <auto find_symbol, auto fail_with, typename... Parameters>
class DriverFunction {
 public:
  DriverFunction(const char* name)
      : name_(name), address_(reinterpret_cast<Result (*)(Parameters...)>(find_symbol(name))) {}

  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  Result unchecked(Parameters... arguments) const {
    return opened_in_ == forks_above_this_process ? address_(arguments...) : error_forked;
  }
  void check(Result result) const {
    if (result == error_forked) fail_after_fork(name_);
    if (result != 0) fail_with(result, name_);
  }
  [[nodiscard]] const char* name() const { return name_; }

 private:
  const char* name_;
  Result (*address_)(Parameters...);
  int opened_in_ = forks_above_this_process;
};

// The result of the first call of `open` that does not throw. A child that was forked during that call would
// wait for it for ever.
template <auto open>
const auto& opened_once() {
  static std::atomic<const decltype(open())*> ready = nullptr;
  if (const auto* known = ready.load(std::memory_order_acquire)) return *known;
  const ForkDelay delay;
  static const auto instance = open();
  ready = &instance;
  return instance;
}

// Lifts the driver's ban on allocating and loading while some stream is being captured: none of our calls
// touches a stream but the one that it is given.
template <auto driver>
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode.unchecked(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = capture_mode_relaxed;
};

}  // namespace wavesmith::gpu
