// What passes between the attention operators and their kernels.
#pragma once

#include "kernels/attention/problem.hpp"

namespace wavesmith::kernels {

// The splits of the KV length may fill the chip up to this many times.
inline constexpr int most_rounds = 8;

enum class AttentionStyle { pipelined, warp_specialized, latent };

struct AttentionConfig {
  [[nodiscard]] int slices() const { return static_cast<int>(ceil_div(problem.value_size, tile_values)); }
  // The type of Q·Kᵀ's operands.
  [[nodiscard]] Scalar key_element() const { return scales_queries ? f16 : problem.score_element(); }
  // The type in which the weights are multiplied by V.
  [[nodiscard]] Scalar value_element() const {
    return is_fp8(problem.cache_element) && !shares_tiles ? f16 : problem.score_element();
  }
  // Whether a kernel runs first that tells which blocks of the mask tensor hide or change anything.
  [[nodiscard]] bool summarizes_mask() const { return problem.mask && !problem.is_paged(); }
  // If the caller's rows are not aligned, it is a copy.
  [[nodiscard]] bool has_aligned_bias() const { return summarizes_mask() && !problem.mask->is_boolean(); }
  // Whether the warp-specialised kernels' producer is a warpgroup. Otherwise one thread drives TMA.
  [[nodiscard]] bool has_producer_team() const {
    return problem.packs_heads || problem.isolates_sequences || problem.mask || is_fp8(problem.cache_element);
  }
  // Whether blocks that stay draw their items from a counter. Items of about one length are dealt out in
  // turn.
  [[nodiscard]] bool draws_items() const {
    const bool sees_all_keys = options.rules.empty() && options.causal == Causal::none;
    const bool has_even_items = problem.batching == Batching::dense && !problem.mask &&
                                (sees_all_keys || (problem.splits_keys && problem.queries <= short_queries));
    return style != AttentionStyle::pipelined && !has_even_items;
  }
  // For the pipelined kernel: whether the queries stay in registers, beside the output.
  [[nodiscard]] bool holds_queries(const Target& target) const;
  // With fewer blocks of keys than this, a split does not repay its merge.
  [[nodiscard]] int least_split_blocks() const { return static_cast<int>(ceil_div(128, options.tile_keys)); }
  // Whether the blocks of a small batch may work out their own schedule. They are single waves.
  [[nodiscard]] bool may_schedule_itself() const {
    return problem.is_paged() && !problem.has_query_starts && options.splits == 0 &&
           style == AttentionStyle::pipelined && options.tile_queries == wave_queries && slices() == 1;
  }
  // Their results are merged in any case, so shorter splits pay.
  [[nodiscard]] int least_own_blocks() const { return static_cast<int>(ceil_div(32, options.tile_keys)); }

  AttentionProblem problem;
  AttentionOptions options;  // With every choice made but that of `splits`.
  AttentionStyle style = AttentionStyle::pipelined;
  int threads = 0;
  int min_blocks_per_unit = 1;
  // The output columns of one item of work. Wider values are cut into slices, each of which repeats Q·Kᵀ.
  int tile_values = 0;
  bool shares_tiles = false;  // Whether the values are read from the keys' tiles.
  // Whether a key is read by only one tile. It then leaves L2 first, which keeps the kernels' code, the page
  // table and the partial results there.
  bool streams_cache = false;
  int heads_together = 1;          // How many heads' tiles are dealt out side by side.
  int wave_queries = 0;            // For the pipelined kernel.
  bool takes_turns = false;        // The same: whether a SIMD's two waves multiply in turns.
  bool reads_ahead = false;        // The same: whether registers have room for a whole operand.
  bool prefetches = true;          // For the pipelined kernel.
  bool scales_queries = false;     // The same: whether bf16 queries are scaled into f16.
  bool interleaves_loads = false;  // The same: whether the next block's loads start among the products.
  bool queues_bias = false;  // For the warp-specialised kernel: whether a bias passes through shared memory.
  int query_stages = 1;      // For the others.
};

// Whether a style suits a problem, on a chip that has what the style needs.
bool suits(AttentionStyle style, const AttentionProblem& problem);
// Checks the options, and makes the choices that they leave open.
AttentionConfig attention_config(AttentionStyle style, const Target& target, const AttentionProblem& problem,
                                 const AttentionOptions& options);

// Whether a thread can have more than 256 registers, which leaves room beside the output of the widest heads.
inline bool has_many_registers(const Target& target) { return target.max_registers_per_thread > 256; }

Kernel build_attention(const Target& target, const AttentionConfig& config);
Kernel build_mask_summary(const Target& target, const AttentionConfig& config);
Kernel build_bias_copy(const Target& target, const AttentionConfig& config);
Kernel build_schedule(const Target& target, const AttentionConfig& config);
// The waves in a block of the merge, and the most lanes that share a column.
inline constexpr int merge_waves = 4;
inline constexpr int most_part_lanes = 32;
inline constexpr int parts_in_flight = 8;  // In each of those lanes.
// With fewer, narrow heads would leave lanes idle.
int least_part_lanes(const Target& target, const AttentionConfig& config);
Kernel build_merge(const Target& target, const AttentionConfig& config);
// For a variable-length batch, after the pipelined kernel. That has a block for each tile, too many for each
// to check every start.
Kernel build_starts_check(const Target& target, const AttentionConfig& config);

// Their formulas use the axes of the operators' signatures.
std::vector<BundleVariant> attention_variants(const Target& target, const AttentionConfig& config);

}  // namespace wavesmith::kernels
