#pragma once

#include <functional>
#include <map>
#include <memory>

#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// An epilogue that stores the accumulator of a wgmma `Mma` through shared memory, one chunk at a time, so
/// that the global writes are coalesced. A tensor parameter whose rows are whole, aligned 16-byte units is
/// written by asynchronous TMA stores. For any other view, the threads copy the data. Each warpgroup uses its
/// own buffers, and a named barrier that is numbered after the team's own. Create it outside any loop or
/// branch.
class StagedStore {
 public:
  static constexpr int buffer_bytes = 8192;
  /// Receives the tile one part at a time, and returns that part in the element type.
  using Convert = std::function<RegisterTile(const RegisterTile&)>;

  /// `element` has 16 or 32 bits. With 16, wgmma's rows may also be the view's contiguous axis.
  StagedStore(const Builder& b, Scalar element, Team team, int buffers = 2, SourceLocation where = here());

  /// Prefetches the TMA descriptors for tiles of this layout, so that the first `store` does not wait for
  /// them.
  void prefetch(const MatrixView& to, const Layout& layout, SourceLocation where = here()) const;
  void store(const MatrixView& to, const TileIndex& index, const RegisterTile& tile, const Convert& convert,
             SourceLocation where = here()) const;
  /// The team must call this before the kernel ends.
  void drain(SourceLocation where = here()) const;

 private:
  [[nodiscard]] const TensorMap& map_for(const TensorParam& tensor, Shape stored) const;

  Builder b_;
  Scalar element_;
  Team team_;
  int buffers_;
  Value memory_;
  // By the tensor's argument slot, and the box.
  std::shared_ptr<std::map<std::array<int, 3>, TensorMap>> maps_;
};

}  // namespace hopper
}  // namespace wavesmith
