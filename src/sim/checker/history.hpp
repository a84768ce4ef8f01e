#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <limits>

#include "sim/checker/clock.hpp"
#include "wavesmith/ir/memory_model.hpp"

// What the checker remembers of memory: for each byte its last write, and every read and atomic since. That
// is enough to find a race whichever of its two sides happened to run first.
namespace wavesmith::sim {

enum class AccessKind : std::uint8_t {
  read,
  mbarrier_use,
  copy_read,
  tma_read,
  wgmma_read,
  atomic_read,
  atomic_write,
  write,
  mbarrier_init,
  copy_write,
  tma_write,
};

constexpr bool is_atomic(AccessKind kind) {
  return kind == AccessKind::atomic_read || kind == AccessKind::atomic_write;
}
constexpr bool is_plain_write(AccessKind kind) { return kind >= AccessKind::write; }
constexpr bool is_async_read(AccessKind kind) {
  return kind == AccessKind::copy_read || kind == AccessKind::tma_read || kind == AccessKind::wgmma_read;
}
constexpr bool is_async(AccessKind kind) { return is_async_read(kind) || kind >= AccessKind::copy_write; }

// An index into the launch's source lines. 0 is none.
using Site = std::uint32_t;

// One instruction of one wave.
struct Access {
  static constexpr Time in_flight = std::numeric_limits<Time>::max();

  Site site = 0;
  std::uint32_t cluster = 0;
  std::uint16_t wave = 0;
  // It is over at this time of this agent: the wave's own, or for a TMA load its mbarrier's.
  std::uint16_t agent = 0;
  Time time = 0;
  AccessKind kind = AccessKind::read;
  Scope scope = Scope::device;
  Site barrier_passed = 0;  // The last one that its wave reached with this still in flight.
};

// Indices into a History. 0 is none.
using AccessId = std::uint32_t;
using ListId = std::uint32_t;

// For an access that the wave makes as a whole.
inline constexpr std::uint8_t whole_wave = 64;
inline constexpr std::uint8_t several_lanes = 65;

struct ShadowByte {
  AccessId writer = 0;
  ListId readers = 0;
  ListId atomics = 0;
  std::uint8_t writer_lane = 0;
  std::uint8_t reader_lane = 0;  // Of the newest reader.
  bool is_written = false;

  bool operator==(const ShadowByte&) const = default;
};

// Lists are immutable, so the many bytes that have the same readers share one.
class History {
 public:
  struct Link {
    AccessId access = 0;
    ListId rest = 0;
  };

  AccessId add(const Access& access) {
    accesses_.push_back(access);
    return static_cast<AccessId>(accesses_.size() - 1);
  }
  Access& operator[](AccessId id) { return accesses_[id]; }
  [[nodiscard]] const Link& link(ListId list) const { return links_[list]; }

  ListId prepend(AccessId access, ListId rest) {
    ListId& recent = recent_[rest % recent_.size()];
    if (links_[recent].access != access || links_[recent].rest != rest) {
      recent = static_cast<ListId>(links_.size());
      links_.push_back({access, rest});
    }
    return recent;
  }

 private:
  std::deque<Access> accesses_ = {{}};
  std::deque<Link> links_ = {{}};
  std::array<ListId, 256> recent_{};
};

}  // namespace wavesmith::sim
