#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "wavesmith/runtime/device.hpp"

namespace wavesmith::kernels {

// A plan's scratch memory. Its first `zeroed_bytes` are 0 before every launch, and the kernels leave them so.
class Workspaces {
 public:
  Workspaces(Device device, std::int64_t zeroed_bytes)
      : device_(std::move(device)), zeroed_bytes_(zeroed_bytes) {}

  // `bytes` of u8 for one launch on `stream`: the caller's if it is not null, else the stream's own.
  Buffer take(const Buffer& callers, std::int64_t bytes, const std::optional<Stream>& stream);

 private:
  Buffer own(std::int64_t bytes, void* stream);

  Device device_;
  std::int64_t zeroed_bytes_;
  std::mutex mutex_;
  // Those that were outgrown stay too, because a graph may still use them.
  std::map<std::pair<void*, std::thread::id>, std::vector<Buffer>> by_stream_;
};

}  // namespace wavesmith::kernels
