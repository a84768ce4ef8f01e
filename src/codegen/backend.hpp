#pragma once

#include <chrono>
#include <string>

#include "wavesmith/codegen/compile.hpp"

namespace llvm {
class Module;
class TargetMachine;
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

void initialize_llvm();
void optimize(llvm::Module& module, llvm::TargetMachine& machine);
void record_resources(CompiledKernel& compiled, Resources resources);

namespace amdgpu {
void lower(const ir::Function& function, llvm::Module& module, bool marks_origins);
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
void lower(const ir::Function& function, llvm::Module& module);

struct AssemblerOutput {
  bool succeeded = false;
  std::vector<std::byte> cubin;  // The driver keeps its own.
  std::string log;
};
// Nothing, if there is no ptxas on the PATH.
std::optional<AssemblerOutput> run_ptxas(const std::string& ptx);
// Takes what ptxas or the driver's compiler made of the PTX, and holds it to the log.
void accept(CompiledKernel& compiled, AssemblerOutput output, const CompileOptions& options);
}  // namespace nvptx

}  // namespace wavesmith::codegen
