#pragma once

#include <cstdint>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// As in C++.
enum class Order : std::uint8_t { relaxed, acquire, release, acq_rel };

/// The threads among which an atomic operation or a fence orders memory.
enum class Scope : std::uint8_t { block, device, system };

enum class AtomicOp : std::uint8_t { add, min, max, bit_and, bit_or, bit_xor, exchange };

}  // namespace wavesmith
