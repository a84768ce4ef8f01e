#pragma once

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// `cast`, by the cheapest instructions where it widens a vector of fp8.
Value widen(const Builder& b, const Value& values, Scalar to);

}  // namespace wavesmith
