#pragma once

#include <cstdint>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

enum class Reduction : std::uint8_t { ordered, atomic };

}  // namespace wavesmith
