// The handle that plans by name and typed plans share. Plans need the compiler, so the small library has
// none.
#pragma once

#include <any>

#include "handles.hpp"

struct wavesmith_plan {  // NOLINT(readability-identifier-naming)
  wavesmith::Device device;
  const char* run_function;  // For the message to a caller who picks another.
  std::any plan;
};

namespace wavesmith::c {

template <typename Kind>
const Kind& plan_in(const wavesmith_plan* handle) {
  if (const Kind* plan = std::any_cast<Kind>(&required(handle, "plan").plan)) return *plan;
  throw Error(fmt::format("this plan is run by {}.", handle->run_function));
}

}  // namespace wavesmith::c
