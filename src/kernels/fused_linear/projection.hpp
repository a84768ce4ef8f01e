// What the fused decode operators share: the product of a few tokens, normalised on the way in, with weights
// that stream from memory. Each operator adds its epilogue.
#pragma once

#include "kernels/quantized_linear/weight_stream.hpp"

namespace wavesmith::kernels {

struct ProjectionSpec {
  std::int64_t tokens = 1;  // A guide.
  std::int64_t rows = 0;
  std::int64_t k = 0;
  int alignment = 16;  // Of x's rows and the norm's weight, in bytes.
  // Only for "fused_qkv".
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;

  void fields(auto visit) {
    visit("tokens", tokens);
    visit("rows", rows);
    visit("k", k);
    visit("alignment", alignment);
    visit("kv_heads", kv_heads);
    visit("head_dim", head_dim);
  }
};

// Declares x, the weights, the norm's weight and the bias, and defines "rows", the weights' count of them.
void declare_projection_tensors(Signature& s);
void declare_projection_attributes(Signature& s);
ProjectionSpec projection_spec(const Call& call);
// `pairs` is as in `StreamProblem`.
StreamProblem stream_problem(const Specialization& spec, std::int64_t pairs);

std::vector<Candidate> rank_projection(const Target& target, const StreamProblem& problem,
                                       StreamRequest request);

// How an operator ends the product. The hooks are those of `StreamBlock`, but their tokens count from the
// call's first, and `finish` gets the sums with the bias added.
struct ProjectionEpilogue {
  decltype(StreamBlock::rows) rows = neighbouring_rows;
  decltype(StreamBlock::preload) preload = nullptr;
  decltype(StreamBlock::finish) finish = nullptr;
};

// The launches of one configuration. `make_epilogue` declares its own parameters, and gets the count of
// tokens.
BundleVariant projection_variant(
    const Target& target, const Specialization& spec, const StreamProblem& problem,
    const StreamConfig& config,
    const std::function<ProjectionEpilogue(const Builder&, const Value& tokens)>& make_epilogue);

// Sets the operator's one implementation, and lets nearby counts of tokens share a plan.
void implement_projection(Operator& op, std::int64_t (*pairs_of)(const Specialization&),
                          BundleVariant (*build)(const Target&, const Specialization&, const StreamProblem&,
                                                 const StreamConfig&));

// With PDL, waits for the previous kernel. Given constant weights, the next kernel may start before that, so
// that its weights load as early as there is room for it.
void follow_previous_kernel(const Builder& b, const Bindings& given);

}  // namespace wavesmith::kernels
