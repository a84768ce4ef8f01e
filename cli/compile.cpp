#include <algorithm>
#include <chrono>

#include <fmt/format.h>

#include "commands.hpp"
#include "front_door.hpp"
#include "messages.hpp"
#include "wavesmith/operator/estimate.hpp"

namespace wavesmith::cli {
namespace {

std::optional<Device> tuned_device(const Target& target, const CompileRequest& request) {
  if (!request.tuned_on) return std::nullopt;
  if (request.emit != "bundle" || !request.configurations.front().empty())
    refuse("--tuned-on goes with --emit bundle, and with no configuration of your own.");
  Device device = Device::open(*request.tuned_on);
  if (device.target().chip != target.chip)
    refuse("--target is {}, and {} is {}.", target.name, device.name(), device.target().name);
  return device;
}

// By default it is the one that has the operator's name, or else the first of the general case.
Kernel pick_kernel(const std::vector<Kernel>& kernels, const CompileRequest& request, Json& json) {
  std::vector<std::string> names;
  for (const Kernel& kernel : kernels) names.push_back(kernel.name());
  json["kernels"] = names;
  const auto found = std::ranges::find(names, request.kernel.value_or(request.op->name));
  if (found != names.end()) return kernels[found - names.begin()];
  if (request.kernel)
    refuse("this plan has no kernel \"{}\".\n  It has {}.", *request.kernel, fmt::join(names, ", "));
  return kernels.at(0);
}

CompiledKernel compile_anywhere(const Kernel& kernel, const CompileRequest& request) {
  const bool wants_binary = request.output_path && request.emit == "binary";
  // Whoever asks for text may be looking for the reason why ptxas degrades the kernel.
  const CompileOptions options = {.keep_llvm_ir = request.emit == "llvm",
                                  .allow_degraded = !wants_binary,
                                  .line_table = request.line_table};
  CompiledKernel compiled =
      request.no_cache ? compile(kernel, options) : CompileCache::shared().compile(kernel, options);
  if (compiled.binary.empty()) {
    // There is no ptxas, but a CUDA driver has a compiler of its own.
    const Device device = Device::open("auto");
    if (&device.target() == &kernel.target()) compiled = device.compile(kernel, options);
  }
  if (wants_binary && compiled.binary.empty()) {
    refuse(
        "cannot make a binary for {}: there is no ptxas on the PATH that can assemble for it.\n  Install "
        "that of CUDA 12.0 or later (with pip, the extra wavesmith[ptxas]), or save PTX with --emit asm.",
        kernel.target().name);
  }
  if (!compiled.resources) {
    compiled.warnings.emplace_back(
        "registers, spills and occupancy are unknown: there is no ptxas on the PATH that knows the chip, and "
        "no GPU of that chip whose driver could stand in");
  }
  for (const std::string& warning : compiled.warnings) note("warning: {}", warning);
  return compiled;
}

void add_resources(const CompiledKernel& compiled, Json& json, Table& table) {
  const Kernel& kernel = compiled.kernel;
  json.update({{"threads", kernel.options().threads},
               {"shared_bytes", kernel.shared_bytes()},
               {"resources", nullptr},
               {"warnings", compiled.warnings},
               {"log", compiled.log}});
  table.push_back({"threads", fmt::format("{} a block", kernel.options().threads)});
  table.push_back(
      {"shared memory", fmt::format("{} of {} bytes", kernel.shared_bytes(), kernel.target().shared_bytes)});
  if (const std::optional<Resources>& used = compiled.resources) {
    json["resources"] = {{"registers", used->registers},
                         {"scalar_registers", used->scalar_registers},
                         {"spilled_bytes", used->spilled_bytes},
                         {"blocks_per_unit", used->blocks_per_unit},
                         {"waves_per_unit", used->waves_per_unit}};
    table.push_back({"registers", fmt::format("{} a thread", used->registers)});
    if (kernel.target().has(Feature::scalar_registers))
      table.push_back({"scalar registers", fmt::format("{} a wave", used->scalar_registers)});
    table.push_back({"spills", fmt::format("{} bytes a thread", used->spilled_bytes)});
    table.push_back({"occupancy", fmt::format("blocks {}, waves {}, on each compute unit",
                                              used->blocks_per_unit, used->waves_per_unit)});
  }
  std::vector<std::string> times;
  for (const auto& [stage, milliseconds] : compiled.times) {
    json["milliseconds"][stage] = milliseconds;
    times.push_back(fmt::format("{} {:.1f}", stage, milliseconds));
  }
  table.push_back({"milliseconds", fmt::format("{}", fmt::join(times, ", "))});
}

std::int64_t save_code(const OutputFile& file, const CompiledKernel& compiled, std::string_view form) {
  std::string text = compiled.assembly;
  if (form == "ir") text = compiled.kernel.to_string();
  if (form == "llvm") text = compiled.llvm_ir;
  const std::span<const std::byte> bytes =
      form == "binary" ? compiled.binary : std::as_bytes(std::span(text));
  file.replace({bytes});
  return std::ssize(bytes);
}

}  // namespace

Report run(const CompileRequest& request) {
  const Target& target = Target::named(request.target);
  const FrontDoor& door = front_door_of(*request.op);
  const std::optional<Device> tuned_on = tuned_device(target, request);
  const bool wants_bundle = request.emit == "bundle";
  if (wants_bundle && request.line_table)
    refuse("--line-table does not go with --emit bundle.\n  Set WAVESMITH_LINE_TABLE=1 instead.");
  const std::optional<OutputFile> output(wants_bundle ? std::nullopt : request.output_path);
  const TimingReporter timing(request.timing, target);
  const Problem problem = Problem::of(*request.op, target, door.with_usual_types(request.settings, false));
  Json json = problem.json();
  Settings sizes = problem.settings;
  // A transposed A of one row looks like a plain one, but the code must take that layout at any M.
  if (door.is_matmul && json["layout"].get<std::string>()[0] == 't' && json["shape"]["m"] == 1)
    sizes.set("m", 2);
  const Specialization spec = specialize(sample_call(*request.op, target, sizes));
  const TuningFile tuning;
  const std::optional<Settings> pinned =
      tuned_on ? tuning.find(*tuned_on, spec) : request.configurations.front();
  if (!pinned) note("warning: {} has not been tuned on {}.", problem.text(), *request.tuned_on);

  const auto start = std::chrono::steady_clock::now();
  const Settings pins = pinned.value_or(Settings());
  const Candidate choice = rank_configurations(tuned_on ? RankRequest::on(*tuned_on, spec, pins, false)
                                                        : RankRequest{target, spec, pins, 0, false})[0];
  const Kernel kernel =
      pick_kernel(kernels_of(plan_recipe(target, spec, choice.configuration)), request, json);
  const std::chrono::duration<double, std::milli> building = std::chrono::steady_clock::now() - start;
  CompiledKernel compiled = compile_anywhere(kernel, request);
  compiled.times.insert(compiled.times.begin(), {"build", building.count()});

  json.update({{"kernel", kernel.name()},
               {"target", target.name},
               {"configuration", problem.configuration_json(choice.configuration)},
               {"emit", request.emit},
               {"variants", Json::array()},
               {"output", or_null(request.output_path)}});
  Table table = {{"kernel", fmt::format("{} for {}", kernel.name(), target.name)},
                 {"problem", problem.text()},
                 {"configuration", choice.configuration.to_string()}};
  if (door.is_calibrated != nullptr) {
    const bool is_time = door.is_calibrated(target, spec);
    json["cost_model"] = {{"calibrated", is_time},
                          {"microseconds", is_time ? Json(choice.seconds * 1e6) : Json()}};
    table.push_back({"cost model", is_time ? fmt::format("about {:.1f} us", choice.seconds * 1e6)
                                           : "uncalibrated for this chip and type, so it gives no time"});
  }
  add_resources(compiled, json, table);

  std::int64_t saved_bytes = output ? save_code(*output, compiled, request.emit) : 0;
  if (wants_bundle) {
    const BundleSpec bundle = tuned_on ? operator_bundle({*tuned_on, tuning}, spec)
                                       : operator_bundle(target, spec, request.configurations.front());
    for (const BundleVariant& variant : bundle.variants) {
      if (variant.launches.empty()) continue;
      json["variants"].push_back(variant.name);
      table.push_back({"variant", variant.name});
    }
    if (request.output_path)
      saved_bytes = save_bundle(bundle, *request.output_path,
                                request.no_cache ? CompileCache({.folder = ""}) : CompileCache::shared());
  }
  json["output_bytes"] = saved_bytes;
  if (request.output_path)
    table.push_back(
        {"saved", fmt::format("{} ({}, {} bytes)", *request.output_path, request.emit, saved_bytes)});
  Report report{json, table_text(table, "<<")};
  if (request.timing.is_wanted) {
    const Plan plan(Device::open(fmt::format("emu:{}", target.name)), spec, choice.configuration);
    timing.add(estimate(plan, problem.call, timing.options), report);
  }
  return report;
}

}  // namespace wavesmith::cli
