// The run-time library has this file in place of simulator.cpp.
#include "runtime/backend.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {

std::shared_ptr<Backend> open_simulated(std::string_view name, const DeviceOptions& /*options*/) {
  if (name.starts_with("sim:") || name.starts_with("emu:"))
    fail("the run-time library has no {}, only GPUs.\n  Link wavesmith in place of wavesmith_runtime.", name);
  return nullptr;
}

std::vector<DeviceInfo> list_simulated() { return {}; }

}  // namespace wavesmith::detail
