#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "wavesmith/ir/kernel.hpp"

namespace WAVESMITH_API wavesmith {

struct CompileOptions {
  bool keep_llvm_ir = false;
  /// ptxas serialises wgmma, or drops `setmaxnreg`, with a mere note. That is an error unless this is set,
  /// which makes it a warning.
  bool allow_degraded = false;
  /// Records each instruction's source line, for profilers. WAVESMITH_LINE_TABLE=1 sets it for every kernel.
  bool line_table = false;
};

/// What a kernel takes of the chip.
struct Resources {
  int registers = 0;         ///< Of a thread. On AMD, VGPRs and AGPRs together.
  int scalar_registers = 0;  ///< Of a wave, on AMD.
  int spilled_bytes = 0;     ///< Of a thread.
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
  std::string llvm_ir;   ///< After optimisation, if it was asked for.
  std::string assembly;  ///< PTX, or the AMD assembly that `binary` was made from.
  /// A cubin or a `.hsaco`. For sm_90a it takes `ptxas` on the PATH. Without that it is empty, and only a
  /// CUDA device's `compile` gives `resources`.
  std::vector<std::byte> binary;
  std::optional<Resources> resources;
  std::string log;  ///< All that the assembler said.
  std::vector<std::string> warnings;
  std::vector<StageTime> times;
};

/// Needs no GPU. The same kernel gives the same bytes. Any number of threads may compile at once.
CompiledKernel compile(const Kernel& kernel, const CompileOptions& options = {});

}  // namespace wavesmith
