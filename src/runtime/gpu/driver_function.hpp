#pragma once

#include <cstdint>

namespace wavesmith::gpu {

using Result = int;    // 0 is success.
using Handle = void*;  // A context, module, function, stream, event or graph.
using Address = std::uint64_t;

// CUDA and HIP agree on these.
inline constexpr Result error_out_of_memory = 2;
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr int capture_mode_relaxed = 2;

// An illegal address, then a timeout, an assertion, and the range from a stack error to a failed launch.
constexpr bool is_fault(Result result) {
  return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

// A function of a driver that is opened at run time. Calling it throws unless it succeeds.
template <auto find_symbol, auto fail_with, typename... Parameters>
class DriverFunction {
 public:
  DriverFunction(const char* name)
      : name_(name), address_(reinterpret_cast<Result (*)(Parameters...)>(find_symbol(name))) {}

  void operator()(Parameters... arguments) const { check(unchecked(arguments...)); }
  Result unchecked(Parameters... arguments) const { return address_(arguments...); }
  void check(Result result) const {
    if (result != 0) fail_with(result, name_);
  }
  [[nodiscard]] const char* name() const { return name_; }

 private:
  const char* name_;
  Result (*address_)(Parameters...);
};

}  // namespace wavesmith::gpu
