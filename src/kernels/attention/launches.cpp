// How attention is launched, as a bundle's rules.
#include <algorithm>

#include <fmt/core.h>

#include "kernels/attention/config.hpp"
#include "kernels/attention/mask.hpp"
#include "kernels/attention/schedule.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int counter_bytes = 16;
constexpr std::int64_t max_items = 1 << 30;

// Collects one variant: its definitions, its workspace, and the arguments of all its kernels.
class VariantPlan {
 public:
  VariantPlan(const Target& target, const AttentionConfig& config, Kernel attention)
      : target_(target),
        config_(config),
        problem_(config.problem),
        attention_(std::move(attention)),
        workers_(attention_.name() + ".resident_blocks") {
    arguments_ = {{"key_rows", "kv_length"}, {"counter", "null"}};
    arguments_["chiplets"] = "device.chiplets";
    define("group", "heads / kv_heads");
    if (problem_.batching != Batching::variable_length)
      arguments_["query_starts"] = arguments_["key_starts"] = "null";
    if (config_.draws_items()) {
      arguments_["counter"] = BundleView();
      variant_.workspace_bytes = std::to_string(counter_bytes);
      // Zeroing a caller's workspace takes about 4 µs, so any kernel that runs first does it instead.
      if (!problem_.is_paged() && !problem_.mask) variant_.zeroed_bytes = variant_.workspace_bytes;
    }
  }

  // For the operator "attention".
  void plan_contiguous() {
    const int rows = config_.options.tile_queries;
    define("pack", problem_.packs_heads
                       ? fmt::format("queries * group <= {} ? group : 1", max_attention_length)
                       : "1");
    define("tiles_per_head", problem_.batching == Batching::dense
                                 ? fmt::format("ceil_div(queries * pack, {})", rows)
                                 : fmt::format("queries * pack / {} + sequences", rows));
    define("key_blocks", fmt::format("ceil_div(kv_length, {})", config_.options.tile_keys));
    define("tiles", fmt::format("batch * heads / pack * tiles_per_head * {}", config_.slices()));
    choose_splits();
    define("items", "tiles * splits");
    define("part_rows", "splits > 1 ? batch * heads * queries * splits : 0");
    if (problem_.mask) {
      broadcast_mask({"batch", "heads", "queries", "kv_length"},
                     {mask_stride(0), mask_stride(1), mask_stride(2), mask_stride(3)});
      if (config_.has_aligned_bias() && !problem_.mask->is_aligned) copy_bias();
      summarize_mask();
    }
    launch_attention();
    if (problem_.batching == Batching::variable_length && !is_persistent())
      launch(build_starts_check(target_, config_), {"min(items, 16)"});
  }

  void take_paged_arguments() {
    for (const auto& [name, columns] : {std::pair<std::string, Formula>("q", "head_dim"), {"o", "value_dim"}})
      arguments_[name] = BundleView{name,
                                    "0",
                                    {"1", "heads", "tokens", columns},
                                    {"0", name + ".strides[1]", name + ".strides[0]", "1"}};
    arguments_.insert({{"k", "k_pages"},
                       {"v", "v_pages"},
                       {"pack", "group"},
                       {"sequences", "batch"},
                       {"tiles_per_head", "0"},
                       {"kv_capacity", "pages > 0 ? kv_length : 0"}});
    if (problem_.mask)
      broadcast_mask({"1", "heads", "tokens", "kv_length"},
                     {"0", mask_stride(1), mask_stride(0), mask_stride(2)});
    define("workers", fmt::format("max({} / {}, 1)", workers_, config_.slices()));
  }

  // Gives the condition for it: the chip has room for a few splits of each sequence.
  Formula plan_without_planner() {
    take_paged_arguments();
    define("most_splits",
           fmt::format("max(min(ceil_div(kv_length, {}), {}), 1)",
                       config_.options.tile_keys * config_.least_own_blocks(), most_chosen_splits));
    // The schedule wants a spare unit for each sequence.
    define("own_units", "min(workers / kv_heads, batch * (most_splits + 1))");
    define("splits", "min(own_units, most_splits)");
    define("items", "own_units * kv_heads");
    define("part_rows", "own_units * heads");
    for (const char* unused : {"schedule", "sequence_records", "unit_records", "token_owners"})
      arguments_[unused] = "null";
    launch_attention();
    return fmt::format("batch <= {} && heads <= {} * kv_heads && 2 * batch * kv_heads <= {}",
                       most_own_sequences, config_.options.tile_queries, workers_);
  }

  void plan_paged() {
    const int rows = config_.options.tile_queries;
    const int fixed = config_.options.splits;
    take_paged_arguments();
    arguments_["own_units"] = "0";
    define("tiles", problem_.has_query_starts ? fmt::format("tokens * group / {} + min(batch, tokens)", rows)
                                              : fmt::format("batch * ceil_div(group, {})", rows));
    if (fixed > 0) {
      define("splits", std::to_string(fixed));
      define("rounds", "1");
      define("units", "tiles * splits");
      define("part_rows",
             fmt::format("splits > 1 ? min(tokens, {} * batch) * heads * splits : 0", most_queries_to_split));
    } else {
      define("most_splits",
             fmt::format("max(min(ceil_div(kv_length, {}) / {}, {}), 1)", config_.options.tile_keys,
                         config_.least_split_blocks(), most_chosen_splits));
      // The pipelined kernel has a block for each unit that there may be, and the spare ones take time too. A
      // few tiles are split finely enough by one round.
      define("rounds", is_persistent()
                           ? std::to_string(most_rounds)
                           : fmt::format("min({0} * tiles * kv_heads / workers + 1, {0})", most_rounds));
      define("units", "min(tiles + rounds * workers / kv_heads * 101 / 100 + 1, tiles * most_splits)");
      // The schedule rejects finer splits than the workspace holds, and one round always fits.
      constexpr int rounds_in_workspace = 3;
      define("part_rows", fmt::format("most_splits > 1 ? min({} * workers * min(tokens * group, {}) * 101 / "
                                      "100, tokens * heads * most_splits * 102 / 100) + 1 : 0",
                                      rounds_in_workspace, rows));
      define("splits", "min(workers / kv_heads, most_splits)");  // About the most, for the merge's grid.
    }
    define("items", fmt::format("units * kv_heads * {}", config_.slices()));
    reserve("schedule", "16");
    reserve("sequence_records", fmt::format("batch * {}", 4 * record_length));
    reserve("unit_records", fmt::format("units * {}", 4 * record_length));
    reserve("token_owners", problem_.has_query_starts ? "tokens * 4" : "0");
    launch(build_schedule(target_, config_), {"1"});
    launch_attention();
  }

  void launch_merge(const Kernel& merge, const Formula& queries) {
    const int columns = 4 * target_.wave_size;
    // More lanes make more tasks, and one long sequence among many has only its share of the blocks for them.
    const bool is_uneven = problem_.is_paged() && config_.options.splits == 0;
    define("most_part_lanes", fmt::format("{} && {} > 4 ? 8 : {}", +is_uneven, queries, most_part_lanes));
    const int least = least_part_lanes(target_, config_);
    Formula lanes = std::to_string(least);  // As the kernel chooses them for each query.
    for (int fewer = least; fewer < most_part_lanes; fewer *= 2)
      lanes = fmt::format("splits > {} ? {} : {}", fewer * parts_in_flight, 2 * fewer, lanes);
    define("part_lanes", fmt::format("max(min({}, most_part_lanes), {})", lanes, least));
    // A block for each task would be slow to find out that most queries of a paged batch are not split.
    const int blocks_per_unit = problem_.is_paged() && !is_persistent() ? 8 : 16;
    define("merge_blocks", fmt::format("max(min(ceil_div(heads * ceil_div(value_dim * part_lanes, {}), {}), "
                                       "{} * compute_units / ({})), 1)",
                                       columns, merge_waves, blocks_per_unit, queries));
    launch(merge, {queries, "merge_blocks"});
  }

  [[nodiscard]] BundleVariant variant(std::string name, Formula when) const {
    BundleVariant made = variant_;
    made.name = std::move(name);
    made.when = std::move(when);
    return made;
  }

  // A tensor without elements can be given neither to TMA nor a summary, so a masked row of zeros stands in.
  [[nodiscard]] BundleVariant variant_without_keys() const {
    BundleVariant made = variant("no keys", "kv_length == 0");
    std::erase_if(made.launches, [&](const BundleLaunch& one) {
      return one.arguments.contains("given_mask") || one.kernel.name().ends_with("summary");
    });
    made.workspace_bytes = made.zeroed_bytes = std::to_string(counter_bytes + max_head_size * 2);
    for (const auto& [name, columns] : {std::pair("k", "head_dim"), {"v", "value_dim"}})
      made.launches[0].arguments[name] = BundleView{
          "workspace", std::to_string(counter_bytes), {"1", "1", "1", columns}, {"0", "0", "0", "1"}};
    return made;
  }

 private:
  [[nodiscard]] bool is_persistent() const { return config_.style != AttentionStyle::pipelined; }

  void define(std::string name, Formula value) {
    variant_.definitions.emplace_back(std::move(name), std::move(value));
  }

  void require_at_most(const std::string& count, std::string_view what) {
    variant_.requirements.push_back(
        {fmt::format("{} <= {}", count, max_items),
         fmt::format("\"q\" makes {{{}}} {}, and the limit is {}.\n  Split the batch.", count, what,
                     max_items)});
  }

  void reserve(const std::string& name, const Formula& bytes) {
    arguments_[name] = BundleView{.offset_bytes = variant_.workspace_bytes};
    define(name + "_end", fmt::format("{} + round_up({}, 16)", variant_.workspace_bytes, bytes));
    variant_.workspace_bytes = name + "_end";
  }

  void launch(const Kernel& kernel, std::vector<Formula> blocks) {
    BundleLaunch& added = variant_.launches.emplace_back(BundleLaunch{kernel, std::move(blocks)});
    for (const Parameter& parameter : kernel.parameters()) {
      if (const auto argument = arguments_.find(parameter.name); argument != arguments_.end())
        added.arguments.insert(*argument);
    }
  }

  void launch_attention() {
    require_at_most("items", "tiles");
    if (problem_.splits_keys) {
      require_at_most("part_rows", "partial results");
      reserve("part_outputs", "part_rows * value_dim * 4");
      reserve("part_totals", "part_rows * 8");
    }
    launch(attention_, {is_persistent() ? fmt::format("min(items, {})", workers_) : "items"});
  }

  // Of the splits that fill the chip once, twice and so on, those that end soonest. A split costs about one
  // block of keys more than it has, and a whole tile of partial results about two more.
  void choose_splits() {
    if (!problem_.splits_keys || config_.options.splits > 0)
      return define("splits", fmt::format("kv_length == 0 ? 1 : {}", std::max(config_.options.splits, 1)));
    const int rounds = 4;
    const int rows = config_.options.tile_queries;
    define("most_splits",
           fmt::format("min(key_blocks / {}, {})", config_.least_split_blocks(), most_chosen_splits));
    define("splits_0", "1");
    define("time_0", fmt::format("ceil_div(tiles, {}) * (key_blocks + 1) * 4", workers_));
    for (int round = 1; round <= rounds; ++round) {
      define(fmt::format("tried_{}", round),
             fmt::format("max(min({} * {} / tiles, most_splits), 1)", round, workers_));
      define(fmt::format("tried_time_{}", round),
             fmt::format("ceil_div(tiles * tried_{0}, {1}) * (4 * ceil_div(key_blocks, tried_{0}) + 4 + 8 * "
                         "min(queries * pack, {2}) / {2}) + {3}",
                         round, workers_, rows, 8 * config_.least_split_blocks()));
      define(fmt::format("splits_{}", round),
             fmt::format("tried_time_{0} < time_{1} ? tried_{0} : splits_{1}", round, round - 1));
      define(fmt::format("time_{}", round), fmt::format("min(tried_time_{}, time_{})", round, round - 1));
    }
    define("splits", fmt::format("most_splits < 2 ? 1 : splits_{}", rounds));
  }

  void broadcast_mask(std::vector<Formula> extents, std::vector<Formula> strides) {
    arguments_["mask"] = BundleView{"mask", "0", std::move(extents), std::move(strides)};
  }

  void copy_bias() {
    const int size = byte_size(problem_.mask.value().element);
    define("padded_keys", fmt::format("round_up(kv_length, {})", 16 / size));
    const std::vector<Formula> all = {"batch", "heads", "queries", "padded_keys"};
    std::vector<Formula> extents = all, strides(4, "1"), repeating_strides(4, "1");
    for (int axis = 2; axis >= 0; --axis) {
      extents[axis] = fmt::format("({} == 0 ? 1 : {})", mask_stride(axis), all[axis]);
      strides[axis] = fmt::format("{} * {}", strides[axis + 1], extents[axis + 1]);
      repeating_strides[axis] = fmt::format("{} == 0 ? 0 : {}", mask_stride(axis), strides[axis]);
    }
    define("bias_rows", fmt::format("{} * {} * {}", extents[0], extents[1], extents[2]));
    require_at_most("bias_rows", "rows of the mask");
    const Formula offset = variant_.workspace_bytes;
    reserve("copied_mask", fmt::format("bias_rows * padded_keys * {}", size));
    arguments_["given_mask"] = arguments_["mask"];
    arguments_["copied_mask"] = BundleView{"workspace", offset, extents, strides};
    arguments_["mask"] = BundleView{"workspace", offset, all, repeating_strides};
    launch(build_bias_copy(target_, config_), {fmt::format("ceil_div(bias_rows, {})", summary_block_waves)});
  }

  // Tiles whose parts of the mask are the same share a summary.
  void summarize_mask() {
    define("mask_batches", mask_stride(0) + " == 0 ? 1 : batch");
    define("mask_packs", mask_stride(1) + " == 0 ? 1 : heads / pack");
    define("mask_tiles", fmt::format("{} == 0 && (pack == 1 || {} == 0) ? 1 : tiles_per_head", mask_stride(2),
                                     mask_stride(1)));
    define("mask_blocks", "mask_batches * mask_packs * mask_tiles * key_blocks");
    require_at_most("mask_blocks", "blocks of the mask");
    reserve("mask_states", "mask_blocks");
    if (problem_.mask.value().is_boolean())
      reserve("mask_bits",
              fmt::format("mask_blocks * {}", 4 * config_.options.tile_queries * mask_words(config_)));
    launch(build_mask_summary(target_, config_),
           {fmt::format("ceil_div(mask_blocks, {})", summary_block_waves / summary_waves(config_))});
  }

  const Target& target_;
  const AttentionConfig& config_;
  const AttentionProblem& problem_;
  Kernel attention_;
  Formula workers_;
  BundleVariant variant_;
  decltype(BundleLaunch::arguments) arguments_;
};

}  // namespace

std::vector<BundleVariant> attention_variants(const Target& target, const AttentionConfig& config) {
  VariantPlan plan(target, config, build_attention(target, config));
  if (config.problem.is_paged()) {
    std::vector<BundleVariant> variants;
    const Kernel merge = build_merge(target, config);
    if (config.may_schedule_itself()) {
      VariantPlan small = plan;
      Formula when = small.plan_without_planner();
      small.launch_merge(merge, "tokens");
      variants.push_back(small.variant("small batch", std::move(when)));
    }
    plan.plan_paged();
    plan.launch_merge(merge, "tokens");
    variants.push_back(plan.variant("usual", "1"));
    return variants;
  }
  plan.plan_contiguous();
  std::vector<BundleVariant> variants = {{.name = "no sequences", .when = "sequences == 0"},
                                         plan.variant_without_keys()};
  const BundleVariant usual = plan.variant("usual", "1");
  if (config.problem.splits_keys) {
    plan.launch_merge(build_merge(target, config), "batch * queries");
    variants.push_back(plan.variant("split KV", "splits > 1"));
  }
  variants.push_back(usual);
  return variants;
}

}  // namespace wavesmith::kernels
