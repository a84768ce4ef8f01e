// The attributes that both attention operators have, and the score rules that they stand for.
#include <cmath>

#include <fmt/core.h>

#include "kernels/attention/definition.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith::kernels {
namespace {

std::string trace_rules(const Bindings& bindings, const Target& target) {
  const Builder b("score_rules", target);
  const auto index = [&](const char* name) { return b.param(name, i32); };
  const ScorePlace place{
      {b, b.param("rule_data", pointer_to(f32)), index("batch"), index("query"), index("position")},
      index("head"),
      index("key"),
      index("exists") != 0};
  const Value score = b.param("score", f32);
  const Value results = b.param("results", pointer_to(f64));
  int count = 0;
  const auto record = [&](const std::optional<Value>& result) {
    // The real kernel refuses any other result.
    if (result && !result->empty() && result->type().is_number())
      b.store(results + 512 * count, cast(*result, f64));
    ++count;
  };
  for (const ScoreRule& rule : *bindings.code<ScoreRules>("rules")) {
    record(rule.change ? std::optional(rule.change(score, place)) : std::nullopt);
    const KeyRange keys = rule.keys ? rule.keys(place) : KeyRange();
    record(keys.begin);
    record(keys.end);
  }
  return b.finish().to_string(false);
}

}  // namespace

double usual_scale(std::int64_t head_size) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
}

void declare_scale(Signature& s) {
  s.real("scale", {},
         "The softmax scale, which multiplies each score. The default is 1 / √head_dim. A plan for a "
         "positive one may refuse others.")
      .at_run_time([](const Call& call) { return usual_scale(call.axis("head_dim")); })
      .within(-1e30, 1e30);
}

void declare_scoring(Signature& s, bool is_usually_causal) {
  s.input("rule_data", {"rule_values"}, "f32", "Values for your score rules to read.")
      .nullable()
      .only_with("rules");
  s.flag("causal", is_usually_causal,
         "Applies a causal mask, so that a query sees no key after its own position.");
  s.integer("window", {}, "A sliding window. With `causal`, a query sees this many keys, including its own.")
      .within(1, 0x1p62);
  s.integer("window_before", {}, "A query sees at most this many keys before its own position.")
      .within(0, 0x1p62);
  s.integer("window_after", {}, "A query sees at most this many keys after its own position.")
      .within(0, 0x1p62);
  s.real("soft_cap", {}, "Logit soft-capping: each scaled score becomes soft_cap · tanh(score / soft_cap).")
      .within(1e-30, 1e30);
  s.flag("alibi", false, "Subtracts ALiBi's slope for the head, times the distance, from each capped score.");
  s.code("rules", trace_rules,
         "Score rules of your own, which come after the cap and ALiBi. In C++ they are a "
         "`std::vector<ScoreRule>`.");
  s.flag("batch_invariant", false, "A sequence's result has the same bits whatever else is in the batch.");

  s.require("head_dim >= 8 && head_dim <= 256 && head_dim % 8 == 0",
            "axis \"head_dim\" of \"q\" must be a multiple of 8, from 8 to 256, and it is {head_dim}.\n"
            "  Pad a smaller head with zeros, and pass its own scale.");
  s.require(
      "kv_heads > 0 ? heads % kv_heads == 0 : heads == 0",
      "axis \"heads\" of \"q\" must be a multiple of \"kv_heads\", and {kv_heads} KV heads cannot be shared "
      "evenly among {heads}.");
  s.require("!has_window || causal",
            "\"window\" is a count of keys only with \"causal\".\n  Otherwise, give \"window_before\" and "
            "\"window_after\".");
  s.require("!has_window || !has_window_before", "give \"window\" or \"window_before\", not both.");
  // ALiBi and the caller's rules see the indices of heads.
  s.shardings.push_back({{"heads", "kv_heads"}, "!alibi && !has_rules"});
}

Window Window::of(const Bindings& bindings) {
  Window window;
  if (bindings.has("window")) window.before = bindings.integer("window") - 1;
  if (bindings.has("window_before")) window.before = bindings.integer("window_before");
  if (bindings.has("window_after")) window.after = bindings.integer("window_after");
  return window;
}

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

void pass_rule_data(const Specialization& spec, std::vector<BundleVariant>& variants) {
  if (spec.has("rule_data")) return;
  for (BundleVariant& variant : variants) {
    for (BundleLaunch& launch : variant.launches) {
      if (std::ranges::count(launch.kernel.parameters(), "rule_data", &Parameter::name) > 0)
        launch.arguments["rule_data"] = "null";
    }
  }
}

}  // namespace wavesmith::kernels
