#include "wavesmith/runtime/device.hpp"

#include <algorithm>
#include <charconv>

#include "runtime/backend.hpp"
#include "support/fail.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith {
namespace {

using detail::RuntimeAccess;

struct GpuFamily {
  std::string_view name;
  decltype(&detail::list_cuda) list;
  decltype(&detail::open_cuda) open;
};
constexpr std::array<GpuFamily, 2> gpu_families = {
    {{"cuda", detail::list_cuda, detail::open_cuda}, {"hip", detail::list_hip, detail::open_hip}}};

std::vector<DeviceInfo> gpus_of(const GpuFamily& family) {
  try {
    return family.list();
  } catch (const Error& error) {
    return {{std::string(family.name), error.what(), nullptr}};
  }
}

std::string automatic_choice(const DeviceOptions& options) {
  for (const GpuFamily& family : gpu_families) {
    for (const DeviceInfo& gpu : gpus_of(family)) {
      if (gpu.target == nullptr) continue;
      return options.sim.check ? fmt::format("sim:{}", gpu.target->name) : std::string(family.name);
    }
  }
  if (!detail::list_simulated().empty()) return "sim:gfx950";
  const auto reason = [](const DeviceInfo& gpu) {
    return fmt::format("\n  {}: {}", gpu.name, gpu.description);
  };
  fail("there is no supported GPU, and this library has no simulator.{}", joined(Device::list(), reason, ""));
}

std::shared_ptr<detail::Backend> open_backend(std::string_view name, const DeviceOptions& options) {
  if (name == "auto") return open_backend(automatic_choice(options), options);
  for (const auto& [family, list, open] : gpu_families) {
    if (!name.starts_with(family)) continue;
    std::string_view rest = name.substr(family.size());
    std::string_view target;
    for (const Target& known : Target::all()) {
      if (target.empty() && rest.ends_with(fmt::format(":{}", known.name))) {
        target = known.name;
        rest.remove_suffix(target.size() + 1);
      }
    }
    int ordinal = 0;
    if (!rest.empty()) {
      const auto [end, error] = std::from_chars(rest.begin() + 1, rest.end(), ordinal);
      if (rest[0] != ':' || error != std::errc() || end != rest.end()) break;
    }
    if (options.sim.check) {
      const auto entry = [](const DeviceInfo& device) { return "\n    " + device.name; };
      fail("the checker runs on a simulated device, not on {}.\n  Use the one for its target.{}", name,
           joined(detail::list_simulated(), entry, ""));
    }
    return open(rest.empty() ? std::nullopt : std::optional(ordinal), target, options);
  }
  if (auto simulated = detail::open_simulated(name, options)) return simulated;
  fail("\"{}\" is not a device.\n  The devices are auto, cuda, cuda:N, hip, hip:N{}.", name,
       joined(detail::list_simulated(), [](const DeviceInfo& device) { return ", " + device.name; }, ""));
}

std::uint64_t size_in_bytes(Scalar element, std::int64_t count) {
  if (element == i1) fail("i1 has no form in memory.\n  Use u8.");
  if (count < 0) fail("a buffer cannot have {} elements.", count);
  if (count > 1LL << 56) fail("out of memory: no device holds {} elements of {}.", count, name_of(element));
  return count * byte_size(element);
}

}  // namespace

Device Device::open(std::string_view name, DeviceOptions options) {
  Device device;
  device.backend_ = open_backend(name, options);
  return device;
}

std::vector<DeviceInfo> Device::list() {
  std::vector<DeviceInfo> devices;
  for (const GpuFamily& family : gpu_families)
    std::ranges::move(gpus_of(family), std::back_inserter(devices));
  std::ranges::copy(detail::list_simulated(), std::back_inserter(devices));
  return devices;
}

const DeviceInfo& Device::info() const { return backend_->info; }
int Device::compute_units() const { return backend_->compute_units; }
int Device::chiplets() const { return backend_->chiplets; }
double Device::memory_bandwidth() const { return backend_->memory_bandwidth; }

Buffer Device::allocate(Scalar element, std::int64_t count) const {
  const std::uint64_t address = backend_->allocate(size_in_bytes(element, count));
  return RuntimeAccess::make_buffer(std::make_shared<detail::Allocation>(backend_, address, false), element,
                                    count);
}

Buffer Device::wrap(void* pointer, Scalar element, std::int64_t count) const {
  const std::uint64_t bytes = size_in_bytes(element, count);
  if ((pointer == nullptr && count > 0) ||
      reinterpret_cast<std::uintptr_t>(pointer) % byte_size(element) != 0) {
    fail("{} cannot be the address of {} elements of {}.", pointer, count, name_of(element));
  }
  const std::uint64_t address = backend_->adopt(pointer, bytes);
  auto allocation = std::make_shared<detail::Allocation>(backend_, address, true);
  if (const auto host_address = reinterpret_cast<std::uintptr_t>(pointer); host_address != address) {
    constexpr std::uint64_t above_simulated_memory = 1ULL << 60;
    allocation->alias_shift = above_simulated_memory + host_address - address;
  }
  return RuntimeAccess::make_buffer(std::move(allocation), element, count);
}

Buffer Device::upload(Scalar element, const std::vector<double>& values) const {
  Buffer buffer = allocate(element, std::ssize(values));
  buffer.write(convert_elements(f64, std::as_bytes(std::span(values)), element, "the upload"));
  return buffer;
}

Stream Device::create_stream() const {
  return RuntimeAccess::make_stream(backend_, backend_->create_stream());
}

Stream Device::wrap_stream(void* native_handle) const {
  backend_->adopt_stream(native_handle);
  return RuntimeAccess::make_stream(backend_, std::shared_ptr<void>(std::shared_ptr<void>(), native_handle));
}

void Device::synchronize() const { backend_->synchronize(); }

std::unique_ptr<detail::Module> detail::Backend::simulate(const Kernel& /*kernel*/,
                                                          const CompileOptions& /*options*/) {
  fail("{} is no simulator.", info.name);
}

std::unique_ptr<detail::Module> detail::Backend::load_executable(const Executable& /*executable*/) {
  const std::string emulator = fmt::format("emu:{}", info.target->name);
  const std::vector<DeviceInfo> simulated = list_simulated();
  fail("{} runs kernels' IR, not machine code.\n  Use a GPU{}.", info.name,
       std::ranges::count(simulated, emulator, &DeviceInfo::name) > 0 ? ", or " + emulator : "");
}

std::unique_ptr<detail::Module> detail::Backend::load_ptx(const Executable& /*executable*/,
                                                          const std::string& /*ptx*/, std::string& /*log*/) {
  fail("{} cannot compile PTX.", info.name);
}

std::unique_ptr<detail::BinaryModule> detail::Backend::load_binary(
    std::shared_ptr<const codegen::amdgpu::CodeObject> object) {
  fail("{} cannot run machine code for {}.\n  Use emu:{}.", info.name, object->target->name,
       object->target->name);
}

}  // namespace wavesmith
