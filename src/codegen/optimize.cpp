// LLVM's optimiser, and then what keeps its back ends from changing a result. PassBuilder.h is slow to
// compile.
#include <llvm/ADT/SetVector.h>
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Target/TargetMachine.h>

#include "codegen/backend.hpp"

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

// Whether a float may be bits that were loaded or passed in, rather than the result of any arithmetic.
bool may_be_signalling(const llvm::Value* start) {
  llvm::SmallSetVector<const llvm::Value*, 8> sources;
  sources.insert(start);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const llvm::Value* value = sources[i];
    if (llvm::isa<llvm::Constant, llvm::BinaryOperator>(value) || is_min_or_max(value)) continue;
    const auto* call = llvm::dyn_cast<llvm::IntrinsicInst>(value);
    if (call != nullptr && call->getCalledFunction()->getName().starts_with("llvm.amdgcn.mfma")) continue;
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

}  // namespace

void optimize(llvm::Module& module, llvm::TargetMachine& machine) {
  // Authors choose their own unrolling and vector widths. Packing floats in pairs also makes ptxas serialise
  // wgmma.
  llvm::PipelineTuningOptions tuning;
  tuning.LoopUnrolling = false;
  tuning.LoopInterleaving = false;
  tuning.LoopVectorization = false;
  tuning.SLPVectorization = false;

  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager call_graph;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder passes(&machine, tuning);
  passes.registerModuleAnalyses(modules);
  passes.registerCGSCCAnalyses(call_graph);
  passes.registerFunctionAnalyses(functions);
  passes.registerLoopAnalyses(loops);
  passes.crossRegisterProxies(loops, functions, call_graph, modules);
  for (llvm::Function& function : module) fence_reinterpreted_floats(function);
  passes.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2).run(module, modules);
  for (llvm::Function& function : module) {
    remove_fences(function);
    keep_selects_of_zeros(function);
    if (machine.getTargetTriple().isAMDGCN()) quiet_operands_of_min_and_max(function);
  }
}

}  // namespace wavesmith::codegen
