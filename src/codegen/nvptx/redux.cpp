// `redux.sync` does the five steps of a warp's reduction of 32-bit integers at once.
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include "codegen/butterfly.hpp"

namespace wavesmith::codegen::nvptx {
namespace {

std::optional<llvm::Intrinsic::ID> redux_for(const llvm::Instruction& combined) {
  using namespace llvm::Intrinsic;
  if (!combined.getType()->isIntegerTy(32)) return std::nullopt;
  if (const auto* extreme = llvm::dyn_cast<llvm::MinMaxIntrinsic>(&combined)) {
    if (extreme->isSigned()) return extreme->isMin() ? nvvm_redux_sync_min : nvvm_redux_sync_max;
    return extreme->isMin() ? nvvm_redux_sync_umin : nvvm_redux_sync_umax;
  }
  switch (combined.getOpcode()) {
    case llvm::Instruction::Add: return nvvm_redux_sync_add;
    case llvm::Instruction::And: return nvvm_redux_sync_and;
    case llvm::Instruction::Or: return nvvm_redux_sync_or;
    case llvm::Instruction::Xor: return nvvm_redux_sync_xor;
    default: return std::nullopt;
  }
}

}  // namespace

void select_redux(llvm::Function& function) {
  constexpr int all_bits = 31;
  for (llvm::Instruction& last : llvm::make_early_inc_range(llvm::instructions(function))) {
    const std::optional<llvm::Intrinsic::ID> redux = redux_for(last);
    if (!redux) continue;
    int bits = 0;
    llvm::Value* input = nullptr;
    for (auto step = ButterflyStep::of(&last); step && (bits & step->mask) == 0; step = step->previous()) {
      bits |= step->mask;
      input = step->input;
    }
    if (bits != all_bits) continue;
    llvm::IRBuilder<> ir(&last);
    replace_instruction(&last, ir.CreateIntrinsic(last.getType(), *redux, {input, ir.getInt32(~0U)}));
  }
  // LLVM takes a shuffle to have side effects, and would keep those that nothing needs any more.
  llvm::SmallVector<llvm::WeakVH> shuffles;
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    if (llvm::isa<llvm::CallInst>(instruction) && XorShuffle::of(&instruction))
      shuffles.emplace_back(&instruction);
  }
  for (llvm::Value* shuffle : llvm::reverse(shuffles)) {
    if (shuffle != nullptr && shuffle->use_empty())
      replace_instruction(llvm::cast<llvm::Instruction>(shuffle), llvm::PoisonValue::get(shuffle->getType()));
  }
}

}  // namespace wavesmith::codegen::nvptx
