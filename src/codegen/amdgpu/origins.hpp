#pragma once

#include <map>

#include "codegen/amdgpu/code_object.hpp"
#include "ir/function.hpp"

namespace wavesmith::codegen::amdgpu {

// The operation of `kernel` that the code from each address on came from; null where it came from none, or
// from several. This compiles the kernel again, with marks, so that ordinary compilations pay nothing for it.
// If that gives other code than `object`'s, the map is empty.
std::map<std::uint64_t, const ir::Operation*> find_origins(const Kernel& kernel, const CodeObject& object);

}  // namespace wavesmith::codegen::amdgpu
