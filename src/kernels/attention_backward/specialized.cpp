// The warp-specialised implementation: its configurations, and the passes that each makes.
#include <numeric>

#include <fmt/core.h>

#include "kernels/attention_backward/launches.hpp"
#include "kernels/attention_backward/mask_summary.hpp"
#include "kernels/attention_backward/specialized_dq.hpp"

namespace wavesmith::kernels {
namespace {

// The most columns of dK and dV together that leave registers for a step's scores.
constexpr int most_kept_columns = 320;

// An option that is left at 0 is chosen from the problem.
struct SpecializedOptions {
  // With 1, blocks add up dQ as they go. With 2 it has a pass of its own, which makes it deterministic.
  int passes = 0;
  PassTurns turns = PassTurns::automatic;
  int stages = 0;
  int blocks = 0;        // The most that run. Fewer than the chip has SMs leave some to other work.
  bool atomics = false;  // Whether a single pass adds to dQ from registers, and not by TMA.

  void fields(auto visit) {
    visit("passes", passes);
    visit("turns", turns);
    visit("stages", stages);
    visit("blocks", blocks);
    visit("atomics", atomics);
  }
};

bool allows_one_pass(const BackwardProblem& problem) {
  return !problem.is_deterministic && std::max(problem.head_columns(), problem.value_columns()) <= 128;
}

int shared_bytes_of(const BackwardPass& pass) {
  constexpr int for_barriers = 384;
  const int row_bytes = 2 * (pass.head_columns + pass.value_columns);
  int bytes = for_barriers +
              pass.kept_stages * pass_kept_rows * (pass.needs_ds() ? row_bytes : 2 * pass.head_columns);
  bytes += pass.stages * pass.step_rows * (row_bytes + (pass.keeps_keys() ? 8 : 0));
  if (pass.sums_dq()) bytes += 2 * pass_kept_rows * pass.step_rows * 2;
  if (pass.sums_dq() && pass.adds_by_tma) bytes += pass.step_rows * pass.head_columns * 4;
  return bytes;
}

// The tallest step that fits, with three stages. S and dP take as many registers a thread as a step has rows.
int step_rows_of(const Target& target, BackwardPass pass) {
  // Each warpgroup has 64×64 of a tile of dQ.
  if (pass.sums_dq()) return 2 * 64 * 64 / pass.head_columns;
  const int sums = ((pass.needs_ds() ? pass.head_columns : 0) + (pass.gives_dv ? pass.value_columns : 0)) / 2;
  pass.stages = 3;
  for (const int rows : {128, 96, 64, 48}) {
    pass.step_rows = rows;
    if (sums + rows <= 192 && shared_bytes_of(pass) <= target.shared_bytes) return rows;
  }
  return 32;
}

// Spare shared memory first deepens the ring, and then hides the load of the next item's kept tiles.
void choose_stages(const Target& target, int pinned, BackwardPass& pass) {
  const auto raise_if_it_fits = [&](int& count) {
    ++count;
    if (shared_bytes_of(pass) > target.shared_bytes) --count;
  };
  if (pinned != 0) pass.stages = pinned;
  if (shared_bytes_of(pass) > target.shared_bytes) {
    throw Error(fmt::format("{} stages need {} bytes of shared memory, and {} has {}.\n  Use fewer stages.",
                            pass.stages, shared_bytes_of(pass), target.name, target.shared_bytes));
  }
  if (pinned == 0) raise_if_it_fits(pass.stages);
  raise_if_it_fits(pass.kept_stages);
}

// One turn a step leaves the tensor cores the most to choose from, but parts the warpgroups by half a step,
// which takes a third stage. A long softmax gains from running beside the other warpgroup's.
PassTurns usual_turns(const BackwardProblem& problem, const BackwardPass& pass) {
  if (pass.stages < 3) return PassTurns::products;
  return pass.sums_dq() || !problem.rules.empty() || problem.mask || problem.dropout > 0
             ? PassTurns::gradients
             : PassTurns::softmax;
}

SpecializedOptions resolved_options(const BackwardProblem& problem, const Settings& configuration) {
  auto options = configuration.as<SpecializedOptions>();
  if (options.passes == 0) options.passes = allows_one_pass(problem) ? 1 : 2;
  if (options.passes != 1 && options.passes != 2)
    throw Error(fmt::format("\"passes\" is 1 or 2, not {}.", options.passes));
  if (options.passes == 1 && options.turns == PassTurns::softmax)
    throw Error("a single pass takes turns at its products or its gradients, and not at its softmax.");
  if (options.blocks < 0)
    throw Error(fmt::format("\"blocks\" cannot be negative, as {} is.", options.blocks));
  if (options.stages < 0 || options.stages > 8)
    throw Error(fmt::format("\"stages\" is 1 to 8, not {}.", options.stages));
  if (options.passes == 1 && !allows_one_pass(problem))
    throw Error("a single pass is not deterministic, and takes head sizes up to 128.\n  Use passes=2.");
  return options;
}

std::vector<BackwardPass> passes_for(const Target& target, const BackwardProblem& problem,
                                     const SpecializedOptions& options) {
  std::vector<BackwardPass> passes = {{.gives_dk = true, .gives_dv = true}, {.gives_dq = true}};
  if (options.passes == 1) {
    passes = {{.gives_dq = true, .gives_dk = true, .gives_dv = true}};
  } else if (problem.head_columns() + problem.value_columns() > most_kept_columns) {
    passes = {{.gives_dk = true}, {.gives_dv = true}, {.gives_dq = true}};
  }
  int row_padding = 1;
  for (BackwardPass& pass : passes) {
    pass.head_columns = problem.head_columns();
    pass.value_columns = problem.value_columns();
    if (pass.sums_dq()) pass.head_columns = std::max(pass.head_columns, pass.value_columns);
    pass.adds_by_tma = !options.atomics;
    pass.step_rows = step_rows_of(target, pass);
    choose_stages(target, options.stages, pass);
    pass.turns = options.turns == PassTurns::automatic ? usual_turns(problem, pass) : options.turns;
    if (pass.keeps_keys()) row_padding = std::lcm(row_padding, pass.step_rows);
  }
  for (int index = 0; index < std::ssize(passes); ++index) {
    passes[index].row_padding = row_padding;
    passes[index].counter = index;
  }
  return passes;
}

// There is no cost model. The usual choice comes first, and then each other value of one option.
std::vector<Candidate> rank_specialized(const RankRequest& request) {
  const auto& problem = request.spec.as<BackwardProblem>();
  const SpecializedOptions usual = resolved_options(problem, request.pinned);
  const std::vector<BackwardPass> passes = passes_for(request.target, problem, usual);
  std::vector<Candidate> candidates = {{Settings::chosen_in(usual)}};
  const auto offer = [&](std::string_view name, auto value) {
    if (!request.wants_all || request.pinned.find(name) != nullptr) return;
    Settings other = Settings::chosen_in(usual);
    other.set(name, value);
    try {
      std::ignore = passes_for(request.target, problem, resolved_options(problem, other));
    } catch (const Error&) {
      return;
    }
    candidates.push_back({other});
  };
  for (const PassTurns turns : {PassTurns::products, PassTurns::gradients, PassTurns::softmax}) {
    const auto has_them = [&](const BackwardPass& pass) { return pass.turns == turns; };
    if (!std::ranges::all_of(passes, has_them)) offer("turns", turns);
  }
  if (usual.passes == 1) {
    offer("atomics", 1);
    offer("passes", 2);
  }
  return candidates;
}

BundleLaunch pass_launch(const Target& target, const BackwardProblem& problem, const BackwardPass& pass,
                         int blocks) {
  const Formula tiles = pass.keeps_keys() ? key_tiles_formula(problem, pass_kept_rows)
                                          : query_tiles_formula(problem, pass_kept_rows);
  const Formula items = pass.keeps_keys() ? "key_items" : "batch * heads * " + tiles;
  BundleLaunch launch{
      backward_pass_kernel(target, problem, pass),
      {fmt::format("min({}, {})", items, blocks > 0 ? std::to_string(blocks) : "compute_units")},
      {{"unit_tiles", tiles}}};
  if (pass.keeps_keys()) launch.arguments["item_heads"] = "group / head_splits";
  if (pass.sums_dq() && pass.adds_by_tma) {
    launch.arguments["dq_boxes"] =
        dq_box_view("dq_sums_offset", "batch * heads * padded_rows", problem.head_columns());
  }
  return launch;
}

std::vector<BundleVariant> build_specialized(const Target& target, const Specialization& spec,
                                             const Settings& configuration) {
  const auto& problem = spec.as<BackwardProblem>();
  const SpecializedOptions options = resolved_options(problem, configuration);
  const std::vector<BackwardPass> passes = passes_for(target, problem, options);
  MainKernels main{.launches = {},
                   .row_padding = passes[0].row_padding,
                   .tile_keys = pass_kept_rows,
                   .sums_dq = passes[0].sums_dq(),
                   .counters = static_cast<int>(passes.size())};
  if (problem.mask) add_mask_summary(target, problem, main);
  for (const BackwardPass& pass : passes)
    main.launches.push_back(pass_launch(target, problem, pass, options.blocks));
  return backward_variants(target, spec, main);
}

}  // namespace

Implementation specialized_backward() {
  const auto applies = [](const Specialization& spec) {
    const auto& problem = spec.as<BackwardProblem>();
    return problem.alignment == 16 && !problem.wants_mask_gradient;
  };
  return {.name = "warp-specialised",
          .needs = {Feature::tma, Feature::wgmma},
          .applies = applies,
          .rank = rank_specialized,
          .build = build_specialized};
}

}  // namespace wavesmith::kernels
