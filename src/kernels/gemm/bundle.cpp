// A GEMM for any M: a few configurations, of which each run picks one.
#include <algorithm>
#include <charconv>
#include <numeric>
#include <set>

#include <fmt/core.h>

#include "kernels/gemm/definition.hpp"
#include "kernels/gemm/variant.hpp"
#include "wavesmith/operator/tuning_file.hpp"

namespace wavesmith::kernels {
namespace {

// Where M is the contiguous axis, a format's promises hold for some M only. This takes them away, and gives
// the condition under which that is needed.
Formula relax_for_any_m(GemmSpec& spec) {
  std::int64_t unit = 1;
  std::int64_t most = max_gemm_extent;
  std::vector<TensorFormat*> formats = {&spec.a, &spec.c};
  for (TensorFormat& input : spec.inputs) formats.push_back(&input);
  for (TensorFormat* format : formats) {
    if (contiguous_axis_of(*format) != 1) continue;
    const int size = byte_size(format->element);
    unit = std::lcm(unit, std::lcm(std::max(format->alignment / size, 1), format->extent_multiple));
    most = std::min(most, format->max_pitch.value_or(most));
    *format = {format->element, 3, 1, size};
  }
  return unit == 1 && most == max_gemm_extent ? "" : fmt::format("m % {} != 0 || m > {}", unit, most);
}

struct Choice {
  std::int64_t up_to = 0;  // The largest M that it is for.
  GemmConfig config;
};

// Walks down from the largest M. Each kernel costs space and time to load, so a configuration is kept for as
// long as the model finds it nearly as good as the best.
std::vector<Choice> choose_for_each_m(const Target& target, const Card& card, GemmSpec spec,
                                      const GemmOptions& options,
                                      const std::map<std::int64_t, GemmOptions>& tuned) {
  constexpr double tolerance = 1.08;
  const std::int64_t given_m = spec.m;
  std::set<std::int64_t, std::greater<>> ladder = {given_m};
  for (std::int64_t m = 8; m <= 32768; m *= 2) ladder.insert(m);
  for (const auto& [m, winner] : tuned) ladder.insert(m);
  ladder.erase(0);
  std::vector<Choice> choices;
  for (const std::int64_t m : ladder) {
    spec.m = m;
    const auto best_with = [&](const GemmOptions& fixed) {
      return rank_gemm(target, spec, fixed, card.compute_units, card.memory_bandwidth).candidates.front();
    };
    const GemmCandidate best = best_with(tuned.contains(m) ? tuned.at(m) : options);
    if (!choices.empty()) {
      const GemmOptions& kept = choices.back().config.options;
      const bool may_differ = m != given_m && !tuned.contains(m);
      if (kept == best.options || (may_differ && best_with(kept).seconds <= tolerance * best.seconds))
        continue;
    }
    choices.push_back({m, choose_config(target, card, spec, best.options)});
  }
  std::ranges::reverse(choices);
  return choices;
}

// The stored winners for the products that differ from this one in M alone.
std::map<std::int64_t, GemmOptions> winners_for_each_m(const TunedOn& tuned, GemmSpec spec) {
  constexpr std::string_view before_m = "gemm ";
  std::map<std::int64_t, GemmOptions> winners;
  for (const std::string& key : tuned.file.keys(tuned.device)) {
    if (!key.starts_with(before_m)) continue;
    std::from_chars(key.data() + before_m.size(), key.data() + key.size(), spec.m);
    if (const std::optional<GemmOptions> winner = tuned.file.find(tuned.device, spec))
      winners[spec.m] = *winner;
  }
  return winners;
}

}  // namespace

std::vector<BundleVariant> gemm_variants_for_any_m(const RankRequest& request, const TunedOn* tuned) {
  const Target& target = request.target;
  const auto& spec = request.spec.as<GemmSpec>();
  const auto options = request.pinned.as<GemmOptions>();
  const Card card{request.compute_units, request.memory_bandwidth};
  const std::vector<Choice> choices = choose_for_each_m(
      target, card, spec, options,
      tuned != nullptr ? winners_for_each_m(*tuned, spec) : std::map<std::int64_t, GemmOptions>());
  std::vector<BundleVariant> variants = {without_groups()};
  const auto add = [&](const GemmSpec& promises, const GemmConfig& config, const Formula& when) {
    BundleVariant& variant = variants.emplace_back(gemm_variant(target, promises, config));
    variant.name = fmt::format("{}: {}", when.empty() ? "any other m" : when, variant.name);
    if (!when.empty()) variant.when = when;
  };
  GemmSpec relaxed = spec;
  if (const Formula when = relax_for_any_m(relaxed); !when.empty())
    add(relaxed, choose_config(target, card, relaxed, options), when);
  for (const Choice& choice : choices)
    add(spec, choice.config, &choice == &choices.back() ? "" : fmt::format("m <= {}", choice.up_to));
  return variants;
}

}  // namespace wavesmith::kernels
