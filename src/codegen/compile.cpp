#include "wavesmith/codegen/compile.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include <llvm/IR/DiagnosticHandler.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/MCAsmInfo.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

#include "codegen/backend.hpp"
#include "codegen/interruptible.hpp"
#include "codegen/memory_guard.hpp"
#include "ir/function.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith {
namespace codegen {
namespace {

// What LLVM's fatal errors become. The verifier should keep every such kernel away; this is the net beneath
// it.
struct LlvmGaveUp : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace

// This copy of LLVM is private to the library, so its global settings are ours to change.
void initialize_llvm() {
  const ForkDelay delay;
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    LLVMInitializeAMDGPUAsmParser();
    LLVMInitializeAMDGPUDisassembler();
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    llvm::install_fatal_error_handler([](void*, const char* reason, bool) { throw LlvmGaveUp(reason); });
    llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
    // As the option's default, because every link by LLD puts all options back to their defaults.
    static_cast<llvm::cl::opt<bool>*>(llvm::cl::getRegisteredOptions()["nvptx-short-ptr"])
        ->setInitialValue(true);
  });
}

namespace {

std::unique_ptr<llvm::TargetMachine> make_machine(const Target& target) {
  const llvm::Triple triple(target.is_amd() ? "amdgcn-amd-amdhsa" : "nvptx64-nvidia-cuda");
  std::string error;
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // Inline assembly then passes through as text, and is parsed once, with the rest.
  options.DisableIntegratedAS = true;
  // PTX 8.0 is the first with sm_90a, so every ptxas and driver that knows the chip takes it.
  return std::unique_ptr<llvm::TargetMachine>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, target.name, target.is_amd() ? "" : "+ptx80", options,
                                llvm::Reloc::PIC_, std::nullopt, llvm::CodeGenOptLevel::Default));
}

// A machine builds its tables on first use, which takes a good part of a small kernel's time. So each is lent
// to one compilation after another.
std::shared_ptr<llvm::TargetMachine> borrow_machine(const Target& target) {
  static std::mutex mutex;
  // Never destroyed, as other threads may still be compiling while the program exits.
  static auto& idle = *new std::multimap<Chip, llvm::TargetMachine*>;
  const auto give_back = [chip = target.chip](llvm::TargetMachine* machine) {
    const std::scoped_lock lock(mutex);
    try {
      idle.emplace(chip, machine);
    } catch (const std::bad_alloc&) {
      delete machine;
    }
  };
  std::unique_lock lock(mutex);
  const auto found = idle.extract(target.chip);
  lock.unlock();
  return {found ? found.mapped() : make_machine(target).release(), give_back};
}

// Without a handler, LLVM prints an error and exits.
struct ErrorCollector : llvm::DiagnosticHandler {
  explicit ErrorCollector(std::string& errors) : stream(errors) {}

  bool handleDiagnostics(const llvm::DiagnosticInfo& diagnostic) override {
    if (diagnostic.getSeverity() == llvm::DS_Error) {
      llvm::DiagnosticPrinterRawOStream printer(stream << "\n  ");
      diagnostic.print(printer);
    }
    return true;
  }

  llvm::raw_string_ostream stream;
};

struct BackEndPasses : llvm::legacy::PassManager {
  void add(llvm::Pass* pass) override {
    if (llvm::Pass* guard = amdgpu::guard_before(*pass)) PassManager::add(guard);
    PassManager::add(pass);
  }
};

// Everything of LLVM's that one compilation owns.
struct Workshop {
  explicit Workshop(const ir::Function& function)
      : machine(borrow_machine(*function.target)), module(function.name, context) {
    context.setDiagnosticHandler(std::make_unique<ErrorCollector>(errors));
    module.setTargetTriple(machine->getTargetTriple());
    module.setDataLayout(machine->createDataLayout());
  }

  std::string errors;
  llvm::SmallString<0> assembly;
  llvm::raw_svector_ostream stream{assembly};
  std::shared_ptr<llvm::TargetMachine> machine;
  llvm::LLVMContext context;
  llvm::Module module;
  BackEndPasses passes;
};

void run_steps(Workshop& shop, CompiledKernel& compiled, const CompileOptions& options, Lines lines,
               const std::atomic<bool>& is_abandoned) {
  const ir::Function& function = ir::Function::of(compiled.kernel);
  const bool amd = function.target->is_amd();
  const auto check_errors = [&] {
    if (!shop.errors.empty())
      fail("LLVM cannot compile kernel \"{}\" for {}:{}", function.name, function.target->name, shop.errors);
  };
  const auto require_for_each_instruction = [&](std::size_t bytes) {
    require_memory(compiled.kernel, bytes * shop.module.getInstructionCount());
  };
  Stopwatch stopwatch(compiled);

  (amd ? amdgpu::lower : nvptx::lower)(function, shop.module, lines);
  llvm::raw_string_ostream errors(shop.errors);
  llvm::verifyModule(shop.module, &errors);
  check_errors();
  stopwatch.lap("lower");
  if (is_abandoned) return;

  require_for_each_instruction(1024);
  optimize(shop.module, *shop.machine);
  check_live_values(shop.module, compiled.kernel);
  if (options.keep_llvm_ir) llvm::raw_string_ostream(compiled.llvm_ir) << shop.module;
  stopwatch.lap("optimize");
  if (is_abandoned) return;

  require_for_each_instruction(4096);
  if (amd) amdgpu::limit_evictions(shop.passes, shop.context);
  shop.machine->addPassesToEmitFile(shop.passes, shop.stream, nullptr, llvm::CodeGenFileType::AssemblyFile);
  shop.passes.run(shop.module);
  check_errors();
  compiled.assembly = shop.assembly.str();
  if (!amd) {
    compiled.assembly = nvptx::keep_negations_wrapping(compiled.assembly);
    nvptx::declare_needed_version(compiled.assembly);
  }
  stopwatch.lap("generate");
  if (is_abandoned) return;

  if (amd) {
    require_memory(compiled.kernel, 16 * compiled.assembly.size());
    compiled.assembly = amdgpu::insert_missing_wait_states(compiled.assembly, *function.target);
    if (lines == Lines::origins) compiled.assembly = amdgpu::label_origins(compiled.assembly);
    const std::string object = amdgpu::assemble(function, compiled.assembly, *shop.machine);
    stopwatch.lap("assemble");
    compiled.binary = amdgpu::link(object);
    record_resources(compiled, amdgpu::read_resources(function, compiled.assembly));
    stopwatch.lap("link");
  }
}

// LLVM is built without exceptions, so after one has passed through it, its objects are in no state to be
// destroyed.
void run_llvm(CompiledKernel& compiled, const CompileOptions& options, Lines lines,
              const std::atomic<bool>& is_abandoned) {
  const Kernel& kernel = compiled.kernel;
  // LLVM and LLD have locks and first uses of their own, which a child must not find half done.
  const ForkDelay delay;
  std::unique_ptr<Workshop> shop;
  try {
    // What is left to the program, should the workshop take all the rest and be abandoned.
    const MemoryReserve reserve(kernel);
    require_memory(kernel, 256 * ir::Function::of(kernel).types.size());
    initialize_llvm();
    shop = std::make_unique<Workshop>(ir::Function::of(kernel));
    run_steps(*shop, compiled, options, lines, is_abandoned);
  } catch (const LlvmGaveUp& error) {
    std::ignore = shop.release();
    fail("LLVM cannot compile kernel \"{}\" for {}: {}", kernel.name(), kernel.target().name, error.what());
  } catch (const std::bad_alloc&) {
    std::ignore = shop.release();
    throw;
  }
}

CompiledKernel run_guarded(const Kernel& kernel, const CompileOptions& options, Lines lines) try {
  const auto compiled = std::make_shared<CompiledKernel>(CompiledKernel{.kernel = kernel});
  run_interruptibly(
      [=](const std::atomic<bool>& is_abandoned) { run_llvm(*compiled, options, lines, is_abandoned); });
  if (!kernel.target().is_amd()) nvptx::assemble(*compiled, options);
  return std::move(*compiled);
} catch (const std::bad_alloc&) {
  fail_for_memory(kernel);
}

}  // namespace

std::vector<std::byte> amdgpu::compile_with_origins(const Kernel& kernel) {
  return run_guarded(kernel, {}, Lines::origins).binary;
}

bool wants_line_table(const CompileOptions& options) {
  const char* variable = std::getenv("WAVESMITH_LINE_TABLE");
  const std::string_view setting = variable != nullptr ? variable : "";
  if (!setting.empty() && setting != "0" && setting != "1") fail("WAVESMITH_LINE_TABLE must be 0 or 1.");
  return options.line_table || setting == "1";
}

void record_resources(CompiledKernel& compiled, Resources resources) {
  const Kernel& kernel = compiled.kernel;
  resources.shared_bytes = kernel.shared_bytes();
  resources.waves_per_unit = resources.blocks_per_unit *
                             static_cast<int>(ceil_div(kernel.options().threads, kernel.target().wave_size));
  if (resources.spilled_bytes > 0) {
    compiled.warnings.push_back(
        fmt::format("each thread spills {} bytes of registers to memory", resources.spilled_bytes));
  }
  compiled.resources = resources;
}

}  // namespace codegen

CompiledKernel compile(const Kernel& kernel, const CompileOptions& options) {
  using codegen::Lines;
  return codegen::run_guarded(kernel, options,
                              codegen::wants_line_table(options) ? Lines::source : Lines::none);
}

}  // namespace wavesmith
