#pragma once

#include <functional>
#include <memory>

#include "wavesmith/runtime/buffer.hpp"

namespace wavesmith::detail {
class Backend;
}

namespace WAVESMITH_API wavesmith {

/// A CUDA or HIP graph, recorded by `Stream::capture`. The programs and buffers that it uses must outlive it.
/// It has its own workspaces, so different graphs may run concurrently.
class Graph {
 private:
  friend class Stream;
  Graph() = default;

  std::shared_ptr<detail::Backend> backend_;
  std::function<void(void* stream)> launch_;
};

/// A queue of work on a device. Copies share it. The simulator runs work as it is queued.
class Stream {
 public:
  /// The `CUstream` or `hipStream_t`; null for the default stream.
  [[nodiscard]] void* native_handle() const { return handle_.get(); }

  void synchronize() const;
  /// Sets every byte of a buffer.
  void fill(const Buffer& buffer, std::uint8_t byte) const;

  /// Records what `enqueue` puts on this stream, without running it. The default stream cannot be captured.
  [[nodiscard]] Graph capture(const std::function<void()>& enqueue) const;
  void launch(const Graph& graph) const;

  /// Waits for what `enqueue` puts on this stream, and gives the seconds that the device took.
  double time(const std::function<void()>& enqueue) const;

 private:
  friend struct detail::RuntimeAccess;
  Stream() = default;

  std::shared_ptr<detail::Backend> backend_;
  std::shared_ptr<void> handle_;
};

}  // namespace wavesmith
