#pragma once

#include "sim/tensor_map.hpp"

namespace wavesmith::sim {

// Like `TensorCopy::store`, but adds the box's f32s to the tensor's.
void add_box(const TensorCopy& copy, SharedMemory& from, GlobalMemory& to);

}  // namespace wavesmith::sim
