// For each shape: check every contender, find each side's fastest, and time the two winners afresh.
#include <algorithm>
#include <cmath>

#include "bench/device_check.hpp"
#include "bench/shapes_file.hpp"
#include "bench/workload.hpp"
#include "configuration.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

std::size_t index_of_least(const std::vector<double>& seconds) {
  return std::ranges::min_element(seconds) - seconds.begin();
}

std::optional<BlasLt> open_baseline(const Device& device, const Stream& stream) {
  if (device.is_simulated()) {
    note("{} is simulated: there is no baseline, and large shapes take hours.", device.name());
    return std::nullopt;
  }
  try {
    return BlasLt(device, stream);
  } catch (const Error& error) {
    note("warning: there is no baseline: {}", error.what());
    return std::nullopt;
  }
}

class Bench {
 public:
  Bench(const BenchRequest& request, Device device)
      : formats_(request.formats),
        candidates_(request.candidates),
        device_(std::move(device)),
        method_(Method::on(device_)),
        stream_(device_.create_stream()),
        random_(device_, formats_.input),
        check_(device_, formats_.input, formats_.output),
        baseline_(open_baseline(device_, stream_)) {}

  [[nodiscard]] std::optional<std::string> baseline_name() const {
    return baseline_ ? std::optional(baseline_->name()) : std::nullopt;
  }

  [[nodiscard]] BenchRow measure(const ShapeRow& wanted) const {
    const Workload work(device_, stream_, random_, wanted.shape, formats_);
    BenchRow row = {wanted.group, wanted.shape};
    const GemmPlan plan = fastest_plan(work, row.candidates);
    std::vector<Multiply> winners = {running(plan)};
    if (std::optional<Multiply> theirs = fastest_baseline(work)) winners.push_back(*theirs);

    const std::vector<double> seconds = work.time(winners, method_.rounds);
    row.ours = {plan.options(), seconds.front()};
    if (seconds.size() > 1) row.baseline_seconds = seconds.back();
    return row;
  }

 private:
  [[nodiscard]] Multiply running(const GemmPlan& plan) const {
    return [plan, this](const GemmArguments& arguments) { plan.run(arguments, stream_); };
  }

  [[nodiscard]] std::optional<std::string> find_error(const Workload& work, const Multiply& multiply) const {
    stream_.fill(work.first().c.buffer, 0xFF);  // NaN, so that nobody passes with an earlier result.
    multiply(work.first());
    return check_.find_error(work.first());
  }

  // A search passes over the combinations that the chip cannot run.
  [[nodiscard]] std::vector<GemmPlan> make_plans(const GemmSpec& spec) const {
    std::vector<GemmPlan> plans;
    for (const GemmOptions& options : candidates_) {
      try {
        plans.emplace_back(device_, spec, options);
      } catch (const Error& error) {
        if (candidates_.size() == 1 || error.kind() == Error::Kind::fault) throw;
        note("  skipping {}: {}", configuration_text(options), error.what());
      }
    }
    if (plans.empty()) refuse("{} can run none of the combinations.", device_.name());
    return plans;
  }

  GemmPlan fastest_plan(const Workload& work, std::vector<Timing>& search) const {
    const std::vector<GemmPlan> plans = make_plans(GemmSpec::of(work.first()));
    std::vector<Multiply> contenders;
    for (const GemmPlan& plan : plans) {
      contenders.push_back(running(plan));
      if (const auto error = find_error(work, contenders.back())) {
        throw Error(
            fmt::format("our product is wrong with {}: {}.", configuration_text(plan.options()), *error),
            Error::Kind::fault);
      }
    }
    if (plans.size() == 1) return plans.front();
    const std::vector<double> seconds = work.time(contenders, method_.search_rounds);
    for (std::size_t i = 0; i < plans.size(); ++i) {
      search.push_back({plans[i].options(), seconds[i]});
      note("  {:9.1f} us  {}", seconds[i] * 1e6, configuration_text(plans[i].options()));
    }
    return plans[index_of_least(seconds)];
  }

  [[nodiscard]] std::optional<Multiply> fastest_baseline(const Workload& work) const {
    if (!baseline_) return std::nullopt;
    std::vector<Multiply> contenders = baseline_->candidates(work.first(), formats_.layout);
    std::erase_if(contenders, [&](const Multiply& multiply) {
      const auto error = find_error(work, multiply);
      if (error) note("  warning: passing over a kernel of {}: {}.", baseline_->name(), *error);
      return error.has_value();
    });
    if (!contenders.empty()) return contenders[index_of_least(work.time(contenders, method_.search_rounds))];
    note("  warning: {} has no kernel for this product, so it has no baseline.", baseline_->name());
    return std::nullopt;
  }

  Formats formats_;
  std::vector<GemmOptions> candidates_;
  Device device_;
  Method method_;
  Stream stream_;
  RandomFill random_;
  DeviceCheck check_;
  std::optional<BlasLt> baseline_;
};

// Before any time is spent on the rows above it.
void check_row(const BenchRequest& request, const Device& device, const ShapeRow& row) try {
  const auto& [input, output, layout] = request.formats;
  const Shape& shape = row.shape;
  const double bytes =
      (shape.a_elements() + shape.b_elements()) * byte_size(input) + shape.c_elements() * byte_size(output);
  if (device.is_simulated()) require_host_memory(bytes, shape.to_string());
  std::ignore = device.allocate(u8, static_cast<std::int64_t>(std::min(bytes, 0x1p62)));
  // With a search, only the number formats must suit the chip.
  gemm_kernel(device.target(), GemmSpec::dense(shape.m, shape.n, shape.k, input, output, layout),
              request.candidates.size() == 1 ? request.candidates.front() : GemmOptions());
} catch (const Error& error) {
  refuse("{}:{}: {}", request.shapes_path, row.line, error.what());
}

// Each launch gets a fresh device, so that its profile is its own.
std::vector<BenchCheck> check_candidates(const BenchRequest& request, const DeviceChoice& choice,
                                         const std::vector<ShapeRow>& rows) {
  std::vector<BenchCheck> checks;
  for (const ShapeRow& row : rows) {
    for (const GemmOptions& options : request.candidates) {
      const Device device = open_device(choice);
      const Workload work(device, device.wrap_stream(), RandomFill(device, request.formats.input), row.shape,
                          request.formats);
      std::optional<GemmPlan> plan;
      try {
        plan.emplace(device, GemmSpec::of(work.first()), options);
      } catch (const Error&) {
        continue;  // The search says why the chip cannot run it.
      }
      note("checking {} {}: {}", row.group, row.shape.to_string(), configuration_text(plan->options()));
      checks.push_back(
          {row.shape, plan->options(), run_checked(device, *plan, work.first(), choice.profile)});
      if (!checks.back().result.passed()) return checks;
    }
  }
  return checks;
}

std::vector<BenchGroup> geometric_means(const std::vector<BenchRow>& rows) {
  std::vector<BenchGroup> groups;
  for (const BenchRow& row : rows) {
    auto group = std::ranges::find(groups, row.group, &BenchGroup::name);
    if (group == groups.end()) group = groups.insert(group, {.name = row.group, .teraflops = 1, .ratio = 1});
    const double share = 1.0 / static_cast<double>(std::ranges::count(rows, row.group, &BenchRow::group));
    ++group->rows;
    group->teraflops *= std::pow(row.shape.flops() / row.ours.seconds / 1e12, share);
    const std::optional<double> ratio = row.ratio();
    group->ratio =
        group->ratio && ratio ? std::optional(*group->ratio * std::pow(*ratio, share)) : std::nullopt;
  }
  return groups;
}

}  // namespace

BenchResult run(const BenchRequest& request) {
  const std::vector<ShapeRow> wanted = read_shapes(request.shapes_path, request.groups);
  DeviceChoice checked = request.device;
  if (checked.check) checked.name = open_device(checked).name();  // `auto` then means a simulator.
  // The many launches that are timed need no checker.
  const Device device = open_device({checked.name, checked.seed, checked.resident});
  for (const ShapeRow& row : wanted) check_row(request, device, row);

  const Bench bench(request, device);
  BenchResult result = {device.info(), device.is_simulated(), bench.baseline_name(), request.formats};
  if (checked.check) result.checks = check_candidates(request, checked, wanted);
  if (result.failed()) {
    note("wavesmith: the check failed, so nothing was timed.");
    return result;
  }
  for (const ShapeRow& row : wanted) {
    note("[{}/{}] {} {}", result.rows.size() + 1, wanted.size(), row.group, row.shape.to_string());
    const BenchRow& done = result.rows.emplace_back(bench.measure(row));
    if (const auto ratio = done.ratio()) note("  {:.1f} us, ratio {:.3f}", done.ours.seconds * 1e6, *ratio);
  }
  result.groups = geometric_means(result.rows);
  return result;
}

}  // namespace wavesmith::cli
