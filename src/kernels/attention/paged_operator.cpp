// The operator "paged_attention": a batch of any mix of decode and prefill, over a paged KV cache.
#include <fmt/core.h>

#include "kernels/attention/reference.hpp"

namespace wavesmith::kernels {
namespace {

// The batch may hold whole prompts, so the tile is the widest.
constexpr std::int64_t mixed_queries = 4096;

constexpr int max_sequences = 1 << 20;
// After a bad start, the planner compares every pair of sequences.
constexpr int max_mixed_sequences = 1 << 15;

Signature paged_signature() {
  Signature s;
  declare_types(s);
  s.input(
       "q", {"tokens", "heads", "head_dim"}, "dtype",
       "The new queries of all sequences, end to end. A sequence's last query is aligned with its last key.")
      .contiguous_rows();
  s.input("k_pages", {"pages", "kv_heads", "page_size", "head_dim"}, "cache_dtype",
          "The KV cache's keys, of q's type or of the chip's own fp8. Rows must be aligned to 8 bytes.")
      .contiguous_rows();
  s.input(
       "v_pages", {"pages", "kv_heads", "page_size", "value_dim"}, "cache_dtype",
       "The KV cache's values. For MLA they are a view of the keys' first columns, and are then loaded once.")
      .contiguous_rows();
  s.input("page_table", {"batch", "max_pages"}, "i32",
          "The page table (block table), which lists each sequence's pages. Entries past the KV length or "
          "outside every window are not read, but those that only the mask hides must be valid.");
  s.input("kv_lengths", {"batch"}, "i32",
          "Each sequence's KV length, which counts its new tokens. A length that exceeds the page table, or "
          "a page index outside the KV "
          "cache, makes that sequence's result NaN.")
      .dense();
  s.input(
       "q_starts", {{"starts", "batch + 1"}}, "i32",
       "The token at which each sequence starts, followed by the end of the last (cu_seqlens). Without it, "
       "each sequence has one query. Starts that decrease, or lie outside q, make that sequence's result "
       "NaN.")
      .optional()
      .dense();
  s.output("o", {"tokens", "heads", "value_dim"}, "out_dtype",
           "The result. A query that sees no key gives zeros, and so does a token outside every sequence.")
      .contiguous_rows();
  declare_scale(s);
  s.output("log_sum_exp", {"tokens", "heads"}, "f32", "The log-sum-exp (LSE) of each query's scores.")
      .nullable();
  s.define("kv_length", "max_pages * page_size");  // The most that a sequence can have.
  declare_scoring(s, {{"tokens", "", true}, {"heads", "", true}, {"keys", "kv_length", true}}, true);
  s.flag(
      "constant_tables", false,
      "Promises that no kernel that may still be running writes `page_table`, `kv_lengths` or `rule_data`. A "
      "small decode batch then finds its pages before the previous kernel ends.");
  s.require("has_q_starts || tokens == batch",
            "without \"q_starts\", each sequence has one query, and there are {tokens} queries for a "
            "\"page_table\" of {batch} sequences.");
  s.require(
      fmt::format("tokens * heads <= {} && batch <= {}", max_attention_length, max_sequences),
      fmt::format("the tokens times the heads must be at most {}, and the sequences at most {}; these are "
                  "{{tokens}} tokens with {{heads}} heads, in {{batch}} sequences.\n  Split the batch.",
                  max_attention_length, max_sequences));
  s.require(
      fmt::format("!has_q_starts || batch <= {}", max_mixed_sequences),
      fmt::format(
          "a batch with \"q_starts\" has at most {} sequences, and this has {{batch}}.\n  Split the batch.",
          max_mixed_sequences));
  s.require(fmt::format("page_size >= 1 && page_size <= {} / max(max_pages, 1)", max_attention_length),
            fmt::format("the page size must be at least 1, and the page table may cover a KV length of at "
                        "most {}; it has {{max_pages}} pages of {{page_size}}.",
                        max_attention_length));
  s.shardings.push_back({{"tokens", "batch"}, "!has_rules && !has_q_starts"});
  return s;
}

Specialization specialize_paged(const Call& call) {
  AttentionProblem problem = common_problem(call, "k_pages", "v_pages");
  // With `batch_invariant`, a sequence must meet the same kernel with starts as without.
  const bool is_mixed = call.has("q_starts") || call.flag("batch_invariant");
  problem.batching = Batching::paged;
  problem.positive_scale = is_mixed && has_positive_scales(call, problem);
  problem.page_size = static_cast<int>(call.axis("page_size"));
  problem.has_query_starts = call.has("q_starts");
  problem.has_constant_tables = call.flag("constant_tables");
  problem.queries = is_mixed ? mixed_queries : 1;
  problem.packs_heads = problem.splits_keys = true;
  return attention_specialization(call, problem,
                                  call.flag("alibi") ? std::optional(call.axis("heads")) : std::nullopt);
}

Operator define_paged_attention() {
  return {.name = "paged_attention",
          .description =
              "Attention over a paged KV cache, for a batch that may mix decode, speculative drafts, chunked "
              "prefill and whole prompts.",
          .signature = paged_signature(),
          .specialize = specialize_paged,
          .implementations = attention_implementations(),
          .reference = paged_attention_reference()};
}

const OperatorRegistration paged_registration("paged_attention", define_paged_attention);

}  // namespace

const Operator& paged_attention_operator() {
  static const Operator& op = operator_named("paged_attention");
  return op;
}

}  // namespace wavesmith::kernels
