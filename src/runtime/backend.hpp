#pragma once

#include <memory>

#include "codegen/amdgpu/code_object.hpp"
#include "runtime/argument_view.hpp"
#include "runtime/print_log.hpp"
#include "runtime/stream_identity.hpp"
#include "sim/tensor_map.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::detail {

using GridSize = std::array<int, 3>;

// A kernel's machine code, with all that a launch needs to know beside it.
struct Executable {
  static Executable of(const CompiledKernel& compiled);

  Kernel kernel;  // One from a bundle has no body.
  std::vector<std::byte> binary;
  int blocks_per_unit = 0;
  bool starts_early = false;  // It waits for the previous kernel itself.
  std::string ptx = {};       // From a bundle, for the GPUs that cannot load `binary`.
};

class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  // `arguments` holds each slot of the kernel at its offset.
  virtual void launch(GridSize grid, std::span<std::byte> arguments, void* stream) const = 0;

  int resident_blocks = 0;
};

inline constexpr int argument_alignment = 64;  // Of a launch's block of arguments, for its tensor maps.

// A launch whose grid and arguments have been checked.
struct KernelLaunch {
  [[nodiscard]] bool is_empty() const { return std::ranges::count(grid, 0) > 0; }
  void queue(void* stream) const {
    if (!is_empty()) module->launch(grid, arguments, stream);
  }

  const Module* module;
  GridSize grid;
  std::span<std::byte> arguments;
};

// Queues launches in order. One chain gets the same modules at every call, so a device may keep what makes
// that faster.
class LaunchChain {
 public:
  LaunchChain() = default;
  LaunchChain(const LaunchChain&) = delete;
  LaunchChain& operator=(const LaunchChain&) = delete;
  virtual ~LaunchChain() = default;

  virtual void queue(std::span<const KernelLaunch> launches, void* stream) {
    for (const KernelLaunch& launch : launches) launch.queue(stream);
  }
};

struct BinaryShape {
  GridSize blocks{};
  GridSize threads{};
  int shared_bytes = 0;  // Beyond those that the kernel declares.
};

// A kernel of anybody's code object.
class BinaryModule {
 public:
  BinaryModule() = default;
  BinaryModule(const BinaryModule&) = delete;
  BinaryModule& operator=(const BinaryModule&) = delete;
  virtual ~BinaryModule() = default;

  // `arguments` holds those that are not hidden, each at its offset.
  virtual void launch(const BinaryShape& shape, std::span<std::byte> arguments, void* stream) const = 0;
};

// What a kind of device must provide. Every argument has been checked by the time that it gets here.
class Backend : public std::enable_shared_from_this<Backend> {
 public:
  explicit Backend(const DeviceOptions& options) : print_logs(options.print) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Two backends with the same one can use each other's memory and streams.
  [[nodiscard]] virtual const void* context() const = 0;

  virtual std::uint64_t allocate(std::uint64_t bytes) = 0;
  virtual std::uint64_t adopt(void* pointer, std::uint64_t bytes) = 0;
  virtual void release(std::uint64_t address, bool adopted) noexcept = 0;
  virtual void write(std::uint64_t address, std::span<const std::byte> bytes) = 0;
  virtual void read(std::uint64_t address, std::span<std::byte> bytes) = 0;
  virtual void fill(std::uint64_t address, std::uint64_t bytes, std::uint8_t value, void* stream) = 0;

  virtual std::shared_ptr<void> create_stream() = 0;
  // For a stream of the caller's own. Throws if this device cannot use it.
  virtual void adopt_stream(void* /*stream*/) {}
  virtual StreamIdentity identify(void* stream) = 0;
  // Holds `token` until the graph that the stream is capturing, and every copy of it, is gone and has
  // finished.
  virtual void keep_with_capture(void* stream, std::shared_ptr<void> token) = 0;
  virtual void wait_for_stream(void* stream) = 0;
  virtual void wait_for_all() = 0;
  virtual std::function<void(void*)> capture(void* stream, const std::function<void()>& enqueue) = 0;
  virtual double time(void* stream, const std::function<void()>& enqueue) = 0;

  // A simulated device has the first, a GPU or an emulator the second. By default each is refused.
  virtual std::unique_ptr<Module> simulate(const Kernel& kernel, const CompileOptions& options);
  virtual std::unique_ptr<Module> load_executable(const Executable& executable);
  // For an executable without a binary. Null, if the driver cannot compile it.
  virtual std::unique_ptr<Module> load_ptx(const Executable& executable, const std::string& ptx,
                                           std::string& log);
  // The object is for this device's chip.
  virtual std::unique_ptr<BinaryModule> load_binary(
      std::shared_ptr<const codegen::amdgpu::CodeObject> object);
  virtual std::unique_ptr<LaunchChain> create_chain() { return std::make_unique<LaunchChain>(); }
  // The simulator's form of a tensor map serves as the description of one.
  virtual void encode_tensor_map(const sim::TensorMap& map, std::byte* to) = 0;
  // A quicker way to a map that differs from `map` only in its base. Gives whether there was one.
  virtual bool rebase_tensor_map(std::byte* /*map*/, std::uint64_t /*from*/, std::uint64_t /*to*/) {
    return false;
  }

  // Whether a launch's arguments end with a `sim::BufferRange` for each parameter.
  [[nodiscard]] virtual bool checks_bounds() const { return false; }
  virtual CheckReport report() { return {}; }

  void synchronize() {
    wait_for_all();
    print_logs.deliver(*this);
  }

  DeviceInfo info;
  int compute_units = 0;
  int chiplets = 1;
  double memory_bandwidth = 0;
  PrintLogs print_logs;
};

// Nothing, for a name that starts with neither "sim:" nor "emu:". The run-time library has its own of these
// two.
std::shared_ptr<Backend> open_simulated(std::string_view name, const DeviceOptions& options);
std::vector<DeviceInfo> list_simulated();
// With no ordinal: the GPU of the current context, else the first that is supported. With no target: the
// nearest.
std::shared_ptr<Backend> open_cuda(std::optional<int> ordinal, std::string_view target,
                                   const DeviceOptions& options);
std::vector<DeviceInfo> list_cuda();  // Both lists throw if there is no GPU.
// With no ordinal: the calling thread's current GPU, else the first that is supported.
std::shared_ptr<Backend> open_hip(std::optional<int> ordinal, std::string_view target,
                                  const DeviceOptions& options);
std::vector<DeviceInfo> list_hip();

struct Allocation {
  Allocation(std::shared_ptr<Backend> device, std::uint64_t start, bool is_adopted)
      : backend(std::move(device)), address(start), adopted(is_adopted) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { backend->release(address, adopted); }

  std::shared_ptr<Backend> backend;
  std::uint64_t address;
  bool adopted;
  // A simulator gives host memory a new address each time that it is wrapped. With this added, equal
  // addresses mean the same byte on every device.
  std::uint64_t alias_shift = 0;
};

// A launch is `begin`, then `pack` for each parameter, then its own `queue`.
struct LoadedProgram {
  LoadedProgram(std::shared_ptr<Backend> device, Kernel loaded, std::unique_ptr<Module> code);

  [[nodiscard]] KernelLaunch begin(const Grid& grid, std::byte* block) const;
  void pack(int parameter, const ArgumentView& argument, std::byte* block) const;
  // `block` has a buffer or tensor at the address `from`, which differs from this one only in where it lies.
  void move(int parameter, const ArgumentView& argument, std::uint64_t from, std::byte* block) const;

  std::shared_ptr<Backend> backend;
  Kernel kernel;
  std::unique_ptr<Module> module;
  std::shared_ptr<const PrintLog> print_log;
  std::vector<std::vector<ir::ArgumentSlot>> slots_by_parameter;  // Those that hold addresses come first.
  int argument_bytes;
  int print_log_offset = 0;
  std::optional<int> ranges_offset;  // Of the buffers' ranges, if the device checks bounds.
};

// The runtime's own way into its public classes.
struct RuntimeAccess {
  static Buffer make_buffer(std::shared_ptr<Allocation> allocation, Scalar element, std::int64_t count);
  static Stream make_stream(std::shared_ptr<Backend> backend, std::shared_ptr<void> handle);
  static const std::shared_ptr<Backend>& backend(const Device& device) { return device.backend_; }
  static std::shared_ptr<const LoadedProgram> loaded(const Program& program) { return program.loaded_; }
  // Null for a null buffer.
  static const void* context_of(const Buffer& buffer);
  static std::uint64_t alias_shift(const Buffer& buffer);
  static bool is_on(const Backend& backend, const Buffer& buffer);
  // Throws if the stream is another device's.
  static void* handle_on(const Backend& backend, const Stream& stream);
};

}  // namespace wavesmith::detail
