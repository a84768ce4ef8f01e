// Runs problems once, and holds them to their operator's reference.
#include <cmath>
#include <cstring>

#include "commands.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

void add_verification(const Verification& result, Report& report) {
  Json json = {{"passed", result.wrong == 0},           {"elements", result.elements},
               {"compared", result.compared},           {"wrong", result.wrong},
               {"largest_error", result.largest_error}, {"first_wrong", nullptr}};
  const std::string scope =
      result.compared < result.elements
          ? fmt::format("{} of {} elements, evenly spread", result.compared, result.elements)
          : fmt::format("all {} elements", result.elements);
  std::string text =
      fmt::format("verified against f64: {}; largest error {:.3g}\n", scope, result.largest_error);
  if (const std::optional<Mismatch>& wrong = result.first_wrong) {
    json["first_wrong"] = {{"output", wrong->output},
                           {"index", wrong->index},
                           {"found", wrong->found},
                           {"exact", wrong->exact},
                           {"bound", wrong->bound}};
    text =
        fmt::format("FAILED against f64: {} wrong among {}\n  {}\n", result.wrong, scope, wrong->to_string());
    report.failed = true;
  }
  report.add({{"verification", json}}, text);
}

// It goes by the bits, as decoding every element would take longer than the benchmark.
std::optional<std::int64_t> first_nan(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.bytes());
  buffer.read(bytes);
  const int size = byte_size(buffer.element());
  const std::uint64_t infinity = encode(buffer.element(), HUGE_VAL);
  const std::uint64_t magnitude = ~0ULL >> (65 - 8 * size);
  for (std::int64_t index = 0; index * size < std::ssize(bytes); ++index) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes[index * size], size);
    if ((bits & magnitude) > infinity) return index;
  }
  return std::nullopt;
}

}  // namespace

Report run_once(const Plan& plan, const Problem& problem, const DeviceChoice& choice,
                const std::optional<VerifyOptions>& verifying) {
  const Device& device = plan.device();
  Report report = {problem.json()};
  report.add({{"device", device.name()},
              {"implementation", plan.implementation().name},
              {"configuration", problem.configuration_json(plan.configuration())},
              {"verification", nullptr}},
             fmt::format("{} {}, on {}: {}\n", problem.call.op().name, problem.text(), device.name(),
                         plan.configuration().to_string()));
  std::vector<std::string> kernels;
  for (const Kernel& kernel : kernels_of(plan.recipe())) kernels.push_back(kernel.name());
  const auto launch = [&] {
    run_checked(device, choice, kernels, [&] { plan.run(problem.call); }, report);
    if (report.failed) throw Error("the check failed, so there is nothing to compare.");
  };
  try {
    if (verifying) {
      add_verification(verify(device, problem.call, launch, *verifying), report);
    } else {
      launch();
    }
  } catch (const Error&) {
    if (!report.failed) throw;
  }
  return report;
}

// The reference compares a sample of a large output. A missed element stays NaN, so all are searched for
// that.
std::optional<std::string> find_error(const Device& device, const Call& call,
                                      const std::function<void()>& launch) try {
  const Verification result = verify(device, call, launch, {.budget = 1 << 23});
  if (result.first_wrong) return result.first_wrong->to_string();
  for (const Declaration& output : call.signature().declarations) {
    if (!output.is_output() || !call.has(output.name) || !is_float(call.dtype(output.name))) continue;
    if (result.compared == result.elements || call.keeps_content_of(call.signature().index_of(output.name)))
      continue;
    if (const auto index = first_nan(call.tensor(output.name).buffer))
      return fmt::format("element {} of \"{}\" is NaN", *index, output.name);
  }
  return std::nullopt;
} catch (const Error& error) {
  if (error.kind() != Error::Kind::fault) throw;
  return error.what();
}

Report run(const VerifyRequest& request) {
  DeviceChoice choice = request.device;
  const Device first = open_device(choice);
  choice.name = first.name();
  const std::vector<Settings> cases =
      request.settings.empty() ? samples_for(*request.op, first.target()) : std::vector{request.settings};
  if (cases.empty())
    refuse("\"{}\" has no sample that {} can run.\n  Give a --shape.", request.op->name, first.name());
  Report report = {{{"operator", request.op->name}, {"device", first.name()}}};
  for (const Settings& settings : cases) {
    // A checker's findings and profile add up over its device's life.
    const Device device = choice.check ? open_device(choice) : first;
    // A sample is complete as it is, even where it leaves an axis of the shape to a default.
    Problem problem = request.settings.empty()
                          ? Problem{sample_call(*request.op, device.target(), settings), settings}
                          : Problem::of(*request.op, device.target(), settings);
    problem.require_memory(device, problem.bytes());
    const Plan plan(device, problem.call, request.configurations.front());
    problem.call = with_sample_data(device, problem.call);
    report.append("cases", run_once(plan, problem, choice, VerifyOptions()));
  }
  const std::size_t skipped =
      request.settings.empty() ? request.op->reference.samples.size() - cases.size() : 0;
  report.add({{"passed", !report.failed}, {"skipped", skipped}});
  if (skipped > 0)
    report.text += fmt::format("Samples skipped, as they need a feature that the chip lacks: {}\n", skipped);
  return report;
}

}  // namespace wavesmith::cli
