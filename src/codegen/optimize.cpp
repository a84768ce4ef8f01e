// Alone in its file, because PassBuilder.h is slow to compile.
#include <llvm/Passes/PassBuilder.h>

#include "codegen/backend.hpp"
#include "codegen/workarounds.hpp"

namespace wavesmith::codegen {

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
  protect_from_optimizer(module);
  passes.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2).run(module, modules);
  protect_from_back_end(module);
}

}  // namespace wavesmith::codegen
