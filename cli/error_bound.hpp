#pragma once

#include <cstdint>

#include "wavesmith/support/scalar.hpp"

namespace wavesmith::cli {

// How far a dot product summed in f32 or f64 may lie from the exact one.
//
// The textbook bound, K · ulp · Σ|a·b|, would hide a dropped K step once K passes about 10,000. But a
// kernel's accumulator only ever holds a run of neighbouring terms, so each addition errs by at most an ulp
// of `reach`, the largest sum of any run. Terms within a chunk may come in any order, which makes
//
//     reach = (highest - lowest running sum at the chunks' ends) + 2 · (the largest Σ|a·b| of a chunk).
//
// Only the partial sums of a split K are added in no order, and those are few.
struct ErrorBound {
  static constexpr int chunk = 256;

  explicit ErrorBound(std::int64_t k, Scalar accumulator = f32) {
    const double ulp = accumulator == f64 ? 0x1p-52 : 0x1p-23;  // A whole one, because matrix units truncate.
    constexpr double shortest_split = 32;
    const auto terms = static_cast<double>(k);
    per_reach = (terms + 1) * ulp;
    per_magnitude = terms / shortest_split * ulp / 2;
    underflow = terms * (accumulator == f64 ? 0x1p-1074 : 0x1p-126);
  }

  // `magnitude` is Σ|a·b|.
  [[nodiscard]] long double of(long double reach, long double magnitude) const {
    return reach * per_reach + magnitude * per_magnitude + underflow;
  }

  double per_reach;
  double per_magnitude;
  double underflow;
};

}  // namespace wavesmith::cli
