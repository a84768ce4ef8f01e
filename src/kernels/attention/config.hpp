// What passes between the attention plans and their kernels.
#pragma once

#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/paged_decode.hpp"

namespace wavesmith::kernels {

inline constexpr std::int64_t near_row_limit = 1 << 21;

struct AttentionConfig {
  AttentionOptions options;  // With every choice made.
  // Unset for the warp-specialised kernel. Otherwise the queries that a wave holds.
  std::optional<int> wave_queries;
  int threads = 0;
  int query_stages = 1;
  int heads_together = 1;  // How many heads' tiles are dealt out side by side.
};

Kernel build_attention(const Target& target, const AttentionSpec& spec, const AttentionConfig& config);

// For a packed batch, after the pipelined kernel. That has a block for each tile, too many for each to check
// every start.
Kernel build_starts_check(const Target& target, const AttentionSpec& spec);

struct DecodeConfig {
  PagedDecodeOptions options;  // With every choice made but that of `splits`.
  int tile_heads = 0;          // 16 for each wave.
  int table_entries = 0;       // Of the page table, that a block holds at once. A power of two.
};

Kernel build_decode(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config);
Kernel build_decode_merge(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config);

// For arguments that have been checked.
BundleSpec attention_recipe(const Target& target, const AttentionSpec& spec, const AttentionConfig& config);
// As formulas, the checks that a plan makes in C++.
void add_requirements(BundleSpec& bundle, const AttentionSpec& spec);

}  // namespace wavesmith::kernels
