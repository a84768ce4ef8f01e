#pragma once

#include <functional>
#include <variant>

#include "kernels/gemm/operands.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith::kernels {

// What the `second_kernel` fix-up is given: batches of M×N, with a batch's parts one after another.
inline constexpr TensorFormat parts_format = {f32, 3, 2, 16, 4};

// The FMA kernel's threads make a square with this side. Its rows in shared memory are padded by some
// elements, which spreads a column over the banks.
inline constexpr int fma_side = 16;
inline constexpr int fma_padding = 4;

// Every choice that goes into a GEMM kernel: the options, and what follows from them.
struct GemmConfig {
  GemmOptions options;
  int threads = 0;
  int shared_bytes = 0;
  // B's tile is loaded and multiplied in two halves where they lie N/2 apart, and where the sums of a whole
  // one would not fit the registers twice.
  int halves = 1;
  // Each step's product starts from zero, and is then scaled and added to the sums by ordinary instructions.
  bool promotes = false;
  // wgmma cannot transpose tf32, so the threads read that operand into registers, and wait for each step.
  bool threads_read_operand = false;
  int consumers = 0;        // The warpgroups that multiply, in the warp-specialised kernel.
  int staging_buffers = 0;  // Of each consumer's `StagedStore`. With none, threads store their own elements.
  bool staggered = false;   // The pipelined kernel's ping-pong: a SIMD's two waves take turns.
  bool by_quadrants = false;  // The ping-pong of quadrants.cpp, whose steps are too large for the registers.

  [[nodiscard]] bool is_swapped() const { return options.swapped.value_or(false); }
  [[nodiscard]] bool takes_turns() const { return options.ping_pong.value_or(false); }
  // The blocks that get a fixed part of every tile's K. `last_block` leaves the cuts to the schedule.
  [[nodiscard]] int parts() const { return options.fix_up > GemmFixUp::last_block ? options.splits : 1; }
  [[nodiscard]] int cluster() const {
    return options.fix_up == GemmFixUp::cluster ? options.splits : options.cluster_m * options.cluster_n;
  }
  // The threads that multiply one tile.
  [[nodiscard]] Team team() const {
    if (consumers == 0) return {};
    return takes_turns() ? Team{.first_thread = 128, .threads = 128, .copies = consumers}
                         : Team{.first_thread = 128};
  }
  [[nodiscard]] SchedulePolicy policy() const;
};

// The rule that some options break. Later rules are more specific, so they explain a refusal better.
struct Obstacle {
  int rank = -1;
  const char* rule = "";
};

// `spec` is a `packed_spec`. Of the options, only `stages`, `band` and `evict_b_first` may still be open.
std::variant<GemmConfig, Obstacle> configure(const Target& target, const GemmSpec& spec,
                                             const GemmOptions& options);

// What sets a card apart from others with the same chip.
struct Card {
  int compute_units = 0;
  double memory_bandwidth = 0;  // The peak, in bytes a second. 0 stands for the usual card's.
};

// The cost model: how long the kernel that multiplies takes, with its fix-up. Each element of A's memory is
// `reuse` elements of the matrix, which are read at about the same time.
double estimate_seconds(const Target& target, const Card& card, const GemmSpec& spec,
                        const GemmConfig& config, double reuse);

// `rank_gemm`'s candidates for such an A.
std::vector<GemmCandidate> rank_with_reuse(const Target& target, const GemmSpec& spec,
                                           const GemmOptions& options, Card card, double reuse);

// The first of `rank_gemm`'s configurations.
GemmConfig choose_config(const Target& target, const Card& card, const GemmSpec& spec,
                         const GemmOptions& options);

}  // namespace wavesmith::kernels
