// AMD's GPUs, over libamdhip64.
#include <algorithm>
#include <bit>

#include "runtime/gpu/gpu_backend.hpp"
#include "runtime/hip/fill.hpp"

namespace wavesmith::detail {
namespace {

using hip::driver;
using hip::Handle;

// Makes a GPU the calling thread's current one for one call.
class OnGpu {
 public:
  using Context = int;

  explicit OnGpu(int ordinal, Handle /*stream*/ = nullptr) : ordinal_(ordinal), previous_(ordinal) {
    driver().current_device.unchecked(&previous_);
    if (previous_ != ordinal_) driver().set_device.unchecked(ordinal_);
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    if (previous_ != ordinal_) driver().set_device.unchecked(previous_);
  }

 private:
  int ordinal_;
  int previous_;
};

hip::Properties properties_of(int ordinal) {
  hip::Properties properties{};
  driver().properties(&properties, ordinal);
  properties.name.back() = properties.architecture.back() = '\0';
  return properties;
}

// ROCm 6 lacks the attribute. A chiplet is then taken to have the compute units that it has on the usual
// card.
int chiplets_of(int ordinal, const Target& target, int compute_units) {
  int chiplets = 0;
  if (driver().attribute.unchecked(&chiplets, hip::attribute_chiplets, ordinal) != 0)
    driver().take_last_error.unchecked();
  if (chiplets >= 1 && chiplets <= compute_units) return chiplets;
  return std::max((compute_units * target.chiplets - 1) / target.compute_units + 1, 1);
}

std::vector<DeviceInfo> describe_gpus() {
  int count = 0;
  const hip::Result result = driver().device_count.unchecked(&count);
  if (result != hip::error_no_device) driver().device_count.check(result);
  if (count == 0) fail("HIP finds no GPU. It needs the amdgpu driver, and access to /dev/kfd and /dev/dri.");
  std::vector<std::string_view> supported;
  for (const Target& target : Target::all()) {
    if (target.is_amd()) supported.push_back(target.name);
  }
  std::vector<DeviceInfo> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const hip::Properties properties = properties_of(ordinal);
    const std::string_view architecture = properties.architecture.data();
    // Our code objects leave sramecc and xnack open, so they suit the chip with any flags.
    const std::string_view chip = architecture.substr(0, architecture.find(':'));
    const bool is_supported = std::ranges::count(supported, chip) > 0;
    gpus.push_back(
        {fmt::format("hip:{}", ordinal),
         fmt::format("{}, {}{}", properties.name.data(), architecture,
                     is_supported ? "" : fmt::format("; the supported chips are {}.", joined(supported))),
         is_supported ? &Target::named(chip) : nullptr});
  }
  return gpus;
}

class HipDevice : public gpu::GpuBackend<driver, OnGpu> {
 public:
  HipDevice(int ordinal, DeviceInfo description, const DeviceOptions& options) : GpuBackend(options) {
    context_ = ordinal;
    info = std::move(description);
    compute_units = properties_of(ordinal).compute_units;
    chiplets = chiplets_of(ordinal, *info.target, compute_units);
  }
  ~HipDevice() override { print_logs.release_all(*this); }

  // HIP has one context for each GPU. No real context lies at so low an address.
  [[nodiscard]] const void* context() const override {
    return std::bit_cast<const void*>(static_cast<std::uintptr_t>(context_) + 1);
  }

  std::uint64_t allocate(std::uint64_t bytes) override try {
    return GpuBackend::allocate(bytes);
  } catch (const Error&) {
    driver().take_last_error.unchecked();
    throw;
  }

  void fill(std::uint64_t address, std::uint64_t bytes, std::uint8_t value, void* stream) override {
    if (!identify(stream).is_captured) return GpuBackend::fill(address, bytes, value, stream);
    const Scope scope(context_);
    hip::fill_with_kernel(context_, *info.target, address, bytes, value, stream);
  }

  std::unique_ptr<Module> load_executable(const Executable& executable) override {
    auto module = std::make_unique<HipModule>(*this, executable.binary, executable.kernel.name());
    module->threads = executable.kernel.options().threads;
    module->resident_blocks = executable.blocks_per_unit * compute_units;
    return module;
  }

  std::unique_ptr<BinaryModule> load_binary(
      std::shared_ptr<const codegen::amdgpu::CodeObject> object) override {
    return std::make_unique<HipModule>(*this, object->file, object->kernel_name);
  }

  void encode_tensor_map(const sim::TensorMap& /*map*/, std::byte* /*to*/) override {
    fail("{} has no tensor maps.", info.name);
  }

 private:
  // Destroying a stream waits for its work, so a handle will do, but for the one that each thread has. A
  // thread's id would not, as the next thread may get it while the work of the last is still queued.
  std::uint64_t id_of_stream(Handle stream) override {
    static std::atomic<std::uint64_t> threads = 0;
    thread_local const std::uint64_t thread = ++threads;
    return is_per_thread_stream(stream) ? thread : 0;
  }

  std::function<bool()> watch_context() override {
    return [] { return true; };
  }

  class HipModule : public Module, public BinaryModule {
   public:
    HipModule(HipDevice& device, std::vector<std::byte> image, const std::string& kernel)
        : ordinal_(device.context_), image_(std::move(image)) {
      const Scope scope(ordinal_);
      Handle module = nullptr;
      driver().load_module(&module, image_.data());
      module_ = device.owned(module, [](Handle handle) {
        // A launch may still be queued, and unloading does not wait for it. hipFree waits for the whole GPU,
        // and unlike hipDeviceSynchronize it spoils no capture that is under way.
        hip::Address scrap = 0;
        if (driver().allocate.unchecked(&scrap, 1) == 0) driver().free.unchecked(scrap);
        driver().unload_module.unchecked(handle);
      });
      driver().find_function(&function_, module, kernel.c_str());
    }

    // Our own kernels declare all their shared memory.
    void launch(GridSize grid, std::span<std::byte> arguments, void* stream) const override {
      launch({.blocks = grid, .threads = {threads, 1, 1}}, arguments, stream);
    }

    void launch(const BinaryShape& shape, std::span<std::byte> arguments, void* stream) const override {
      const OnGpu scope(ordinal_);
      hip::launch(function_, shape.blocks, shape.threads, shape.shared_bytes, arguments, stream);
    }

    int threads = 0;

   private:
    int ordinal_;
    std::vector<std::byte> image_;  // HIP may go on reading it until the module is unloaded.
    std::shared_ptr<void> module_;
    Handle function_ = nullptr;
  };
};

}  // namespace

std::vector<DeviceInfo> list_hip() { return describe_gpus(); }

std::shared_ptr<Backend> open_hip(std::optional<int> ordinal, std::string_view target,
                                  const DeviceOptions& options) {
  const std::vector<DeviceInfo> gpus = describe_gpus();
  int current = 0;
  driver().current_device(&current);
  const int chosen = gpu::choose("hip", gpus, ordinal, current);
  if (!target.empty() && target != gpus[chosen].target->name)
    fail("{} is {}, and AMD's GPUs run only their own chip's code.", gpus[chosen].name,
         gpus[chosen].target->name);
  return std::make_shared<HipDevice>(chosen, gpus[chosen], options);
}

}  // namespace wavesmith::detail
