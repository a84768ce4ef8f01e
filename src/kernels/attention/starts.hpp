// The starts of a packed batch lie on the device, so only a kernel can check them.
#pragma once

#include "wavesmith/builder/builder.hpp"

namespace wavesmith::kernels {

struct PackedBatch {
  Value query_starts, key_starts;
  Value sequences, key_rows;  // i32
  TensorParam o;
  Value log_sum_exp;  // It may be null.
};

// For the first `threads` of every block; gives whether the starts rise and lie within their tensors. If not,
// no row can be told to belong to a sequence, so the grid fills all of O and the log-sum-exp with NaN.
Value check_starts_on_device(const Builder& b, const PackedBatch& batch, int threads);

}  // namespace wavesmith::kernels
