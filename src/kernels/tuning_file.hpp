#pragma once

#include "wavesmith/kernels/tuning.hpp"

namespace wavesmith::kernels {

// `options`, or where none is set, the stored winner if there is one. A product matters more than its speed,
// so a file that is refused costs one warning on stderr, and no more.
GemmOptions or_tuned(const Device& device, const GemmSpec& spec, const GemmOptions& options);

// The stored winners for the products that differ from this one in M alone.
std::map<std::int64_t, GemmOptions> tuned_for_each_m(const TuningFile& file, const Device& device,
                                                     GemmSpec spec);

}  // namespace wavesmith::kernels
