// The operator "attention".
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/definition.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith::kernels {
namespace {

using Configure = AttentionConfig (*)(const Target&, const AttentionSpec&, const AttentionOptions&);

constexpr float least_positive_scale = 1e-30F;
// The tile then never depends on the lengths, and one query takes the same kernel as many.
constexpr std::int64_t invariant_queries = 4096;

Signature attention_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  const std::vector<NamedAxis> of_queries = {"batch", "heads", "queries", "head_dim"};
  const std::vector<NamedAxis> of_keys = {"batch", "kv_heads", "kv_length", "head_dim"};
  s.input("q", of_queries, "dtype", "The queries.").contiguous_rows().at_least(2);
  s.input("k", of_keys, "dtype",
          "The keys. With GQA, each KV head serves a group of consecutive query heads.")
      .contiguous_rows()
      .at_least(2);
  s.input("v", of_keys, "dtype", "The values.").contiguous_rows().at_least(2);
  s.output("o", of_queries, "dtype", "The result. A query that sees no key gives zeros.")
      .contiguous_rows()
      .at_least(2)
      .kept_with({"query_starts"});
  declare_scale(s);
  s.output("log_sum_exp", {"batch", "heads", "queries"}, "f32",
           "The log-sum-exp (LSE) of each query's scores.")
      .nullable()
      .at_least(1)
      .kept_with({"query_starts"});
  s.input(
       "query_starts", {"starts"}, "i32",
       "The offsets of a variable-length batch (cu_seqlens), whose tensors have a batch of 1. They are the "
       "row at which each sequence starts, followed by the end of the last. Rows outside every sequence are "
       "left unchanged. Starts that decrease, or lie outside their tensor, make all of o NaN.")
      .optional()
      .dense()
      .only_with("key_starts");
  s.input("key_starts", {"starts"}, "i32", "The offsets of the sequences in k and v.")
      .optional()
      .dense()
      .only_with("query_starts");
  declare_scoring(s, false);
  s.choice("causal_alignment", {"last_key", "first_key"},
           "With `causal`, last_key aligns the last query with the last key, as a KV cache needs, and "
           "first_key aligns the first query with the first key, as PyTorch does.");
  s.define("sequences", "has_query_starts ? starts - 1 : batch");
  s.require("causal || causal_alignment_is_last_key",
            "\"causal_alignment\" can be given only with \"causal\".");
  s.require(
      fmt::format("max(batch, heads, queries, kv_length, starts) <= {0} && batch * heads <= {0}",
                  max_attention_length),
      fmt::format(
          "the sequence lengths, and the batch times the heads, must each be at most {}; this is a batch of "
          "{{batch}} with {{heads}} heads, a query length of {{queries}} and a KV length of {{kv_length}}.",
          max_attention_length));
  s.require(
      "!has_query_starts || (batch == 1 && starts > 0)",
      "a variable-length batch has tensors with a batch of 1, and one more start than sequences; here axis "
      "\"batch\" of \"q\" is {batch}, and there are {starts} starts.");
  s.shardings.push_back({{"batch"}, "!has_rules && !has_query_starts"});
  return s;
}

Specialization specialize_attention(const Call& call) {
  const bool packed = call.has("query_starts");
  AttentionSpec spec{.element = call.dtype("q"),
                     .head_size = static_cast<int>(call.axis("head_dim")),
                     .queries = ceil_div(call.axis("queries"),
                                         packed ? std::max<std::int64_t>(1, call.axis("sequences")) : 1),
                     .packed = packed,
                     .positive_scale = static_cast<float>(call.number("scale")) >= least_positive_scale};
  if (call.flag("batch_invariant")) spec.queries = invariant_queries;
  for (const char* name : {"q", "k", "v", "o"}) {
    spec.alignment = std::min(spec.alignment, call.row_alignment(name));
    const Tensor tensor = call.tensor(name);
    const std::int64_t row_stride = tensor.extents[2] > 1 ? tensor.strides[2] : 0;
    spec.near_rows = spec.near_rows && row_stride >= 0 && row_stride <= near_row_limit;
  }
  return attention_specialization(call, spec,
                                  call.flag("alibi") ? std::optional(call.axis("heads")) : std::nullopt);
}

Specialization shared_attention(const Specialization& exact, std::int64_t queries) {
  AttentionSpec spec = exact.as<AttentionSpec>();
  spec.queries = queries == 1 ? 1
                              : static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(
                                    std::clamp<std::int64_t>(queries, 64, 1 << 20)));
  if (exact.flag("batch_invariant")) return exact;
  return attention_specialization(
      exact, spec,
      exact.flag("alibi") ? std::optional(exact.fields().get<std::int64_t>("heads")) : std::nullopt);
}

AttentionOptions attention_options(const Specialization& spec, const Settings& configuration) {
  const Causal aligned = spec.choice("causal_alignment") == "last_key" ? Causal::last_key : Causal::first_key;
  return configuration.as(AttentionOptions{spec.flag("causal") ? aligned : Causal::none, score_rules(spec)});
}

// There is no cost model. The usual choice comes first, and then its neighbours, for the tuner.
std::vector<Candidate> rank_attention(Configure configure, const RankRequest& request) {
  const auto& spec = request.spec.as<AttentionSpec>();
  const AttentionOptions usual =
      configure(request.target, spec, attention_options(request.spec, request.pinned)).options;
  std::vector<Candidate> candidates = {{Settings::of(usual)}};
  if (!request.wants_all) return candidates;
  for (const int stages : {usual.stages, usual.stages == 2 ? 3 : 2}) {
    for (const int keys : {usual.tile_keys, 128, 64, 32}) {
      for (const int queries : {usual.tile_queries, 128, 64, 192, 256}) {
        const Settings other =
            Settings::of(AttentionOptions{.tile_queries = queries, .tile_keys = keys, .stages = stages})
                .with(request.pinned);
        if (std::ranges::count(candidates, other, &Candidate::configuration) > 0) continue;
        try {
          std::ignore = configure(request.target, spec, other.as(usual));
        } catch (const Error&) {
          continue;
        }
        candidates.push_back({other});
      }
    }
  }
  return candidates;
}

Implementation attention_implementation(std::string name, Configure configure) {
  const auto build = [configure](const Target& target, const Specialization& specialization,
                                 const Settings& configuration) {
    const auto& spec = specialization.as<AttentionSpec>();
    std::vector<BundleVariant> variants = attention_variants(
        target, spec, configure(target, spec, attention_options(specialization, configuration)));
    pass_rule_data(specialization, variants);
    for (BundleVariant& variant : variants) {
      if (!spec.positive_scale) break;
      // Positive floats are ordered as their bits are.
      variant.requirements.push_back(
          {fmt::format("scale.bits >= {} && scale.bits < {}",
                       std::bit_cast<std::uint32_t>(least_positive_scale), 1U << 31),
           "this plan was made for a positive scale, of at least 1e-30.\n  Make another for these "
           "arguments."});
    }
    return variants;
  };
  return {.name = std::move(name),
          .rank = [configure](const RankRequest& request) { return rank_attention(configure, request); },
          .build = build};
}

Operator define_attention() {
  Implementation specialized = attention_implementation("warp-specialised", warp_specialized_config);
  specialized.needs = {Feature::tma, Feature::wgmma};
  specialized.applies = [](const Specialization& spec) { return spec.as<AttentionSpec>().alignment >= 16; };
  return {.name = "attention",
          .description =
              "o = softmax(scale · q·kᵀ)·v, by online softmax. Scores are scaled, then capped, then masked.",
          .signature = attention_signature(),
          .specialize = specialize_attention,
          .implementations = {specialized, attention_implementation("pipelined", pipelined_config)},
          .reference = attention_reference(),
          .guides = {"queries"},
          .shared_plan = shared_attention};
}

const OperatorRegistration attention_registration("attention", define_attention);

}  // namespace

const Operator& attention_operator() {
  static const Operator& op = operator_named("attention");
  return op;
}

Specialization attention_specialization(const Bindings& like, const AttentionSpec& spec,
                                        std::optional<std::int64_t> heads) {
  Settings fields;
  fields.set("queries", spec.queries);
  fields.set("head_dim", spec.head_size);
  fields.set("heads", heads);
  fields.set("alignment", spec.alignment);
  fields.set("near_rows", spec.near_rows);
  fields.set("positive_scale", spec.positive_scale);
  return Specialization(like, fields, spec);
}

}  // namespace wavesmith::kernels
