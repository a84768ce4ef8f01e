#pragma once

#include <optional>

namespace llvm {
class CallInst;
class Function;
class Instruction;
class Value;
}  // namespace llvm

// Reductions over lanes are written as steps of `x = combine(x, shuffle_xor(x, mask))`. These find such steps
// in optimised code, and give them the chips' own instructions. No result changes.
namespace wavesmith::codegen {

// On AMD, the metadata that gives the mask of a `ds_bpermute` which does a `shuffle_xor`.
inline constexpr const char* xor_mask_metadata = "wavesmith.xor_mask";

struct XorShuffle {
  llvm::CallInst* call;
  llvm::Value* word;
  int mask;

  // Looks through bitcasts.
  static std::optional<XorShuffle> of(llvm::Value* value);
};

// Its operation commutes, so both lanes of a pair get the same result. Its mask has one bit.
struct ButterflyStep {
  llvm::Instruction* combined;
  llvm::Value* input;
  int mask;

  static std::optional<ButterflyStep> of(llvm::Value* value);
  // The step that gave the input, if it has the same operation.
  [[nodiscard]] std::optional<ButterflyStep> previous() const;
};

// The bits of a lane's number on which a value cannot depend, as steps have combined over them.
int reduced_lane_bits(llvm::Value* value);

// Also deletes what only the old instruction needed.
void replace_instruction(llvm::Instruction* old, llvm::Value* replacement);

namespace amdgpu {
void select_lane_instructions(llvm::Function& function, bool has_permlane_swaps);
}
namespace nvptx {
void select_redux(llvm::Function& function);
}

}  // namespace wavesmith::codegen
