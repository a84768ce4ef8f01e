// The simulator and the emulator as devices. Work runs as it is queued, on the calling thread, one launch at
// a time.
#include <chrono>
#include <cstring>
#include <mutex>

#include "runtime/backend.hpp"
#include "runtime/running_kernels.hpp"
#include "sim/emulator/emulator.hpp"
#include "sim/interpreter/interpreter.hpp"
#include "sim/timing/estimator.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"
#include "wavesmith/runtime/compile_cache.hpp"

namespace wavesmith::detail {
namespace {

using codegen::amdgpu::CodeObject;

DeviceInfo describe_simulator(const Target& target) {
  return {fmt::format("sim:{}", target.name), fmt::format("{}, simulated on the CPU", target.name), &target};
}

DeviceInfo describe_emulator(const Target& target) {
  return {fmt::format("emu:{}", target.name),
          fmt::format("{}'s machine code, emulated on the CPU", target.name), &target};
}

class Simulator : public Backend {
 public:
  Simulator(const Target& target, const DeviceOptions& options) : Backend(options), options_(options.sim) {
    if (options_.resident < 0) fail("`resident` counts blocks, so it cannot be {}.", options_.resident);
    info = describe_simulator(target);
    compute_units = target.compute_units;
    chiplets = target.chiplets;
  }
  ~Simulator() override { print_logs.release_all(*this); }

  [[nodiscard]] const void* context() const override { return this; }

  std::uint64_t allocate(std::uint64_t bytes) override {
    const Turn turn(*this);
    return memory_.allocate(bytes, sim::timing::Estimator::on(context()) != nullptr);
  }

  std::uint64_t adopt(void* pointer, std::uint64_t bytes) override {
    const Turn turn(*this);
    return memory_.adopt(static_cast<std::byte*>(pointer), bytes);
  }

  // It does not wait for another thread's launch, which then frees the memory when it ends.
  void release(std::uint64_t address, bool /*adopted*/) noexcept override {
    {
      const ForkDelay delay;
      const std::scoped_lock listing(released_mutex_);
      released_.push_back(address);
    }
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) free_released();
  }

  void write(std::uint64_t address, std::span<const std::byte> bytes) override {
    const Turn turn(*this);
    std::memcpy(written(address, bytes.size()), bytes.data(), bytes.size());
  }

  void read(std::uint64_t address, std::span<std::byte> bytes) override {
    const Turn turn(*this);
    running_.clear();
    std::memcpy(bytes.data(), memory_.access(address, bytes.size()), bytes.size());
  }

  void fill(std::uint64_t address, std::uint64_t bytes, std::uint8_t value, void* stream) override {
    submit(stream, [=, this] { std::memset(written(address, bytes), value, bytes); });
  }

  // A stream is only a name under which work can be captured.
  std::shared_ptr<void> create_stream() override { return std::make_shared<char>(); }
  void wait_for_stream(void* /*stream*/) override { wait_for_all(); }
  void wait_for_all() override { running_.clear(); }

  StreamIdentity identify(void* stream) override {
    const Turn turn(*this);
    return captures_.contains(stream) ? StreamIdentity{stream, captures_begun_, true}
                                      : StreamIdentity{stream};
  }

  void keep_with_capture(void* stream, std::shared_ptr<void> token) override {
    submit(stream, [token] {});
  }

  std::function<void(void*)> capture(void* stream, const std::function<void()>& enqueue) override {
    ++captures_begun_;
    const auto end_capture = [&] {
      const Turn turn(*this);
      return std::move(captures_.extract(stream).mapped());
    };
    if (const Turn turn(*this); !captures_.try_emplace(stream).second)
      fail("this stream is being captured already.");
    try {
      enqueue();
    } catch (...) {
      end_capture();
      throw;
    }
    return [this, recorded = end_capture()](void* replay_stream) {
      for (const Work& work : recorded) submit(replay_stream, work);
    };
  }

  double time(void* /*stream*/, const std::function<void()>& enqueue) override {
    const auto start = std::chrono::steady_clock::now();
    enqueue();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  std::unique_ptr<Module> simulate(const Kernel& kernel, const CompileOptions& /*options*/) override {
    return std::make_unique<InterpretedModule>(*this, kernel);
  }

  void encode_tensor_map(const sim::TensorMap& map, std::byte* to) override {
    std::memcpy(to, &map, sizeof(map));
  }

  [[nodiscard]] bool checks_bounds() const override { return true; }

  CheckReport report() override {
    const Turn turn(*this);
    return report_;
  }

 protected:
  using Work = std::function<void()>;

  // One thread at a time has the device.
  class Turn {
   public:
    explicit Turn(Simulator& device) : device_(device) {
      while (!device.mutex_.try_lock_for(sim::interrupt_interval)) {
        if (device.options_.check_interrupt) device.options_.check_interrupt();
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      device_.free_released();
      device_.mutex_.unlock();
    }

   private:
    Simulator& device_;
  };

  void free_released() noexcept {
    const ForkDelay delay;
    const std::scoped_lock listing(released_mutex_);
    for (const std::uint64_t address : released_) memory_.release(address);
    released_.clear();
  }

  class InterpretedModule : public Module {
   public:
    InterpretedModule(Simulator& device, const Kernel& kernel)
        : device_(device), interpreter_(std::make_shared<const sim::Interpreter>(kernel)) {
      resident_blocks = sim::chip_capacity(kernel.target(), kernel.options(), kernel.shared_bytes());
    }

    void launch(GridSize grid, std::span<std::byte> arguments, void* stream) const override {
      device_.submit(stream, [&device = device_, interpreter = interpreter_, grid,
                              kept = std::vector(arguments.begin(), arguments.end())] {
        if (device.options_.check) device.running_.add(*interpreter, kept);
        interpreter->launch(device.memory_, device.options_, grid, kept, device.report_);
      });
    }

   private:
    Simulator& device_;
    std::shared_ptr<const sim::Interpreter> interpreter_;
  };

  std::byte* written(std::uint64_t address, std::uint64_t bytes) {
    running_.clear();
    memory_.written.add(address, address + bytes);
    return memory_.access(address, bytes);
  }

  void submit(void* stream, const Work& work) {
    try {
      const Turn turn(*this);
      if (const auto capture = captures_.find(stream); capture != captures_.end())
        return capture->second.push_back(work);
      work();
    } catch (const Error&) {
      print_logs.deliver(*this);  // What a kernel printed before its fault is what its author wants to see.
      throw;
    }
  }

  SimOptions options_;
  ForkSafeMutex mutex_;
  std::mutex released_mutex_;
  std::vector<std::uint64_t> released_;
  sim::GlobalMemory memory_;
  CheckReport report_;
  RunningKernels running_;  // While the checker is on.
  std::map<void*, std::vector<Work>> captures_;
  std::atomic<std::uint64_t> captures_begun_ = 0;  // It tells one capture of a stream from the next.
};

// The same machine, which runs code objects instead of the IR.
class EmulatedDevice : public Simulator {
 public:
  EmulatedDevice(const Target& target, const DeviceOptions& options) : Simulator(target, options) {
    info = describe_emulator(target);
  }

  std::unique_ptr<Module> simulate(const Kernel& kernel, const CompileOptions& options) override {
    const auto object = std::make_shared<const CodeObject>(codegen::amdgpu::read_code_object(
        CompileCache::shared().compile(kernel, options).binary, kernel.name()));
    return std::make_unique<CompiledModule>(*this, object, kernel, kernel);
  }

  std::unique_ptr<Module> load_executable(const Executable& executable) override {
    const Kernel& kernel = executable.kernel;
    const auto object = std::make_shared<const CodeObject>(
        codegen::amdgpu::read_code_object(executable.binary, kernel.name()));
    return std::make_unique<CompiledModule>(*this, object, kernel, std::nullopt);
  }

  std::unique_ptr<BinaryModule> load_binary(std::shared_ptr<const CodeObject> object) override {
    return std::make_unique<EmulatedModule>(*this, std::move(object), std::nullopt);
  }

 private:
  class EmulatedModule : public BinaryModule {
   public:
    EmulatedModule(EmulatedDevice& device, std::shared_ptr<const CodeObject> object,
                   std::optional<Kernel> source, std::optional<Kernel> signature = {})
        : device_(device),
          emulator_(std::make_shared<sim::emu::Emulator>(object, std::move(source), std::move(signature))),
          image_(std::make_shared<Allocation>(device.shared_from_this(),
                                              device.allocate(object->image.size()), false)) {
      device.write(image_->address, emulator_->place_at(image_->address));
    }

    void launch(const BinaryShape& shape, std::span<std::byte> arguments, void* stream) const override {
      device_.submit(stream, [&device = device_, emulator = emulator_, image = image_, shape,
                              kept = std::vector(arguments.begin(), arguments.end())] {
        const sim::emu::LaunchShape sizes{shape.blocks, shape.threads, shape.shared_bytes};
        sim::timing::Estimator* estimator = sim::timing::Estimator::on(device.context());
        if (estimator == nullptr)
          return emulator->launch(device.memory_, device.options_, sizes, kept, device.report_);
        const auto trace = [&] {
          emulator->launch(device.memory_, {.check_interrupt = device.options_.check_interrupt}, sizes, kept,
                           device.report_, [&](sim::emu::Dispatch& dispatch) { estimator->add(dispatch); });
        };
        estimator->take(trace, [&device, emulator, image, sizes, kept] {
          emulator->launch(device.memory_, device.options_, sizes, kept, device.report_);
        });
      });
    }

   private:
    EmulatedDevice& device_;
    std::shared_ptr<sim::emu::Emulator> emulator_;
    std::shared_ptr<Allocation> image_;  // A captured launch keeps it alive.
  };

  class CompiledModule : public Module {
   public:
    CompiledModule(EmulatedDevice& device, std::shared_ptr<const CodeObject> object, const Kernel& kernel,
                   const std::optional<Kernel>& source)
        : binary_(device, std::move(object), source, source ? std::nullopt : std::optional(kernel)),
          threads_(kernel.options().threads) {
      resident_blocks = sim::chip_capacity(kernel.target(), kernel.options(), kernel.shared_bytes());
    }

    void launch(GridSize grid, std::span<std::byte> arguments, void* stream) const override {
      binary_.launch({grid, {threads_, 1, 1}}, arguments, stream);
    }

   private:
    EmulatedModule binary_;
    int threads_;
  };
};

bool can_emulate(const Target& target) { return target.is_amd(); }

}  // namespace

std::shared_ptr<Backend> open_simulated(std::string_view name, const DeviceOptions& options) {
  if (!name.starts_with("sim:") && !name.starts_with("emu:")) return nullptr;
  const Target& target = Target::named(name.substr(4));
  if (name.starts_with("sim:")) return std::make_shared<Simulator>(target, options);
  if (!can_emulate(target)) fail("the emulator runs only AMD's machine code.\n  Use sim:{}.", target.name);
  return std::make_shared<EmulatedDevice>(target, options);
}

std::vector<DeviceInfo> list_simulated() {
  std::vector<DeviceInfo> devices;
  for (const Target& target : Target::all()) devices.push_back(describe_simulator(target));
  for (const Target& target : Target::all()) {
    if (can_emulate(target)) devices.push_back(describe_emulator(target));
  }
  return devices;
}

}  // namespace wavesmith::detail
