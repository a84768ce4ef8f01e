// What a model's config.json says, for the architectures that the example runs.
#pragma once

#include <wavesmith/wavesmith.hpp>

#include "files.hpp"

namespace llm {

// How a checkpoint holds weights of 4 bits.
struct Quantization {
  std::string format;  // As `pack_weights` names it.
  std::int64_t group_size = 128;
  bool has_zero_points = false;
  bool is_at_load = false;  // The checkpoint has 16 bits, which `quantize_weights` rounds.
};

struct Architecture {
  // Throws for anything in the file that would change the result and is not supported.
  static Architecture read(const Path& folder);

  Json config;  // The entries that were looked at, with null for those that are absent.
  wavesmith::Scalar dtype = wavesmith::bf16;
  std::int64_t layers = 0, hidden = 0, heads = 0, kv_heads = 0, head_dim = 0, vocabulary = 0, context = 0;
  std::int64_t intermediate = 0;  // Of one expert, if there are experts.
  std::int64_t experts = 0, top_k = 0;
  bool renormalizes = false;  // The chosen experts' weights.
  bool normalizes_heads = false;
  bool ties_embeddings = false;
  double epsilon = 0;
  wavesmith::Settings rope;  // The attributes of `append_kv` and `fused_qkv`.
  std::optional<Quantization> quantization;
};

}  // namespace llm
