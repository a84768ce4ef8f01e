// What --check and --profile do, for every command that runs a kernel.
#pragma once

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

struct CheckResult {
  std::vector<Finding> findings;
  std::optional<std::vector<LineProfile>> profile;

  [[nodiscard]] bool passed() const { return findings.empty(); }
};

// Runs `launch` on a device whose checker is on, and prints any findings. The profile is that of one kernel.
CheckResult run_checked(const Device& device, const std::string& kernel, const std::function<void()>& launch,
                        bool with_profile);
CheckResult run_checked(const Device& device, const GemmPlan& plan, const GemmArguments& arguments,
                        bool with_profile);

}  // namespace wavesmith::cli
