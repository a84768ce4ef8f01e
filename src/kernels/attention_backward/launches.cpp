#include "kernels/attention_backward/launches.hpp"

#include <fmt/core.h>

#include "kernels/attention/dropout.hpp"
#include "kernels/attention/mask.hpp"
#include "kernels/attention_backward/small_kernels.hpp"

namespace wavesmith::kernels {
namespace {

constexpr std::int64_t most_backward_blocks = 1 << 30;

Formula tiles_formula(const BackwardProblem& problem, std::string_view rows, int tile_rows) {
  return problem.is_variable_length
             ? fmt::format("(sequences > 0 ? {} / {} + sequences : 0)", rows, tile_rows)
             : fmt::format("ceil_div({}, {})", rows, tile_rows);
}

// Collects what all the variants share: the definitions, the workspace and the kernels' arguments.
class BackwardPlan {
 public:
  BackwardPlan(const Target& target, const Specialization& spec, const MainKernels& main)
      : spec_(spec), problem_(spec.as<BackwardProblem>()), main_(main) {
    if (!spec.has("rule_data")) arguments_["rule_data"] = "null";
    if (problem_.mask) {
      arguments_["mask"] = BundleView{"mask",
                                      "0",
                                      {"batch", "heads", "queries", "kv_length"},
                                      {mask_stride(0), mask_stride(1), mask_stride(2), mask_stride(3)}};
    }
    define("group", "kv_heads > 0 ? heads / kv_heads : 0");
    define("padded_tiles", query_tiles_formula(problem_, main.row_padding));
    define("padded_rows", fmt::format("padded_tiles * {}", main.row_padding));
    define("padded_blocks", "batch * heads * padded_tiles");
    define("parts_per_sink", "batch * padded_tiles");
    define("whole_items", "batch * kv_heads * " + key_tiles_formula(problem_, main.tile_keys));
    choose_head_splits();
    define("key_items", "whole_items * head_splits");
    define("part_rows", "head_splits > 1 ? head_splits * batch * kv_heads * kv_length : 0");
    for (const auto& [name, value] : main.definitions) define(name, value);
    shared_.requirements.push_back(
        {fmt::format("max(padded_rows, padded_blocks, key_items) <= {}", most_backward_blocks),
         fmt::format(
             "\"q\" and \"k\" make {{max(padded_blocks, key_items)}} tiles, and {{padded_rows}} padded rows "
             "in a head. The limit of each is {}.\n  Split the batch.",
             most_backward_blocks)});
    reserve("log_sums", "batch * heads * padded_rows");
    reserve("deltas", "batch * heads * padded_rows");
    if (problem_.has_any_bias()) reserve("corrections", "batch * heads * padded_rows");
    reserve("sink_parts", problem_.sinks ? "heads * parts_per_sink" : "0");
    reserve("dq_sums",
            fmt::format("batch * heads * padded_rows * {}", main.sums_dq ? problem_.head_columns() : 0));
    if (needs_gradient_units(target, problem_)) reserve("units", "sequences * kv_heads");
    if (main.counters > 0) reserve("counters", std::to_string(main.counters));
    for (const auto& [name, words] : main.workspace) reserve(name, words);
    reserve("dk_parts", "part_rows * head_dim");
    reserve("dv_parts", "part_rows * value_dim");
  }

  [[nodiscard]] BundleVariant variant(std::string name, Formula when,
                                      std::vector<BundleLaunch> launches) const {
    for (BundleLaunch& launch : launches) {
      pass_missing_dropout_arguments(spec_, launch);
      for (const Parameter& parameter : launch.kernel.parameters()) {
        if (const auto argument = arguments_.find(parameter.name); argument != arguments_.end())
          launch.arguments.insert(*argument);
      }
    }
    BundleVariant made = shared_;
    made.name = std::move(name);
    made.when = std::move(when);
    made.launches = std::move(launches);
    return made;
  }

 private:
  void define(std::string name, Formula value) {
    shared_.definitions.emplace_back(std::move(name), std::move(value));
  }

  void reserve(const std::string& name, const Formula& floats) {
    define(name + "_offset", shared_.workspace_bytes);
    arguments_[name] = BundleView{.offset_bytes = name + "_offset"};
    define(name + "_end", fmt::format("{} + round_up(4 * {}, 256)", shared_.workspace_bytes, floats));
    shared_.workspace_bytes = name + "_end";
  }

  // Of the divisors of the group, the one whose blocks end soonest. Time is counted in queries that a tile of
  // keys meets. A block costs about 128 more than it has, and its partial sums another 256.
  void choose_head_splits() {
    const bool is_uneven = problem_.is_banded() || problem_.is_variable_length;
    const auto time_of = [&](int splits) {
      const Formula longest = fmt::format("(queries / mean_of * group / {})", splits);
      const int overhead = splits > 1 ? 384 : 128;
      if (!is_uneven)
        return fmt::format("ceil_div(whole_items * {}, compute_units) * ({} + {})", splits, longest,
                           overhead);
      return fmt::format("max(whole_items * {0} * ({1} / 2 + {2}) / compute_units + {1} / 8, {1} + {2})",
                         splits, longest, overhead);
    };
    define("mean_of", problem_.is_variable_length ? "max(sequences, 1)" : "1");
    define("splits_1", "1");
    define("time_1", time_of(1));
    int last = 1;
    for (const int splits : {2, 3, 4, 5, 6, 7, 8, 16, 32}) {
      if (problem_.is_batch_invariant || (main_.head_splits > 0 && splits > main_.head_splits)) break;
      const Formula is_faster =
          main_.head_splits > 0 ? "1" : fmt::format("{} < time_{} / 20 * 19", time_of(splits), last);
      define(fmt::format("splits_{}", splits),
             fmt::format("group > 0 && group % {0} == 0 && {1} ? {0} : splits_{2}", splits, is_faster, last));
      define(fmt::format("time_{}", splits),
             fmt::format("splits_{0} == {0} ? {1} : time_{2}", splits, time_of(splits), last));
      last = splits;
    }
    define("head_splits", fmt::format("splits_{}", last));
  }

  const Specialization& spec_;
  const BackwardProblem& problem_;
  const MainKernels& main_;
  BundleVariant shared_;
  decltype(BundleLaunch::arguments) arguments_;
};

// Enough blocks for a thread to have a few chunks, up to `most` on a compute unit.
Formula grid_for(std::string_view elements, int most) {
  return fmt::format("max(min(({}) / {}, {} * compute_units), 1)", elements, 32 * small_backward_threads,
                     most);
}

}  // namespace

Formula query_tiles_formula(const BackwardProblem& problem, int tile_rows) {
  return tiles_formula(problem, "queries", tile_rows);
}

Formula key_tiles_formula(const BackwardProblem& problem, int tile_rows) {
  return tiles_formula(problem, "kv_length", tile_rows);
}

std::vector<BundleVariant> backward_variants(const Target& target, const Specialization& spec,
                                             const MainKernels& main) {
  const auto& problem = spec.as<BackwardProblem>();
  const BackwardPlan plan(target, spec, main);
  const BundleLaunch prepare{build_backward_prepare(target, problem, main), {"padded_blocks"}};
  BundleLaunch fill{build_gradient_fill(target, problem),
                    {grid_for("batch * heads * max(queries, kv_length) * head_dim", 1)},
                    {{"clears_all", "0"}}};

  std::vector<BundleLaunch> usual = {prepare};
  std::vector<BundleLaunch> without_scores;
  if (needs_gradient_units(target, problem))
    usual.push_back({build_gradient_units(target, problem, main), {"sequences * kv_heads"}});
  if (problem.has_any_bias()) {
    const std::optional<Scalar> sinks = spec.has("sinks") ? std::optional(spec.dtype("sinks")) : std::nullopt;
    usual.push_back({build_log_sum_corrections(target, problem, main, sinks),
                     {"batch * heads * " + query_tiles_formula(problem, correction_queries)}});
  }
  usual.insert(usual.end(), main.launches.begin(), main.launches.end());
  if (main.sums_dq) usual.push_back({build_dq_rounding(target, problem, main), {"padded_blocks"}});
  if (problem.sinks) {
    const BundleLaunch parts{build_sink_parts(target, problem, main), {"padded_blocks"}};
    const BundleLaunch sum{build_sink_sum(target, problem), {"heads"}};
    usual.insert(usual.end(), {parts, sum});
    without_scores = {prepare, parts, sum};
  }
  std::vector<BundleLaunch> split = usual;
  split.push_back(
      {build_split_sum(target, problem), {grid_for("batch * kv_heads * kv_length * head_dim", 8)}});
  if (problem.is_variable_length) {
    usual.push_back(fill);
    split.push_back(fill);
  }
  fill.arguments["clears_all"] = "1";
  without_scores.push_back(fill);
  return {plan.variant("no scores", "min(sequences, heads, queries, kv_length) == 0", without_scores),
          plan.variant("split heads", "head_splits > 1", split), plan.variant("usual", "1", usual)};
}

}  // namespace wavesmith::kernels
