// The part of a device that needs the compiler or the simulator. The run-time library lacks this file.
#include <random>

#include "codegen/backend.hpp"
#include "runtime/backend.hpp"
#include "runtime/bundle/recipe.hpp"
#include "support/fail.hpp"
#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith {
namespace {

void check_target(const Kernel& kernel, const Device& device) {
  if (kernel.target().chip != device.target().chip) {
    fail("kernel \"{}\" was built for {}, and {} is {}.\n  Build it for `device.target()`.", kernel.name(),
         kernel.target().name, device.name(), device.target().name);
  }
  // A simulator stands in for any GPU of its target.
  if (!device.is_simulated() && kernel.shared_bytes() > device.target().shared_bytes) {
    fail("kernel \"{}\" needs {} bytes of shared memory, and {} has {}.\n  Build it for `device.target()`.",
         kernel.name(), kernel.shared_bytes(), device.name(), device.target().shared_bytes);
  }
}

// With no cubin, the driver compiles the PTX, and `compiled` gets its log and resources. The driver's linker
// could give us a cubin too, but it makes relocatable code, in which wgmma is serialised and setmaxnreg
// dropped.
std::unique_ptr<detail::Module> load_through_driver(detail::Backend& backend, CompiledKernel& compiled,
                                                    const CompileOptions& options) {
  codegen::Stopwatch stopwatch(compiled);
  // A hit in the driver's cache comes with no log, and the log is where a serialised wgmma shows.
  const std::string ptx =
      fmt::format("{}// {:x}{:x}\n", compiled.assembly, std::random_device()(), std::random_device()());
  std::string log;
  std::unique_ptr<detail::Module> module = backend.load_ptx(detail::Executable::of(compiled), ptx, log);
  codegen::nvptx::accept(compiled, {.succeeded = module != nullptr, .log = log}, options);
  stopwatch.lap("driver");
  return module;
}

std::unique_ptr<detail::Module> compile_and_load(detail::Backend& backend, const Kernel& kernel,
                                                 const CompileOptions& options) {
  CompiledKernel compiled = CompileCache::shared().compile(kernel, options);
  if (compiled.binary.empty()) return load_through_driver(backend, compiled, options);
  try {
    return backend.load_executable(detail::Executable::of(compiled));
  } catch (const Error& refusal) {
    if (kernel.target().is_amd()) throw;
    // A driver cannot load the cubins of a ptxas that is much newer than itself, but it can compile the PTX.
    try {
      compiled.binary.clear();
      return load_through_driver(backend, compiled, options);
    } catch (const Error& error) {
      throw Error(
          fmt::format("{}\n  The driver's own compiler was tried too: {}", refusal.what(), error.what()),
          refusal.kind());
    }
  }
}

}  // namespace

detail::Executable detail::Executable::of(const CompiledKernel& compiled) {
  return {compiled.kernel, compiled.binary, compiled.resources ? compiled.resources->blocks_per_unit : 0,
          ir::Function::of(compiled.kernel).uses(ir::Opcode::wait_for_previous_kernel)};
}

CompiledKernel Device::compile(const Kernel& kernel, const CompileOptions& options) const {
  check_target(kernel, *this);
  CompiledKernel compiled = wavesmith::compile(kernel, options);
  if (compiled.binary.empty() && !is_simulated()) load_through_driver(*backend_, compiled, options);
  return compiled;
}

Program Device::load(const Kernel& kernel, const CompileOptions& options) const {
  check_target(kernel, *this);
  auto loaded = std::make_shared<detail::LoadedProgram>(
      backend_, kernel,
      is_simulated() ? backend_->simulate(kernel, options) : compile_and_load(*backend_, kernel, options));
  if (!ir::Function::of(kernel).print_formats.empty())
    loaded->print_log = backend_->print_logs.open(*backend_, kernel);
  Program program;
  program.loaded_ = std::move(loaded);
  return program;
}

Bundle::Bundle(const Device& device, const BundleSpec& spec)
    : Bundle(device, spec, [&](const Kernel& kernel) {
        return detail::RuntimeAccess::loaded(device.load(kernel, detail::compile_options_in(spec, kernel)));
      }) {}

CheckReport Device::report() const { return backend_->report(); }

CheckReport check(const Target& target, const std::function<void(const Device&)>& work, SimOptions options) {
  options.check = true;
  const Device device = Device::open(fmt::format("sim:{}", target.name), {.sim = options});
  try {
    work(device);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::fault || device.report().is_clean()) throw;
  }
  return device.report();
}

}  // namespace wavesmith
