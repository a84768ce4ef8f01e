#include "checking.hpp"

#include "messages.hpp"

namespace wavesmith::cli {

CheckResult run_checked(const Device& device, const std::string& kernel, const std::function<void()>& launch,
                        bool with_profile) {
  try {
    launch();
    device.synchronize();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::fault || device.report().is_clean()) throw;
  }
  CheckReport report = device.report();
  for (const Finding& finding : report.findings) note("{}\n", finding.to_string());
  // The kernel that made the random inputs is of no interest.
  std::erase_if(report.profile, [&](const LineProfile& line) { return line.kernel != kernel; });
  return {std::move(report.findings), with_profile ? std::optional(std::move(report.profile)) : std::nullopt};
}

CheckResult run_checked(const Device& device, const GemmPlan& plan, const GemmArguments& arguments,
                        bool with_profile) {
  return run_checked(device, plan.kernel().name(), [&] { plan.run(arguments); }, with_profile);
}

}  // namespace wavesmith::cli
