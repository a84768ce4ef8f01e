#pragma once

#include "runtime/cuda/contexts.hpp"
#include "runtime/gpu/gpu_backend.hpp"

namespace wavesmith::cuda {

using Backend = gpu::GpuBackend<driver, InContext>;

}  // namespace wavesmith::cuda
