#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "wavesmith/builder/amd.hpp"
#include "wavesmith/tile/tiles.hpp"

namespace wavesmith::detail {
struct ViewData;
}

namespace WAVESMITH_API wavesmith {

struct ElementAddress {
  Operand offset;  ///< In elements, from the view's pointer. Any integer type.
  Operand valid = true;
};

/// What a kernel may assume about a view that is not a tensor parameter. The simulator checks each promise.
struct ViewPromises {
  /// Each aligned group of this many columns is contiguous, and is valid or invalid as a whole.
  int run = 1;
  /// Each such group starts at a multiple of this many bytes. 0 promises nothing.
  int alignment = 0;
  /// Every valid offset, or for a strided view the row stride, lies in [0, limit]. If that keeps a tile
  /// within 2 GiB, AMD uses buffer instructions.
  std::optional<std::int64_t> limit = {};
};

/// A matrix in global memory. Elements outside it read as zero, and are never written.
class MatrixView {
 public:
  /// Maps the i64 row and column of an element to its address. The element may lie outside the matrix, and
  /// the function may be called more than once for it.
  using AddressFunction = std::function<ElementAddress(Value row, Value column)>;

  /// A view of a tensor with two axes, or with three if the first is the batch.
  MatrixView(const TensorParam& tensor, SourceLocation where = here());
  /// The last two axes of a tensor, at an index along each of the others, such as a batch and a head.
  MatrixView(const TensorParam& tensor, const std::vector<Operand>& leading, SourceLocation where = here());
  static MatrixView strided(const Value& data, const Operand& rows, const Operand& columns,
                            const Operand& row_stride, ViewPromises promises = {});
  /// A view with any address function, for gathers, im2col and paged KV caches.
  static MatrixView gathered(const Value& data, AddressFunction address, ViewPromises promises = {},
                             SourceLocation where = here());

  [[nodiscard]] MatrixView transposed() const;

 private:
  friend struct detail::ViewData;
  explicit MatrixView(detail::ViewData data);

  std::shared_ptr<const detail::ViewData> data_;
};

/// The same strided view, with a promise that its extents and the cells of every tile taken from it fit i32.
/// AMD's scalar unit cannot compare 64-bit numbers, so this makes a tile's address and bounds much cheaper.
/// The simulator checks the promise.
MatrixView narrow_view(const MatrixView& view, SourceLocation where = here());

/// A tile of a view. Rows and columns count whole tiles, in any integer type.
struct TileIndex {
  Operand row;
  Operand column;
  /// The simulator checks that it exists. A view without a batch axis is the same in every batch.
  Operand batch = 0;
  /// A promise that the tile lies wholly inside a strided view along this axis, which saves the bounds check.
  std::optional<Axis> inside = {};
  /// Moves the tile by this many elements. Along a contiguous axis, it must keep the view's alignment.
  /// Only a constant may move a tile part of the way over the top or the left edge of a strided view.
  Cell<Operand> shift = {0, 0};
};

struct AccessOptions {
  /// Caps the bytes that a thread moves in one instruction.
  int max_bytes = 16;
  /// For AMD's buffer instructions and copies into LDS. TMA and cp.async take `non_temporal` as
  /// `evict_first`.
  amd::CachePolicy cache = {};
  /// The offset with which AMD's buffer instructions mask an element. It is also the size that the buffer is
  /// given.
  std::uint32_t out_of_range = amd::out_of_range;
};

/// These move a tile between global memory and registers, with the widest vectors that the layout and the
/// view allow. `load_tile` returns a tile with the layout of `like`.
RegisterTile load_tile(const Builder& b, const MatrixView& from, const TileIndex& index,
                       const RegisterTile& like, AccessOptions options = {}, SourceLocation where = here());
void store_tile(const Builder& b, const MatrixView& to, const TileIndex& index, const RegisterTile& tile,
                AccessOptions options = {}, SourceLocation where = here());
/// Loads one row of the view and broadcasts it down the tile, as for a bias. Here `index.row` counts
/// elements, and the simulator checks that it is in range.
RegisterTile load_row(const Builder& b, const MatrixView& from, const TileIndex& index,
                      const RegisterTile& like, SourceLocation where = here());

/// A coalesced store from shared to global memory. There must be a barrier between the writes to the tile and
/// this call.
void store_tile(const Builder& b, const MatrixView& to, const TileIndex& index, const SharedTile& tile,
                Team team = {}, AccessOptions options = {}, SourceLocation where = here());

}  // namespace wavesmith
