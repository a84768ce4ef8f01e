#pragma once

#include <functional>

#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// Stores the sums of a wgmma `Mma` through shared memory and TMA, 64 rows by 128 bytes at a time, so that
/// the warpgroups go on while the bytes leave. Each takes 16 KiB, and a named barrier after the team's own.
/// Make it outside any loop or branch.
class StagedStore {
 public:
  /// Whether TMA can store to such a tensor: contiguous rows of a multiple of 16 bytes, aligned to 16.
  static bool supports(const TensorFormat& format);

  StagedStore(const Builder& b, const TensorParam& to, Team team, SourceLocation where = here());

  /// `convert` gets the tile a part at a time, and gives it in the tensor's element type.
  void store(const TileIndex& index, const RegisterTile& tile,
             const std::function<RegisterTile(const RegisterTile&)>& convert,
             SourceLocation where = here()) const;
  /// The team must call this before the kernel ends.
  void drain(SourceLocation where = here()) const;

 private:
  void write(const SharedTile& buffer, const RegisterTile& part) const;

  Builder b_;
  Team team_;
  SharedTile buffers_;
  TensorMap map_;
};

}  // namespace hopper
}  // namespace wavesmith
