#include <algorithm>
#include <cstdlib>

#include "commands.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

std::string_view file_name(SourceLocation where) {
  const std::string_view path = where.file;
  return path.substr(path.rfind('/') + 1);
}

Json finding_json(const Finding& finding) {
  Json events = Json::array();
  for (const auto& [where, what, instruction] : finding.events) {
    events.push_back({{"file", file_name(where)}, {"line", where.line}, {"what", what}});
    if (!instruction.empty()) events.back()["instruction"] = instruction;
  }
  return {{"kind", name_of(finding.kind)}, {"kernel", finding.kernel}, {"summary", finding.summary},
          {"buffer", finding.buffer},      {"events", events},         {"missing", finding.missing},
          {"text", finding.to_string()}};
}

void add_profile(const std::vector<LineProfile>& profile, Report& check) {
  Json lines = Json::array();
  Table table = {
      {"", "shared", "", "bank", "global bytes", "global bytes", "matrix", "layout"},
      {"line", "instructions", "phases", "conflicts", "used", "moved", "instructions", "conversion"}};
  for (const LineProfile& line : profile) {
    lines.push_back({{"kernel", line.kernel},
                     {"file", file_name(line.where)},
                     {"line", line.where.line},
                     {"shared_instructions", line.shared_instructions},
                     {"shared_phases", line.shared_phases},
                     {"bank_conflicts", line.bank_conflicts},
                     {"phases_assumed", line.phases_assumed},
                     {"global_bytes_used", line.global_bytes_used},
                     {"global_bytes_moved", line.global_bytes_moved},
                     {"matrix_instructions", line.matrix_instructions},
                     {"conversion", line.conversion}});
    table.push_back({line.where.to_string(), line.shared_instructions, line.shared_phases,
                     fmt::format("{}{}", line.phases_assumed ? "~" : "", line.bank_conflicts),
                     line.global_bytes_used, line.global_bytes_moved, line.matrix_instructions,
                     line.conversion});
  }
  check.add({{"profile", lines}}, '\n' + table_text(table, "<>>>>>><") + '\n');
  if (std::ranges::any_of(profile, &LineProfile::phases_assumed))
    check.text += "~ The phases are assumed: we know of no measurement of them on this chip.\n";
}

}  // namespace

Device open_device(const DeviceChoice& choice) {
  const SimOptions simulation = {.check = choice.check,
                                 .seed = static_cast<std::uint64_t>(choice.seed.value_or(0)),
                                 .resident = choice.resident.value_or(0)};
  Device device = Device::open(choice.name, {.sim = simulation});
  if (choice.name == "auto") note("--device auto took {} ({}).", device.name(), device.info().description);
  if (!device.is_simulated() && (choice.seed || choice.resident)) {
    refuse("--seed and --resident steer a simulator, and {} is a GPU.\n  Add --device sim:{}.", device.name(),
           device.target().name);
  }
  return device;
}

void run_checked(const Device& device, const DeviceChoice& choice, const std::vector<std::string>& kernels,
                 const std::function<void()>& launch, Report& report) {
  try {
    launch();
    device.synchronize();
  } catch (const Error& error) {
    if (!choice.check || error.kind() != Error::Kind::fault || device.report().is_clean()) throw;
  }
  if (!choice.check) return report.add({{"check", nullptr}});

  CheckReport found = device.report();
  Json findings = Json::array();
  for (const Finding& finding : found.findings) {
    note("{}\n", finding.to_string());
    findings.push_back(finding_json(finding));
  }
  const char* ignored = std::getenv("WAVESMITH_CHECK_IGNORE");
  const std::string proviso =
      ignored != nullptr && *ignored != '\0' ? fmt::format(", ignoring {}", ignored) : "";
  Report check;
  check.add({{"passed", found.is_clean()}, {"findings", findings}, {"profile", nullptr}},
            found.is_clean() ? fmt::format("checked: no findings{}\n", proviso)
                             : fmt::format("FAILED the check; findings: {}\n", findings.size()));
  std::erase_if(found.profile,
                [&](const LineProfile& line) { return std::ranges::count(kernels, line.kernel) == 0; });
  if (choice.profile) add_profile(found.profile, check);
  report.add({{"check", check.json}}, check.text);
  report.failed = !found.is_clean();
}

Report run(const DevicesRequest& /*request*/) {
  const std::string automatic = Device::open("auto").name();
  Json devices = Json::array();
  Table table;
  for (const DeviceInfo& device : Device::list()) {
    const bool is_available = device.target != nullptr;
    devices.push_back({{"name", device.name},
                       {"available", is_available},
                       {"target", is_available ? Json(device.target->name) : Json()},
                       {"description", device.description}});
    table.push_back({device.name, is_available ? device.target->name : "",
                     fmt::format("{}{}{}", is_available ? "" : "unavailable: ", device.description,
                                 device.name == automatic ? " (auto)" : "")});
  }
  return {{{"auto", automatic}, {"devices", devices}}, table_text(table, "<<<")};
}

}  // namespace wavesmith::cli
