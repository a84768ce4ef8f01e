// Alone in its file, because PassBuilder.h is slow to compile.
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/Passes/PassBuilder.h>

#include "codegen/backend.hpp"

namespace wavesmith::codegen {
namespace {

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
  passes.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2).run(module, modules);
  for (llvm::Function& function : module) keep_selects_of_zeros(function);
}

}  // namespace wavesmith::codegen
