// An image as a kernel sees it, and the matrices that an implicit GEMM makes of it.
#pragma once

#include "kernels/conv2d/problem.hpp"
#include "kernels/gemm/embedded.hpp"

namespace wavesmith::kernels {

// The largest offset in a narrow image, in elements. AMD's buffer instructions mask with 2^31 bytes.
inline std::int64_t narrow_limit(Scalar element) { return ((1LL << 31) - 64) / byte_size(element); }

// The index of a pixel's image, and its row and column there, as u32.
struct Pixel {
  Value image, row, column;
};

// The pixels of a batch of images, counted row by row. Its sizes are kernel parameters.
class PixelGrid {
 public:
  PixelGrid(const Builder& b, const std::string& name);
  // For those parameters. The view's extents 0, 2 and 3 give the grid.
  static LaunchArguments arguments(const std::string& name, const BundleView& image);

  [[nodiscard]] const Value& count() const { return count_; }  // u32
  // Of a u32 index below 2^31.
  [[nodiscard]] Pixel at(const Value& index) const;

 private:
  // The launch supplies the reciprocal, so that a division is a multiplication and a correction.
  struct Divisor {
    Divisor(const Builder& b, const std::string& name);
    [[nodiscard]] std::pair<Value, Value> divide(const Value& number) const;

    Value value, reciprocal;
  };

  Value count_;
  Divisor height_, width_;
};

// A tensor parameter [images, channels, height, width].
class ImageParam {
 public:
  ImageParam(const Builder& b, const std::string& name, Scalar element, const ImageFormat& format);

  // Offsets count elements. They are u32 if the image is narrow, and wrap around, and otherwise i64.
  [[nodiscard]] Value offset(int axis, const Value& index) const;
  [[nodiscard]] Value offset(const Pixel& pixel) const;
  // Whether a u32 row (axis 2) or column (axis 3) exists. One that has wrapped below 0 does not.
  [[nodiscard]] Value has(int axis, const Value& index) const;
  [[nodiscard]] ViewPromises promises() const;
  // Where it is not `valid`, it gives zeros.
  [[nodiscard]] Value load(const Value& offset, const Value& valid, int length) const;

  TensorParam tensor;

 private:
  Builder b_;
  ImageFormat format_;
};

// Where a window begins for the output at this u32 index. It may wrap below 0.
Value first_tap(const ConvWindow& window, const Value& output);

// x unfolded: a row for each of y's pixels, and a column for each tap and each channel of a group, in the
// order (row, column, channel). The batch is the group. x must have whole vectors of 16 bytes, and only y's
// extents are used. The kernel's parameters start with `name`.
ImplicitMatrix patch_matrix(const ConvProblem& problem, const BundleView& x, const BundleView& y,
                            const std::string& name = "x");

// A row for each pixel, and a column for each channel of a group, which is the batch.
ImplicitMatrix pixel_matrix(const std::string& name, const BundleView& image, Scalar element,
                            const ImageFormat& format, int group_channels);
// The same matrix as a tensor with three axes, if the image is dense.
BundleView dense_pixel_matrix(const BundleView& image, int groups, int group_channels);
// The format of either of them in a `GemmSpec`.
TensorFormat pixel_matrix_format(Scalar element, const ImageFormat& format, int channels);

}  // namespace wavesmith::kernels
