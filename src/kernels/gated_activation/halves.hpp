// Where an operator that reads a projection's output "x" finds the gate and the up projection: in the halves
// of a row, in its even and odd columns, or in "x" and the optional "up".
#pragma once

#include <initializer_list>
#include <vector>

#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

// Declares "interleaved", and defines "width", the length of a row of the result, from the axis "columns".
void declare_halves(Signature& s, const Formula& is_gated);

// The gated activation of the row at these indices of the leading axes.
std::vector<Expected> gated_exactly(const Call& call, const Comparison& comparison,
                                    std::initializer_list<std::int64_t> row);

}  // namespace wavesmith::kernels
