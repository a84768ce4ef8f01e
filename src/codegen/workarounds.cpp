#include "codegen/workarounds.hpp"

#include <llvm/ADT/MapVector.h>
#include <llvm/ADT/SetVector.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Analysis/LoopInfo.h>
#include <llvm/Analysis/PostDominators.h>
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/OptBisect.h>
#include <llvm/IR/PatternMatch.h>
#include <llvm/Transforms/Utils/LoopUtils.h>

namespace wavesmith::codegen {
namespace {

// The optimiser turns `bitcast(x) == 0` into a test of x's bits, and makes invalid IR if x is a float too. So
// where a kernel has both f16 and bf16, whatever can reinterpret one as the other is fenced off for a while.
void fence_reinterpreted_floats(llvm::Function& function) {
  std::vector<llvm::Instruction*> sources;
  llvm::SmallPtrSet<llvm::Type*, 2> types;
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    for (const llvm::Value* operand : instruction.operands()) {
      llvm::Type* element = operand->getType()->getScalarType();
      if (element->is16bitFPTy()) types.insert(element);
    }
    if (llvm::isa<llvm::BitCastInst, llvm::LoadInst>(instruction) &&
        instruction.getType()->getScalarType()->is16bitFPTy())
      sources.push_back(&instruction);
  }
  if (types.size() < 2) return;
  for (llvm::Instruction* source : sources) {
    llvm::Value* fence =
        llvm::IRBuilder<>(source->getNextNode()).CreateArithmeticFence(source, source->getType());
    source->replaceUsesWithIf(fence, [&](const llvm::Use& use) { return use.getUser() != fence; });
  }
}

void remove_fences(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::make_early_inc_range(llvm::instructions(function))) {
    auto* call = llvm::dyn_cast<llvm::IntrinsicInst>(&instruction);
    if (call == nullptr || call->getIntrinsicID() != llvm::Intrinsic::arithmetic_fence) continue;
    call->replaceAllUsesWith(call->getArgOperand(0));
    call->eraseFromParent();
  }
}

// LLVM's instruction selection takes `x < 0 ? x : 0` for a minimum, which gives -0 where the select gives +0.
// It leaves a select of integers alone.
void keep_selects_of_zeros(llvm::Function& function) {
  const auto is_nonzero = [](llvm::Value* value) {
    return llvm::isa<llvm::ConstantFP>(value) && !llvm::cast<llvm::ConstantFP>(value)->isZero();
  };
  for (llvm::Instruction& instruction : llvm::make_early_inc_range(llvm::instructions(function))) {
    auto* select = llvm::dyn_cast<llvm::SelectInst>(&instruction);
    if (select == nullptr) continue;
    llvm::Value* left = nullptr;
    llvm::Value* right = nullptr;
    const llvm::SelectPatternFlavor flavor = llvm::matchSelectPattern(select, left, right).Flavor;
    if ((flavor != llvm::SPF_FMINNUM && flavor != llvm::SPF_FMAXNUM) || is_nonzero(left) || is_nonzero(right))
      continue;
    llvm::IRBuilder<> ir(select);
    llvm::Type* floats = select->getType();
    llvm::Type* bits = floats->getWithNewType(ir.getIntNTy(floats->getScalarSizeInBits()));
    llvm::Value* if_true = ir.CreateBitCast(select->getTrueValue(), bits);
    llvm::Value* if_false = ir.CreateBitCast(select->getFalseValue(), bits);
    select->replaceAllUsesWith(
        ir.CreateBitCast(ir.CreateSelect(select->getCondition(), if_true, if_false), floats));
    select->eraseFromParent();
  }
}

bool is_min_or_max(const llvm::Value* value) {
  const auto* call = llvm::dyn_cast<llvm::IntrinsicInst>(value);
  return call != nullptr && (call->getIntrinsicID() == llvm::Intrinsic::minimumnum ||
                             call->getIntrinsicID() == llvm::Intrinsic::maximumnum);
}

bool calls(const llvm::Value& value, llvm::StringRef prefix) {
  const auto* call = llvm::dyn_cast<llvm::IntrinsicInst>(&value);
  return call != nullptr && call->getCalledFunction()->getName().starts_with(prefix);
}

// Whether a float may be bits that were loaded or passed in, rather than the result of any arithmetic.
bool may_be_signalling(const llvm::Value* start) {
  llvm::SmallSetVector<const llvm::Value*, 8> sources;
  sources.insert(start);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const llvm::Value* value = sources[i];
    if (llvm::isa<llvm::Constant, llvm::BinaryOperator>(value) || is_min_or_max(value)) continue;
    if (calls(*value, "llvm.amdgcn.mfma")) continue;
    if (!llvm::isa<llvm::PHINode, llvm::SelectInst, llvm::ExtractElementInst, llvm::InsertElementInst,
                   llvm::ShuffleVectorInst>(value) ||
        sources.size() > 256) {
      return true;
    }
    for (const llvm::Value* operand : llvm::cast<llvm::User>(value)->operands()) {
      if (operand->getType()->isFPOrFPVectorTy()) sources.insert(operand);
    }
  }
  return false;
}

// On AMD, a signalling NaN wins a minimum or a maximum. LLVM quiets the operands of each, but forgets to
// where it fuses two into v_min3 or v_max3. It drops a quieting that it knows to be needless.
void quiet_operands_of_min_and_max(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    if (!is_min_or_max(&instruction) || instruction.getType()->getScalarType()->isBFloatTy()) continue;
    llvm::IRBuilder<> ir(&instruction);
    for (llvm::Use& operand : llvm::cast<llvm::CallInst>(instruction).args()) {
      if (may_be_signalling(operand))
        operand.set(ir.CreateUnaryIntrinsic(llvm::Intrinsic::canonicalize, operand));
    }
  }
}

// A number whose value the back end cannot see. On AMD it is in a scalar register.
llvm::Value* hidden(llvm::IRBuilder<>& ir, std::uint32_t number) {
  auto* type = llvm::FunctionType::get(ir.getInt32Ty(), {ir.getInt32Ty()}, false);
  const bool is_amd = ir.GetInsertBlock()->getModule()->getTargetTriple().isAMDGCN();
  llvm::CallInst* call =
      ir.CreateCall(llvm::InlineAsm::get(type, "", is_amd ? "=s,0" : "=r,0", false), ir.getInt32(number));
  call->setDoesNotAccessMemory();
  return call;
}

// The back ends take a whole sum of integers apart at each of its additions, in time that grows with the cube
// of its length. They stop at anything else.
void cut_long_sums(llvm::Function& function) {
  constexpr int most_terms = 64;
  llvm::DenseMap<const llvm::Value*, int> additions;
  for (llvm::Instruction& sum : llvm::make_early_inc_range(llvm::instructions(function))) {
    if (sum.getOpcode() != llvm::Instruction::Add || !sum.getType()->isIntegerTy()) continue;
    const int count = 1 + additions.lookup(sum.getOperand(0)) + additions.lookup(sum.getOperand(1));
    additions[&sum] = count;
    if (count < most_terms) continue;
    llvm::IRBuilder<> ir(sum.getNextNode());
    llvm::Value* same = ir.CreateXor(&sum, ir.CreateZExtOrTrunc(hidden(ir, 0), sum.getType()));
    sum.replaceUsesWithIf(same, [&](const llvm::Use& use) { return use.getUser() != same; });
  }
}

// AMD's back end packs a 16-bit -0 beside another float as if it were +0.
void hide_negative_zeros(llvm::Function& function) {
  llvm::IRBuilder<> ir(&*function.getEntryBlock().getFirstInsertionPt());
  llvm::DenseMap<llvm::Constant*, llvm::Value*> replacements;
  const auto replacement = [&](llvm::Constant* constant) {
    const auto negative_zero = [&] {
      return ir.CreateBitCast(ir.CreateTrunc(hidden(ir, 0x8000), ir.getInt16Ty()),
                              constant->getType()->getScalarType());
    };
    llvm::Value* value = constant;
    const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(constant->getType());
    if (vector == nullptr) return constant->isNegativeZeroValue() ? negative_zero() : value;
    for (unsigned i = 0; i < vector->getNumElements(); ++i) {
      if (constant->getAggregateElement(i)->isNegativeZeroValue())
        value = ir.CreateInsertElement(value, negative_zero(), i);
    }
    return value;
  };
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    for (llvm::Use& operand : instruction.operands()) {
      auto* constant = llvm::dyn_cast<llvm::Constant>(operand);
      if (constant == nullptr || !constant->getType()->getScalarType()->is16bitFPTy()) continue;
      llvm::Value*& known = replacements[constant];
      if (known == nullptr) known = replacement(constant);
      operand.set(known);
    }
  }
}

// Whether the back end may compute this as an arithmetic shift right by whole bytes.
bool fills_bytes_with_sign(const llvm::Instruction& instruction) {
  using namespace llvm::PatternMatch;
  const llvm::APInt* number = nullptr;
  if (match(&instruction, m_AShr(m_Value(), m_APInt(number)))) return number->getZExtValue() % 8 == 0;
  if (match(&instruction, m_SDiv(m_Value(), m_APInt(number))))
    return number->abs().countr_zero() % 8 == 0 && number->abs().isPowerOf2();
  // A narrow number may be the top of a word.
  const unsigned from = instruction.getOperand(0)->getType()->getScalarSizeInBits();
  return llvm::isa<llvm::SExtInst>(instruction) && (from == 8 || from == 16);
}

// Whether the bytes of a value may be joined with others, by an `or` or in a vector.
bool may_be_joined(const llvm::Value* value, int depth = 0) {
  constexpr int deepest = 6;  // As far as the back end looks.
  return depth < deepest && llvm::any_of(
                                value->users(),
                                [&](const llvm::User* user) {
                                  const auto* instruction = llvm::cast<llvm::Instruction>(user);
                                  if (instruction->getOpcode() == llvm::Instruction::Or ||
                                      llvm::isa<llvm::InsertElementInst, llvm::ShuffleVectorInst,
                                                llvm::IntrinsicInst, llvm::StoreInst>(user)) {
                                    return true;
                                  }
                                  return (instruction->isBitwiseLogicOp() || instruction->isShift() ||
                                          llvm::isa<llvm::CastInst, llvm::ExtractElementInst>(user)) &&
                                         may_be_joined(user, depth + 1);
                                });
}

// Where AMD's back end makes a v_perm_b32 of `(x >> 16) | (y << 16)`, it takes the copies of x's sign for
// zeros.
void hide_sign_bytes(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::make_early_inc_range(llvm::instructions(function))) {
    if (!llvm::isa<llvm::BinaryOperator, llvm::SExtInst>(instruction) ||
        !fills_bytes_with_sign(instruction) || !may_be_joined(&instruction)) {
      continue;
    }
    llvm::IRBuilder<> ir(instruction.getNextNode());
    llvm::Value* zero = ir.CreateZExtOrTrunc(hidden(ir, 0), instruction.getType()->getScalarType());
    if (const auto* vector = llvm::dyn_cast<llvm::VectorType>(instruction.getType()))
      zero = ir.CreateVectorSplat(vector->getElementCount(), zero);
    // A subtraction of 64 bits hides both halves.
    llvm::Value* same = ir.CreateSub(&instruction, zero);
    instruction.replaceUsesWithIf(same, [&](const llvm::Use& use) { return use.getUser() != same; });
  }
}

// Whether the back end may take this, or an element of it, for a product, perhaps with another sign.
bool is_product(const llvm::Value* value) {
  const auto* instruction = llvm::dyn_cast<llvm::Instruction>(value);
  if (instruction == nullptr) return false;
  if (llvm::isa<llvm::UnaryOperator, llvm::BitCastInst, llvm::FreezeInst>(value) ||
      calls(*value, "llvm.fabs") || calls(*value, "llvm.canonicalize")) {
    return is_product(instruction->getOperand(0));
  }
  if (llvm::isa<llvm::InsertElementInst, llvm::ShuffleVectorInst>(value))
    return is_product(instruction->getOperand(0)) || is_product(instruction->getOperand(1));
  return instruction->getOpcode() == llvm::Instruction::FMul;
}

// AMD's back end makes `f16(x * y)` into a v_fma_mix that adds +0, which loses a product of -0.
void keep_products_apart_from_narrowing(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    if (!llvm::isa<llvm::FPTruncInst>(instruction) || !instruction.getType()->getScalarType()->isHalfTy() ||
        !instruction.getOperand(0)->getType()->getScalarType()->isFloatTy())
      continue;
    llvm::Value* wide = instruction.getOperand(0);
    if (!is_product(wide)) continue;
    // LLVM's own fence cannot take a value that is the same in every lane.
    auto* type = llvm::FunctionType::get(wide->getType(), {wide->getType()}, false);
    llvm::CallInst* same =
        llvm::IRBuilder<>(&instruction).CreateCall(llvm::InlineAsm::get(type, "", "=v,0", false), wide);
    same->setDoesNotAccessMemory();
    instruction.setOperand(0, same);
  }
}

// An MFMA ignores EXEC, and a transposed read is defined only with all of it set.
bool needs_whole_wave(const llvm::Instruction& instruction) {
  return calls(instruction, "llvm.amdgcn.mfma") || calls(instruction, "llvm.amdgcn.ds.read.tr");
}

// AMD's back end drops the branch round a short block, and runs the block with no lane active instead. It
// keeps a branch round inline assembly, even empty, and one round a loop.
void keep_branches_round_whole_wave_instructions(llvm::Function& function) {
  if (llvm::none_of(llvm::instructions(function), needs_whole_wave)) return;
  const llvm::DominatorTree dominators(function);
  const llvm::PostDominatorTree post_dominators(function);
  const llvm::LoopInfo loops(dominators);
  const auto always_runs = [&](const llvm::BasicBlock& block) {
    const llvm::Loop* loop = loops.getLoopFor(&block);
    if (loop == nullptr) return post_dominators.dominates(&block, &function.getEntryBlock());
    const llvm::BasicBlock* latch = loop->getLoopLatch();
    return latch != nullptr && dominators.dominates(&block, latch) &&
           post_dominators.dominates(&block, loop->getHeader());
  };
  for (llvm::BasicBlock& block : function) {
    if (llvm::none_of(block, needs_whole_wave) || always_runs(block)) continue;
    llvm::IRBuilder<> ir(&block, block.getFirstInsertionPt());
    llvm::CallInst* marker =
        ir.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(ir.getVoidTy(), false), "", "", true));
    marker->setOnlyAccessesInaccessibleMemory();
    marker->setConvergent();
  }
}

// The scaled MFMAs are not marked convergent, so they sink into a masked block that uses their result, and
// their operands follow (llvm-project pull request 178627).
void keep_scaled_mfmas_in_place(llvm::Function& function) {
  struct NoSinking : llvm::OptPassGate {
    [[nodiscard]] bool isEnabled() const override { return true; }
    [[nodiscard]] bool shouldRunPass(llvm::StringRef pass, llvm::StringRef /*unit*/) const override {
      return pass != "machine-sink";
    }
  };
  static auto& gate = *new NoSinking;  // Other threads may still be compiling while the program exits.
  const auto is_scaled = [](const llvm::Instruction& call) { return calls(call, "llvm.amdgcn.mfma.scale"); };
  if (llvm::any_of(llvm::instructions(function), is_scaled)) function.getContext().setOptPassGate(gate);
}

// Where logic shares a term, the truth table of a v_bitop3 comes out wrong (llvm-project pull request
// 198556). The back end makes logic of its own, so no rewrite of ours would reach every case. Inline assembly
// may still use the instruction.
void forbid_bitop3(llvm::Function& function) { function.addFnAttr("target-features", "-bitop3-insts"); }

// The four registers of a wgmma's A. There are none for any other instruction, or for an A in shared memory.
std::vector<llvm::Value*> wgmma_operand_registers(llvm::Instruction& instruction) {
  auto* call = llvm::dyn_cast<llvm::CallInst>(&instruction);
  if (call == nullptr || !call->isInlineAsm() ||
      !llvm::cast<llvm::InlineAsm>(call->getCalledOperand())->getAsmString().starts_with("wgmma.mma_async") ||
      call->arg_size() < 5 || !call->getArgOperand(call->arg_size() - 2)->getType()->isIntegerTy(32)) {
    return {};
  }
  std::vector<llvm::Value*> registers(call->arg_end() - 5, call->arg_end() - 1);
  // They come through the fence's empty block, whose results are tied to its operands.
  for (llvm::Value*& value : registers) {
    auto* part = llvm::dyn_cast<llvm::ExtractValueInst>(value);
    auto* pin = part != nullptr ? llvm::dyn_cast<llvm::CallInst>(part->getAggregateOperand()) : nullptr;
    if (pin != nullptr && pin->isInlineAsm() &&
        llvm::cast<llvm::InlineAsm>(pin->getCalledOperand())->getAsmString().empty())
      value = pin->getArgOperand(part->getIndices()[0]);
  }
  return registers;
}

// If only wgmmas read a register that was set before their loop, ptxas may give it to another value later in
// the same pass. An ordinary use after the loop keeps it alive. That store never runs, as a chip has SMs.
void keep_wgmma_operands_through_loops(llvm::Function& function) {
  llvm::DominatorTree dominators(function);
  llvm::LoopInfo loops(dominators);
  llvm::MapVector<llvm::Loop*, llvm::SmallSetVector<llvm::Value*, 32>> kept;
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    for (llvm::Value* value : wgmma_operand_registers(instruction)) {
      llvm::Loop* outermost = nullptr;
      for (llvm::Loop* loop = loops.getLoopFor(instruction.getParent());
           loop != nullptr && loop->isLoopInvariant(value); loop = loop->getParentLoop())
        outermost = loop;
      if (outermost != nullptr && !llvm::isa<llvm::Constant>(value)) kept[outermost].insert(value);
    }
  }
  for (const auto& [loop, values] : kept) {
    llvm::formDedicatedExitBlocks(loop, &dominators, &loops, nullptr, false);
    llvm::SmallVector<llvm::BasicBlock*> exits;
    loop->getUniqueExitBlocks(exits);
    std::string text =
        "{ .reg .pred never; .reg .b32 count; mov.u32 count, %nsmid; setp.eq.u32 never, count, 0;";
    for (std::size_t i = 0; i < values.size(); ++i)
      text += " @never st.shared.b32 [count+" + std::to_string(4 * i) + "], $" + std::to_string(i) + ";";
    const std::vector<llvm::Type*> types(values.size(), llvm::Type::getInt32Ty(function.getContext()));
    auto* type = llvm::FunctionType::get(llvm::Type::getVoidTy(function.getContext()), types, false);
    auto* use = llvm::InlineAsm::get(type, text + " }",
                                     llvm::join(std::vector<std::string>(values.size(), "r"), ","), true);
    for (llvm::BasicBlock* exit : exits)
      llvm::IRBuilder<>(exit, exit->getFirstInsertionPt()).CreateCall(use, values.getArrayRef());
  }
}

}  // namespace

void protect_from_optimizer(llvm::Module& module) {
  for (llvm::Function& function : module) fence_reinterpreted_floats(function);
}

void protect_from_back_end(llvm::Module& module) {
  for (llvm::Function& function : module) {
    if (function.isDeclaration()) continue;
    remove_fences(function);
    keep_selects_of_zeros(function);
    cut_long_sums(function);
    if (!module.getTargetTriple().isAMDGCN()) {
      keep_wgmma_operands_through_loops(function);
      continue;
    }
    quiet_operands_of_min_and_max(function);
    hide_negative_zeros(function);
    hide_sign_bytes(function);
    keep_products_apart_from_narrowing(function);
    keep_branches_round_whole_wave_instructions(function);
    keep_scaled_mfmas_in_place(function);
    forbid_bitop3(function);
  }
}

}  // namespace wavesmith::codegen
