#pragma once

#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::detail {

// Format 1 did not record a bundle's outputs. This gives those of the library's own GEMM and attention
// bundles, and none for any other.
std::vector<BundleOutput> outputs_in_format_1(const BundleSpec& spec);

}  // namespace wavesmith::detail
