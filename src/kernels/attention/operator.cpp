// The operator "attention".
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/dropout.hpp"
#include "kernels/attention/reference.hpp"

namespace wavesmith::kernels {
namespace {

// The tile then never depends on the lengths, and one query takes the same kernel as many.
constexpr std::int64_t invariant_queries = 4096;

Signature attention_signature() {
  Signature s;
  declare_types(s);
  s.input("q", {"batch", "heads", "queries", "head_dim"}, "dtype", "The queries.")
      .contiguous_rows()
      .at_least(2);
  s.input("k", {"batch", "kv_heads", "kv_length", "head_dim"}, "cache_dtype",
          "The keys, of q's type or of the chip's own fp8. With GQA, each KV head serves a group of "
          "consecutive query heads.")
      .contiguous_rows()
      .at_least(2);
  s.input("v", {"batch", "kv_heads", "kv_length", "value_dim"}, "cache_dtype", "The values.")
      .contiguous_rows()
      .at_least(2);
  s.output("o", {"batch", "heads", "queries", "value_dim"}, "out_dtype",
           "The result. A query that sees no key gives zeros.")
      .contiguous_rows()
      .at_least(2)
      .kept_with({"query_starts"});
  declare_scale(s);
  s.output("log_sum_exp", {"batch", "heads", "queries"}, "f32",
           "The log-sum-exp (LSE) of each query's scores.")
      .nullable()
      .at_least(1)
      .kept_with({"query_starts"});
  declare_contiguous_batch(s,
                           "Rows outside every sequence are left unchanged. Starts that decrease, or lie "
                           "outside their tensor, make all of o NaN.");
  s.shardings.push_back({{"batch"}, "!has_rules && !has_query_starts"});
  // Dropout's mask depends on the indices of the sequence and the head.
  for (Sharding& sharding : s.shardings) sharding.when += " && !has_dropout";
  return s;
}

// Few queries have too small a bias for its copy to matter, and their KV length changes at every step.
MaskForm mask_form(const Call& call, const AttentionProblem& problem) {
  MaskForm form{call.dtype("mask")};
  if (form.is_boolean() || problem.queries <= few_queries) return form;
  const Tensor mask = call.tensor("mask");
  form.is_aligned = mask.strides[3] == 1 && mask.extents[3] * byte_size(form.element) % 16 == 0 &&
                    call.row_alignment("mask") == 16;
  form.has_heads = mask.extents[1] > 1 && mask.strides[1] != 0;
  return form;
}

// The sizes are rough, as they only choose whether the plan can split. Each run decides whether it does.
bool is_starved(const Call& call) {
  const std::int64_t queries = call.axis("queries");
  const std::int64_t tiles = call.axis("batch") * call.axis("heads") * ceil_div(queries, 128);
  return call.axis("kv_length") >= (queries <= short_queries ? 1024 : tiles < 256 ? 4096 : INT64_MAX);
}

Specialization specialize_attention(const Call& call) {
  AttentionProblem problem = common_problem(call, "k", "v");
  const int alignment =
      std::min({problem.query_alignment, problem.cache_alignment, problem.output_alignment});
  problem.query_alignment = problem.cache_alignment = alignment;
  problem.output_alignment = std::max(alignment, 2);
  problem.queries = call.axis("queries");
  problem.dropout = dropout_of(call);
  if (call.has("query_starts")) {
    problem.batching = Batching::variable_length;
    problem.queries = ceil_div(problem.queries, std::max<std::int64_t>(1, call.axis("sequences")));
    problem.values_in_keys = false;
    problem.isolates_sequences = call.flag("batch_invariant");
  }
  problem.positive_scale = has_positive_scales(call, problem);
  problem.near_rows = std::ranges::all_of(std::array{"q", "k", "v", "o"}, [&](const char* name) {
    const Tensor tensor = call.tensor(name);
    return tensor.extents[2] <= 1 || (tensor.strides[2] >= 0 && tensor.strides[2] <= near_row_limit);
  });
  if (problem.mask) problem.mask = mask_form(call, problem);
  const bool is_invariant = call.flag("batch_invariant");
  if (is_invariant) problem.queries = invariant_queries;
  return attention_specialization(call, with_guides(problem, !is_invariant && is_starved(call)),
                                  call.flag("alibi") ? std::optional(call.axis("heads")) : std::nullopt);
}

Specialization shared_attention(const Specialization& exact, std::int64_t queries) {
  if (exact.flag("batch_invariant")) return exact;
  AttentionProblem problem = exact.as<AttentionProblem>();
  const bool was_starved = problem.splits_keys && problem.queries > few_queries;
  // No tile has fewer rows than 16.
  const std::int64_t least =
      queries > few_queries ? 64 : std::max<std::int64_t>(few_queries / problem.group, 1);
  problem.queries = static_cast<std::int64_t>(
      std::max(std::bit_floor<std::uint64_t>(least),
               std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(queries, 1 << 20))));
  return attention_specialization(
      exact, with_guides(problem, was_starved),
      exact.flag("alibi") ? std::optional(exact.fields().get<std::int64_t>("heads")) : std::nullopt);
}

Operator define_attention() {
  return {.name = "attention",
          .description =
              "o = softmax(scale · q·kᵀ)·v, by online softmax. Scores are scaled, then capped, then masked.",
          .signature = attention_signature(),
          .specialize = specialize_attention,
          .implementations = attention_implementations(),
          .reference = attention_reference(),
          .guides = {"queries"},
          .shared_plan = shared_attention};
}

const OperatorRegistration attention_registration("attention", define_attention);

}  // namespace

void declare_contiguous_batch(Signature& s, const std::string& about_starts) {
  s.input(
       "query_starts", {"starts"}, "i32",
       "The offsets of a variable-length batch (cu_seqlens), whose tensors have a batch of 1. They are the "
       "row at which each sequence starts, followed by the end of the last. " +
           about_starts)
      .optional()
      .dense()
      .only_with("key_starts");
  s.input("key_starts", {"starts"}, "i32", "The offsets of the sequences in k and v.")
      .optional()
      .dense()
      .only_with("query_starts");
  declare_scoring(
      s, {{"batch", "", true}, {"heads", "", true}, {"queries", "", true}, {"kv_length", "", true}}, false);
  s.choice("causal_alignment", {"last_key", "first_key"},
           "With `causal`, last_key aligns the last query with the last key, as a KV cache needs, and "
           "first_key aligns the first query with the first key, as PyTorch does.");
  declare_dropout(s);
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
  s.require("!has_query_starts || !has_mask",
            "a variable-length batch cannot have a \"mask\".\n  Pad the batch, or use \"paged_attention\".");
}

const Operator& attention_operator() {
  static const Operator& op = operator_named("attention");
  return op;
}

AttentionProblem with_guides(AttentionProblem problem, bool is_starved) {
  problem.splits_keys = problem.batching == Batching::dense && (problem.queries <= few_queries || is_starved);
  // With dropout, one head to a tile lets its rows share the hashes of their keys.
  problem.packs_heads =
      problem.group > 1 && problem.dropout == 0 && (problem.queries <= short_queries || problem.splits_keys);
  return problem;
}

}  // namespace wavesmith::kernels
