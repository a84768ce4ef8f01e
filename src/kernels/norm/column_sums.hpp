#pragma once

#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::kernels {

// A matrix, and the dense vector that receives the sums of its columns, by their parameters' names.
struct ColumnSum {
  std::string from;
  std::string to;
  Scalar result;
};

// Sums in f32, in an order that depends on the count of rows alone. The matrices have one format and shape.
BundleLaunch column_sums_launch(const Target& target, const TensorFormat& format, std::int64_t columns,
                                const std::vector<ColumnSum>& sums);

}  // namespace wavesmith::kernels
