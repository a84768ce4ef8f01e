#pragma once

#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {

/// The same strided view, with a promise that its extents and the cells of every tile taken from it fit i32.
/// AMD's scalar unit cannot compare 64-bit numbers, so this makes a tile's address and bounds much cheaper.
/// The simulator checks the promise.
MatrixView narrow_view(const MatrixView& view, SourceLocation where = here());

}  // namespace wavesmith
