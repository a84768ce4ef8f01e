// RMSNorm of a few tokens, which a block works out for itself while its weights are in flight.
#pragma once

#include "kernels/fused_linear/projection.hpp"

namespace wavesmith::kernels {

class InputNorm {
 public:
  // For at most so many tokens. Make it outside any loop or branch.
  InputNorm(const Builder& b, const Specialization& given, int tokens);

  // The whole block calls it, once. It has a barrier, which leaves loads in flight.
  void measure(const Value& first_row, const Value& row_stride, const Value& token_count);
  // Normalises some elements of one token.
  [[nodiscard]] Value apply(const Value& token, const Value& x, const Value& weight) const;

 private:
  Builder b_;
  const Specialization& given_;
  int tokens_;
  int waves_;
  Value wave_sums_;
  Value factors_;  // One for each token.
};

}  // namespace wavesmith::kernels
