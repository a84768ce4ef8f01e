#pragma once

namespace llvm {
class Module;
}

// Rewrites that steer LLVM 22 round code that it gets wrong. tests/conformance has a probe for each, so a
// later LLVM can be tried without it.
namespace wavesmith::codegen {

void protect_from_optimizer(llvm::Module& module);
// After the optimiser, which would undo them.
void protect_from_back_end(llvm::Module& module);

}  // namespace wavesmith::codegen
