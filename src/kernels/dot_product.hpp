// What the references of all matrix products share.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

// It has the range for any product of two doubles, and 11 more bits than they have.
using Wide = long double;

// How far a dot product summed in f32 or f64 may lie from the exact one.
//
// The textbook bound, K · ulp · Σ|a·b|, would hide a dropped K step once K passes about 10,000. But a
// kernel's accumulator only ever holds a run of neighbouring terms, so each addition errs by at most an ulp
// of `reach`, the largest sum of any run. Terms within a chunk may come in any order, which makes
//
//     reach = (highest - lowest running sum at the chunks' ends) + 2 · (the largest Σ|a·b| of a chunk).
//
// Only the partial sums of a split K are added in no order, and those are few.
class DotProduct {
 public:
  DotProduct(const std::vector<double>& a, const std::vector<double>& b)
      : terms_(static_cast<double>(a.size())) {
    constexpr std::size_t chunk_size = 256;
    Wide lowest = 0;
    Wide highest = 0;
    Wide largest_chunk = 0;
    Wide running = 0;
    for (std::size_t first = 0; first < a.size(); first += chunk_size) {
      Wide chunk = 0;
      for (std::size_t i = first; i < std::min(a.size(), first + chunk_size); ++i) {
        const Wide term = static_cast<Wide>(a[i]) * b[i];
        running += term;
        chunk += std::abs(term);
      }
      magnitude += chunk;
      lowest = std::min(lowest, running);
      highest = std::max(highest, running);
      largest_chunk = std::max(largest_chunk, chunk);
    }
    sum = running;
    reach_ = std::min(magnitude, highest - lowest + 2 * largest_chunk);
  }

  [[nodiscard]] Wide error(double ulp, double smallest_normal) const {
    constexpr double shortest_split = 32;
    return reach_ * (terms_ + 1) * ulp + magnitude * terms_ / shortest_split * ulp / 2 +
           Wide{terms_} * smallest_normal;
  }

  Wide sum = 0;
  Wide magnitude = 0;  // Σ|a·b|

 private:
  double terms_;
  Wide reach_ = 0;
};

// The product of activations with exact weights, by a kernel that may first round each weight to the
// activations' type. If it may round the scale before that, each of the two roundings is taken at its worst.
inline Expected quantized_dot(const std::vector<double>& x, const std::vector<double>& weights,
                              Scalar activation, bool rounds_scales = true) {
  const DotProduct dot(x, weights);
  Wide moved = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double rounded = decode(activation, encode(activation, static_cast<float>(weights[i])));
    if (std::isfinite(x[i] * rounded)) moved += Wide{x[i]} * (rounded - weights[i]);
  }
  const Wide error = dot.error(0x1p-22, 0x1p-126) + std::abs(moved) +
                     (rounds_scales ? (activation == f16 ? 0x1p-10 : 0x1p-7) * dot.magnitude : 0);
  return {dot.sum, error, std::isfinite(dot.sum) && dot.magnitude > 0x1p127};
}

}  // namespace wavesmith::kernels
