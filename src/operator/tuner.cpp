// Finds an operator's fastest configuration: a quick search over the best ranked, then a final among few.
#include "wavesmith/operator/tuner.hpp"

#include "operator/parallel.hpp"
#include "sim/timing/estimator.hpp"
#include "support/fail.hpp"
#include "wavesmith/operator/estimate.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith {
namespace {

constexpr int most_candidates = 256;
constexpr std::size_t best_of_search = 4;

// A cost model's errors go by family, and its first places are often near twins. So each pick counts against
// the others of its families.
std::vector<Settings> varied_best(std::vector<Candidate> ranked, int count) {
  std::map<std::string, int> picks;
  std::vector<Settings> picked;
  while (std::ssize(picked) < count && !ranked.empty()) {
    const auto next = std::ranges::min_element(ranked, {}, [&](const Candidate& candidate) {
      double handicap = 1;
      for (const std::string& family : candidate.families) handicap += 0.02 * picks[family];
      return picked.empty() ? 0 : candidate.seconds * handicap;
    });
    for (const std::string& family : next->families) ++picks[family];
    picked.push_back(next->configuration);
    ranked.erase(next);
  }
  return picked;
}

// The first is the usual choice, which must work. Others that cannot be built are left out.
std::vector<Plan> compile_together(const Device& device, const Specialization& spec,
                                   const std::vector<Settings>& configurations) {
  std::vector<std::optional<Plan>> made(configurations.size());
  detail::for_each_in_parallel(static_cast<int>(made.size()), [&](int index) {
    try {
      made[index].emplace(device, spec, configurations[index]);
    } catch (const Error& error) {
      if (index == 0 || error.kind() == Error::Kind::fault) throw;
    }
  });
  std::vector<Plan> plans;
  for (const std::optional<Plan>& plan : made) {
    if (plan) plans.push_back(*plan);
  }
  return plans;
}

std::vector<Candidate> race(const Trials& trials, const std::vector<Plan>& plans,
                            const TimingMethod& method) {
  std::vector<Contender> contenders;
  for (const Plan& plan : plans) contenders.push_back(trials.contender(plan));
  const std::vector<double> seconds = trials.time(contenders, method);
  std::vector<Candidate> timings;
  for (std::size_t i = 0; i < plans.size(); ++i) timings.push_back({plans[i].configuration(), seconds[i]});
  return timings;
}

std::vector<Settings> finalists_of(const Operator& op, std::vector<Candidate> search) {
  std::vector<Settings> finalists = {search.front().configuration};
  std::ranges::sort(search, {}, &Candidate::seconds);
  std::vector<Settings> others;
  if (op.refinements) others = op.refinements(search.front().configuration);
  for (const Candidate& timing : std::span(search).first(std::min(best_of_search, search.size())))
    others.push_back(timing.configuration);
  for (const Settings& configuration : others) {
    if (std::ranges::count(finalists, configuration) == 0) finalists.push_back(configuration);
  }
  return finalists;
}

double estimated_seconds(const Plan& plan, const Call& like) {
  const Estimate estimated = estimate(plan, like, {.details = false});
  for (const LaunchEstimate& launch : estimated.launches) {
    if (std::ranges::count(launch.warnings, sim::timing::lacks_indices) == 0) continue;
    fail(
        "the timing model cannot rank this call's configurations, because the work of \"{}\" depends on what "
        "an earlier launch writes.\n  Tune it on a GPU.",
        launch.kernel);
  }
  return estimated.seconds();
}

TuneResult tune_by_estimate(const Device& device, const Specialization& spec, const Call& like,
                            const std::vector<Settings>& candidates) {
  std::ignore = estimate(device, [] {});  // Another device is refused before the work.
  const auto estimated = [&](const std::vector<Settings>& configurations) {
    std::vector<Candidate> timings;
    for (const Plan& plan : compile_together(device, spec, configurations))
      timings.push_back({plan.configuration(), estimated_seconds(plan, like)});
    return timings;
  };
  TuneResult result;
  result.is_estimate = true;
  result.search = estimated(candidates);
  result.finalists = estimated(finalists_of(spec.op(), result.search));
  result.winner = std::ranges::min(result.finalists, {}, &Candidate::seconds).configuration;
  return result;
}

// A configuration that skips work would win. The outputs are spoilt first, as they hold the rivals' results.
void require_right_result(const Plan& winner, const Call& call) {
  constexpr double budget = 1 << 26;
  const std::vector<Declaration>& declarations = call.signature().declarations;
  for (int index = 0; index < std::ssize(declarations); ++index) {
    // No reference knows what the caller's code does.
    if (declarations[index].kind == Declaration::Kind::code && call.has(index)) return;
    if (declarations[index].is_output() && call.has(index) && !call.keeps_content_of(index))
      winner.device().wrap_stream().fill(call.given_tensor(index)->buffer, 0xFF);
  }
  if (!call.op().reference.compute) return;
  const Verification result = verify(winner.device(), call, [&] { winner.run(call); }, {budget});
  if (!result.first_wrong) return;
  throw Error(fmt::format("\"{}\" gives a wrong result with \"{}\": {}.", call.op().name,
                          winner.configuration().to_string(), result.first_wrong->to_string()),
              Error::Kind::fault);
}

}  // namespace

TuneResult tune(const Device& device, const Call& like, const TuneOptions& options) {
  return tune(device, specialize(like), like, options);
}

TuneResult tune(const Device& device, const Specialization& spec, const Call& like,
                const TuneOptions& options) {
  if (options.candidates < 1 || options.candidates > most_candidates)
    fail("the tuner times 1 to {} candidates, not {}.", most_candidates, options.candidates);
  if (options.file)
    std::ignore = options.file->find(device, spec);  // A damaged file is refused before the work.
  const std::vector<Settings> candidates =
      varied_best(rank_configurations(RankRequest::on(device, spec)), options.candidates);
  if (options.by_estimate) return tune_by_estimate(device, spec, like, candidates);
  const TimingMethod method = options.method.value_or(TimingMethod::on(device));
  TuneResult result;
  {
    const Trials trials(device, like, method);
    result.search = race(trials, compile_together(device, spec, candidates), method.for_search());
  }
  // Some configurations are fast only while their blocks stay in step, or on some addresses. So the final has
  // long graphs and other buffers.
  const Trials trials(device, like, method);
  const std::vector<Plan> finalists = compile_together(device, spec, finalists_of(spec.op(), result.search));
  result.finalists = race(trials, finalists, method);
  const auto fastest =
      std::ranges::min_element(result.finalists, {}, &Candidate::seconds) - result.finalists.begin();
  const Plan& winner = finalists[device.is_simulated() ? 0 : fastest];
  require_right_result(winner, trials.sets().front());
  result.winner = winner.configuration();
  result.is_stored = options.file && !device.is_simulated();
  if (result.is_stored) options.file->store(device, spec, result.winner);
  return result;
}

}  // namespace wavesmith
