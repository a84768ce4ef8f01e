// What the GEMM's cost model does not see of the gradients' transposed operands, since it was fitted to
// operands whose K is contiguous. The factor is an estimate.
#pragma once

#include <algorithm>

#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

inline constexpr double awkward_tile_slowdown = 1.25;

// Whether a transposed tile, with this side along an axis of this extent, is loaded in less than cache lines.
inline bool has_narrow_rows(int side, std::int64_t extent, Scalar element) {
  return side * byte_size(element) % 128 != 0 && side < extent;
}

inline void sort_by_seconds(std::vector<Candidate>& candidates) {
  std::ranges::sort(candidates, {}, &Candidate::seconds);
}

}  // namespace wavesmith::kernels
