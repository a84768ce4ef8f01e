#include "checking.hpp"

#include "messages.hpp"

namespace wavesmith::cli {

CheckResult run_checked(const Device& device, const GemmPlan& plan, const GemmArguments& arguments,
                        bool with_profile) {
  try {
    plan.run(arguments);
    device.synchronize();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::fault || device.report().is_clean()) throw;
  }
  CheckReport report = device.report();
  for (const Finding& finding : report.findings) note("{}\n", finding.to_string());
  // The kernel that made the random inputs is of no interest.
  std::erase_if(report.profile, [&](const LineProfile& line) { return line.kernel != plan.kernel().name(); });
  return {std::move(report.findings), with_profile ? std::optional(std::move(report.profile)) : std::nullopt};
}

}  // namespace wavesmith::cli
