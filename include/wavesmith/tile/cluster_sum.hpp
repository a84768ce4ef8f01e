#pragma once

#include <functional>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// Adds up the tiles of a cluster's blocks, once in a kernel. Each block takes a slice of the slots, is sent
/// the others' through distributed shared memory, and adds them in the order of the ranks.
class ClusterSum {
 public:
  /// Every thread makes it, outside any loop or branch. A tile has `slots` f32s in each thread, a multiple
  /// of 4.
  ClusterSum(const Builder& b, Team team, int slots, SourceLocation where = here());

  /// For the team. `body` gets this block's slice of the sum, if it has one.
  void add_up(const RegisterTile& tile, const std::function<void(const RegisterTile&)>& body,
              SourceLocation where = here()) const;
  /// For every other thread, since the cluster's barrier counts them too.
  void stand_by(SourceLocation where = here()) const;

 private:
  Builder b_;
  Team team_;
  int vectors_;
  int vectors_per_slice_;
  Value inbox_;
};

}  // namespace hopper
}  // namespace wavesmith
