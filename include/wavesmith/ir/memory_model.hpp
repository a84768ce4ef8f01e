#pragma once

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// The memory orders, with the same meanings as in C++.
enum class Order { relaxed, acquire, release, acq_rel };

/// The threads among which an atomic operation or a fence orders memory.
enum class Scope { block, device, system };

enum class AtomicOp { add, min, max, bit_and, bit_or, bit_xor, exchange };

}  // namespace wavesmith
