#pragma once

#include "wavesmith/builder/builder.hpp"

// For kernels that stream weights from memory, and start to do so while the previous kernel still runs.
namespace WAVESMITH_API wavesmith {

/// Promises that neither this kernel nor any that may still be running writes the memory of a pointer
/// parameter, or of a tensor parameter's `data`. The kernel may then read it before
/// `hopper::wait_for_previous_kernel`. The simulator reports every other early access, and a store to this
/// memory. It compiles to nothing.
void declare_constant(const Value& pointer_parameter, SourceLocation where = here());

/// Like `Builder::load_if`, for global memory that is read once. The data bypasses L1 and leaves L2 first. On
/// NVIDIA the compiler keeps the load where it is written, so it never sinks below a later
/// `hopper::wait_for_previous_kernel`. It loads a whole number of 32-bit words.
Value load_once(const Operand& pointer, int length = 1, const Operand& valid = true);

/// Starts to fetch into L2 the line of 128 bytes at each lane's address. It changes no result, so it may come
/// before `hopper::wait_for_previous_kernel` for any operand. It does nothing on AMD.
void prefetch_to_l2(const Operand& pointer);
/// The same for a run of bytes at each lane's address, with one instruction. The address and the count (an
/// i32) must be multiples of 16. It does nothing on a chip without TMA.
void prefetch_to_l2(const Operand& pointer, const Operand& bytes);

}  // namespace wavesmith
