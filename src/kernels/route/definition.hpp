// What the files of the operator "route" share.
#pragma once

#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

// A lane of a wave holds each chosen expert, or each group.
constexpr int max_route_choices = 32;

struct RouteSpec {
  std::int64_t experts = 0;
  int alignment = 1;  // Of the rows of logits and of the bias, in bytes.

  void fields(auto visit) {
    visit("experts", experts);
    visit("alignment", alignment);
  }
};

// DeepSeek adds it to the sum by which the weights are divided, which may be 0.
constexpr double route_epsilon = 1e-20;

std::vector<BundleVariant> build_route(const Target& target, const Specialization& given,
                                       const Settings& configuration);
Reference route_reference();

}  // namespace wavesmith::kernels
