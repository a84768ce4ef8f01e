#pragma once

#include <functional>

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// A split-K reduction among the blocks of a cluster, which a kernel may use once. Each block owns a slice of
/// the slots, receives the other blocks' values for it through distributed shared memory, and adds them in
/// the order of the ranks.
class ClusterSum {
 public:
  /// Every thread must construct it, outside any loop or branch. Each thread holds `slots` f32 values of the
  /// tile, which must be a multiple of 4.
  ClusterSum(const Builder& b, Team team, int slots, SourceLocation where = here());

  /// The team calls this. `body` receives this block's slice of the sum, if the block has one.
  void add_up(const RegisterTile& tile, const std::function<void(const RegisterTile&)>& body,
              SourceLocation where = here()) const;
  /// All other threads call this, because the cluster barrier counts them too.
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
