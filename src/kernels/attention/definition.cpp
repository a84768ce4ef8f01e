// The arguments that both attention operators have, and what their kernels may assume of them.
#include "kernels/attention/definition.hpp"

#include <cmath>

#include <fmt/core.h>

#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

constexpr std::int64_t short_window = 256;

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
    record(rule.derivative ? std::optional(rule.derivative(score, place)) : std::nullopt);
    const KeyRange keys = rule.keys ? rule.keys(place) : KeyRange();
    record(keys.begin);
    record(keys.end);
  }
  return b.finish().to_string(false);
}

// As in MLA. Narrower values are cheap enough to load apart.
bool values_lie_in_keys(const Tensor& keys, const Tensor& values) {
  const std::int64_t size = values.extents[3];
  if (size <= 256 || size > 512 || ceil_div(size, 128) * 128 > keys.extents[3] ||
      keys.address() != values.address())
    return false;
  // Tensors without memory have no address to tell by, so their strides must show it.
  if (keys.buffer.is_null() && size == keys.extents[3]) return false;
  for (int axis = 0; axis < 3; ++axis) {
    if (keys.extents[axis] > 1 && keys.strides[axis] != values.strides[axis]) return false;
  }
  return true;
}

}  // namespace

double usual_scale(std::int64_t head_size) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
}

void declare_types(Signature& s) {
  const std::vector<Scalar> inputs = {bf16, f16, e4m3, e5m2, e4m3fnuz, e5m2fnuz};
  s.dtype("dtype", inputs);
  s.dtype("cache_dtype", inputs, "dtype");
  s.dtype("out_dtype", {bf16, f16}, "dtype");
  s.dtype("mask_dtype", {u8, bf16, f16, f32});
  s.dtype("sink_dtype", {f32, bf16, f16});
}

void declare_scale(Signature& s) {
  s.real("scale", {},
         "The softmax scale, which multiplies each score. The default is 1 / √head_dim. A plan for a "
         "positive one may refuse others.")
      .at_run_time([](const Call& call) { return usual_scale(call.axis("head_dim")); })
      .within(-1e30, 1e30);
}

void declare_scoring(Signature& s, std::vector<NamedAxis> mask_axes, bool is_usually_causal) {
  s.input("rule_data", {"rule_values"}, "f32", "Values for your score rules to read.")
      .nullable()
      .only_with("rules");
  s.input("mask", std::move(mask_axes), "mask_dtype",
          "A boolean mask, in which true lets a query see a key, or a bias that is added to the scores. It "
          "comes "
          "after the soft cap, and together with the causal mask and the window.")
      .optional()
      .at_least(1);
  s.input("sinks", {"heads"}, "sink_dtype",
          "Attention sinks: one more score for each head, which is not scaled and has no value. It counts in "
          "the log-sum-exp.")
      .optional()
      .dense();
  for (const auto& [name, what] :
       {std::pair("q_scale", "queries"), {"k_scale", "keys"}, {"v_scale", "values"}}) {
    s.real(name, {}, fmt::format("Multiplies the {}, to dequantise fp8.", what))
        .at_run_time()
        .within(-1e30, 1e30);
  }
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

  for (const auto& [axis, tensor] : {std::pair("head_dim", "\"q\""), {"value_dim", "the values"}}) {
    s.require(fmt::format("{0} >= 8 && {0} <= {1} && {0} % 8 == 0", axis, max_head_size),
              fmt::format("axis \"{0}\" of {1} must be a multiple of 8, from 8 to {2}, and it is {{{0}}}.\n"
                          "  Pad a smaller head with zeros, and pass its own scale.",
                          axis, tensor, max_head_size));
  }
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

AttentionProblem common_problem(const Call& call, const char* keys, const char* values) {
  AttentionProblem problem{
      .query_element = call.dtype("q"),
      .cache_element = call.dtype(keys),
      .output_element = call.dtype("o"),
      .head_size = static_cast<int>(call.axis("head_dim")),
      .value_size = static_cast<int>(call.axis("value_dim")),
      .query_alignment = call.row_alignment("q"),
      .cache_alignment = std::min(call.row_alignment(keys), call.row_alignment(values)),
      .output_alignment = call.row_alignment("o"),
      .has_tensor_scales = call.has("q_scale") || call.has("k_scale") || call.has("v_scale")};
  if (!is_fp8(problem.cache_element)) require_dtype(keys, problem.cache_element, problem.query_element);
  if (!is_fp8(problem.query_element)) require_dtype("o", problem.output_element, problem.query_element);
  problem.values_in_keys =
      problem.value_size > 256 && values_lie_in_keys(call.tensor(keys), call.tensor(values));
  if (call.has("mask")) problem.mask = MaskForm{call.dtype("mask")};
  if (call.has("sinks")) problem.sinks = call.dtype("sinks");
  const Window window = Window::of(call);
  problem.has_short_window =
      window.before && *window.before < short_window &&
      (call.flag("causal") || window.after.value_or(short_window) < short_window - *window.before);
  problem.group = call.axis("heads") > 0 ? call.axis("heads") / call.axis("kv_heads") : 1;
  return problem;
}

std::pair<float, float> positive_scales(const AttentionProblem& problem) {
  const std::pair range = problem.has_tensor_scales ? std::pair(1e-10F, 1e10F) : std::pair(1e-30F, 1e30F);
  // Beside a mask tensor, a score that the scale took to minus infinity would pass for masked. Without a bias
  // it is also multiplied by log2(e), and a row whose largest is below half of f32's range counts as empty.
  if (problem.mask) return {range.first, problem.mask->is_boolean() ? 0.375F : 1};
  return range;
}

bool has_positive_scales(const Call& call, const AttentionProblem& problem) {
  const std::pair<float, float> range = positive_scales(problem);
  return std::ranges::all_of(std::array{"scale", "q_scale", "k_scale"}, [&](const char* name) {
    if (!call.has(name)) return true;
    const auto scale = static_cast<float>(call.number(name));
    return scale >= range.first && scale <= range.second;
  });
}

Specialization attention_specialization(const Bindings& like, const AttentionProblem& problem,
                                        std::optional<std::int64_t> heads) {
  Settings fields;
  const auto set_if = [&](bool is_unusual, const char* name, const auto& value) {
    if (is_unusual) fields.set(name, value);
  };
  fields.set("queries", problem.queries);
  fields.set("head_dim", problem.head_size);
  fields.set("value_dim", problem.value_size);
  fields.set("heads", heads);
  set_if(problem.is_paged(), "page_size", problem.page_size);
  fields.set("alignment", problem.cache_alignment);
  set_if(problem.is_paged(), "query_alignment", problem.query_alignment);
  set_if(problem.is_paged(), "output_alignment", problem.output_alignment);
  set_if(!problem.is_paged(), "near_rows", problem.near_rows);
  fields.set("positive_scale", problem.positive_scale);
  set_if(problem.packs_heads, "packed_group", problem.group);
  set_if(problem.splits_keys && !problem.is_paged(), "split_kv", true);
  set_if(problem.values_in_keys, "values_in_keys", true);
  set_if(problem.mask && problem.mask->is_aligned, "aligned_mask", true);
  set_if(problem.mask && problem.mask->has_heads, "mask_for_each_head", true);
  return Specialization(like, fields, problem);
}

}  // namespace wavesmith::kernels
