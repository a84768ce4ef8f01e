// From a specialisation of either attention operator to its configurations and its kernels.
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/definition.hpp"
#include "kernels/attention/dropout.hpp"

namespace wavesmith::kernels {
namespace {

// Enough to fill a chip from a modest batch, and few enough that a large batch merges little.
constexpr int invariant_splits = 8;

// A causal mask is not among them.
ScoreRules score_rules(const Specialization& spec) {
  ScoreRules rules;
  if (spec.has("soft_cap")) rules.push_back(soft_cap(static_cast<float>(spec.real("soft_cap"))));
  if (spec.flag("alibi")) rules.push_back(alibi(std::max(spec.fields().get<int>("heads"), 1)));
  if (const auto* own = spec.code<ScoreRules>("rules")) rules.insert(rules.end(), own->begin(), own->end());
  if (const Window window = Window::of(spec); window.before || window.after) {
    const auto bounded = [](std::optional<std::int64_t> keys) {
      return static_cast<int>(
          std::min<std::int64_t>(keys.value_or(max_attention_length), max_attention_length));
    };
    rules.push_back(sliding_window(bounded(window.before), bounded(window.after)));
  }
  return rules;
}

AttentionConfig config_of(AttentionStyle style, const Target& target, const Specialization& spec,
                          const Settings& configuration) {
  const auto& problem = spec.as<AttentionProblem>();
  const bool aligns_first = !problem.is_paged() && spec.choice("causal_alignment") == "first_key";
  const Causal aligned = aligns_first ? Causal::first_key : Causal::last_key;
  AttentionOptions options =
      configuration.as(AttentionOptions{spec.flag("causal") ? aligned : Causal::none, score_rules(spec)});
  if (problem.is_paged() && spec.flag("batch_invariant") && options.splits == 0)
    options.splits = invariant_splits;
  return attention_config(style, target, problem, options);
}

// There is no cost model. The usual choice comes first, and then its neighbours, for the tuner. The best
// number of splits depends on the batch and the lengths, which a winner is not stored under.
std::vector<Candidate> rank_attention(AttentionStyle style, const RankRequest& request) {
  const AttentionOptions usual = config_of(style, request.target, request.spec, request.pinned).options;
  std::vector<Candidate> candidates = {{Settings::chosen_in(usual)}};
  if (!request.wants_all) return candidates;
  const bool has_few_rows = usual.tile_queries < 64 || style == AttentionStyle::latent;
  for (const int stages : {usual.stages, usual.stages == 2 ? 3 : 2}) {
    for (const int keys : {usual.tile_keys, has_few_rows ? 16 : 128, 64, 32}) {
      for (const int queries : {usual.tile_queries, 128, 64, 192, 256}) {
        if (has_few_rows && queries != usual.tile_queries) continue;
        const Settings other = Settings::chosen_in(request.pinned.as(AttentionOptions{
            .tile_queries = queries, .tile_keys = keys, .stages = stages, .splits = usual.splits}));
        if (std::ranges::count(candidates, other, &Candidate::configuration) > 0) continue;
        try {
          std::ignore = config_of(style, request.target, request.spec, other);
        } catch (const Error&) {
          continue;
        }
        candidates.push_back({other});
      }
    }
  }
  return candidates;
}

// The kernels take some arguments that a call may lack.
void pass_missing_arguments(const Specialization& spec, BundleVariant& variant) {
  for (BundleLaunch& launch : variant.launches) {
    for (const auto& [name, value] :
         {std::pair("rule_data", "null"), {"q_scale", "1"}, {"k_scale", "1"}, {"v_scale", "1"}}) {
      if (!spec.has(name) && std::ranges::count(launch.kernel.parameters(), name, &Parameter::name) > 0)
        launch.arguments[name] = value;
    }
    pass_missing_dropout_arguments(spec, launch);
  }
}

std::vector<Requirement> requirements_of(const Specialization& spec, const AttentionConfig& config) {
  const AttentionProblem& problem = config.problem;
  std::vector<Requirement> requirements;
  const auto [least, most] = positive_scales(problem);
  for (const char* name : {"scale", "q_scale", "k_scale"}) {
    if (!problem.positive_scale || !spec.has(name)) continue;
    // Positive floats are ordered as their bits are.
    requirements.push_back(
        {fmt::format("{0}.bits >= {1} && {0}.bits <= {2}", name, std::bit_cast<std::uint32_t>(least),
                     std::bit_cast<std::uint32_t>(most)),
         fmt::format("this plan was made for a positive {}, of at least {} and at most {}.\n  Make another "
                     "for these arguments.",
                     name, least, most)});
  }
  if (config.shares_tiles) {
    const std::string suffix = problem.is_paged() ? "_pages" : "";
    Formula is_view = fmt::format("k{0}.address == v{0}.address", suffix);
    for (int axis = 0; axis < 3; ++axis)
      is_view +=
          fmt::format(" && (k{0}.extents[{1}] < 2 || k{0}.strides[{1}] == v{0}.strides[{1}])", suffix, axis);
    requirements.push_back({fmt::format("kv_length == 0 || ({})", is_view),
                            "this plan was made for values that are a view of the keys' first columns.\n  "
                            "Make another for these arguments."});
  }
  return requirements;
}

Implementation attention_implementation(std::string name, AttentionStyle style, std::vector<Feature> needs) {
  const auto build = [style](const Target& target, const Specialization& spec,
                             const Settings& configuration) {
    const AttentionConfig config = config_of(style, target, spec, configuration);
    std::vector<BundleVariant> variants = attention_variants(target, config);
    for (BundleVariant& variant : variants) {
      pass_missing_arguments(spec, variant);
      std::ranges::copy(requirements_of(spec, config), std::back_inserter(variant.requirements));
    }
    return variants;
  };
  return {
      .name = std::move(name),
      .needs = std::move(needs),
      .applies = [style](const Specialization& spec) { return suits(style, spec.as<AttentionProblem>()); },
      .rank = [style](const RankRequest& request) { return rank_attention(style, request); },
      .build = build};
}

}  // namespace

std::vector<Implementation> attention_implementations() {
  const std::vector<Feature> for_producer = {Feature::tma, Feature::wgmma};
  return {attention_implementation("latent", AttentionStyle::latent, for_producer),
          attention_implementation("warp-specialised", AttentionStyle::warp_specialized, for_producer),
          attention_implementation("pipelined", AttentionStyle::pipelined, {})};
}

}  // namespace wavesmith::kernels
