// What both of the sampling kernels know of a row of logits.
#pragma once

#include <limits>

#include "kernels/sample/definition.hpp"
#include "wavesmith/builder/builder.hpp"

namespace wavesmith::kernels {

inline constexpr float no_logit = -std::numeric_limits<float>::infinity();

// A group's summary, which is four words in the workspace. Weights and scores are relative to `largest`.
struct GroupSummary {
  static constexpr int words = 4;
  static GroupSummary unpack(const Value& packed);
  [[nodiscard]] Value pack() const;

  Value largest;  // Logit.
  Value mass;     // The sum of the weights.
  Value score;    // Of the winner.
  Value winner;   // The token with the best score, or for a greedy row the first with the largest logit.
};

// The kernels' common parameters.
struct SampleParameters {
  // A setting is either a tensor with an element for each row, or one number.
  struct Setting {
    std::optional<TensorParam> tensor;
    Value number;

    [[nodiscard]] Value of(const Builder& b, const Value& row, Scalar type) const;
  };

  SampleParameters(const Builder& builder, const Specialization& spec);

  const Builder& b;
  int vector;
  TensorParam logits;
  Value summaries;
  Value vocabulary, groups;
  Setting temperature, top_k, top_p, min_p, seed, position;
};

// One row's logits and settings. The values of a tensor cannot be refused, so each has a meaning here.
class SampledRow {
 public:
  SampledRow(const SampleParameters& in, const Value& row);

  [[nodiscard]] Value first_token(const Value& group) const;  // Of this lane.
  // A lane's logits as they are stored. It reads nothing beyond the vocabulary.
  [[nodiscard]] Value load(const Value& first_token) const;
  // Those logits in f32. NaN and what lies beyond the vocabulary become -∞, and +∞ becomes finite.
  [[nodiscard]] Value clean(const Value& stored, const Value& first_token) const;
  [[nodiscard]] Value logit_of(const Value& token) const;
  // The base-2 logarithms of the weights, where the logit `largest` has a weight of 1.
  [[nodiscard]] Value exponents(const Value& logits, const Value& largest) const;
  // A lane's Gumbel noise, in the units of `exponents`. It lies between -4.1 and 33.
  [[nodiscard]] Value noise(const Value& first_token) const;
  [[nodiscard]] Value summary_at(const Value& group) const;

  Value is_greedy;
  Value top_k, has_top_k;
  Value top_p, has_top_p;
  Value min_p;

 private:
  const SampleParameters& in_;
  Value row_, logits_, scale_, seed_, position_;
};

// A mask like `ballot`'s, of the lanes below this one.
Value earlier_lanes(const Builder& b);
// The largest element of a vector, and the sum of its elements in a fixed order.
Value largest_element(const Value& vector);
Value sum_of_elements(const Value& vector);
// The lowest index at which the vector has this value, which it must have.
Value first_index_of(const Builder& b, const Value& vector, const Value& value);

}  // namespace wavesmith::kernels
