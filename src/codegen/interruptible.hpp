// Nothing can stop LLVM within a step, and a step may take many seconds. So a caller that can be interrupted
// has another thread run the steps, and may leave that thread to finish its present one alone.
#pragma once

#include <atomic>
#include <functional>

namespace wavesmith::codegen {

// It must own all that it uses, and should return once it finds that it is abandoned.
using Abandonable = std::function<void(const std::atomic<bool>& is_abandoned)>;

// Throws what `work` throws, or what `heed_interrupt` does.
void run_interruptibly(const Abandonable& work);

}  // namespace wavesmith::codegen
