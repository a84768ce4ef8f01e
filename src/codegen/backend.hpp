#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "wavesmith/codegen/compile.hpp"

namespace llvm {
class LLVMContext;
class Module;
class Pass;
class TargetMachine;
namespace legacy {
class PassManager;
}
}  // namespace llvm

// The steps of a compilation. compile.cpp lists their order.
namespace wavesmith::codegen {

// Notes how long each step took.
class Stopwatch {
 public:
  explicit Stopwatch(CompiledKernel& compiled) : times_(compiled.times) {}

  void lap(std::string stage) {
    const auto now = std::chrono::steady_clock::now();
    times_.push_back({std::move(stage), std::chrono::duration<double, std::milli>(now - start_).count()});
    start_ = now;
  }

 private:
  std::vector<StageTime>& times_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// What an instruction's debug location says.
enum class Lines : std::uint8_t {
  none,
  source,   // The line of the user's program.
  origins,  // The number of its operation in `ir::walk`, from 1.
};

// By the option or by the environment.
bool wants_line_table(const CompileOptions& options);

void initialize_llvm();
void optimize(llvm::Module& module, llvm::TargetMachine& machine);
// A register allocator's time and memory grow with the square of their number.
void check_live_values(const llvm::Module& module, const Kernel& kernel);
void record_resources(CompiledKernel& compiled, Resources resources);

namespace amdgpu {
void lower(const ir::Function& function, llvm::Module& module, Lines lines);
// Before the back end's own passes are added.
void limit_evictions(llvm::legacy::PassManager& passes, llvm::LLVMContext& context);
// A new pass that must run before this one of the back end, or null.
llvm::Pass* guard_before(const llvm::Pass& next);
// For `find_origins`: the code object, with a label wherever the code of another operation starts.
std::vector<std::byte> compile_with_origins(const Kernel& kernel);
std::string label_origins(const std::string& assembly);
std::string insert_missing_wait_states(const std::string& assembly, const Target& target);
std::string assemble(const ir::Function& function, const std::string& assembly,
                     const llvm::TargetMachine& machine);
std::vector<std::byte> link(const std::string& object);
Resources read_resources(const ir::Function& function, const std::string& assembly);
}  // namespace amdgpu

namespace nvptx {
void lower(const ir::Function& function, llvm::Module& module, Lines lines);
// Raises the PTX version if an instruction needs that.
void declare_needed_version(std::string& ptx);
std::string keep_negations_wrapping(const std::string& ptx);

struct AssemblerOutput {
  bool succeeded = false;
  std::vector<std::byte> cubin;  // The driver keeps its own.
  std::string log;
};
// Gives `compiled` its binary, log and resources, if a ptxas can be found. One that cannot assemble
// any kernel for the chip, as when it is too old, leaves only its log and a warning.
void assemble(CompiledKernel& compiled, const CompileOptions& options);
// Takes what ptxas or the driver's compiler made of the PTX, and holds it to the log.
void accept(CompiledKernel& compiled, AssemblerOutput output, const CompileOptions& options);
}  // namespace nvptx

}  // namespace wavesmith::codegen
