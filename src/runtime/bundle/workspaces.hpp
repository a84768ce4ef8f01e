#pragma once

#include "runtime/per_stream.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::detail {

// A variant's scratch memory. Its first `zeroed_bytes` are 0 before every launch, and the kernels leave them
// so.
class Workspaces {
 public:
  Workspaces(Device device, std::int64_t zeroed_bytes)
      : device_(std::move(device)), zeroed_bytes_(zeroed_bytes) {}

  struct Kept {
    std::vector<Buffer> buffers;  // Those that were outgrown stay too: queued or captured work may use them.
    bool is_dirty = false;        // A run stopped half way.
  };

  // Keep it until the last kernel of the run is queued, or another thread's could come between them.
  struct Lease {
    Buffer memory;
    bool needs_zeroing = false;
    PerStream<Kept>::Turn turn = {};
  };

  // `bytes` of u8 for one run on `stream`: the caller's if it is not null, else that of the graph which the
  // stream is capturing, else the stream's own.
  [[nodiscard]] Lease take(const Buffer& callers, std::int64_t bytes, void* stream);
  // The run's kernels are queued between these two. If that throws, the next run starts from zeros all the
  // same.
  void begin_run(const Lease& lease, const std::optional<Stream>& stream) const;
  static void end_run(const Lease& lease);

 private:
  // A graph may run beside any other work, and so may each of the streams that were captured into it.
  struct OfGraph {
    StreamIdentity capture;
    std::weak_ptr<void> graph;  // Once it has expired, a later capture takes the memory over.
    std::shared_ptr<Kept> kept = std::make_shared<Kept>();
  };

  PerStream<Kept>::Turn take_for_capture(const StreamIdentity& capture);
  void grow(std::vector<Buffer>& buffers, std::int64_t bytes) const;

  Device device_;
  std::int64_t zeroed_bytes_;
  PerStream<Kept> of_streams_;
  ForkSafeMutex graphs_mutex_;
  std::vector<OfGraph> of_graphs_;
};

}  // namespace wavesmith::detail
