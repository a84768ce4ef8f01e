#pragma once

#include <vector>

#include "wavesmith/ir/kernel.hpp"

namespace WAVESMITH_API wavesmith {

/// For each parameter, whether a store, an atomic or a TMA store goes to it. Writes by inline assembly, or
/// through a pointer that is computed from an integer, are not seen.
std::vector<bool> parameters_written_by(const Kernel& kernel);

}  // namespace wavesmith
