#pragma once

#include "runtime/backend.hpp"
#include "runtime/gpu/driver_function.hpp"
#include "support/fail.hpp"

namespace wavesmith::gpu {

// The GPU of that ordinal. With none: the `current` one if it is supported, else the first that is.
inline int choose(std::string_view family, const std::vector<DeviceInfo>& gpus, std::optional<int> ordinal,
                  std::optional<int> current) {
  const int count = static_cast<int>(gpus.size());
  int chosen = ordinal.value_or(0);
  for (int i = count; !ordinal && i-- > 0;) {
    if (gpus[i].target == nullptr) continue;
    chosen = i;
    if (i == current) break;
  }
  if (chosen < 0 || chosen >= count)
    fail("there is no {}:{}; the driver finds {} GPUs.", family, chosen, count);
  if (gpus[chosen].target == nullptr)
    fail("{} cannot be used: {}", gpus[chosen].name, gpus[chosen].description);
  return chosen;
}

// Memory, streams, graphs and events, which HIP has as CUDA does. While a `MakeCurrent` lives, the calling
// thread's calls of `driver()` go to the GPU of its `Context`, and suit the stream that it was given.
template <auto driver, typename MakeCurrent>
class GpuBackend : public detail::Backend {
 public:
  using Backend::Backend;

  std::uint64_t allocate(std::uint64_t bytes) override {
    const Scope scope(context_);
    Address address = 0;
    const Result result = bytes == 0 ? 0 : driver().allocate.unchecked(&address, bytes);
    if (result == error_out_of_memory) {
      std::size_t free = 0;
      std::size_t total = 0;
      driver().memory_info(&free, &total);
      fail("out of memory: {} cannot allocate {} bytes; {} of its {} are free.", info.name, bytes, free,
           total);
    }
    driver().allocate.check(result);
    return address;
  }

  std::uint64_t adopt(void* pointer, std::uint64_t /*bytes*/) override {
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  void release(std::uint64_t address, bool adopted) noexcept override {
    if (adopted || address == 0) return;
    const Scope scope(context_);
    driver().free.unchecked(address);
  }

  void write(std::uint64_t address, std::span<const std::byte> bytes) override {
    const Scope scope(context_);
    driver().copy_to_device(address, bytes.data(), bytes.size());
    // From pageable memory, the call returns once the bytes are staged, and other streams would not wait for
    // them.
    driver().synchronize_stream(nullptr);
  }

  void read(std::uint64_t address, std::span<std::byte> bytes) override {
    const Scope scope(context_);
    driver().copy_to_host(bytes.data(), address, bytes.size());
  }

  void fill(std::uint64_t address, std::uint64_t bytes, std::uint8_t value, void* stream) override {
    const Scope scope(context_, stream);
    driver().fill(address, value, bytes, stream);
  }

  std::shared_ptr<void> create_stream() override {
    const Scope scope(context_);
    Handle stream = nullptr;
    driver().create_stream(&stream, stream_non_blocking);
    return owned(stream, [](Handle handle) {
      // On HIP, scratch memory is kept by stream handle, so one must not be reused while its work still runs.
      driver().synchronize_stream.unchecked(handle);
      driver().destroy_stream.unchecked(handle);
    });
  }

  detail::StreamIdentity identify(void* stream) override {
    const MakeCurrent scope(context_);
    int status = capture_status_none;
    unsigned long long capture = 0;
    // Of the default streams, only a thread's own can be captured.
    if (!detail::is_default_stream(stream) || detail::is_per_thread_stream(stream))
      driver().capture_info(stream, &status, &capture, nullptr, nullptr, nullptr);
    if (status == capture_status_none) return {stream, id_of_stream(stream)};
    if (status != capture_status_active)
      fail(
          "the capture on this stream has been invalidated by an earlier call.\n  End it, and begin "
          "another.");
    return {stream, capture, true};
  }

  void keep_with_capture(void* stream, std::shared_ptr<void> token) override {
    const Scope scope(context_, stream);
    int status = 0;
    Handle graph = nullptr;
    driver().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
    using Token = std::shared_ptr<void>;
    auto held = std::make_unique<Token>(std::move(token));
    Handle object = nullptr;
    driver().create_user_object(
        &object, held.get(), [](void* dropped) { delete static_cast<Token*>(dropped); }, 1,
        user_object_no_destructor_sync);
    std::ignore = held.release();
    const Result result = driver().retain_user_object.unchecked(graph, object, 1, graph_takes_user_object);
    if (result != 0) driver().release_user_object.unchecked(object, 1);
    driver().retain_user_object.check(result);
  }

  void wait_for_stream(void* stream) override {
    const Scope scope(context_, stream);
    driver().synchronize_stream(stream);
  }

  void wait_for_all() override {
    const Scope scope(context_);
    driver().synchronize_context();
  }

  std::function<void(void*)> capture(void* stream, const std::function<void()>& enqueue) override {
    const Scope scope(context_, stream);
    Handle graph = nullptr;
    driver().begin_capture(stream, capture_mode_relaxed);
    try {
      enqueue();
    } catch (...) {
      if (driver().end_capture.unchecked(stream, &graph) == 0) driver().destroy_graph.unchecked(graph);
      throw;
    }
    driver().end_capture(stream, &graph);
    const auto recorded = owned(graph, [](Handle handle) { driver().destroy_graph.unchecked(handle); });
    return [context = context_, kept = instantiate(graph)](void* on) {
      const Scope replay_scope(context, on);
      driver().launch_graph(kept.get(), on);
    };
  }

  double time(void* stream, const std::function<void()>& enqueue) override {
    const Scope scope(context_, stream);
    std::array<std::shared_ptr<void>, 2> events;
    for (std::shared_ptr<void>& event : events) {
      Handle created = nullptr;
      driver().create_event(&created, 0);
      event = owned(created, [](Handle handle) { driver().destroy_event.unchecked(handle); });
    }
    driver().record_event(events[0].get(), stream);
    enqueue();
    driver().record_event(events[1].get(), stream);
    driver().synchronize_event(events[1].get());
    float milliseconds = 0;
    driver().elapsed_milliseconds(&milliseconds, events[0].get(), events[1].get());
    return milliseconds * 1e-3;
  }

  // For one call.
  struct Scope {
    explicit Scope(typename MakeCurrent::Context context, Handle stream = nullptr)
        : current(context, stream) {}

    MakeCurrent current;
    RelaxedCapture<driver> relaxed;
  };

  // For a handle that was made in the current context. It keeps the device alive.
  std::shared_ptr<void> owned(Handle handle, void (*destroy)(Handle)) {
    return {handle, [destroy, context = context_, exists = watch_context(),
                     device = shared_from_this()](Handle held) {
              if (!exists()) return;
              const Scope scope(context);
              destroy(held);
            }};
  }

  std::shared_ptr<void> instantiate(Handle graph) {
    Handle instance = nullptr;
    driver().instantiate_graph(&instance, graph, 0);
    return owned(instance, [](Handle handle) { driver().destroy_graph_instance.unchecked(handle); });
  }

  [[nodiscard]] typename MakeCurrent::Context driver_context() const { return context_; }

 protected:
  // Of a stream that is not being captured.
  virtual std::uint64_t id_of_stream(Handle stream) = 0;
  // Gives a test of whether the current context still exists. One that is destroyed takes its handles along.
  virtual std::function<bool()> watch_context() = 0;

  typename MakeCurrent::Context context_{};
};

}  // namespace wavesmith::gpu
