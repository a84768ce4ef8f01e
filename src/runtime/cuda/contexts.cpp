#include "runtime/cuda/contexts.hpp"

#include <mutex>
#include <optional>
#include <vector>

#include "runtime/stream_identity.hpp"
#include "support/fail.hpp"

namespace wavesmith::cuda {
namespace {

Handle current_context() {
  Handle context = nullptr;
  driver().current_context.unchecked(&context);
  return context;
}

std::optional<unsigned long long> id_of(Handle context) {
  unsigned long long id = 0;
  return driver().context_id.unchecked(context, &id) == 0 ? std::optional(id) : std::nullopt;
}

std::optional<unsigned long long> allocation_id_at(Address address) {
  unsigned long long id = 0;
  const Result result = driver().pointer_attribute.unchecked(&id, pointer_allocation_id, address);
  return result == 0 ? std::optional(id) : std::nullopt;
}

// A context that the caller created. Once it is destroyed, its handle may not even be asked about. Any
// address may, so a byte that is allocated in it, and freed with it, tells whether it is alive.
struct CallersContext {
  [[nodiscard]] bool is_alive() const { return allocation_id_at(marker) == marker_id; }

  int device;
  Handle handle;
  unsigned long long id;
  Address marker;
  unsigned long long marker_id;
};

// Those that have had work from any device of this process.
class CallersContexts {
 public:
  // It must be current. Gives false if there is no memory for its marker.
  bool add(int device, Handle context, unsigned long long id) {
    const ForkDelay delay;
    const std::scoped_lock lock(mutex_);
    if (std::ranges::count(all_, id, &CallersContext::id) > 0) return true;
    const gpu::RelaxedCapture<driver> relaxed;
    Address marker = 0;
    if (driver().allocate.unchecked(&marker, 1) != 0) return false;
    std::erase_if(all_, std::not_fn(&CallersContext::is_alive));
    all_.push_back({device, context, id, marker, allocation_id_at(marker).value_or(0)});
    return true;
  }

  std::vector<CallersContext> list() {
    const ForkDelay delay;
    const std::scoped_lock lock(mutex_);
    return all_;
  }

 private:
  std::mutex mutex_;
  std::vector<CallersContext> all_;
};

// The destructors of a program's statics may still use it.
CallersContexts& callers_contexts() {
  static auto& contexts = *new CallersContexts;
  return contexts;
}

bool is_current_context_green() {
  Handle green = nullptr;
  const GreenDriver* functions = green_driver();
  return functions != nullptr && functions->green_context_of_stream.unchecked(nullptr, &green) == 0 &&
         green != nullptr;
}

}  // namespace

Contexts::Contexts(int device) : device_(device) {
  driver().retain_primary_context(&primary_, device);
  primary_id_ = id_of(primary_).value_or(0);
}

Contexts::~Contexts() { driver().release_primary_context.unchecked(device_); }

bool Contexts::was_reset() const { return id_of(primary_) != primary_id_; }

void Contexts::require_no_reset() const {
  unsigned long long id = 0;
  const Result result = driver().context_id.unchecked(primary_, &id);
  if (result == 0 && id == primary_id_) return;
  if (result != error_context_is_destroyed) driver().context_id.check(result);
  fail(
      "the GPU has been reset, which freed this device's memory.\n  Open the device again, and make new "
      "plans.");
}

bool Contexts::admit_other(Handle context) const {
  // A context's id is never used again, and a thread seldom changes its context.
  thread_local std::optional<std::pair<unsigned long long, int>> last_admitted;
  const std::optional<unsigned long long> id = context != nullptr ? id_of(context) : std::nullopt;
  if (!id) return false;
  if (last_admitted == std::pair(*id, device_)) return true;
  const InContext scope(context);
  int device = 0;
  if (driver().current_device.unchecked(&device) != 0 || device != device_) return false;
  // Waiting for the primary context waits for its green contexts too.
  if (is_current_context_green() || callers_contexts().add(device, context, *id))
    last_admitted = {*id, device};
  return true;
}

void Contexts::wait_for_all() const {
  const auto wait_for = [](Handle context) {
    const InContext scope(context);
    driver().synchronize_context();
  };
  for (const CallersContext& context : callers_contexts().list()) {
    if (context.device == device_ && context.is_alive()) wait_for(context.handle);
  }
  wait_for(primary_);
}

void Contexts::wait_before_freeing() const {
  for (const CallersContext& context : callers_contexts().list()) {
    if (context.device != device_ || !context.is_alive()) continue;
    const InContext scope(context.handle);
    const gpu::RelaxedCapture<driver> relaxed;
    Address scrap = 0;
    if (driver().allocate.unchecked(&scrap, 1) != 0 || driver().free.unchecked(scrap) != 0)
      driver().synchronize_context.unchecked();
  }
}

std::function<bool()> Contexts::watch_current() const {
  const std::optional<unsigned long long> id = id_of(current_context());
  for (const CallersContext& context : callers_contexts().list()) {
    if (context.id == id) return [context] { return context.is_alive(); };
  }
  return [this] { return !was_reset(); };
}

InContext::InContext(Handle context) : context_(context) { enter(current_context()); }

InContext::InContext(const Contexts* contexts, Handle stream) {
  Handle current = current_context();
  if (detail::is_default_stream(stream) || driver().context_of_stream.unchecked(stream, &context_) != 0)
    context_ = contexts->admit(current) ? current : contexts->primary();
  enter(current);
}

void InContext::enter(Handle current) {
  pushed_ = current != context_ && driver().push_context.unchecked(context_) == 0;
}

InContext::~InContext() {
  Handle popped = nullptr;
  if (pushed_) driver().pop_context.unchecked(&popped);
}

}  // namespace wavesmith::cuda
