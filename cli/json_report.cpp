// This is the only file that includes nlohmann/json, which is slow to compile.
#include <nlohmann/json.hpp>

#include "configuration.hpp"
#include "report.hpp"

namespace wavesmith::cli {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// Without its folders, as in the text.
std::string_view file_name(SourceLocation where) {
  const std::string_view path = where.file;
  return path.substr(path.rfind('/') + 1);
}

Json json_of(const Shape& shape) {
  return {{"m", shape.m}, {"n", shape.n}, {"k", shape.k}, {"batches", shape.batches}};
}

Json json_of(const GemmOptions& options) {
  return {{"schedule", word_of({.schedule = options.schedule}, "auto")},
          {"reduction", word_of({.reduction = options.reduction}, "ordered")},
          {"tile_m", options.tile_m},
          {"tile_n", options.tile_n},
          {"stages", options.stages},
          {"text", options.to_string()},
          {"splits", options.splits},
          {"blocks", options.blocks}};
}

Json json_of(const DevicesResult& result) {
  Json devices = Json::array();
  for (const DeviceInfo& device : result.devices) {
    devices.push_back({{"name", device.name},
                       {"available", device.target != nullptr},
                       {"target", device.target != nullptr ? Json(device.target->name) : Json()},
                       {"description", device.description}});
  }
  return {{"auto", result.automatic}, {"devices", devices}};
}

Json json_of(const Verification& check) {
  Json first_wrong;
  if (const std::optional<Mismatch>& wrong = check.first_wrong)
    first_wrong = {
        {"index", wrong->index}, {"found", wrong->found}, {"exact", wrong->exact}, {"bound", wrong->bound}};
  return {{"passed", check.wrong == 0}, {"elements", check.elements},           {"compared", check.compared},
          {"wrong", check.wrong},       {"largest_error", check.largest_error}, {"first_wrong", first_wrong}};
}

Json json_of(const Finding& finding) {
  Json events = Json::array();
  for (const auto& [where, what, instruction] : finding.events) {
    events.push_back({{"file", file_name(where)}, {"line", where.line}, {"what", what}});
    if (!instruction.empty()) events.back()["instruction"] = instruction;
  }
  return {{"kind", name_of(finding.kind)}, {"kernel", finding.kernel}, {"summary", finding.summary},
          {"buffer", finding.buffer},      {"events", events},         {"missing", finding.missing},
          {"text", finding.to_string()}};
}

Json json_of(const LineProfile& line) {
  return {{"kernel", line.kernel},
          {"file", file_name(line.where)},
          {"line", line.where.line},
          {"shared_instructions", line.shared_instructions},
          {"shared_phases", line.shared_phases},
          {"bank_conflicts", line.bank_conflicts},
          {"phases_assumed", line.phases_assumed},
          {"global_bytes_used", line.global_bytes_used},
          {"global_bytes_moved", line.global_bytes_moved},
          {"matrix_instructions", line.matrix_instructions}};
}

template <typename T>
Json json_of(const std::vector<T>& items) {
  Json list = Json::array();
  for (const T& item : items) list.push_back(json_of(item));
  return list;
}

Json json_of(const CheckResult& check) {
  return {{"passed", check.passed()},
          {"findings", json_of(check.findings)},
          {"profile", check.profile ? json_of(*check.profile) : Json()}};
}

Json json_of(const GemmResult& result) {
  return {{"device", result.device},
          {"shape", json_of(result.shape)},
          {"dtype", name_of(result.formats.input)},
          {"out_dtype", name_of(result.formats.output)},
          {"configuration", json_of(result.options)},
          {"check", result.check ? json_of(*result.check) : Json()},
          {"verification", result.verification ? json_of(*result.verification) : Json()},
          {"output", or_null(result.output_path)}};
}

Json json_of(const Resources& used) {
  return {{"registers", used.registers},
          {"scalar_registers", used.scalar_registers},
          {"spilled_bytes", used.spilled_bytes},
          {"blocks_per_unit", used.blocks_per_unit},
          {"waves_per_unit", used.waves_per_unit}};
}

Json json_of(const AttentionProblem& problem) {
  const AttentionShape& shape = problem.shape;
  return {{"shape",
           {{"batch", shape.batch},
            {"heads", shape.heads},
            {"key_heads", shape.key_heads},
            {"queries", shape.queries},
            {"keys", shape.keys},
            {"head_size", shape.head_size}}},
          {"dtype", name_of(problem.element)},
          {"causal", problem.is_causal()}};
}

Json json_of(const AttentionOptions& options) {
  return {
      {"tile_queries", options.tile_queries}, {"tile_keys", options.tile_keys}, {"stages", options.stages}};
}

Json json_of(const AttentionVerification& check) {
  Json first_wrong;
  if (const auto& wrong = check.first_wrong)
    first_wrong = {
        {"index", wrong->index}, {"found", wrong->found}, {"exact", wrong->exact}, {"bound", wrong->bound}};
  return {{"passed", check.wrong == 0}, {"elements", check.elements},           {"compared", check.compared},
          {"wrong", check.wrong},       {"largest_error", check.largest_error}, {"first_wrong", first_wrong}};
}

Json json_of(const AttentionResult& result) {
  Json json = {{"device", result.device}};
  json.update(json_of(result.problem));
  json.update({{"configuration", json_of(result.problem.options)},
               {"check", result.check ? json_of(*result.check) : Json()},
               {"verification", result.verification ? json_of(*result.verification) : Json()},
               {"output", or_null(result.output_path)}});
  return json;
}

Json json_of(const AttentionBenchResult& result) {
  Json rows = Json::array();
  for (const AttentionBenchRow& row : result.rows) {
    const bool was_timed = row.seconds > 0;
    rows.push_back(json_of(row.problem));
    rows.back().update({{"group", row.group},
                        {"configuration", json_of(row.problem.options)},
                        {"microseconds", was_timed ? Json(row.seconds * 1e6) : Json()},
                        {"teraflops", was_timed ? Json(row.teraflops()) : Json()},
                        {"check", row.check ? json_of(*row.check) : Json()}});
  }
  Json groups = Json::array();
  for (const BenchGroup& group : result.groups)
    groups.push_back({{"name", group.name}, {"rows", group.rows}, {"teraflops", group.teraflops}});
  return {{"device", result.device.name},
          {"description", result.device.description},
          {"simulated", result.simulated},
          {"rows", rows},
          {"groups", groups}};
}

Json json_of(const CompileResult& result) {
  const CompileRequest& request = result.request;
  const CompiledKernel& compiled = result.compiled;
  Json times = Json::object();
  for (const StageTime& time : compiled.times) times[time.stage] = time.milliseconds;
  Json json = {{"kernel", compiled.kernel.name()}, {"target", compiled.kernel.target().name}};
  json.update(request.attention ? json_of(*request.attention)
                                : Json{{"shape", json_of(request.shape)},
                                       {"dtype", name_of(request.formats.input)},
                                       {"out_dtype", name_of(request.formats.output)},
                                       {"layout", request.formats.layout}});
  if (result.choice) {
    const GemmCandidate& chosen = result.choice->candidates.front();
    json["configuration"] = json_of(chosen.options);
    json["cost_model"] = {
        {"calibrated", result.choice->is_calibrated},
        {"microseconds", result.choice->is_calibrated ? Json(chosen.seconds * 1e6) : Json()}};
  }
  json.update({{"threads", compiled.kernel.options().threads},
               {"shared_bytes", compiled.kernel.shared_bytes()},
               {"resources", compiled.resources ? json_of(*compiled.resources) : Json()},
               {"milliseconds", times},
               {"warnings", compiled.warnings},
               {"log", compiled.log},
               {"emit", request.emit},
               {"variants", result.variants},
               {"output", or_null(request.output_path)},
               {"output_bytes", result.emitted_bytes}});
  return json;
}

Json json_of(const RunResult& result) {
  const auto sizes = [](const Grid& grid) { return std::array{grid.x, grid.y, grid.z}; };
  return {{"device", result.device},
          {"kernel", result.kernel},
          {"grid", sizes(result.launch.blocks)},
          {"block", sizes(result.launch.threads)},
          {"shared_bytes", result.launch.shared_bytes},
          {"check", result.check ? json_of(*result.check) : Json()},
          {"outputs", result.output_paths}};
}

Json speed_json(const Shape& shape, double seconds) {
  return {{"microseconds", seconds * 1e6}, {"teraflops", shape.flops() / seconds / 1e12}};
}

Json json_of(const BenchRow& row) {
  const auto timing_json = [&](const GemmCandidate& timing) {
    Json json = speed_json(row.shape, timing.seconds);
    json["configuration"] = json_of(timing.options);
    return json;
  };
  Json candidates = Json::array();
  for (const GemmCandidate& timing : row.candidates) candidates.push_back(timing_json(timing));
  return {{"group", row.group},
          {"shape", json_of(row.shape)},
          {"ours", timing_json(row.ours)},
          {"tuned", row.is_tuned},
          {"model", timing_json(row.model)},
          {"baseline", row.baseline_seconds ? speed_json(row.shape, *row.baseline_seconds) : Json()},
          {"ratio", or_null(row.ratio())},
          {"model_ratio", or_null(row.model_ratio())},
          {"candidates", candidates}};
}

Json json_of(const BenchResult& result) {
  Json rows = Json::array();
  for (const BenchRow& row : result.rows) rows.push_back(json_of(row));
  Json groups = Json::array();
  for (const BenchGroup& group : result.groups) {
    groups.push_back({{"name", group.name},
                      {"rows", group.rows},
                      {"teraflops", group.teraflops},
                      {"ratio", or_null(group.ratio)},
                      {"model_ratio", or_null(group.model_ratio)}});
  }
  Json checks = Json::array();
  for (const BenchCheck& check : result.checks) {
    checks.push_back({{"shape", json_of(check.shape)}, {"configuration", json_of(check.options)}});
    checks.back().update(json_of(check.result));
  }
  return {{"device", result.device.name},
          {"description", result.device.description},
          {"simulated", result.simulated},
          {"baseline", or_null(result.baseline)},
          {"dtype", name_of(result.formats.input)},
          {"out_dtype", name_of(result.formats.output)},
          {"layout", result.formats.layout},
          {"epilogue", result.swiglu ? "swiglu" : "none"},
          {"fast_fp8_sums", result.fast_fp8_sums},
          {"stored_in", or_null(result.stored_in)},
          {"rows", rows},
          {"groups", groups},
          {"checks", checks}};
}

Json json_of(const ReadCost& cost) {
  return {{"instruction", cost.instruction},
          {"bytes", cost.bytes},
          {"reads", cost.reads},
          {"phases", cost.phases},
          {"bank_conflicts", cost.bank_conflicts},
          {"phases_assumed", cost.phases_assumed}};
}

Json json_of(const LayoutResult& result) {
  const Drawing& drawing = result.drawing;
  Json panels = Json::object();
  for (const Panel& panel : drawing.panels) panels[panel.name] = panel.rows;
  return {{"heading", drawing.heading},
          {"panels", panels},
          {"cost", drawing.cost ? json_of(*drawing.cost) : Json()},
          {"output", or_null(result.output_path)}};
}

}  // namespace

std::string json_report(const Result& result) {
  const Json json = std::visit([](const auto& held) { return json_of(held); }, result);
  // A path may be any bytes, and JSON must be UTF-8. In ASCII, nothing in it can steer a terminal.
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace wavesmith::cli
