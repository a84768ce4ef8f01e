#pragma once

#include <string>

#include "wavesmith/tile/matrix_view.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// How a convolution's filter moves along one axis. Tap t of output o reads input o · stride + t · dilation −
/// pad_before. Negative padding crops the input.
struct FilterAxis {
  int taps = 1;
  int stride = 1;
  int dilation = 1;
  int pad_before = 0;
  int pad_after = 0;
};

struct Im2colGeometry {
  int channels = 0;                 ///< Of one group.
  std::vector<FilterAxis> spatial;  ///< One to three axes, in the tensor's order.
};

/// The limit of TMA's im2col mode that the geometry breaks, if there is one.
std::optional<std::string> im2col_obstacle(const Im2colGeometry& geometry, Scalar element);

/// The left operand of a convolution as an implicit GEMM, which only a `TileLoader` can read, by TMA. It has
/// a row for each output pixel of each image, and a column for each channel of each tap. Its batches are the
/// groups. The tensor's axes are as for `im2col_map`, and there must be fewer than 2^31 rows.
MatrixView im2col_view(const TensorParam& images, const Im2colGeometry& geometry,
                       SourceLocation where = here());

}  // namespace hopper
}  // namespace wavesmith
