#include <algorithm>

#include "configuration.hpp"
#include "messages.hpp"
#include "report.hpp"

namespace wavesmith::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

// `alignments` has a `<` or a `>` for each column.
std::string table_text(const Table& table, std::string_view alignments) {
  std::vector<std::size_t> widths(alignments.size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += alignments[i] == '<' ? fmt::format("{:<{}}  ", row[i], widths[i])
                                   : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string types_text(const Formats& formats) {
  return fmt::format("{} -> {}", name_of(formats.input), name_of(formats.output));
}

std::string text_of(const DevicesResult& result) {
  Table table;
  for (const DeviceInfo& device : result.devices) {
    table.push_back(
        {device.name, fmt::format("{}{}{}", device.target == nullptr ? "unavailable: " : "",
                                  device.description, device.name == result.automatic ? " (auto)" : "")});
  }
  return table_text(table, "<<");
}

std::string text_of(const Verification& check) {
  std::string scope = fmt::format("all {} elements", check.elements);
  if (check.compared < check.elements) {
    scope = fmt::format("{} of {} elements ({} rows by {} columns{}, evenly spread)", check.compared,
                        check.elements, check.sample[1], check.sample[2],
                        check.sample[0] > 1 ? fmt::format(" of {} batches", check.sample[0]) : "");
  }
  if (!check.first_wrong)
    return fmt::format("verified against f64: {}; largest error {:.3g}\n", scope, check.largest_error);
  const auto& [index, found, exact, bound] = *check.first_wrong;
  return fmt::format(
      "FAILED against f64: {} wrong among {}\n  batch {}, row {}, column {} is {}, and should be {} within "
      "{:.3g}\n",
      check.wrong, scope, index[0], index[1], index[2], found, exact, bound);
}

std::string text_of(const std::vector<LineProfile>& profile) {
  Table table = {{"", "shared", "", "bank", "global bytes", "global bytes", "matrix"},
                 {"line", "instructions", "phases", "conflicts", "used", "moved", "instructions"}};
  for (const LineProfile& line : profile) {
    table.push_back({line.where.to_string(), std::to_string(line.shared_instructions),
                     std::to_string(line.shared_phases),
                     fmt::format("{}{}", line.phases_assumed ? "~" : "", line.bank_conflicts),
                     std::to_string(line.global_bytes_used), std::to_string(line.global_bytes_moved),
                     std::to_string(line.matrix_instructions)});
  }
  const bool any_assumed = std::ranges::any_of(profile, &LineProfile::phases_assumed);
  return table_text(table, "<>>>>>>") +
         (any_assumed ? "~ The phases are assumed: we know of no measurement of them on this chip.\n" : "");
}

std::string text_of(const CheckResult& check) {
  const std::size_t count = check.findings.size();
  std::string text = check.passed()
                         ? "checked: no findings\n"
                         : fmt::format("FAILED the check: {} finding{}\n", count, count == 1 ? "" : "s");
  if (check.profile) text += '\n' + text_of(*check.profile) + '\n';
  return text;
}

std::string text_of(const GemmResult& result) {
  std::string text =
      fmt::format("gemm {}{}, {}, on {}: {}\n", result.shape.to_string(),
                  result.shape.batches == 1 ? "" : fmt::format(", batch of {}", result.shape.batches),
                  types_text(result.formats), result.device, result.options.to_string());
  if (result.check) text += text_of(*result.check);
  if (result.verification) text += text_of(*result.verification);
  if (result.output_path) text += fmt::format("saved {}\n", *result.output_path);
  return text;
}

std::string text_of(const CompileResult& result) {
  const CompileRequest& request = result.request;
  const Kernel& kernel = result.compiled.kernel;
  Table table = {
      {"kernel", fmt::format("{} for {}", kernel.name(), kernel.target().name)},
      {"problem", request.attention ? fmt::format("{}, {}", request.attention->shape_text(),
                                                  name_of(request.attention->element))
                                    : fmt::format("{}, {}, layout {}", request.shape.to_string(),
                                                  types_text(request.formats), request.formats.layout)},
      {"threads", fmt::format("{} a block", kernel.options().threads)},
      {"shared memory", fmt::format("{} of {} bytes", kernel.shared_bytes(), kernel.target().shared_bytes)}};
  if (result.choice) {
    const GemmCandidate& chosen = result.choice->candidates.front();
    table.push_back({"configuration", chosen.options.to_string()});
    table.push_back({"cost model", result.choice->is_calibrated
                                       ? fmt::format("about {:.1f} us", chosen.seconds * 1e6)
                                       : "uncalibrated for this chip and type, so it gives no time"});
  }
  if (const std::optional<Resources>& used = result.compiled.resources) {
    const bool amd = kernel.target().is_amd();
    table.push_back(
        {"registers", fmt::format("{} a thread{}", used->registers,
                                  amd ? fmt::format(", {} scalar a wave", used->scalar_registers) : "")});
    table.push_back({"spills", fmt::format("{} bytes a thread", used->spilled_bytes)});
    table.push_back({"occupancy", fmt::format("blocks {}, waves {}, on each {}", used->blocks_per_unit,
                                              used->waves_per_unit, amd ? "CU" : "SM")});
  }
  std::string times;
  for (const auto& [stage, milliseconds] : result.compiled.times)
    times += fmt::format("{}{} {:.1f}", times.empty() ? "" : ", ", stage, milliseconds);
  table.push_back({"milliseconds", times});
  for (const std::string& variant : result.variants) table.push_back({"variant", variant});
  if (request.output_path) {
    table.push_back({"saved", fmt::format("{} ({}, {} bytes)", *request.output_path, request.emit,
                                          result.emitted_bytes)});
  }
  return table_text(table, "<<");
}

std::string text_of(const RunResult& result) {
  const auto sizes = [](const Grid& grid) { return fmt::format("{}x{}x{}", grid.x, grid.y, grid.z); };
  std::string text = fmt::format("{} on {}: {} blocks of {} threads\n", result.kernel, result.device,
                                 sizes(result.launch.blocks), sizes(result.launch.threads));
  if (result.check) text += text_of(*result.check);
  for (const std::string& path : result.output_paths) text += fmt::format("saved {}\n", path);
  return text;
}

std::string ratio_text(std::optional<double> ratio) { return ratio ? fmt::format("{:.3f}", *ratio) : "-"; }

std::string teraflops_text(double teraflops) {
  return teraflops < 1 ? fmt::format("{:.2g}", teraflops) : fmt::format("{:.1f}", teraflops);
}

std::string timings_text(const BenchResult& result) {
  Table rows = {{"group", "M", "N", "K", "us", "TFLOP/s", "baseline us", "TFLOP/s", "ratio", "model us",
                 "ratio", "configuration"}};
  for (const BenchRow& row : result.rows) {
    const auto time = [](std::optional<double> seconds) {
      return seconds ? fmt::format("{:.1f}", *seconds * 1e6) : "-";
    };
    const auto speed = [&](std::optional<double> seconds) {
      return seconds ? teraflops_text(row.shape.flops() / *seconds / 1e12) : "-";
    };
    rows.push_back({row.group, std::to_string(row.shape.m), std::to_string(row.shape.n),
                    std::to_string(row.shape.k), time(row.ours.seconds), speed(row.ours.seconds),
                    time(row.baseline_seconds), speed(row.baseline_seconds), ratio_text(row.ratio()),
                    time(row.model.seconds), ratio_text(row.model_ratio()),
                    (row.is_tuned ? "tuned: " : "") + row.ours.options.to_string()});
  }
  Table means = {{"geometric mean", "rows", "TFLOP/s", "ratio", "model's"}};
  for (const BenchGroup& group : result.groups)
    means.push_back({group.name, std::to_string(group.rows), teraflops_text(group.teraflops),
                     ratio_text(group.ratio), ratio_text(group.model_ratio)});

  std::string baseline = "There is no baseline.";
  if (result.baseline)
    baseline = fmt::format("The baseline is {}; a ratio above 1 means that we are faster.", *result.baseline);
  if (result.stored_in) baseline += fmt::format(" The winners are stored in {}.", *result.stored_in);
  if (result.simulated)
    baseline = "These are the simulator's times on this CPU, and say nothing about a GPU's.";
  return fmt::format("gemm {}{}{}, layout {}, on {} ({})\n{}\n\n{}\n{}", types_text(result.formats),
                     result.fast_fp8_sums ? ", fast sums" : "", result.swiglu ? ", SwiGLU" : "",
                     result.formats.layout, result.device.name, result.device.description, baseline,
                     table_text(rows, "<>>>>>>>>>><"), table_text(means, "<>>>>"));
}

std::string text_of(const BenchResult& result) {
  std::string text;
  for (const BenchCheck& check : result.checks)
    text +=
        fmt::format("{}, {}: {}", check.shape.to_string(), check.options.to_string(), text_of(check.result));
  return result.failed() ? text : text + timings_text(result);
}

std::string text_of(const AttentionVerification& check) {
  const std::string scope =
      check.compared == check.elements
          ? fmt::format("all {} elements", check.elements)
          : fmt::format("{} of {} elements (evenly spread queries)", check.compared, check.elements);
  if (!check.first_wrong)
    return fmt::format("verified against f64: {}; largest error {:.3g}\n", scope, check.largest_error);
  return fmt::format("FAILED against f64: {} wrong among {}\n  {}\n", check.wrong, scope,
                     check.first_wrong->to_string());
}

std::string text_of(const AttentionResult& result) {
  const AttentionProblem& problem = result.problem;
  std::string text = fmt::format("attention {}, {}, on {}: {}\n", problem.shape_text(),
                                 name_of(problem.element), result.device, problem.configuration_text());
  if (result.check) text += text_of(*result.check);
  if (result.verification) text += text_of(*result.verification);
  if (result.output_path) text += fmt::format("saved {}\n", *result.output_path);
  return text;
}

std::string text_of(const AttentionBenchResult& result) {
  std::string checks;
  for (const AttentionBenchRow& row : result.rows) {
    if (row.check) checks += fmt::format("{}: {}", row.problem.shape_text(), text_of(*row.check));
  }
  if (result.failed()) return checks;
  Table rows = {{"group", "shape", "us", "TFLOP/s", "configuration"}};
  for (const AttentionBenchRow& row : result.rows) {
    rows.push_back({row.group, row.problem.shape_text(), fmt::format("{:.1f}", row.seconds * 1e6),
                    teraflops_text(row.teraflops()), row.problem.configuration_text()});
  }
  Table means = {{"geometric mean", "rows", "TFLOP/s"}};
  for (const BenchGroup& group : result.groups)
    means.push_back({group.name, std::to_string(group.rows), teraflops_text(group.teraflops)});
  return fmt::format(
      "{}attention {}, on {} ({})\n{}\n\n{}\n{}", checks, name_of(result.rows.front().problem.element),
      result.device.name, result.device.description,
      result.simulated ? "These are the simulator's times on this CPU, and say nothing about a GPU's."
                       : "bench/attention.py times cuDNN and FlashAttention-2 beside us.",
      table_text(rows, "<<>><"), table_text(means, "<>>"));
}

std::string text_of(const LayoutResult& result) {
  return result.output_path ? fmt::format("saved {}\n", *result.output_path) : result.picture;
}

}  // namespace

std::string text_report(const Result& result) {
  return std::visit([](const auto& held) { return text_of(held); }, result);
}

}  // namespace wavesmith::cli
