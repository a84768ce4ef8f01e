// The operator "paged_attention": one decode step over a paged KV cache.
#include <fmt/core.h>

#include "kernels/attention/definition.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith::kernels {
namespace {

// Enough to fill a chip from a modest batch, and few enough that a large batch merges little.
constexpr int invariant_splits = 8;

Signature paged_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  s.dtype("cache_dtype", {bf16, f16, e4m3, e5m2, e4m3fnuz, e5m2fnuz}, "dtype");
  const std::vector<NamedAxis> of_pages = {"pages", "kv_heads", "page_size", "head_dim"};
  s.input("q", {"batch", "heads", "head_dim"}, "dtype",
          "One new query for each sequence. It is aligned with the last key.")
      .contiguous_rows();
  s.input("k_pages", of_pages, "cache_dtype",
          "The KV cache's keys, of q's type or of the chip's own fp8. Rows must be aligned to 8 bytes.")
      .contiguous_rows();
  s.input("v_pages", of_pages, "cache_dtype", "The KV cache's values.").contiguous_rows();
  s.input("page_table", {"batch", "max_pages"}, "i32",
          "The page table (block table), which lists each sequence's pages. Entries that hold no visible key "
          "are not read.");
  s.input("kv_lengths", {"batch"}, "i32",
          "Each sequence's KV length. A length that exceeds the page table, or a page index outside the KV "
          "cache, makes that sequence's result NaN.")
      .dense();
  s.output("o", {"batch", "heads", "head_dim"}, "dtype",
           "The result. A sequence with a KV length of 0 gives zeros.")
      .contiguous_rows();
  declare_scale(s);
  s.real("k_scale", 1, "Multiplies the cached keys, to dequantise an fp8 KV cache.")
      .at_run_time()
      .within(-1e30, 1e30);
  s.real("v_scale", 1, "Multiplies the cached values, to dequantise an fp8 KV cache.")
      .at_run_time()
      .within(-1e30, 1e30);
  s.output("log_sum_exp", {"batch", "heads"}, "f32", "The log-sum-exp (LSE) of each query's scores.")
      .nullable();
  declare_scoring(s, true);
  s.define("kv_length", "max_pages * page_size");  // The most that a sequence can have.
  s.require(fmt::format("max(batch, heads) <= {}", max_decode_grid_side),
            fmt::format("the axes \"batch\" and \"heads\" of \"q\" are each at most {}; these are {{batch}} "
                        "and {{heads}}.\n"
                        "  Split the batch.",
                        max_decode_grid_side));
  s.require(fmt::format("page_size >= 1 && page_size <= {} / max(max_pages, 1)", max_attention_length),
            fmt::format("the page size must be at least 1, and the page table may cover a KV length of at "
                        "most {}; it has {{max_pages}} pages of {{page_size}}.",
                        max_attention_length));
  s.shardings.push_back({{"batch"}, "!has_rules"});
  return s;
}

Specialization specialize_paged(const Call& call) {
  const std::int64_t heads = call.axis("heads");
  return paged_specialization(
      call,
      {.element = call.dtype("q"),
       .cache_element = call.dtype("k_pages"),
       .head_size = static_cast<int>(call.axis("head_dim")),
       .page_size = static_cast<int>(call.axis("page_size")),
       .group = heads > 0 ? heads / call.axis("kv_heads") : 1,
       .query_alignment = call.row_alignment("q"),
       .cache_alignment = std::min(call.row_alignment("k_pages"), call.row_alignment("v_pages"))},
      call.flag("alibi") ? std::optional(heads) : std::nullopt);
}

DecodeConfig paged_config(const Target& target, const Specialization& spec, const Settings& configuration) {
  PagedDecodeOptions options = configuration.as(PagedDecodeOptions{score_rules(spec)});
  if (spec.flag("batch_invariant") && options.splits == 0) options.splits = invariant_splits;
  return decode_config(target, spec.as<PagedDecodeSpec>(), options);
}

// The best count of splits depends on the batch and the lengths, which a winner is not stored under.
std::vector<Candidate> rank_paged(const RankRequest& request) {
  const PagedDecodeOptions usual = paged_config(request.target, request.spec, request.pinned).options;
  std::vector<Candidate> candidates;
  for (const int keys : {usual.tile_keys, 16, 32, 64}) {
    for (const int stages : {usual.stages, 2, 3, 4}) {
      const Settings choice = Settings::chosen_in(
          request.pinned.as(PagedDecodeOptions{.splits = usual.splits, .tile_keys = keys, .stages = stages}));
      if (std::ranges::count(candidates, choice, &Candidate::configuration) == 0)
        candidates.push_back({choice});
    }
  }
  candidates.front().configuration = Settings::chosen_in(usual);
  return candidates;
}

std::vector<BundleVariant> build_paged(const Target& target, const Specialization& spec,
                                       const Settings& configuration) {
  std::vector<BundleVariant> variants = {
      decode_variant(target, spec.as<PagedDecodeSpec>(), paged_config(target, spec, configuration))};
  pass_rule_data(spec, variants);
  return variants;
}

Operator define_paged_attention() {
  return {.name = "paged_attention",
          .description = "One decode step of attention, over a paged KV cache.",
          .signature = paged_signature(),
          .specialize = specialize_paged,
          .implementations = {{.name = "split KV", .rank = rank_paged, .build = build_paged}},
          .reference = paged_attention_reference()};
}

const OperatorRegistration paged_registration("paged_attention", define_paged_attention);

}  // namespace

const Operator& paged_attention_operator() {
  static const Operator& op = operator_named("paged_attention");
  return op;
}

Specialization paged_specialization(const Bindings& like, const PagedDecodeSpec& spec,
                                    std::optional<std::int64_t> heads) {
  Settings fields;
  fields.set("head_dim", spec.head_size);
  fields.set("page_size", spec.page_size);
  fields.set("group", spec.group);
  fields.set("heads", heads);
  fields.set("query_alignment", spec.query_alignment);
  fields.set("cache_alignment", spec.cache_alignment);
  return Specialization(like, fields, spec);
}

}  // namespace wavesmith::kernels
