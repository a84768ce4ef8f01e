#include "codegen/butterfly.hpp"

#include <llvm/IR/Constants.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/Transforms/Utils/Local.h>

#include "support/bits.hpp"

namespace wavesmith::codegen {
namespace {

llvm::Value* without_bitcasts(llvm::Value* value) {
  while (auto* cast = llvm::dyn_cast<llvm::BitCastInst>(value)) value = cast->getOperand(0);
  return value;
}

llvm::Intrinsic::ID intrinsic_of(const llvm::Value* value) {
  const auto* call = llvm::dyn_cast<llvm::IntrinsicInst>(value);
  return call != nullptr ? call->getIntrinsicID() : llvm::Intrinsic::not_intrinsic;
}

bool commutes(const llvm::Instruction& instruction) {
  using namespace llvm::Intrinsic;
  if (llvm::isa<llvm::BinaryOperator>(instruction)) return instruction.isCommutative();
  return llvm::is_contained<ID>({smin, smax, umin, umax, minimumnum, maximumnum}, intrinsic_of(&instruction));
}

}  // namespace

std::optional<XorShuffle> XorShuffle::of(llvm::Value* value) {
  auto* call = llvm::dyn_cast<llvm::CallInst>(without_bitcasts(value));
  if (call == nullptr) return std::nullopt;
  const llvm::ConstantInt* mask = nullptr;
  if (intrinsic_of(call) == llvm::Intrinsic::nvvm_shfl_sync_bfly_i32) {
    mask = llvm::dyn_cast<llvm::ConstantInt>(call->getArgOperand(2));
  } else if (const llvm::MDNode* note = call->getMetadata(xor_mask_metadata)) {
    mask = llvm::mdconst::extract<llvm::ConstantInt>(note->getOperand(0));
  }
  if (mask == nullptr) return std::nullopt;
  return XorShuffle{call, call->getArgOperand(1), static_cast<int>(mask->getZExtValue())};
}

std::optional<ButterflyStep> ButterflyStep::of(llvm::Value* value) {
  auto* combined = llvm::dyn_cast<llvm::Instruction>(value);
  if (combined == nullptr || !commutes(*combined)) return std::nullopt;
  for (const int side : {0, 1}) {
    llvm::Value* input = combined->getOperand(side);
    const std::optional<XorShuffle> shuffle = XorShuffle::of(combined->getOperand(1 - side));
    // In another block, some lanes may not combine at all.
    if (shuffle && is_power_of_two(shuffle->mask) &&
        without_bitcasts(shuffle->word) == without_bitcasts(input) &&
        shuffle->call->getParent() == combined->getParent()) {
      return ButterflyStep{combined, input, shuffle->mask};
    }
  }
  return std::nullopt;
}

std::optional<ButterflyStep> ButterflyStep::previous() const {
  const std::optional<ButterflyStep> step = of(input);
  const bool is_same = step && step->combined->getOpcode() == combined->getOpcode() &&
                       intrinsic_of(step->combined) == intrinsic_of(combined);
  return is_same ? step : std::nullopt;
}

int reduced_lane_bits(llvm::Value* value) {
  int bits = 0;
  for (auto step = ButterflyStep::of(without_bitcasts(value)); step && (bits & step->mask) == 0;
       step = ButterflyStep::of(step->input))
    bits |= step->mask;
  return bits;
}

void replace_instruction(llvm::Instruction* old, llvm::Value* replacement) {
  old->replaceAllUsesWith(replacement);
  llvm::SmallVector<llvm::WeakTrackingVH, 4> operands(old->op_begin(), old->op_end());
  old->eraseFromParent();
  llvm::RecursivelyDeleteTriviallyDeadInstructionsPermissive(operands);
}

}  // namespace wavesmith::codegen
