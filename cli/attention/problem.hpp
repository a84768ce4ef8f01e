// What `attention`, `compile attention` and `bench attention` have in common.
#pragma once

#include <optional>
#include <string>

#include "io/npy.hpp"
#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/measure.hpp"

namespace wavesmith::cli {

struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t head_size = 0;
  std::int64_t key_heads = heads;
  std::int64_t keys = queries;

  [[nodiscard]] std::vector<std::int64_t> query_extents() const { return {batch, heads, queries, head_size}; }
  [[nodiscard]] std::vector<std::int64_t> key_extents() const { return {batch, key_heads, keys, head_size}; }
  // Of Q, K, V and O together. A double, so that no shape can overflow it.
  [[nodiscard]] double elements() const;
};

struct AttentionProblem {
  AttentionShape shape;
  Scalar element = bf16;
  AttentionOptions options;

  // For tensors without gaps. It refuses a shape that no kernel takes.
  [[nodiscard]] AttentionSpec spec() const;
  [[nodiscard]] AttentionArguments random_arguments(const Device& device, const RandomFill& random,
                                                    int set = 0) const;

  [[nodiscard]] bool is_causal() const { return options.causal != Causal::none; }
  // A causal mask takes away half of the square at the end of the scores, as is the custom.
  [[nodiscard]] double flops() const;
  // "4x16x4096x128, causal", with K's heads and length where they differ.
  [[nodiscard]] std::string shape_text() const;
  [[nodiscard]] std::string configuration_text() const;
};

struct AttentionVerification {
  struct Mismatch {
    std::vector<std::int64_t> index;
    double found = 0;
    double exact = 0;
    double bound = 0;

    [[nodiscard]] std::string to_string() const;
  };

  std::int64_t elements = 0;
  std::int64_t compared = 0;
  std::int64_t wrong = 0;
  double largest_error = 0;  // Among finite results.
  std::optional<Mismatch> first_wrong;
};

// Compares O with f64 on the host, for tensors without gaps. Of a large problem it takes evenly spread heads
// and queries, the first and the last among them, so that it needs about a second.
//
// If Q, K and V were rounded, `originals` has the arrays that they came from, in C order. The kernel is
// judged by the inputs that it was given, but the largest error is measured from the originals' result.
AttentionVerification verify_attention(const AttentionProblem& problem, const AttentionArguments& arguments,
                                       std::span<const NpyArray> originals = {});

}  // namespace wavesmith::cli
