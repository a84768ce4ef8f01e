#pragma once

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::kernels {

// `options`, or where none is set, the stored winner if there is one. A product matters more than its speed,
// so a file that is refused costs one warning on stderr, and no more.
GemmOptions or_tuned(const Device& device, const GemmSpec& spec, const GemmOptions& options);

}  // namespace wavesmith::kernels
