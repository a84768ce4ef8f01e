#include "runtime/bundle/workspaces.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace wavesmith::detail {

Workspaces::Lease Workspaces::take(const Buffer& callers, std::int64_t bytes,
                                   const std::optional<Stream>& stream) {
  if (callers.is_null()) {
    OfStream& own = of_stream(stream ? stream->native_handle() : nullptr);
    std::unique_lock turn(own.mutex);
    if (own.buffers.empty() || own.buffers.back().bytes() < bytes) grow(own.buffers, bytes);
    return {own.buffers.back().slice(0, bytes), std::move(turn)};
  }
  if (callers.bytes() < bytes || callers.address() % 16 != 0) {
    throw Error(fmt::format(
        "this launch needs a workspace of {} bytes, aligned to 16; the one given has {}, at address {:#x}.",
        bytes, callers.bytes(), callers.address()));
  }
  return {callers.as(u8).slice(0, bytes)};
}

void Workspaces::zero(const Lease& lease, const std::optional<Stream>& stream) const {
  if (zeroed_bytes_ > 0)
    (stream ? *stream : device_.wrap_stream()).fill(lease.memory.slice(0, zeroed_bytes_), 0);
}

// Launches on one stream never use it at once, so they can share one.
Workspaces::OfStream& Workspaces::of_stream(void* stream) {
  // The handle 2 means a different stream in each thread.
  const bool per_thread = reinterpret_cast<std::uintptr_t>(stream) == 2;
  const std::scoped_lock lock(mutex_);
  return by_stream_[{stream, per_thread ? std::this_thread::get_id() : std::thread::id()}];
}

void Workspaces::grow(std::vector<Buffer>& buffers, std::int64_t bytes) const {
  // Doubling keeps all that were outgrown together smaller than the last.
  const Buffer fresh =
      device_.allocate(u8, buffers.empty() ? bytes : std::max(bytes, 2 * buffers.back().bytes()));
  if (zeroed_bytes_ > 0) {
    // Not on the caller's stream, which may be recording a graph rather than running.
    const Stream aside = device_.create_stream();
    aside.fill(fresh.slice(0, zeroed_bytes_), 0);
    aside.synchronize();
  }
  buffers.push_back(fresh);
}

}  // namespace wavesmith::detail
