#pragma once

#include <vector>

#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {

// The `row_bit_flips` that free an MFMA's reads of bank conflicts. Empty where TMA's permutation serves.
std::vector<int> flips_for_lds(const Target& target, const SharedFormat& format, int stored_rows);

}  // namespace wavesmith::detail
