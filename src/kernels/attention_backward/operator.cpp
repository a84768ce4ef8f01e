// The operator "attention_backward".
#include <algorithm>

#include <fmt/core.h>

#include "kernels/attention/dropout.hpp"
#include "kernels/attention_backward/problem.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

constexpr std::array backward_tensors = {"d_o", "q", "k", "v", "o", "dq", "dk", "dv"};

Signature backward_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  s.dtype("mask_dtype", {u8, bf16, f16, f32});
  s.dtype("sink_dtype", {f32, bf16, f16});
  const std::vector<NamedAxis> of_q = {"batch", "heads", "queries", "head_dim"};
  const std::vector<NamedAxis> of_k = {"batch", "kv_heads", "kv_length", "head_dim"};
  const std::vector<NamedAxis> of_v = {"batch", "kv_heads", "kv_length", "value_dim"};
  const std::vector<NamedAxis> of_o = {"batch", "heads", "queries", "value_dim"};
  const auto with_rows = [](Declaration& tensor) { tensor.contiguous_rows().at_least(2); };
  with_rows(s.input("d_o", of_o, "dtype", "The gradient of attention's result."));
  with_rows(s.input("q", of_q, "dtype", "The queries."));
  with_rows(s.input("k", of_k, "dtype", "The keys."));
  with_rows(s.input("v", of_v, "dtype", "The values."));
  with_rows(s.input("o", of_o, "dtype", "The result that \"attention\" gave for the same arguments."));
  s.input("log_sum_exp", {"batch", "heads", "queries"}, "f32", "The log-sum-exp that it gave.")
      .dense()
      .at_least(1);
  with_rows(s.output("dq", of_q, "dtype", "The gradient of q."));
  with_rows(s.output("dk", of_k, "dtype", "The gradient of k, summed over each GQA group."));
  with_rows(s.output("dv", of_v, "dtype", "The gradient of v, likewise."));
  declare_scale(s);
  s.input("d_log_sum_exp", {"batch", "heads", "queries"}, "f32",
          "The gradient of the log-sum-exp, if the loss depends on that too.")
      .nullable()
      .at_least(1);
  for (const char* axis : {"head_dim", "value_dim"}) {
    s.require(fmt::format("{} <= {}", axis, max_backward_head_size),
              fmt::format("attention has a gradient for head sizes up to {1}, and axis \"{0}\" is {{{0}}}.",
                          axis, max_backward_head_size));
  }
  declare_contiguous_batch(s,
                           "Rows outside every sequence get a gradient of zero. Starts that decrease, or lie "
                           "outside their tensor, make all gradients NaN.");
  // They are for fp8, which has no gradient.
  std::erase_if(s.declarations, [](const Declaration& one) { return one.name.ends_with("_scale"); });
  s.output("d_sinks", {"heads"}, "sink_dtype", "The gradient of the sinks.")
      .optional()
      .dense()
      .only_with("sinks");
  s.output("d_mask", {"batch", "heads", "queries", "kv_length"}, "mask_dtype",
           "The gradient of an additive mask, for every score. Sum it along the axes where the mask is "
           "broadcast.")
      .optional()
      .contiguous_rows()
      .at_least(2)
      .only_with("mask");
  s.flag(
      "deterministic", false,
      "Gives the same bits in every run, by computing dq in a kernel of its own. Otherwise atomic additions "
      "sum dq in any order.");
  s.shardings.push_back({{"batch"}, "!has_rules && !has_query_starts && !has_d_sinks"});
  for (Sharding& sharding : s.shardings) sharding.when += " && !has_dropout";
  return s;
}

decltype(DifferentiableRule::slope) checked_slope(const ScoreRule& rule) {
  return
      [derivative = rule.derivative](const Value& score, const Value& /*changed*/, const ScorePlace& place) {
        Value slope = derivative(score, place);
        if (slope.type() != f32)
          throw Error(fmt::format("a rule's derivative must be one f32, not {}.", slope.type().to_string()));
        return slope;
      };
}

std::vector<DifferentiableRule> differentiable_rules(const Call& call) {
  std::vector<DifferentiableRule> rules;
  if (call.has("soft_cap")) {
    const auto cap = static_cast<float>(call.real("soft_cap"));
    rules.push_back(
        {soft_cap(cap), [=](const Value& /*score*/, const Value& capped, const ScorePlace& /*place*/) {
           const Value ratio = capped * (1 / cap);
           return fma(ratio, -ratio, 1);
         }});
  }
  if (call.flag("alibi")) rules.push_back({alibi(std::max(static_cast<int>(call.axis("heads")), 1))});
  const auto* own = call.code<ScoreRules>("rules");
  for (std::size_t index = 0; own != nullptr && index < own->size(); ++index) {
    const ScoreRule& rule = (*own)[index];
    if (rule.change && !rule.derivative) {
      throw Error(
          fmt::format("rule {} of \"rules\" changes scores and has no derivative, so attention has no "
                      "gradient with it.\n  Give its `ScoreRule` a `derivative`.",
                      index));
    }
    rules.push_back({rule, rule.change ? checked_slope(rule) : nullptr, true});
  }
  return rules;
}

Window bounded_window(const Call& call) {
  Window window = Window::of(call);
  if (call.flag("causal")) window.after = 0;
  for (std::optional<std::int64_t>* side : {&window.before, &window.after}) {
    if (*side >= max_attention_length) side->reset();
  }
  return window;
}

Specialization specialize_backward(const Call& call) {
  BackwardProblem problem{.element = call.dtype("q"),
                          .head_size = static_cast<int>(call.axis("head_dim")),
                          .value_size = static_cast<int>(call.axis("value_dim")),
                          .near_rows = true,
                          .is_variable_length = call.has("query_starts"),
                          .aligns_first_key = call.choice("causal_alignment") == "first_key",
                          .window = bounded_window(call),
                          .rules = differentiable_rules(call),
                          .dropout = dropout_of(call),
                          .wants_mask_gradient = call.has("d_mask"),
                          .is_deterministic = call.flag("deterministic") || call.flag("batch_invariant"),
                          .is_batch_invariant = call.flag("batch_invariant")};
  for (const char* name : backward_tensors) {
    const Tensor tensor = call.tensor(name);
    problem.alignment = std::max(std::min(problem.alignment, call.row_alignment(name)), 2);
    if (tensor.extents[2] > 1 && (tensor.strides[2] < 0 || tensor.strides[2] > near_row_limit))
      problem.near_rows = false;
  }
  if (call.has("mask")) problem.mask = MaskForm{call.dtype("mask")};
  if (call.has("d_sinks")) problem.sinks = call.dtype("sinks");
  if (problem.wants_mask_gradient && call.dtype("mask") == u8)
    throw Error("\"d_mask\" is the gradient of an additive mask, and this \"mask\" is boolean.");

  Settings fields;
  fields.set("head_dim", problem.head_size);
  fields.set("value_dim", problem.value_size);
  if (call.flag("alibi")) fields.set("heads", call.axis("heads"));
  fields.set("alignment", problem.alignment);
  fields.set("near_rows", problem.near_rows);
  return Specialization(call, fields, problem);
}

Operator define_attention_backward() {
  return {.name = "attention_backward",
          .description = "The gradients of \"attention\", which it computes again from the log-sum-exp.",
          .signature = backward_signature(),
          .specialize = specialize_backward,
          .implementations = {specialized_backward(), portable_backward()},
          .reference = attention_backward_reference()};
}

const OperatorRegistration attention_backward_registration("attention_backward", define_attention_backward);

}  // namespace
}  // namespace wavesmith::kernels
