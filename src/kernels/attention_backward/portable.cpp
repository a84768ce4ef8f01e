// The portable implementation's configurations.
#include "kernels/attention_backward/portable.hpp"

#include <fmt/core.h>

#include "kernels/attention_backward/launches.hpp"

namespace wavesmith::kernels {
namespace {

// The tiling is that of the keys' kernel. 0 leaves a choice open.
struct PortableOptions {
  void fields(auto visit) {
    visit("waves", keys.waves);
    visit("wave_keys", keys.wave_rows);
    visit("tile_queries", keys.step_rows);
    visit("registers", keys.registers);
    visit("separate_dq", separate_dq);
    visit("head_splits", head_splits);
  }

  PortableTiling keys;
  std::optional<bool> separate_dq = {};
  int head_splits = 0;
};

// What one kernel needs of a compute unit.
struct Footprint {
  int sum_columns = 0;  // Of the gradients that stay in registers.
  bool sums_dq = false;
};

// Wider heads leave no room for both dk and dv, which then take a launch each.
bool parts_dk_and_dv(const Target& target, const BackwardProblem& problem) {
  return problem.head_columns() + problem.value_columns() > 8 * target.wave_size;
}

int shared_bytes_of(const BackwardProblem& problem, const PortableTiling& tiling,
                    const Footprint& footprint) {
  int columns = footprint.sums_dq ? 2 * tiling.step_rows : 0;
  if (tiling.registers != HeldInRegisters::both) columns += problem.head_columns();
  if (tiling.registers == HeldInRegisters::neither) columns += problem.value_columns();
  const int streamed = 2 * tiling.step_rows * (problem.head_columns() + problem.value_columns());
  return 2 * (tiling.held_rows() * columns + streamed) + 8 * 64 * tiling.waves;
}

// An estimate, fitted to what the compilers take. A score needs three registers, and more where it is
// changed, masked or dropped.
int registers_of(const Target& target, const BackwardProblem& problem, const PortableTiling& tiling,
                 const Footprint& footprint) {
  const bool transposes_in_registers =
      target.has(Feature::mfma) && !target.has(Feature::transposed_lds_reads);
  const int for_addresses_and_fragments = (footprint.sums_dq ? 21 : 17) + (tiling.step_rows > 32 ? 64 : 16) +
                                          (problem.head_columns() + problem.value_columns()) / 10 +
                                          (transposes_in_registers ? 24 : 0);
  const int score_words =
      3 + (problem.rules.empty() ? 0 : 1) + (problem.mask ? 3 : 0) + (problem.dropout > 0 ? 1 : 0);
  int row_words = footprint.sum_columns + score_words * tiling.step_rows;
  if (tiling.registers == HeldInRegisters::both)
    row_words += problem.head_columns() / (footprint.sums_dq ? 1 : 2);
  if (tiling.registers != HeldInRegisters::neither) row_words += problem.value_columns() / 2;
  const bool loads_through_registers = problem.alignment < 16 || !target.can_copy_async(16);
  const int fetched = loads_through_registers
                          ? tiling.step_rows * (problem.head_columns() + problem.value_columns()) /
                                (problem.alignment < 4 ? 1 : 2) / tiling.waves
                          : 0;
  const int for_dq = footprint.sums_dq ? tiling.step_rows * problem.head_columns() / tiling.waves : 0;
  return (tiling.wave_rows * row_words + fetched + for_dq) / target.wave_size + for_addresses_and_fragments;
}

int missing_registers(const Target& target, const BackwardProblem& problem, const PortableTiling& tiling,
                      const Footprint& footprint) {
  const int most = std::min(target.max_registers_per_thread,
                            target.registers_per_unit / (tiling.waves * target.wave_size));
  return std::max(registers_of(target, problem, tiling, footprint) - most, 0);
}

bool is_possible(const Target& target, const BackwardProblem& problem, const PortableTiling& tiling,
                 const Footprint& footprint) {
  const int threads = tiling.waves * target.wave_size;
  // dQᵀ is divided among the waves, and Kᵀ in registers needs whole rows of it.
  const int dq_blocks =
      problem.head_columns() / 16 * (tiling.registers == HeldInRegisters::both ? 1 : tiling.step_rows / 16);
  return shared_bytes_of(problem, tiling, footprint) <= target.shared_bytes &&
         2 * tiling.step_rows <= threads && (!footprint.sums_dq || dq_blocks % tiling.waves == 0);
}

// Bytes that a wave reads from shared memory for a score, roughly. That is what limits these kernels.
double traffic_of(const PortableTiling& tiling, const Footprint& footprint) {
  const int held_reads = tiling.registers == HeldInRegisters::both     ? 0
                         : tiling.registers == HeldInRegisters::second ? 1
                                                                       : 2;
  // A barrier and the loads of a step cost as much as three more reads, and so do few waves and many atomics.
  return 4.0 / tiling.wave_rows + (held_reads + 3.0) / tiling.step_rows +
         (footprint.sums_dq ? 16.0 : 8.0) / tiling.held_rows();
}

// Those that agree with `pinned`, the best first. Any that may spill registers come last.
std::vector<PortableTiling> tilings_for(const Target& target, const BackwardProblem& problem,
                                        const Footprint& footprint, const PortableTiling& pinned) {
  using enum HeldInRegisters;
  const auto choices = []<typename T>(T given, std::vector<T> all) {
    return given == T{} ? all : std::vector{given};
  };
  std::vector<PortableTiling> tilings;
  for (const int waves : choices(pinned.waves, {8, 4, 2})) {
    for (const int wave_rows : choices(pinned.wave_rows, {64, 48, 32, 16})) {
      for (const int step_rows : choices(pinned.step_rows, {64, 32, 16})) {
        for (const HeldInRegisters registers : choices(pinned.registers, {both, second, neither})) {
          const PortableTiling tiling{waves, wave_rows, step_rows, registers};
          if (is_possible(target, problem, tiling, footprint)) tilings.push_back(tiling);
        }
      }
    }
  }
  std::ranges::sort(tilings, {}, [&](const PortableTiling& tiling) {
    return std::tuple(missing_registers(target, problem, tiling, footprint), traffic_of(tiling, footprint),
                      tiling.waves, tiling.wave_rows, tiling.step_rows);
  });
  return tilings;
}

void check_pinned(const PortableOptions& pinned) {
  const auto require_among = [](const char* name, int value, std::initializer_list<int> allowed,
                                const char* text) {
    if (value != 0 && std::ranges::count(allowed, value) == 0)
      throw Error(fmt::format("\"{}\" is {}, not {}.", name, text, value));
  };
  require_among("waves", pinned.keys.waves, {2, 4, 8}, "2, 4 or 8");
  require_among("wave_keys", pinned.keys.wave_rows, {16, 32, 48, 64}, "16, 32, 48 or 64");
  require_among("tile_queries", pinned.keys.step_rows, {16, 32, 64}, "16, 32 or 64");
  if (pinned.head_splits < 0) throw Error(fmt::format("\"head_splits\" cannot be {}.", pinned.head_splits));
}

std::vector<Candidate> rank_portable(const RankRequest& request) {
  constexpr std::size_t most_candidates = 8;
  const auto& problem = request.spec.as<BackwardProblem>();
  const auto pinned = request.pinned.as<PortableOptions>();
  check_pinned(pinned);
  const bool needs_dq_kernel = problem.is_deterministic || problem.wants_mask_gradient;
  if (needs_dq_kernel && pinned.separate_dq == false)
    throw Error("\"separate_dq\" cannot be 0 for a deterministic result, or with \"d_mask\".");
  const int sum_columns = parts_dk_and_dv(request.target, problem)
                              ? std::max(problem.head_columns(), problem.value_columns())
                              : problem.head_columns() + problem.value_columns();
  std::vector<Candidate> candidates, spilling;
  for (const bool separate_dq : {false, true}) {
    if (separate_dq != pinned.separate_dq.value_or(separate_dq || needs_dq_kernel)) continue;
    const Footprint footprint{sum_columns, !separate_dq};
    std::vector<PortableTiling> tilings = tilings_for(request.target, problem, footprint, pinned.keys);
    tilings.resize(std::min(tilings.size(), most_candidates));
    if (!tilings.empty()) spilling.clear();  // Without dQ, less spills.
    for (const PortableTiling& tiling : tilings) {
      (missing_registers(request.target, problem, tiling, footprint) == 0 ? candidates : spilling)
          .push_back({Settings::chosen_in(PortableOptions{tiling, separate_dq, pinned.head_splits})});
    }
  }
  if (candidates.empty()) candidates = spilling;
  if (candidates.empty()) {
    throw Error(fmt::format(
        "no tiles with {} fit {} for head sizes of {} and {}.\n  Pin fewer options, or smaller tiles.",
        request.pinned.to_string(), request.target.name, problem.head_size, problem.value_size));
  }
  return candidates;
}

BundleLaunch portable_dq_launch(const Target& target, const BackwardProblem& problem, int row_padding) {
  const PortableTiling tiling = tilings_for(target, problem, {problem.head_columns()}, {}).at(0);
  return {build_query_gradients(target, problem, tiling, row_padding),
          {"batch * heads * " + query_tiles_formula(problem, tiling.held_rows())}};
}

std::vector<BundleVariant> build_portable(const Target& target, const Specialization& spec,
                                          const Settings& configuration) {
  const auto& problem = spec.as<BackwardProblem>();
  const auto options = configuration.as<PortableOptions>();
  MainKernels main{.launches = {},
                   .row_padding = options.keys.step_rows,
                   .tile_keys = options.keys.held_rows(),
                   .sums_dq = options.separate_dq != true,
                   .head_splits = options.head_splits};
  const auto launch = [&](KeyGradients gradients) {
    main.launches.push_back({build_key_gradients(target, problem, options.keys, gradients), {"key_items"}});
  };
  const bool are_parted = parts_dk_and_dv(target, problem);
  launch({.dv = !are_parted, .dq = main.sums_dq});
  if (are_parted) launch({.dk = false, .dq = false});
  if (!main.sums_dq) main.launches.push_back(portable_dq_launch(target, problem, main.row_padding));
  return backward_variants(target, spec, main);
}

}  // namespace

Implementation portable_backward() {
  return {.name = "portable", .rank = rank_portable, .build = build_portable};
}

}  // namespace wavesmith::kernels
