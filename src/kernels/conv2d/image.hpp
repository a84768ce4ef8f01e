// An image as a kernel sees it, and the matrices that an implicit GEMM makes of it.
#pragma once

#include "kernels/conv2d/problem.hpp"

namespace wavesmith::kernels {

// The largest offset in a narrow image, in elements. AMD's buffer instructions mask with 2^31 bytes.
inline std::int64_t narrow_limit(Scalar element) { return ((1LL << 31) - 64) / byte_size(element); }

}  // namespace wavesmith::kernels
