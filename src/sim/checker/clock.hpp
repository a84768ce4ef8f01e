#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace wavesmith::sim {

// An agent is a wave or an mbarrier, numbered within its cluster. A wave's time goes up by one whenever it
// lets others know of what it has done; an mbarrier's is the count of its finished phases.
using Time = std::uint32_t;

// How much of one agent's past is known to have happened before.
struct Known {
  Time shared = 0;
  Time global = 0;  // Apart, because one of AMD's barriers orders LDS alone.
};

// A vector clock. Nearly all synchronisation stays within a cluster, so that part is a plain array. What
// atomics bring from other clusters is an immutable trie whose copies share their nodes: a chain through n
// blocks then costs n log n, where arrays would cost n².
class Clock {
 public:
  [[nodiscard]] Known of(std::size_t agent) const { return agent < own_.size() ? own_[agent] : Known{}; }
  [[nodiscard]] Known of(std::uint32_t cluster, std::size_t agent) const;
  Known& at(std::size_t agent);
  [[nodiscard]] bool empty() const { return own_.empty() && others_ == nullptr; }

  // With another clock of the same cluster.
  void join(const Clock& other);
  void join_shared_only(const Clock& other);

  // A clock that belongs to no cluster, as memory holds them, and back.
  [[nodiscard]] Clock exported(std::uint32_t own_cluster) const;
  void join_exported(const Clock& other, std::uint32_t own_cluster);

 private:
  struct Node;
  using Trie = std::shared_ptr<const Node>;

  static const std::vector<Known>* find(const Trie& trie, std::uint32_t cluster);
  static Trie merged(const Trie& a, const Trie& b);

  std::vector<Known> own_;
  Trie others_;
};

}  // namespace wavesmith::sim
