#include <algorithm>
#include <bit>
#include <cstdlib>

#include "runtime/cuda/graph_chain.hpp"
#include "support/fail.hpp"
#include "target/gpus.hpp"

namespace wavesmith::detail {
namespace {

using cuda::driver;
using cuda::Handle;
using cuda::InContext;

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

DeviceInfo describe_gpu(int ordinal, const Target* asked) {
  const int device = device_at(ordinal);
  std::array<char, 256> model{};
  driver().device_name(model.data(), model.size() - 1, device);
  const GpuLimits gpu{.compute_capability = 10 * attribute(device, cuda::attribute_capability_major) +
                                            attribute(device, cuda::attribute_capability_minor),
                      .shared_bytes = attribute(device, cuda::attribute_most_shared_bytes),
                      .max_threads_per_unit = attribute(device, cuda::attribute_threads_per_multiprocessor),
                      .max_blocks_per_unit = attribute(device, cuda::attribute_blocks_per_multiprocessor)};
  DeviceInfo info{fmt::format("cuda:{}", ordinal), model.data(), nearest_target(gpu)};
  if (info.target == nullptr) {
    info.description +=
        fmt::format(" is sm_{}, and only Ampere and later GPUs are supported.", gpu.compute_capability);
    return info;
  }
  if (asked != nullptr && !asked->runs_on(gpu.compute_capability)) {
    return {info.name, fmt::format("{} is sm_{}, and cannot run {}.", model.data(), gpu.compute_capability,
                                   asked->name)};
  }
  if (asked != nullptr) info.target = &target_held_to(*asked, gpu);
  if (Target::named(info.target->name).compute_capability / 10 < gpu.compute_capability / 10) {
    info.description += fmt::format(", running {} code; the newer instructions of sm_{} are not used",
                                    info.target->name, gpu.compute_capability);
  }
  return info;
}

// `target` is empty unless the device's name asks for one.
std::vector<DeviceInfo> describe_gpus(std::string_view target) {
  if (const char* setting = std::getenv("WAVESMITH_CUDA_TARGET"); target.empty() && setting != nullptr)
    target = setting;
  const Target* asked = target.empty() ? nullptr : &Target::named(target);
  int count = 0;
  driver().device_count(&count);
  if (count == 0) fail("the NVIDIA driver finds no GPU.");
  std::vector<DeviceInfo> gpus;
  gpus.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(describe_gpu(ordinal, asked));
  return gpus;
}

// The device of the calling thread's context, if it has one.
std::optional<int> current_device() {
  int device = 0;
  return driver().current_device.unchecked(&device) == 0 ? std::optional(device) : std::nullopt;
}

// The bus moves data twice a cycle. A driver that does not tell leaves 0.
double peak_bandwidth(int device) {
  int kilohertz = 0;
  int bits = 0;
  (void)driver().device_attribute.unchecked(&kilohertz, cuda::attribute_memory_kilohertz, device);
  (void)driver().device_attribute.unchecked(&bits, cuda::attribute_memory_bus_bits, device);
  return 2e3 * kilohertz * bits / 8;
}

class CudaDevice : public cuda::Backend {
 public:
  CudaDevice(int device, DeviceInfo description, const DeviceOptions& options)
      : GpuBackend(options), contexts_(device) {
    context_ = &contexts_;
    info = std::move(description);
    compute_units = attribute(device, cuda::attribute_multiprocessor_count);
    memory_bandwidth = peak_bandwidth(device);
  }
  ~CudaDevice() override { print_logs.release_all(*this); }

  [[nodiscard]] const void* context() const override { return contexts_.primary(); }

  std::uint64_t allocate(std::uint64_t bytes) override {
    contexts_.require_no_reset();
    const InContext scope(contexts_.primary());
    return GpuBackend::allocate(bytes);
  }

  void release(std::uint64_t address, bool adopted) noexcept override {
    if (adopted || contexts_.was_reset()) return;
    contexts_.wait_before_freeing();
    const InContext scope(contexts_.primary());
    GpuBackend::release(address, adopted);
  }

  void adopt_stream(void* stream) override {
    if (is_default_stream(stream)) return;
    Handle context = nullptr;
    driver().context_of_stream(stream, &context);
    if (!contexts_.admit(context))
      fail("the stream is not one of {}: it is another GPU's, or its context is destroyed.", info.name);
  }

  void wait_for_all() override {
    contexts_.require_no_reset();
    const Scope scope(context_);
    contexts_.wait_for_all();
  }

  std::unique_ptr<Module> load_executable(const Executable& executable) override {
    return std::make_unique<cuda::Module>(*this, executable, executable.binary.data(), nullptr);
  }

  std::unique_ptr<Module> load_ptx(const Executable& executable, const std::string& ptx,
                                   std::string& log) override {
    contexts_.require_no_reset();
    const auto compiler = std::make_shared<cuda::CompilerLog>();
    std::unique_ptr<Module> module;
    std::string refusal;
    try {
      module = std::make_unique<cuda::Module>(*this, executable, ptx.c_str(), compiler);
    } catch (const Error& error) {
      refusal = error.what();
    }
    log = compiler->text() + refusal;
    return module;
  }

  std::unique_ptr<LaunchChain> create_chain() override { return std::make_unique<cuda::GraphChain>(*this); }

  void encode_tensor_map(const sim::TensorMap& map, std::byte* to) override {
    // A copy only moves bits, so but for f32 the size of an element is all that matters: u8, u16, u32 or u64.
    constexpr int type_f32 = 7;
    const int data_type =
        map.is_f32 ? type_f32 : std::array{0, 1, 2, 4}.at(std::countr_zero(map.stride_bytes[0]));
    const int swizzle =
        map.swizzle_bytes == 0 ? 0 : std::countr_zero(static_cast<unsigned>(map.swizzle_bytes)) - 4;
    // Fetching 256 bytes at a time helps DRAM, but only slows rows that do not start on cache lines.
    const int l2_promotion = is_whole_lines(map.base) && is_whole_lines(map.stride_bytes[1]) ? 3 : 0;
    std::array<std::uint32_t, 5> steps = {1, 1, 1, 1, 1};
    std::array<std::uint64_t, 5> extents{};
    std::array<std::uint32_t, 5> box{};
    std::ranges::copy(map.extents, extents.begin());
    std::ranges::copy(map.box, box.begin());
    const InContext scope(context_);
    if (!map.is_im2col) {
      return driver().encode_tensor_map(to, data_type, map.rank, map.base, extents.data(),
                                        &map.stride_bytes[1], box.data(), steps.data(), 0, swizzle,
                                        l2_promotion, 0);
    }
    // cuda.h writes the corners as {D, H, W}, but the driver takes them innermost first, like the extents.
    // CUTLASS also clears a bit in the maps of small tensors, for a fault that NVIDIA lists for Blackwell
    // alone, which runs no kernel of ours that has a map.
    std::array<int, 3> lower{}, upper{};
    std::ranges::copy(map.lower_corner, lower.begin());
    std::ranges::copy(map.upper_corner, upper.begin());
    std::copy_n(map.traversal_strides.begin(), map.rank - 2, steps.begin() + 1);
    driver().encode_im2col_map(to, data_type, map.rank, map.base, extents.data(), &map.stride_bytes[1],
                               lower.data(), upper.data(), box[0], box[1], steps.data(), 0, swizzle,
                               l2_promotion, 0);
  }

  bool rebase_tensor_map(std::byte* map, std::uint64_t from, std::uint64_t to) override {
    if (is_whole_lines(from) != is_whole_lines(to)) return false;  // It needs another L2 promotion.
    const InContext scope(context_);
    driver().rebase_tensor_map(map, to);
    return true;
  }

 private:
  static bool is_whole_lines(std::uint64_t bytes) { return bytes % 128 == 0; }

  // The id is never used again, and that of a default stream differs from one context or thread to the next.
  std::uint64_t id_of_stream(Handle stream) override {
    contexts_.require_no_reset();
    unsigned long long id = 0;
    driver().stream_id(stream, &id);
    return id;
  }

  std::function<bool()> watch_context() override { return contexts_.watch_current(); }

  cuda::Contexts contexts_;
};

}  // namespace

std::vector<DeviceInfo> list_cuda() { return describe_gpus({}); }

std::shared_ptr<Backend> open_cuda(std::optional<int> ordinal, std::string_view target,
                                   const DeviceOptions& options) {
  const std::vector<DeviceInfo> gpus = describe_gpus(target);
  std::optional<int> current;
  for (int i = 0; i < std::ssize(gpus); ++i) {
    if (device_at(i) == current_device()) current = i;
  }
  const int chosen = gpu::choose("cuda", gpus, ordinal, current);
  return std::make_shared<CudaDevice>(device_at(chosen), gpus[chosen], options);
}

}  // namespace wavesmith::detail
