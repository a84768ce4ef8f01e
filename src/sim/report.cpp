#include "wavesmith/sim/report.hpp"

#include <array>
#include <ostream>

namespace wavesmith {

std::string_view name_of(Finding::Kind kind) {
  return std::array{"race",      "proxy_fence", "mbarrier",   "early_exit",
                    "unwritten", "stopped",     "wait_count", "wait_states"}
      .at(static_cast<int>(kind));
}

std::string Finding::to_string() const {
  std::string text = summary;
  for (const Event& event : events) {
    const bool has_line = event.where.line != 0 || event.instruction.empty();
    text += "\n  " + (has_line ? event.where.to_string() + ": " : "") + event.what;
    if (!event.instruction.empty()) text += "\n      " + event.instruction;
  }
  return missing.empty() ? text : text + "\n  " + missing;
}

std::ostream& operator<<(std::ostream& stream, const Finding& finding) {
  return stream << finding.to_string();
}

std::ostream& operator<<(std::ostream& stream, const CheckReport& report) {
  if (report.is_clean()) return stream << "no findings";
  for (const Finding& finding : report.findings)
    stream << (&finding == report.findings.data() ? "" : "\n\n") << finding;
  return stream;
}

}  // namespace wavesmith
