#pragma once

#include <string>
#include <vector>

#include "io/npy.hpp"

namespace wavesmith::cli {

// The array's elements as `format`, in the order that they are stored, each rounded once to nearest even. It
// refuses a value that the format cannot hold, since an infinity or a clamp would spoil the product silently.
std::vector<std::byte> round_elements(const NpyArray& array, Scalar format, const std::string& path);

}  // namespace wavesmith::cli
