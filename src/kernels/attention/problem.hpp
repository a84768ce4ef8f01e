// What the attention kernels are compiled for. The operators "attention" and "paged_attention" share them.
#pragma once

#include "wavesmith/kernels/attention.hpp"

namespace wavesmith::kernels {

// So that a position plus a window stays within i32.
inline constexpr int max_attention_length = (1 << 30) - 1024;
inline constexpr int max_head_size = 576;
inline constexpr int max_splits = 1024;
inline constexpr std::int64_t near_row_limit = 1 << 21;
// Up to here a plan can always split the KV length, and up to the second number it packs GQA groups.
inline constexpr std::int64_t few_queries = 16;
inline constexpr std::int64_t short_queries = 256;

// Tiles are this wide, and masks cut them down to the head size.
constexpr int padded_head_size(int head_size) { return static_cast<int>(ceil_div(head_size, 64)) * 64; }

// Where a sequence's queries and keys lie.
enum class Batching {
  dense,            // At its index along the tensors' first axis.
  variable_length,  // End to end with the others', between its starts.
  paged,            // The queries end to end, and the keys in the pages that a table lists.
};

struct MaskForm {
  [[nodiscard]] bool is_boolean() const { return element == u8; }

  Scalar element = u8;
  bool is_aligned = false;  // Its rows are contiguous, and are whole, aligned units of 16 bytes.
  bool has_heads = false;   // A guide: whether it differs from head to head.
};

struct AttentionProblem {
  [[nodiscard]] bool is_paged() const { return batching == Batching::paged; }
  // The type in which Q·Kᵀ is computed. f16 holds every fp8, and is the cheaper to convert to.
  [[nodiscard]] Scalar score_element() const { return is_fp8(query_element) ? f16 : query_element; }

  Batching batching = Batching::dense;
  Scalar query_element = bf16;
  Scalar cache_element = bf16;  // Of K and V.
  Scalar output_element = bf16;
  int head_size = 128;
  int value_size = 128;
  // Every row starts at a multiple of this many bytes.
  int query_alignment = 16;
  int cache_alignment = 16;
  int output_alignment = 16;
  bool near_rows = false;  // Whether the row strides lie in [0, near_row_limit].
  bool positive_scale = false;
  bool has_tensor_scales = false;  // Whether any of q_scale, k_scale and v_scale is given.
  bool values_in_keys = false;     // As in MLA: V is a view of K's first columns.
  std::optional<MaskForm> mask = {};
  std::optional<Scalar> sinks = {};
  double dropout = 0;  // The probability.
  int page_size = 0;
  bool has_query_starts = false;  // Otherwise each sequence of a paged batch has one query.
  bool has_constant_tables =
      false;  // No running kernel writes the page table, the lengths or the rules' data.
  // Whether no row of another sequence may be loaded. Its NaN would send this one to the fallback, which has
  // other bits.
  bool isolates_sequences = false;

  // These only guide the choice of a configuration.
  std::int64_t queries = 4096;  // Of one sequence.
  std::int64_t group = 1;       // The query heads of each KV head.
  bool has_short_window = false;
  bool packs_heads = false;  // Whether a tile's rows take in all the heads of a GQA group.
  bool splits_keys = false;  // Whether several blocks may share a tile's KV length (split-KV).
};

}  // namespace wavesmith::kernels
