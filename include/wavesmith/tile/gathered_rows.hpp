#pragma once

#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {

/// A gathered view's address function, in two parts. It suits a matrix whose rows are costly to find, such as
/// the patches of a convolution.
struct RowGather {
  /// Computes what the elements of one row share, from the `TileIndex`'s batch and the row, which are i64.
  /// The row may lie outside the matrix. The results are numbers or conditions.
  std::function<std::vector<Value>(Value batch, Value row)> describe;
  /// Maps that description and an i64 column to the element's address.
  std::function<ElementAddress(const std::vector<Value>& row, Value column)> address;
};

/// Like `MatrixView::gathered`. A `TileStrip` that runs along the rows describes each of them once, where the
/// strip is made, and keeps the descriptions in registers for all its steps. Whole waves must make it.
MatrixView gathered_rows(const Value& data, RowGather gather, ViewPromises promises = {},
                         SourceLocation where = here());

}  // namespace wavesmith
