// What the operators "attention" and "paged_attention" have in common.
#pragma once

#include "kernels/attention/config.hpp"
#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

using ScoreRules = std::vector<ScoreRule>;

const Operator& attention_operator();
const Operator& paged_attention_operator();

// Their specialisations hold an `AttentionSpec` and a `PagedDecodeSpec`. `heads` is fixed only for ALiBi.
Specialization attention_specialization(const Bindings& like, const AttentionSpec& spec,
                                        std::optional<std::int64_t> heads = {});
Specialization paged_specialization(const Bindings& like, const PagedDecodeSpec& spec,
                                    std::optional<std::int64_t> heads = {});

double usual_scale(std::int64_t head_size);
void declare_scale(Signature& s);
// Comes last: `rule_data`, the attributes that change or mask scores, and the rules of heads and sharding.
void declare_scoring(Signature& s, bool is_usually_causal);
// The rules that those attributes stand for. A causal mask is not among them.
ScoreRules score_rules(const Specialization& spec);
// The kernels always take `rule_data`, and a call has it only with rules of its own.
void pass_rule_data(const Specialization& spec, std::vector<BundleVariant>& variants);

// How many keys a query sees before and after its own position. Unset, it sees all.
struct Window {
  static Window of(const Bindings& bindings);

  std::optional<std::int64_t> before, after;
};

Reference attention_reference();
Reference paged_attention_reference();

}  // namespace wavesmith::kernels
