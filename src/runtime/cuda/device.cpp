#include <algorithm>
#include <bit>

#include "runtime/cuda/driver.hpp"
#include "runtime/gpu/gpu_backend.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {
namespace {

using cuda::driver;
using cuda::Handle;

// Makes a context current for one call.
class InContext {
 public:
  using Context = Handle;

  explicit InContext(Handle context) {
    Handle current = nullptr;
    driver().current_context.unchecked(&current);
    pushed_ = current != context && driver().push_context.unchecked(context) == 0;
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    Handle popped = nullptr;
    if (pushed_) driver().pop_context.unchecked(&popped);
  }

 private:
  bool pushed_;
};

int device_at(int ordinal) {
  int device = 0;
  driver().device_at(&device, ordinal);
  return device;
}

int attribute(int device, int which) {
  int value = 0;
  driver().device_attribute(&value, which, device);
  return value;
}

std::vector<DeviceInfo> describe_gpus() {
  int count = 0;
  driver().device_count(&count);
  if (count == 0) fail("the NVIDIA driver finds no GPU.");
  std::vector<DeviceInfo> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const int device = device_at(ordinal);
    std::array<char, 256> name{};
    driver().device_name(name.data(), name.size() - 1, device);
    const int capability = 10 * attribute(device, cuda::attribute_capability_major) +
                           attribute(device, cuda::attribute_capability_minor);
    const bool supported = capability == 90;
    gpus.push_back({fmt::format("cuda:{}", ordinal),
                    supported
                        ? name.data()
                        : fmt::format("{} is sm_{}, and only sm_90 is supported.", name.data(), capability),
                    supported ? &Target::named("sm_90a") : nullptr});
  }
  return gpus;
}

// The device of the calling thread's context, if it has one.
std::optional<int> current_device() {
  int device = 0;
  return driver().current_device.unchecked(&device) == 0 ? std::optional(device) : std::nullopt;
}

class CudaDevice : public gpu::GpuBackend<driver, InContext> {
 public:
  CudaDevice(int device, DeviceInfo description, const DeviceOptions& options)
      : GpuBackend(options), device_(device), holds_primary_(current_device() != device) {
    info = std::move(description);
    compute_units = attribute(device, cuda::attribute_multiprocessor_count);
    if (holds_primary_) {
      driver().retain_primary_context(&context_, device);
    } else {
      driver().current_context(&context_);
    }
  }
  ~CudaDevice() override {
    print_logs.release_all(*this);
    if (holds_primary_) driver().release_primary_context.unchecked(device_);
  }

  [[nodiscard]] const void* context() const override { return context_; }

  std::unique_ptr<Module> load_executable(const Executable& executable) override {
    const Scope scope(context_);
    Handle module = nullptr;
    driver().load_module(&module, executable.binary.data(), 0, nullptr, nullptr);
    return std::make_unique<CudaModule>(*this, executable, module);
  }

  std::unique_ptr<Module> load_ptx(const Executable& executable, const std::string& ptx,
                                   std::string& log) override {
    constexpr std::size_t log_bytes = 1 << 16;
    std::vector<char> notes(log_bytes + 1);
    std::vector<char> errors(log_bytes + 1);
    std::array keys = {cuda::jit_info_log, cuda::jit_info_log_bytes, cuda::jit_error_log,
                       cuda::jit_error_log_bytes, cuda::jit_log_verbose};
    const auto number = [](std::uintptr_t value) { return std::bit_cast<void*>(value); };
    std::array<void*, keys.size()> values = {notes.data(), number(log_bytes), errors.data(),
                                             number(log_bytes), number(1)};
    const Scope scope(context_);
    Handle module = nullptr;
    const bool loaded =
        driver().load_module.unchecked(&module, ptx.c_str(), keys.size(), keys.data(), values.data()) == 0;
    log = fmt::format("{}\n{}", errors.data(), notes.data());
    return loaded ? std::make_unique<CudaModule>(*this, executable, module) : nullptr;
  }

  void encode_tensor_map(const sim::TensorMap& map, std::byte* to) override {
    // A copy only moves bits, so the size of an element is all that matters: u8, u16, u32 or u64.
    const int data_type = std::array{0, 1, 2, 4}.at(std::countr_zero(map.stride_bytes[0]));
    const int swizzle =
        map.swizzle_bytes == 0 ? 0 : std::countr_zero(static_cast<unsigned>(map.swizzle_bytes)) - 4;
    // Fetching 256 bytes at a time helps DRAM, but only slows rows that do not start on cache lines.
    const bool on_lines = map.base % 128 == 0 && map.stride_bytes[1] % 128 == 0;
    const int l2_promotion = on_lines ? 3 : 0;
    constexpr std::array<std::uint32_t, 5> steps = {1, 1, 1, 1, 1};
    std::array<std::uint64_t, 5> extents{};
    std::array<std::uint32_t, 5> box{};
    std::ranges::copy(map.extents, extents.begin());
    std::ranges::copy(map.box, box.begin());
    const InContext scope(context_);
    driver().encode_tensor_map(to, data_type, map.rank, map.base, extents.data(), &map.stride_bytes[1],
                               box.data(), steps.data(), 0, swizzle, l2_promotion, 0);
  }

 private:
  class CudaModule : public Module {
   public:
    CudaModule(CudaDevice& device, const Executable& executable, Handle module)
        : context_(device.context_),
          kernel_(executable.kernel),
          module_(device.owned(module, [](Handle handle) { driver().unload_module.unchecked(handle); })),
          starts_early_(executable.starts_early) {
      const Scope scope(context_);
      driver().find_function(&function_, module_.get(), kernel_.name().c_str());
      driver().set_function_attribute(function_, cuda::function_max_dynamic_shared_bytes,
                                      kernel_.shared_bytes());
      if (const int cluster = kernel_.options().cluster; cluster > 1) {
        const cuda::LaunchConfig one_cluster = config({cluster, 1, 1}, nullptr);
        driver().resident_clusters(&resident_blocks, function_, &one_cluster);
        resident_blocks *= cluster;
      } else {
        driver().blocks_per_multiprocessor(&resident_blocks, function_, kernel_.options().threads,
                                           kernel_.shared_bytes());
        resident_blocks *= device.compute_units;
      }
    }

    void launch(GridSize grid, std::span<std::byte> arguments, void* stream) const override {
      std::array<void*, ir::max_argument_bytes> pointers;
      std::ranges::transform(kernel_.function().slots, pointers.begin(),
                             [&](const ir::ArgumentSlot& slot) { return &arguments[slot.offset]; });
      cuda::LaunchConfig launch_config = config(grid, stream);
      constexpr cuda::LaunchAttribute early_start = {cuda::launch_may_start_early, {1}};
      launch_config.attributes = &early_start;
      launch_config.attribute_count = starts_early_ ? 1 : 0;
      const InContext scope(context_);
      driver().launch(&launch_config, function_, pointers.data(), nullptr);
    }

   private:
    [[nodiscard]] cuda::LaunchConfig config(GridSize grid, Handle stream) const {
      const auto count = [](int value) { return static_cast<unsigned>(value); };
      return {count(grid[0]),
              count(grid[1]),
              count(grid[2]),
              count(kernel_.options().threads),
              1,
              1,
              count(kernel_.shared_bytes()),
              stream,
              nullptr,
              0};
    }

    Handle context_;
    Kernel kernel_;
    std::shared_ptr<void> module_;
    Handle function_ = nullptr;
    bool starts_early_;
  };

  int device_;
  bool holds_primary_;
};

}  // namespace

std::vector<DeviceInfo> list_cuda() { return describe_gpus(); }

std::shared_ptr<Backend> open_cuda(std::optional<int> ordinal, const DeviceOptions& options) {
  const std::vector<DeviceInfo> gpus = describe_gpus();
  std::optional<int> current;
  for (int i = 0; i < std::ssize(gpus); ++i) {
    if (device_at(i) == current_device()) current = i;
  }
  const int chosen = gpu::choose("cuda", gpus, ordinal, current);
  return std::make_shared<CudaDevice>(device_at(chosen), gpus[chosen], options);
}

}  // namespace wavesmith::detail
