#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/stream_identity.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::detail {

// A T for each stream. A stream's launches never run at once, so they can share one. Nobody tells us when a
// stream is destroyed, so only those that were used last keep theirs; destroying a T must be safe while its
// work is queued.
template <typename T>
class PerStream {
 public:
  struct Turn {
    std::shared_ptr<T> value;
    std::unique_lock<ForkSafeMutex> lock;  // Other threads that use the stream wait while it is held.
  };

  [[nodiscard]] Turn take(const StreamIdentity& stream) {
    std::shared_ptr<Entry> dropped;  // Destroying it may wait for the GPU, so that comes after unlocking.
    std::unique_lock lock(mutex_);
    auto found = by_stream_.find(stream);
    if (found == by_stream_.end()) {
      dropped = make_room_for(stream);
      found = by_stream_.emplace(stream, std::make_shared<Entry>()).first;
    }
    std::shared_ptr<Entry> owner = found->second;
    Entry& entry = *owner;
    entry.last_use = ++uses_;
    lock.unlock();
    return {{std::move(owner), &entry.value}, std::unique_lock(entry.mutex)};
  }

 private:
  static constexpr std::size_t most_streams = 128;

  struct Entry {
    ForkSafeMutex mutex;
    T value = {};
    std::uint64_t last_use = 0;
  };

  std::shared_ptr<Entry> make_room_for(const StreamIdentity& stream) {
    // A stream whose handle has passed to another is gone.
    auto victim = std::ranges::find_if(by_stream_, [&](const auto& one) {
      return one.first.handle == stream.handle && !is_default_stream(stream.handle);
    });
    if (victim == by_stream_.end() && by_stream_.size() >= most_streams)
      victim = std::ranges::min_element(by_stream_, {}, [](const auto& one) { return one.second->last_use; });
    return victim == by_stream_.end() ? nullptr : std::move(by_stream_.extract(victim).mapped());
  }

  ForkSafeMutex mutex_;
  std::map<StreamIdentity, std::shared_ptr<Entry>> by_stream_;
  std::uint64_t uses_ = 0;
};

}  // namespace wavesmith::detail
