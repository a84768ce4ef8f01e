#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/codegen/compile.hpp"
#include "wavesmith/runtime/binary_program.hpp"
#include "wavesmith/runtime/program.hpp"
#include "wavesmith/sim/options.hpp"
#include "wavesmith/sim/report.hpp"

namespace WAVESMITH_API wavesmith {

struct DeviceOptions {
  SimOptions sim = {};
  /// Receives the output of kernels' `printf`. By default that goes to stdout.
  std::function<void(std::string_view text)> print = nullptr;
};

struct DeviceInfo {
  std::string name;                ///< For `Device::open`.
  std::string description;         ///< What it is, or why it is unavailable.
  const Target* target = nullptr;  ///< Null if it is unavailable.
};

/// A GPU, or a simulated one. Copies share it, and any number of threads may use it at once.
class Device {
 public:
  /// "cuda[:N]", "hip[:N]", "sim:TARGET", "emu:TARGET" for AMD's targets, or "auto": the first supported GPU,
  /// else "sim:gfx950". "cuda[:N]:sm_80" makes a GPU run an older target, within that target's limits, and
  /// WAVESMITH_CUDA_TARGET=sm_80 does so for every GPU whose name asks for none.
  ///
  /// Each call works in the calling thread's current CUDA context
  /// if that is on this GPU, and otherwise in the GPU's primary context; work on a stream runs in the
  /// stream's context. No call leaves CUDA's current context, or HIP's current GPU, changed.
  static Device open(std::string_view name = "auto", DeviceOptions options = {});
  static std::vector<DeviceInfo> list();

  [[nodiscard]] const DeviceInfo& info() const;
  [[nodiscard]] const std::string& name() const { return info().name; }
  [[nodiscard]] const Target& target() const { return *info().target; }
  /// Whether the CPU stands in for a GPU: "sim" runs a kernel's IR, and "emu" its AMD machine code.
  [[nodiscard]] bool is_simulated() const { return name().starts_with("sim:") || name().starts_with("emu:"); }
  [[nodiscard]] int compute_units() const;
  /// AMD's XCDs. HIP reports them from ROCm 7 on, and before that they are inferred from the compute units.
  [[nodiscard]] int chiplets() const;
  /// The peak of global memory, in bytes a second. It is 0 where it is not known; only CUDA is asked.
  [[nodiscard]] double memory_bandwidth() const;

  /// The memory is uninitialised. The simulator fills it with 0xFF.
  [[nodiscard]] Buffer allocate(Scalar element, std::int64_t count) const;
  /// Wraps memory that the caller still owns and must free. It takes a device pointer, or a host pointer on
  /// the simulator.
  [[nodiscard]] Buffer wrap(void* pointer, Scalar element, std::int64_t count) const;

  template <typename T>
  [[nodiscard]] Buffer upload(const std::vector<T>& elements) const {
    Buffer buffer = allocate(scalar_of<T>(), std::ssize(elements));
    buffer.write(std::as_bytes(std::span(elements)));
    return buffer;
  }
  /// Converts the values to `element` as `convert_element` does. One that does not fit is an Error.
  [[nodiscard]] Buffer upload(Scalar element, const std::vector<double>& values) const;

  [[nodiscard]] Stream create_stream() const;
  /// Wraps the caller's `CUstream` or `hipStream_t`. Null is the default stream.
  [[nodiscard]] Stream wrap_stream(void* native_handle = nullptr) const;

  /// Like `wavesmith::compile`. But if there is no ptxas, or it cannot assemble for the chip, the resources
  /// and the log come from the CUDA driver's own compiler.
  [[nodiscard]] CompiledKernel compile(const Kernel& kernel, const CompileOptions& options = {}) const;
  /// Compiles and loads the kernel; a "sim" device needs no compilation. The CUDA driver compiles the PTX if
  /// ptxas gave no cubin, or gave one that is too new for the driver to load.
  [[nodiscard]] Program load(const Kernel& kernel, const CompileOptions& options = {}) const;
  /// Loads a kernel from any compiler's AMD code object (a `.hsaco`), on a device that runs that chip's
  /// machine code.
  [[nodiscard]] BinaryProgram load_binary(std::span<const std::byte> code_object,
                                          std::string_view kernel) const;

  /// Waits for all work, throws any kernel's fault, and delivers what kernels have printed.
  void synchronize() const;

  /// What the checker has found and counted in all launches so far. See `SimOptions::check`.
  [[nodiscard]] CheckReport report() const;

 private:
  friend struct detail::RuntimeAccess;
  Device() = default;

  std::shared_ptr<detail::Backend> backend_;
};

/// Names a libamdhip64 to open instead of the system's, such as that of a framework which may be loaded
/// later. Two copies of HIP cannot share a process. It has no effect once HIP is loaded.
void prefer_hip_library(std::string path);

/// Runs `work` on a fresh simulated device with the checker on, until it ends or a launch has a finding. For
/// tests:
///
///     EXPECT_THAT(ws::check(target, [](const ws::Device& device) { ... }).findings, IsEmpty());
CheckReport check(const Target& target, const std::function<void(const Device&)>& work,
                  SimOptions options = {});

}  // namespace wavesmith
