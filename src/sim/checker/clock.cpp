#include "sim/checker/clock.hpp"

#include <algorithm>
#include <bit>

namespace wavesmith::sim {

// The path to a cluster's node spells its number, lowest bit first, and stops when only zeros are left.
struct Clock::Node {
  std::vector<Known> agents;
  std::array<Trie, 2> children;
};

namespace {

// Whether it changed anything.
bool raise(std::vector<Known>& mine, const std::vector<Known>& theirs) {
  if (mine.size() < theirs.size()) mine.resize(theirs.size());
  bool changed = false;
  for (std::size_t i = 0; i < theirs.size(); ++i) {
    for (const auto field : {&Known::shared, &Known::global}) {
      changed = changed || theirs[i].*field > mine[i].*field;
      mine[i].*field = std::max(mine[i].*field, theirs[i].*field);
    }
  }
  return changed;
}

}  // namespace

const std::vector<Known>* Clock::find(const Trie& trie, std::uint32_t cluster) {
  const Node* node = trie.get();
  for (; node != nullptr && cluster != 0; cluster >>= 1) node = node->children[cluster & 1].get();
  return node == nullptr ? nullptr : &node->agents;
}

// Gives back one of the two where it can, so that later merges stop at equal pointers.
Clock::Trie Clock::merged(const Trie& a, const Trie& b) {
  if (a == b || b == nullptr) return a;
  if (a == nullptr) return b;
  Node node{a->agents, {merged(a->children[0], b->children[0]), merged(a->children[1], b->children[1])}};
  const bool gained = raise(node.agents, b->agents);
  if (std::vector<Known> theirs = b->agents; node.children == b->children && !raise(theirs, a->agents))
    return b;
  return !gained && node.children == a->children ? a : std::make_shared<const Node>(std::move(node));
}

Known Clock::of(std::uint32_t cluster, std::size_t agent) const {
  const std::vector<Known>* agents = find(others_, cluster);
  return agents != nullptr && agent < agents->size() ? (*agents)[agent] : Known{};
}

Known& Clock::at(std::size_t agent) {
  if (agent >= own_.size()) own_.resize(agent + 1);
  return own_[agent];
}

void Clock::join(const Clock& other) {
  raise(own_, other.own_);
  others_ = merged(others_, other.others_);
}

void Clock::join_shared_only(const Clock& other) {
  for (std::size_t agent = 0; agent < other.own_.size(); ++agent)
    at(agent).shared = std::max(at(agent).shared, other.own_[agent].shared);
}

Clock Clock::exported(std::uint32_t own_cluster) const {
  Trie path = std::make_shared<const Node>(Node{.agents = own_});
  for (int bit = static_cast<int>(std::bit_width(own_cluster)); bit-- > 0;) {
    Node parent;
    parent.children[(own_cluster >> bit) & 1] = std::move(path);
    path = std::make_shared<const Node>(std::move(parent));
  }
  Clock result;
  result.others_ = merged(others_, path);
  return result;
}

void Clock::join_exported(const Clock& other, std::uint32_t own_cluster) {
  others_ = merged(others_, other.others_);
  if (const std::vector<Known>* agents = find(other.others_, own_cluster)) raise(own_, *agents);
}

}  // namespace wavesmith::sim
