// What the stand-ins for libamdhip64 and libhipblaslt share.
#pragma once

#include <functional>

#include <hip/hip_runtime_api.h>

#include "wavesmith/runtime/device.hpp"

namespace stand_in {

// Queues work, or records it if the stream is being captured.
hipError_t enqueue(hipStream_t stream, std::function<void()> work);

// Of the current GPU: the bytes from `pointer` to the end of its allocation. It throws if there is none.
wavesmith::Buffer memory_at(const void* pointer);

}  // namespace stand_in
