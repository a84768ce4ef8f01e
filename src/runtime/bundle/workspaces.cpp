#include "runtime/bundle/workspaces.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "runtime/backend.hpp"

namespace wavesmith::detail {

Workspaces::Lease Workspaces::take(const Buffer& callers, std::int64_t bytes, void* stream) {
  if (bytes == 0) return {};
  if (callers.is_null()) {
    const StreamIdentity identity = RuntimeAccess::backend(device_)->identify(stream);
    auto turn = identity.is_captured ? take_for_capture(identity) : of_streams_.take(identity);
    std::vector<Buffer>& buffers = turn.value->buffers;
    if (buffers.empty() || buffers.back().bytes() < bytes) grow(buffers, bytes);
    // A simulated device goes on after a replay that faulted or was interrupted, and we would not hear of it.
    const bool needs_zeroing = turn.value->is_dirty || (identity.is_captured && device_.is_simulated());
    return {buffers.back().slice(0, bytes), needs_zeroing, std::move(turn)};
  }
  if (callers.bytes() < bytes || callers.address() % 16 != 0) {
    throw Error(fmt::format(
        "this launch needs a workspace of {} bytes, aligned to 16; the one given has {}, at address {:#x}.",
        bytes, callers.bytes(), callers.address()));
  }
  return {callers.as(u8).slice(0, bytes), true};
}

void Workspaces::begin_run(const Lease& lease, const std::optional<Stream>& stream) const {
  if (lease.needs_zeroing && zeroed_bytes_ > 0)
    (stream ? *stream : device_.wrap_stream()).fill(lease.memory.slice(0, zeroed_bytes_), 0);
  if (lease.turn.value) lease.turn.value->is_dirty = true;
}

void Workspaces::end_run(const Lease& lease) {
  if (lease.turn.value) lease.turn.value->is_dirty = false;
}

PerStream<Workspaces::Kept>::Turn Workspaces::take_for_capture(const StreamIdentity& capture) {
  std::unique_lock lock(graphs_mutex_);
  auto found = std::ranges::find_if(
      of_graphs_, [&](const OfGraph& one) { return one.capture == capture && !one.graph.expired(); });
  if (found != of_graphs_.end()) return {found->kept, std::move(lock)};

  found = std::ranges::find_if(of_graphs_, [](const OfGraph& one) { return one.graph.expired(); });
  if (found == of_graphs_.end()) found = of_graphs_.emplace(of_graphs_.end());
  // The driver drops this on a thread that may not call it, so it owns no memory of the device.
  const auto token = std::make_shared<char>();
  RuntimeAccess::backend(device_)->keep_with_capture(capture.handle, token);
  found->capture = capture;
  found->graph = token;
  return {found->kept, std::move(lock)};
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
