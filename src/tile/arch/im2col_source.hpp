#pragma once

#include "tile/reciprocal.hpp"
#include "wavesmith/builder/tma_im2col.hpp"
#include "wavesmith/tile/im2col.hpp"

namespace wavesmith::detail {

// What lies behind an `im2col_view`: it turns the cells of the matrix into TMA's coordinates and offsets.
class Im2colSource {
 public:
  struct Start {
    std::vector<Operand> coordinates;
    std::vector<Operand> offsets;
  };

  Im2colSource(const TensorParam& images, const hopper::Im2colGeometry& geometry);

  // A box has the channels of one tap, so its rows must divide this.
  [[nodiscard]] int tap_bytes() const { return geometry_.channels * byte_size(images_.format.element); }
  [[nodiscard]] hopper::TensorMap map(Shape box, int swizzle_bytes) const;
  // Of the box with `columns` columns whose first element is `corner`. The values are i32.
  [[nodiscard]] Start start_of(const Cell<Value>& corner, int columns, const Value& group) const;

 private:
  TensorParam images_;
  hopper::Im2colGeometry geometry_;
  std::vector<int> pixel_axes_;  // The tensor's axes but that of the channels.
  // For each spatial axis.
  std::vector<Value> outputs_;
  std::vector<Value> reciprocals_;
};

}  // namespace wavesmith::detail
