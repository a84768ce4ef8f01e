#include "wavesmith/tile/stacked_view.hpp"

#include "tile/global_access.hpp"

namespace wavesmith {

using namespace detail;

MatrixView hopper::stacked_view(const TensorParam& tensor, int rows, LayerFunction layers,
                                SourceLocation where) {
  const Builder b = builder_of({tensor.data, where});
  const SourceScope scope(b, where);
  const TensorFormat& format = tensor.format;
  require(scope, b.target().has(Feature::tma),
          "a stacked view needs TMA, which {} lacks; it exists on {}.\n  Use `MatrixView::gathered`.",
          b.target().name, Target::names_with(Feature::tma));
  require(scope, format.rank >= 3 && format.contiguous_axis == format.rank - 1 && layers != nullptr,
          "a stacked view needs a tensor of 3 or more axes whose last is contiguous, and a function.");
  require(scope, rows > 0 && rows % 8 == 0, "the layers of a stacked view have a multiple of 8 rows, not {}.",
          rows);
  const auto refuse = [where](const auto&...) -> ElementAddress {
    throw Error(where,
                "only TMA can read this stacked view.\n  Load it with a `TileLoader`, from a tensor of "
                "up to 5 axes that is aligned to 16 bytes.");
  };
  const auto corner = [=](const Cell<Value>& cell, const Value& batch) {
    const Value row =
        checked(cell.row, cell.row >= 0, "a tile of a stacked view cannot start at row {}.", {cell.row});
    std::vector<Operand> coordinates = layers(batch, quotient(row, rows));
    coordinates.insert(coordinates.end(), {remainder(row, rows), cell.column});
    return coordinates;
  };
  return ViewData{.pointer = tensor.data,
                  .column_stride = tensor.strides.back(),
                  .address = refuse,
                  .tensor = tensor,
                  .stack = Stack{rows, corner}}
      .view();
}

}  // namespace wavesmith
