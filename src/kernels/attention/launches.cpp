// How attention and decode are launched, as a bundle's rules.
#include <fmt/core.h>

#include "kernels/attention/config.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int counter_bytes = 16;

// The forward kernel over `heads` heads of `queries` queries each.
BundleVariant forward_variant(const Target& target, const AttentionSpec& spec, const AttentionConfig& config,
                              const Kernel& kernel, const Formula& heads, const Formula& queries) {
  constexpr std::int64_t max_items = 1 << 30;
  BundleLaunch launch{
      kernel, {"items"}, {{"key_rows", "kv_length"}, {"group", heads + " / kv_heads"}, {"counter", "null"}}};
  if (!spec.packed) launch.arguments["query_starts"] = launch.arguments["key_starts"] = "null";
  const int tile = config.options.tile_queries;
  BundleVariant variant{
      .name = "usual",
      .definitions = {{"tiles_per_head", spec.packed ? fmt::format("{} / {} + sequences", queries, tile)
                                                     : fmt::format("ceil_div({}, {})", queries, tile)},
                      {"items", fmt::format("batch * {} * tiles_per_head", heads)}},
      .requirements = {
          {fmt::format("items <= {}", max_items),
           fmt::format("\"q\" makes {{items}} tiles, and the limit is {}.\n  Split the batch.", max_items)}}};
  if (const bool draws_items = !config.wave_queries; draws_items) {
    launch.blocks = {fmt::format("min(items, {}.resident_blocks)", kernel.name())};
    launch.arguments["counter"] = BundleView();
    variant.workspace_bytes = variant.zeroed_bytes = std::to_string(counter_bytes);
  }
  variant.launches = {launch};
  if (spec.packed && config.wave_queries)
    variant.launches.push_back(
        {build_starts_check(target, spec), {"min(items, 16)"}, {{"key_rows", "kv_length"}}});
  return variant;
}

// TMA cannot be given a tensor without elements, so a masked row of zeros stands in.
BundleVariant without_keys(BundleVariant usual, const AttentionSpec& spec) {
  usual.name = "no keys";
  usual.when = "kv_length == 0";
  usual.workspace_bytes = usual.zeroed_bytes =
      std::to_string(counter_bytes + spec.head_size * byte_size(spec.element));
  for (const char* name : {"k", "v"}) {
    usual.launches[0].arguments[name] = BundleView{
        "workspace", std::to_string(counter_bytes), {"1", "1", "1", "head_dim"}, {"0", "0", "0", "1"}};
  }
  return usual;
}

// One query in each sequence would leave most of the chip idle, so the decode kernel splits the KV length.
BundleVariant one_query_split_kv(const Target& target, const AttentionSpec& spec,
                                 const AttentionOptions& options) {
  constexpr int least_keys = 768;  // On an H100, fewer do not repay the second launch.
  // One wave takes up to 16 heads of a GQA group, which is enough for nearly every model.
  const PagedDecodeSpec decode_spec{
      .element = spec.element, .cache_element = spec.element, .head_size = spec.head_size};
  DecodeConfig config = decode_config(target, decode_spec, {options.rules});
  config.is_paged = false;
  BundleVariant variant = decode_variant(target, decode_spec, config);
  variant.name = "one query, split KV";
  variant.when =
      fmt::format("queries == 1 && kv_length >= {} && 2 * batch * kv_heads <= compute_units && heads <= {}",
                  least_keys, max_decode_grid_side);
  const auto without_query_axis = [](const std::string& name) {
    return BundleView{
        name, "0", {"batch", "heads", "head_dim"}, {name + ".strides[0]", name + ".strides[1]", "1"}};
  };
  for (BundleLaunch& launch : variant.launches) launch.arguments["q"] = without_query_axis("q");
  variant.launches.back().arguments["o"] = without_query_axis("o");
  return variant;
}

// The heads of a GQA group become the queries of their KV head, so that its keys are read once. A lone query
// that is aligned with the last key sees them all, so there is no causal mask.
BundleVariant one_query_packed_gqa(const Target& target, const AttentionSpec& spec, AttentionConfig config,
                                   const Kernel& usual) {
  const bool is_masked = std::exchange(config.options.causal, Causal::none) != Causal::none;
  config.heads_together = 1;
  BundleVariant variant =
      forward_variant(target, spec, config, is_masked ? build_attention(target, spec, config) : usual,
                      "kv_heads", "heads / kv_heads");
  variant.name = "one query, packed GQA";
  variant.when = "queries == 1 && heads > kv_heads";
  for (const std::string name : {"q", "o"}) {
    variant.when += fmt::format(" && {0}.strides[1] >= 0 && {0}.strides[1] <= {1}", name, near_row_limit);
    variant.launches[0].arguments[name] = BundleView{
        name,
        "0",
        {"batch", "kv_heads", "heads / kv_heads", "head_dim"},
        {name + ".strides[0]", name + ".strides[1] * (heads / kv_heads)", name + ".strides[1]", "1"}};
  }
  return variant;
}

}  // namespace

std::vector<BundleVariant> attention_variants(const Target& target, const AttentionSpec& spec,
                                              const AttentionConfig& config) {
  const Kernel kernel = build_attention(target, spec, config);
  const BundleVariant usual = forward_variant(target, spec, config, kernel, "heads", "queries");
  std::vector<BundleVariant> variants = {{.name = "no sequences", .when = "sequences == 0"},
                                         without_keys(usual, spec)};
  if (spec.queries == 1 && !spec.packed && config.options.causal != Causal::first_key) {
    if (spec.alignment >= 16) variants.push_back(one_query_split_kv(target, spec, config.options));
    // A rule would take the heads for queries.
    if (config.options.rules.empty()) variants.push_back(one_query_packed_gqa(target, spec, config, kernel));
  }
  variants.push_back(usual);
  return variants;
}

BundleVariant decode_variant(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config) {
  constexpr int least_keys = 128;
  constexpr int most_chosen = 256;
  BundleLaunch parts{build_decode(target, spec, config),
                     {"tiles", "splits", "batch"},
                     {{"part_outputs", BundleView()},
                      {"part_maxima", BundleView{.offset_bytes = "output_bytes"}},
                      {"part_sums", BundleView{.offset_bytes = "output_bytes + sum_bytes"}}}};
  if (config.is_paged) {
    parts.arguments.insert({{"k", "k_pages"}, {"v", "v_pages"}, {"lengths", "kv_lengths"}});
  } else {
    parts.arguments["k_scale"] = "1";
  }
  BundleLaunch merge{build_decode_merge(target, spec, config), {"heads", "batch"}, parts.arguments};
  if (!config.is_paged) merge.arguments["v_scale"] = "1";
  // The splits fill the chip once, unless that leaves them too few keys.
  const Formula fitting = fmt::format("max(min({}.resident_blocks / (tiles * batch), kv_length / {}, {}), 1)",
                                      parts.kernel.name(), least_keys, most_chosen);
  return {
      .name = "usual",
      .launches = {parts, merge},
      .definitions = {{"group", "heads / kv_heads"},
                      {"tiles", fmt::format("kv_heads * ceil_div(group, {})", config.tile_heads)},
                      {"splits", config.options.splits > 0 ? std::to_string(config.options.splits) : fitting},
                      {"sum_bytes", "batch * heads * splits * 4"},
                      {"output_bytes", fmt::format("sum_bytes * {}", padded_head_size(spec.head_size))}},
      .workspace_bytes = "output_bytes + 2 * sum_bytes"};
}

}  // namespace wavesmith::kernels
