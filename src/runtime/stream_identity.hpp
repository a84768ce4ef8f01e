#pragma once

#include <compare>
#include <cstdint>

namespace wavesmith::detail {

// CUDA and HIP agree on these handles, which stand for a different stream in each context or thread.
inline bool is_per_thread_stream(void* handle) { return reinterpret_cast<std::uintptr_t>(handle) == 2; }
inline bool is_default_stream(void* handle) { return reinterpret_cast<std::uintptr_t>(handle) <= 2; }

// Where work goes just now. Work with one identity runs in order.
struct StreamIdentity {
  void* handle = nullptr;
  std::uint64_t id = 0;  // Tells apart the streams that have had this handle, or else the stream's captures.
  bool is_captured = false;

  std::strong_ordering operator<=>(const StreamIdentity&) const = default;
};

}  // namespace wavesmith::detail
