#pragma once

#include "ir/function.hpp"

namespace wavesmith::codegen::nvptx {

// Whether a thread may read, with an instruction of its own, a shared array that TMA loads into. wgmma's
// reads through descriptors do not count.
bool threads_read_tma_destinations(const ir::Function& function);

}  // namespace wavesmith::codegen::nvptx
