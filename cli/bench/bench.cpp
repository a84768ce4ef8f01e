// For each shape: tune it if that is asked, verify every contender, and time the winners afresh.
#include <algorithm>
#include <cmath>

#include "bench/shapes_file.hpp"
#include "commands.hpp"
#include "front_door.hpp"
#include "messages.hpp"
#include "wavesmith/operator/estimate.hpp"

namespace wavesmith::cli {
namespace {

struct BenchRow {
  std::string group;
  Problem problem;
  Json check;  // Of its last configuration.
};

bool pins_configuration(const BenchRequest& request) {
  return request.configurations != std::vector{Settings()};
}

std::vector<SizeRow> wanted_rows(const BenchRequest& request) {
  if (!request.shapes_path) return {{.group = "all"}};
  if (gives_shape(*request.op, request.settings)) refuse("give --shape or --shapes, not both.");
  const FrontDoor& door = front_door_of(*request.op);
  SizeColumns columns = {.required = shape_axes(*request.op), .synonyms = door.column_synonyms};
  // A list of GEMMs often has a column "batch" that is the model's, and is already part of m.
  for (const std::string& axis : request.op->signature.free_axes()) {
    if (!door.is_matmul && std::ranges::count(columns.required, axis) == 0) columns.optional.push_back(axis);
  }
  for (const Declaration& argument : request.op->signature.declarations) {
    if (argument.kind == Declaration::Kind::flag) columns.flags.push_back(argument.name);
  }
  return read_sizes(*request.shapes_path, request.groups, columns);
}

Problem problem_of(const BenchRequest& request, const Target& target, const SizeRow& row) {
  Settings settings = front_door_of(*request.op).with_usual_types(request.settings, true);
  for (const auto& [name, size] : row.sizes) settings.set(name, size);
  return Problem::of(*request.op, target, settings);
}

// A bad row is refused before any time is spent on those above it.
BenchRow prepare_row(const BenchRequest& request, const Device& device, const SizeRow& row) try {
  const Problem problem = problem_of(request, device.target(), row);
  problem.require_memory(device, problem.bytes() * (device.is_simulated() ? 2 : 1));
  std::ignore = device.allocate(u8, static_cast<std::int64_t>(std::min(2 * problem.bytes(), 0x1p62)));
  // With a search, only the problem itself must suit the chip.
  const Settings pinned = request.configurations.size() == 1 ? request.configurations.front() : Settings();
  std::ignore = rank_configurations({device.target(), specialize(problem.call), pinned, 0, false});
  return {row.group, problem};
} catch (const Error& error) {
  if (!request.shapes_path) throw;
  refuse("{}:{}: {}", *request.shapes_path, row.line, error.what());
}

// A search passes over the combinations that the chip cannot run.
std::optional<Plan> listed_plan(const BenchRequest& request, const Device& device, const Call& call,
                                const Settings& pinned) try {
  return Plan(device, call, pinned);
} catch (const Error& error) {
  if (request.configurations.size() == 1 || error.kind() == Error::Kind::fault) throw;
  note("  skipping {}: {}", pinned.to_string(), error.what());
  return std::nullopt;
}

// Stops at the first launch that fails. Each gets a fresh device, so that its profile is its own.
void check_rows(const BenchRequest& request, const DeviceChoice& choice, std::vector<BenchRow>& rows,
                Report& report) {
  for (BenchRow& row : rows) {
    for (const Settings& pinned : request.configurations) {
      const Device device = open_device(choice);
      const std::optional<Plan> plan = listed_plan(request, device, row.problem.call, pinned);
      if (!plan) continue;
      Report launch =
          run_once(*plan, {with_sample_data(device, row.problem.call), row.problem.settings}, choice, {});
      row.check = launch.json["check"];
      launch.json = {{"shape", launch.json["shape"]}, {"configuration", launch.json["configuration"]}};
      launch.add(row.check);
      report.append("checks", launch);
      if (report.failed) return;
    }
  }
}

std::optional<Baseline> open_baseline(const BenchRequest& request, const Device& device) try {
  const auto open = front_door_of(*request.op).open_baseline;
  if (open == nullptr || !request.wants_baseline || device.is_simulated()) return std::nullopt;
  return open(device);
} catch (const Error& error) {
  note("warning: there is no baseline: {}", error.what());
  return std::nullopt;
}

Contender verified(const Trials& trials, const Plan& plan) {
  const Call& call = trials.sets().front();
  const auto error = find_error(plan.device(), call, [&] { plan.run(call); });
  if (!error) return trials.contender(plan);
  throw Error(fmt::format("\"{}\" gives a wrong result with \"{}\": {}.", call.op().name,
                          plan.configuration().to_string(), *error),
              Error::Kind::fault);
}

std::vector<Candidate> search_listed(const BenchRequest& request, const Device& device,
                                     const Trials& trials) {
  std::vector<Candidate> search;
  std::vector<Contender> contenders;
  for (const Settings& pinned : request.configurations) {
    if (const std::optional<Plan> plan = listed_plan(request, device, trials.sets().front(), pinned)) {
      search.push_back({plan->configuration()});
      contenders.push_back(verified(trials, *plan));
    }
  }
  if (search.empty()) refuse("{} can run none of the combinations.", device.name());
  const std::vector<double> seconds = trials.time(contenders, TimingMethod::on(device).for_search());
  for (std::size_t i = 0; i < search.size(); ++i) {
    search[i].seconds = seconds[i];
    note("  {:9.1f} us  {}", seconds[i] * 1e6, search[i].configuration.to_string());
  }
  return search;
}

Json measure(const BenchRequest& request, const Device& device, const std::optional<Baseline>& baseline,
             const BenchRow& row) {
  const Call call = with_sample_data(device, row.problem.call);
  const Specialization spec = specialize(call);
  std::vector<Candidate> search;
  if (request.tunes) search = tune(device, call, {.candidates = request.tuned_candidates}).search;
  const TimingMethod method = TimingMethod::on(device);
  const Trials trials(device, call, method);
  std::optional<Settings> chosen =
      pins_configuration(request) ? request.configurations.front() : TuningFile().find(device, spec);
  if (request.configurations.size() > 1) {
    search = search_listed(request, device, trials);
    chosen = std::ranges::min(search, {}, &Candidate::seconds).configuration;
  }
  const RankRequest untuned = RankRequest::on(device, spec, {}, false);
  const Plan model(device, spec, rank_configurations(untuned).front().configuration);
  const Plan ours = chosen ? Plan(device, spec, *chosen) : model;
  // Where the two are one, they get one time, so that noise does not pass for a difference.
  std::vector<Contender> winners = {verified(trials, ours)};
  if (ours.configuration() != model.configuration()) winners.push_back(verified(trials, model));
  const std::size_t model_index = winners.size() - 1;
  const std::optional<Contender> theirs = baseline ? baseline->fastest(trials) : std::nullopt;
  if (theirs) winners.push_back(*theirs);
  if (baseline && !theirs) note("  warning: {} has no kernel for this problem.", baseline->name);
  const std::vector<double> seconds = trials.time(winners, method);

  const auto timing = [&](double time, const Settings* configuration) {
    Json json = {{"microseconds", time * 1e6},
                 {"teraflops", flops_of(call) / time / 1e12},
                 {"gigabytes_per_second", bytes_of(call) / time / 1e9}};
    if (configuration != nullptr) json["configuration"] = row.problem.configuration_json(*configuration);
    return json;
  };
  Json json = row.problem.json();
  json.update({{"group", row.group},
               {"ours", timing(seconds[0], &ours.configuration())},
               {"tuned", chosen && !pins_configuration(request)},
               {"model", timing(seconds[model_index], &model.configuration())},
               {"baseline", theirs ? timing(seconds.back(), nullptr) : Json()},
               {"ratio", theirs ? Json(seconds.back() / seconds[0]) : Json()},
               {"model_ratio", theirs ? Json(seconds.back() / seconds[model_index]) : Json()},
               {"candidates", Json::array()},
               {"check", row.check}});
  json.update(timing(seconds[0], &ours.configuration()));
  if (request.estimates) {
    const Plan emulated(Device::open(fmt::format("emu:{}", device.target().name)), spec,
                        ours.configuration());
    const Estimate estimated = estimate(emulated, row.problem.call, {.details = false});
    json["estimated_microseconds"] = estimated.seconds() * 1e6;
    json["estimate_notes"] = Json::array();
    for (const LaunchEstimate& launch : estimated.launches) {
      for (const std::string& warning : launch.warnings)
        json["estimate_notes"].push_back(fmt::format("{}: {}", launch.kernel, warning));
    }
  }
  for (const Candidate& one : search) json["candidates"].push_back(timing(one.seconds, &one.configuration));
  return json;
}

// A simulator's time is no measurement of the chip, so it is left out.
void add_estimates(const Device& device, const std::vector<BenchRow>& rows, Report& report) {
  Table table = {{"problem", "measured us", "estimated us", "estimated / measured"}};
  const auto on_gpu = [&](double figure) { return device.is_simulated() ? Json() : Json(figure); };
  std::string notes;
  for (const BenchRow& row : rows) {
    const Json& done = report.json["rows"][table.size() - 1];
    const auto measured = done["microseconds"].get<double>();
    const auto estimated = done["estimated_microseconds"].get<double>();
    table.push_back({row.problem.text(), on_gpu(measured), estimated, on_gpu(estimated / measured)});
    for (const Json& note : done["estimate_notes"])
      notes += fmt::format("note: {}: {}\n", row.problem.text(), note.get<std::string>());
  }
  report.text += '\n' + table_text(table, "<>>>") + notes;
}

// A mean is null unless every row of the group has that figure.
void add_geometric_means(Report& report) {
  Json members = Json::object();
  for (const Json& row : report.json["rows"]) members[row["group"].get<std::string>()].push_back(row);
  Table table = {{"geometric mean", "rows", "TFLOP/s", "GB/s", "ratio", "model's"}};
  for (const auto& [name, rows] : members.items()) {
    Json group = {{"name", name}, {"rows", rows.size()}};
    for (const char* figure : {"teraflops", "gigabytes_per_second", "ratio", "model_ratio"}) {
      double logarithms = 0;
      for (const Json& row : rows)
        logarithms += row[figure].is_null() ? NAN : std::log(row[figure].get<double>());
      group[figure] =
          std::isnan(logarithms) ? Json() : Json(std::exp(logarithms / static_cast<double>(rows.size())));
    }
    table.emplace_back(group.begin(), group.end());
    report.json["groups"].push_back(group);
  }
  report.text += table_text(table, "<>>>>>");
}

// Nothing runs, so this needs no memory for the tensors.
Report tune_by_estimate(const BenchRequest& request, const std::vector<SizeRow>& wanted) {
  if (request.device.check) refuse("--timing runs no kernel, so there is nothing to check.");
  const Target& target = open_device({request.device.name}).target();
  timing_terms(target);  // Refuses a chip that has no model.
  const Device device = Device::open(fmt::format("emu:{}", target.name));
  Report report;
  report.add(
      {{"operator", request.op->name}, {"device", device.name()}, {"estimated", true}, {"stored_in", Json()}},
      fmt::format("These are the timing model's estimates for {}. Nothing was measured or stored.\n\n",
                  target.name));
  Table table = {{"group", "problem", "estimated us", "default's", "configuration"}};
  for (const SizeRow& row : wanted) {
    const Problem problem = problem_of(request, target, row);
    note("[{}/{}] {} {}", table.size(), wanted.size(), row.group, problem.text());
    const TuneResult result =
        tune(device, problem.call, {.candidates = request.tuned_candidates, .file = {}, .by_estimate = true});
    const auto described = [&](const Candidate& candidate) {
      return Json{{"estimated_microseconds", candidate.seconds * 1e6},
                  {"configuration", problem.configuration_json(candidate.configuration)}};
    };
    const Candidate best = std::ranges::min(result.finalists, {}, &Candidate::seconds);
    Json json = problem.json();
    json.update(described(best));
    json["group"] = row.group;
    for (const Candidate& candidate : result.search) json["candidates"].push_back(described(candidate));
    report.json["rows"].push_back(json);
    table.push_back({row.group, problem.text(), best.seconds * 1e6, result.search.front().seconds * 1e6,
                     best.configuration.to_string()});
  }
  report.text += table_text(table, "<<>><");
  return report;
}

}  // namespace

Report run(const BenchRequest& request) {
  if (request.tunes && pins_configuration(request))
    refuse("--tune chooses the configuration, so it takes none of its options.");
  const std::vector<SizeRow> wanted = wanted_rows(request);
  if (request.tunes_by_estimate) return tune_by_estimate(request, wanted);
  DeviceChoice checked = request.device;
  if (checked.check) checked.name = open_device(checked).name();  // `auto` then means a simulator.
  // The many launches that are timed need no checker.
  const Device device = open_device({checked.name, checked.seed, checked.resident});
  if (request.estimates) timing_terms(device.target());  // Refuses a chip that has no model.
  std::vector<BenchRow> rows;
  for (const SizeRow& row : wanted) rows.push_back(prepare_row(request, device, row));
  if (device.is_simulated())
    note("{} is simulated: large shapes take hours, and no winner is stored.", device.name());
  const std::optional<Baseline> baseline = open_baseline(request, device);
  const bool stores = request.tunes && !device.is_simulated();

  Report report = {rows.front().problem.json()};
  for (const char* of_one_row : {"shape", "settings"}) report.json.erase(of_one_row);
  report.add({{"device", device.name()},
              {"description", device.info().description},
              {"simulated", device.is_simulated()},
              {"baseline", baseline ? Json(baseline->name) : Json()},
              {"stored_in", stores ? Json(TuningFile().path()) : Json()}});
  for (const char* list : {"rows", "groups", "checks"}) report.json[list] = Json::array();
  if (checked.check) check_rows(request, checked, rows, report);
  if (report.failed) {
    note("wavesmith: the check failed, so nothing was timed.");
    return report;
  }

  Table table = {{"group", "problem", "us", "TFLOP/s", "GB/s", "baseline us", "ratio", "model us", "ratio",
                  "configuration"}};
  for (const BenchRow& row : rows) {
    note("[{}/{}] {} {}", table.size(), rows.size(), row.group, row.problem.text());
    const Json& done = report.json["rows"].emplace_back(measure(request, device, baseline, row));
    table.push_back(
        {row.group, row.problem.text(), done["microseconds"], done["teraflops"], done["gigabytes_per_second"],
         done["baseline"].is_null() ? Json() : done["baseline"]["microseconds"], done["ratio"],
         done["model"]["microseconds"], done["model_ratio"],
         (done["tuned"] == true ? "tuned: " : "") + done["configuration"]["text"].get<std::string>()});
  }
  report.text += fmt::format("{} on {} ({})\n", request.op->name, device.name(), device.info().description);
  if (device.is_simulated())
    report.text += "These are the simulator's times on this CPU, and say nothing about a GPU's.\n";
  if (baseline)
    report.text += fmt::format("The baseline is {}. Above a ratio of 1, we are faster.\n", baseline->name);
  if (stores) report.text += fmt::format("The winners are stored in {}.\n", TuningFile().path());
  report.text += '\n' + table_text(table, "<<>>>>>>><") + '\n';
  add_geometric_means(report);
  if (request.estimates) add_estimates(device, rows, report);
  return report;
}

}  // namespace wavesmith::cli
