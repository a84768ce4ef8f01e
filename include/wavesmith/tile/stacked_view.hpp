#pragma once

#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// Gives the indices along a tensor's leading axes, from a `TileIndex`'s batch and a layer's number. All are
/// i32. A layer whose indices lie outside the tensor reads as zeros.
using LayerFunction = std::function<std::vector<Operand>(const Value& batch, const Value& layer)>;

/// Some of a tensor's matrices as one, each below the one before. Only a `TileLoader` can read it, by TMA.
/// The matrices are the last two axes, of which the last is contiguous, and each has `rows` rows. That is a
/// multiple of 8, and the loader's boxes are no higher than what divides both it and the tile.
MatrixView stacked_view(const TensorParam& tensor, int rows, LayerFunction layers,
                        SourceLocation where = here());

}  // namespace hopper
}  // namespace wavesmith
