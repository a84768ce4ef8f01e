// Opens the device that the options name, and runs work under its checker.
#pragma once

#include "report.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::cli {

struct DeviceChoice {
  std::string name = "auto";
  std::optional<std::int64_t> seed;
  std::optional<int> resident;
  bool check = false;
  bool profile = false;
};

// Says which device `auto` took.
Device open_device(const DeviceChoice& choice);

// Calls `launch`, waits, and adds "check" to the report. The profile is that of the kernels named.
void run_checked(const Device& device, const DeviceChoice& choice, const std::vector<std::string>& kernels,
                 const std::function<void()>& launch, Report& report);

}  // namespace wavesmith::cli
