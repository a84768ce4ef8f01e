// Alone in its file, because PassBuilder.h is slow to compile.
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Target/TargetMachine.h>

#include "codegen/backend.hpp"
#include "codegen/butterfly.hpp"
#include "codegen/workarounds.hpp"

namespace wavesmith::codegen {
namespace {

struct Optimizer {
  Optimizer(llvm::TargetMachine& machine, const llvm::PipelineTuningOptions& tuning)
      : builder(&machine, tuning) {
    builder.registerModuleAnalyses(modules);
    builder.registerCGSCCAnalyses(call_graph);
    builder.registerFunctionAnalyses(functions);
    builder.registerLoopAnalyses(loops);
    builder.crossRegisterProxies(loops, functions, call_graph, modules);
    passes = builder.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O2);
  }

  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager call_graph;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder;
  llvm::ModulePassManager passes;
};

}  // namespace

void optimize(llvm::Module& module, llvm::TargetMachine& machine) {
  // Authors choose their own unrolling and vector widths. Packing floats in pairs also makes ptxas serialise
  // wgmma.
  llvm::PipelineTuningOptions tuning;
  tuning.LoopUnrolling = false;
  tuning.LoopInterleaving = false;
  tuning.LoopVectorization = false;
  tuning.SLPVectorization = false;

  auto optimizer = std::make_unique<Optimizer>(machine, tuning);
  protect_from_optimizer(module);
  try {
    optimizer->passes.run(module, optimizer->modules);
  } catch (...) {
    std::ignore = optimizer.release();  // LLVM does not clean up as an exception passes through it.
    throw;
  }
  for (llvm::Function& function : module) {
    if (module.getTargetTriple().isAMDGCN()) {
      amdgpu::select_lane_instructions(function, machine.getTargetCPU() == "gfx950");
    } else {
      nvptx::select_redux(function);
    }
  }
  protect_from_back_end(module);
}

}  // namespace wavesmith::codegen
