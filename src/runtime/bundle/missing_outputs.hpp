#pragma once

#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::detail {

// The first release saved no `outputs`. This gives those of its GEMM and attention bundles, and none for any
// other.
std::vector<BundleOutput> infer_missing_outputs(const BundleSpec& spec);

}  // namespace wavesmith::detail
