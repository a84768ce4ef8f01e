// What the operators "attention" and "paged_attention" have in common.
#pragma once

#include "kernels/attention/config.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

using ScoreRules = std::vector<ScoreRule>;

const Operator& attention_operator();
const Operator& paged_attention_operator();

// Sets the guides of a contiguous batch from its `queries` and `group`. `is_starved` says that its tiles are
// too few for its KV length.
AttentionProblem with_guides(AttentionProblem problem, bool is_starved);

// Their specialisations hold an `AttentionProblem`. `heads` is fixed only for ALiBi.
Specialization attention_specialization(const Bindings& like, const AttentionProblem& problem,
                                        std::optional<std::int64_t> heads = {});
// The part of a problem that both read from a call in the same way, given its names for K and V.
AttentionProblem common_problem(const Call& call, const char* keys, const char* values);
std::vector<Implementation> attention_implementations();

// A plan for a positive scale takes those in this range. With tensor scales it is narrower, so that their
// product stays within it.
std::pair<float, float> positive_scales(const AttentionProblem& problem);
bool has_positive_scales(const Call& call, const AttentionProblem& problem);

double usual_scale(std::int64_t head_size);
void declare_types(Signature& s);
void declare_scale(Signature& s);
// Comes last: `rule_data`, the mask, the sinks, the tensors' scales, the attributes that change or mask
// scores, and the rules of heads and sharding.
void declare_scoring(Signature& s, std::vector<NamedAxis> mask_axes, bool is_usually_causal);

// For a batch that is not paged: the starts of its sequences, `declare_scoring`, the causal mask's alignment,
// and dropout.
void declare_contiguous_batch(Signature& s, const std::string& about_starts);

// How many keys a query sees before and after its own position. Unset, it sees all.
struct Window {
  static Window of(const Bindings& bindings);

  std::optional<std::int64_t> before, after;
};

}  // namespace wavesmith::kernels
