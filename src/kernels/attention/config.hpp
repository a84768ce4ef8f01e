// What passes between the attention plans and their kernels.
#pragma once

#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/paged_decode.hpp"

namespace wavesmith::kernels {

inline constexpr std::int64_t near_row_limit = 1 << 21;
inline constexpr int max_decode_grid_side = 65535;

struct AttentionConfig {
  AttentionOptions options;  // With every choice made.
  // Unset for the warp-specialised kernel. Otherwise the queries that a wave holds.
  std::optional<int> wave_queries;
  int threads = 0;
  int query_stages = 1;
  int heads_together = 1;  // How many heads' tiles are dealt out side by side.
};

// Each checks the options, and makes the choices that they leave open.
AttentionConfig warp_specialized_config(const Target& target, const AttentionSpec& spec,
                                        const AttentionOptions& options);
AttentionConfig pipelined_config(const Target& target, const AttentionSpec& spec,
                                 const AttentionOptions& options);

Kernel build_attention(const Target& target, const AttentionSpec& spec, const AttentionConfig& config);

// For a packed batch, after the pipelined kernel. That has a block for each tile, too many for each to check
// every start.
Kernel build_starts_check(const Target& target, const AttentionSpec& spec);

struct DecodeConfig {
  PagedDecodeOptions options;  // With every choice made but that of `splits`.
  int tile_heads = 0;          // 16 for each wave.
  int table_entries = 0;       // Of the page table, that a block holds at once. A power of two.
  // Otherwise K and V are [batch, KV heads, KV length, head size], with no table and no lengths.
  bool is_paged = true;
};

DecodeConfig decode_config(const Target& target, const PagedDecodeSpec& spec,
                           const PagedDecodeOptions& options);

Kernel build_decode(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config);
Kernel build_decode_merge(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config);

// The formulas of these two use the axes of the operators' signatures.
std::vector<BundleVariant> attention_variants(const Target& target, const AttentionSpec& spec,
                                              const AttentionConfig& config);
BundleVariant decode_variant(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config);

}  // namespace wavesmith::kernels
