#include "kernels/workspaces.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace wavesmith::kernels {

Buffer Workspaces::take(const Buffer& callers, std::int64_t bytes, const std::optional<Stream>& stream) {
  if (callers.is_null()) return own(bytes, stream ? stream->native_handle() : nullptr).slice(0, bytes);
  if (callers.bytes() < bytes || callers.address() % 16 != 0) {
    throw Error(fmt::format(
        "this launch needs a workspace of {} bytes, aligned to 16; the one given has {}, at address {:#x}.",
        bytes, callers.bytes(), callers.address()));
  }
  Buffer workspace = callers.as(u8).slice(0, bytes);
  if (zeroed_bytes_ > 0)
    (stream ? *stream : device_.wrap_stream()).fill(workspace.slice(0, zeroed_bytes_), 0);
  return workspace;
}

// Launches on one stream never use it at once, so they can share one.
Buffer Workspaces::own(std::int64_t bytes, void* stream) {
  // The handle 2 means a different stream in each thread.
  const bool per_thread = reinterpret_cast<std::uintptr_t>(stream) == 2;
  const std::scoped_lock lock(mutex_);
  std::vector<Buffer>& buffers =
      by_stream_[{stream, per_thread ? std::this_thread::get_id() : std::thread::id()}];
  if (!buffers.empty() && buffers.back().bytes() >= bytes) return buffers.back();
  // Doubling keeps all that were outgrown together smaller than the last.
  const Buffer fresh =
      device_.allocate(u8, buffers.empty() ? bytes : std::max(bytes, 2 * buffers.back().bytes()));
  if (zeroed_bytes_ > 0) {
    // Not on the caller's stream, which may be recording a graph rather than running.
    const Stream aside = device_.create_stream();
    aside.fill(fresh.slice(0, zeroed_bytes_), 0);
    aside.synchronize();
  }
  return buffers.emplace_back(fresh);
}

}  // namespace wavesmith::kernels
