// Chooses an implementation by the chip's features, and asks it for configurations.
#include "support/fail.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith {

const Implementation& choose_implementation(const Target& target, const Specialization& spec) {
  std::vector<std::string> reasons;
  for (const Implementation& implementation : spec.op().implementations) {
    const auto missing =
        std::ranges::find_if(implementation.needs, [&](Feature feature) { return !target.has(feature); });
    if (missing != implementation.needs.end()) {
      reasons.push_back(fmt::format("\"{}\" needs the feature {}", implementation.name, name_of(*missing)));
    } else if (implementation.applies && !implementation.applies(spec)) {
      reasons.push_back(fmt::format("\"{}\" does not take these arguments", implementation.name));
    } else {
      return implementation;
    }
  }
  fail("{} has no implementation of \"{}\": {}.", target.name, spec.to_string(),
       joined(reasons, std::identity(), "; "));
}

std::vector<Candidate> rank_configurations(const RankRequest& request) {
  if (request.compute_units < 0) fail("a chip cannot have {} compute units.", request.compute_units);
  const Implementation& implementation = choose_implementation(request.target, request.spec);
  if (!implementation.rank) {
    request.pinned.require_names({});
    return {Candidate()};
  }
  RankRequest explicit_request = request;
  if (request.compute_units == 0) explicit_request.compute_units = request.target.compute_units;
  std::vector<Candidate> candidates = implementation.rank(explicit_request);
  if (candidates.empty())
    fail("\"{}\" has no configuration with \"{}\".", request.spec.to_string(), request.pinned.to_string());
  return candidates;
}

std::function<std::vector<Candidate>(const RankRequest&)> among(
    const std::vector<std::string>& configurations) {
  std::vector<Candidate> all;
  for (const std::string& text : configurations) all.push_back({Settings::parse(text)});
  return [all](const RankRequest& request) {
    std::vector<Candidate> agreeing = all;
    std::erase_if(agreeing, [&](const Candidate& one) {
      return one.configuration.with(request.pinned) != one.configuration;
    });
    if (!agreeing.empty()) return agreeing;
    fail("\"{}\" has no configuration with \"{}\".\n  It has: {}.", request.spec.op().name,
         request.pinned.to_string(),
         joined(all, [](const Candidate& one) { return one.configuration.to_string(); }, "; "));
  };
}

}  // namespace wavesmith
