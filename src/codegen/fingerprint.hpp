#pragma once

#include <string>
#include <string_view>

#include "wavesmith/codegen/compile.hpp"

namespace wavesmith::codegen {

// 32 hexadecimal digits that change with anything that can change what `compile` gives: the kernel, its
// target, the options, this build of the library, LLVM and ptxas. It starts no process.
std::string fingerprint(const Kernel& kernel, const CompileOptions& options);

std::uint64_t checksum(std::string_view bytes);

}  // namespace wavesmith::codegen
