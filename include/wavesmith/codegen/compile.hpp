#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "wavesmith/ir/kernel.hpp"

namespace WAVESMITH_API wavesmith {

struct CompileOptions {
  bool keep_llvm_ir = false;
  /// ptxas may serialise wgmma or ignore `setmaxnreg`, and print only a note. That is an error by default,
  /// and a warning if this is set.
  bool allow_degraded = false;
  /// Records each instruction's source line, for profilers. WAVESMITH_LINE_TABLE=1 sets it for every kernel.
  bool line_table = false;
};

/// A kernel's resource usage and occupancy.
struct Resources {
  int registers = 0;         ///< For each thread. On AMD, it counts VGPRs and AGPRs together.
  int scalar_registers = 0;  ///< For each wave, on AMD.
  int spilled_bytes = 0;     ///< For each thread.
  int shared_bytes = 0;
  int blocks_per_unit = 0;  ///< How many blocks an SM or a CU holds at once.
  int waves_per_unit = 0;
};

struct StageTime {
  std::string stage;
  double milliseconds = 0;
};

struct CompiledKernel {
  Kernel kernel;
  std::string llvm_ir;   ///< The optimised IR, if `keep_llvm_ir` was set.
  std::string assembly;  ///< PTX, or the AMD assembly that `binary` was made from.
  /// A cubin or a `.hsaco`. A cubin needs a `ptxas` on the PATH. If there is none, or it cannot
  /// assemble for the chip (as before CUDA 12.0), this is empty, and only a CUDA device's `compile` fills in
  /// `resources`. A ptxas that was passed over leaves a warning.
  std::vector<std::byte> binary;
  std::optional<Resources> resources;
  std::string log;  ///< The assembler's output.
  std::vector<std::string> warnings;
  std::vector<StageTime> times;
};

/// Compiles a kernel, which needs no GPU. The same kernel always gives the same bytes. Any number of threads
/// may compile at once.
CompiledKernel compile(const Kernel& kernel, const CompileOptions& options = {});

}  // namespace wavesmith
