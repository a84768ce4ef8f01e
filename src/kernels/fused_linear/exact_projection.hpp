// The reference of the fused decode operators' product.
#pragma once

#include "kernels/fused_linear/projection.hpp"

namespace wavesmith::kernels {

class ExactProjection {
 public:
  ExactProjection(const Call& call, const Comparison& comparison, const std::vector<std::int64_t>& tokens);

  // One row's product with each of those tokens, with the bias.
  [[nodiscard]] std::vector<Expected> row(std::int64_t index) const;

 private:
  const Call& call_;
  const Comparison& comparison_;
  std::vector<std::vector<Expected>> inputs_;
};

// Packed weights for a sample, and nothing for other inputs.
std::optional<std::vector<double>> generate_weights(const Target& target, const Call& call,
                                                    std::string_view input, std::mt19937_64& random);
double projection_flops(const Call& call);

}  // namespace wavesmith::kernels
