#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace wavesmith::sim {

// The bytes of global memory that the host or a kernel has written. It outlasts launches.
class WrittenRanges {
 public:
  void add(std::uint64_t start, std::uint64_t end) {
    auto next = ends_.lower_bound(start);
    while (next != ends_.end() && next->second <= end) {
      start = std::min(start, next->second);
      end = std::max(end, next->first);
      next = ends_.erase(next);
    }
    ends_[end] = start;
  }

  // For a whole allocation, which no range straddles.
  void forget(std::uint64_t start, std::uint64_t end) {
    ends_.erase(ends_.lower_bound(start), ends_.upper_bound(end));
  }

  // Visits the parts of [start, end) that are written.
  template <typename Visit>
  void for_each(std::uint64_t start, std::uint64_t end, Visit visit) const {
    for (auto next = ends_.upper_bound(start); next != ends_.end() && next->second < end; ++next) {
      visit(std::max(start, next->second), std::min(end, next->first));
    }
  }

 private:
  std::map<std::uint64_t, std::uint64_t> ends_;  // From each range's end to its start.
};

}  // namespace wavesmith::sim
