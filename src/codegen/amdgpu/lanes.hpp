#pragma once

#include <llvm/IR/IRBuilder.h>

// Moves of one i32 between the lanes of a whole wave.
namespace wavesmith::codegen::amdgpu {

llvm::Value* read_lane(llvm::IRBuilder<>& ir, llvm::Value* word, llvm::Value* lane);
// A `read_lane` that `select_lane_instructions` improves, once the code round it is optimised.
llvm::Value* shuffle_xor(llvm::IRBuilder<>& ir, llvm::Value* word, int mask);
llvm::Value* shift_lanes(llvm::IRBuilder<>& ir, llvm::Value* word, int offset, int width);

}  // namespace wavesmith::codegen::amdgpu
