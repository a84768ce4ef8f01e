#include "kernels/conv2d/image.hpp"

#include <fmt/core.h>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/gathered_rows.hpp"

namespace wavesmith::kernels {
namespace {

// Tells a patch's taps that lie in the image from those in the padding. Where the filter is small enough, a
// patch has a bit for each of its rows and columns that is outside, and a tap needs two of them clear.
class TapMask {
 public:
  TapMask(const Builder& b, const ConvProblem& problem, ImageParam image)
      : b_(b), windows_{problem.down, problem.across}, image_(std::move(image)) {}

  // `corner` is the first tap's row and column.
  [[nodiscard]] std::vector<Value> describe(const std::array<Value, 2>& corner, const Value& exists) const {
    if (!has_bits()) return {select(exists, corner[0], no_tap), corner[1]};
    Value outside = b_.constant(u32, no_tap);
    for (int axis = 0; axis < 2; ++axis) {
      const ConvWindow& window = windows_.at(axis);
      for (int tap = 0; tap < window.taps; ++tap) {
        const int reach = tap * window.dilation;
        if (reach >= window.pad_before && window.span() - 1 - reach >= window.pad_after) continue;
        const Value bit = cast(!image_.has(2 + axis, corner.at(axis) + reach), u32);
        outside = outside | (bit << (tap + axis * windows_[0].taps));
      }
    }
    return {select(exists, outside, UINT32_MAX)};
  }

  [[nodiscard]] Value has(std::span<const Value> patch, const std::array<Value, 2>& tap,
                          const Value& exists) const {
    if (!has_bits()) {
      return exists && image_.has(2, patch[0] + tap[0] * windows_[0].dilation) &&
             image_.has(3, patch[1] + tap[1] * windows_[1].dilation);
    }
    const Value one = b_.constant(u32, 1);
    const Value needed = (one << (tap[0] & 31)) | (one << (tap[1] + windows_[0].taps));
    return (patch[0] & select(exists, needed, no_tap)) == 0;
  }

 private:
  // As a bit, it is set for every patch. As a row, no tap reaches an image from it.
  static constexpr std::uint32_t no_tap = 1U << 31;

  [[nodiscard]] bool has_bits() const { return windows_[0].taps + windows_[1].taps < 32; }

  Builder b_;
  std::array<ConvWindow, 2> windows_;
  ImageParam image_;
};

MatrixView patches_of(const Builder& b, const ConvProblem& problem, const std::string& name) {
  const ImageParam image(b, name, problem.element, problem.x);
  const PixelGrid outputs(b, name + "_patches");
  const TapMask mask(b, problem, image);
  const auto describe = [=](const Value& group, const Value& row) {
    const Value index = cast(row, u32);
    const Pixel output = outputs.at(index);
    const Pixel corner{output.image, first_tap(problem.down, output.row),
                       first_tap(problem.across, output.column)};
    std::vector<Value> patch = mask.describe({corner.row, corner.column}, index < outputs.count());
    patch.push_back(image.offset(corner));
    if (problem.groups > 1)
      patch.back() = patch.back() + image.offset(1, cast(group, u32) * problem.group_channels);
    return patch;
  };
  const auto address = [=](const std::vector<Value>& patch, const Value& column) -> ElementAddress {
    // The power of two goes first. If a step fits in that, the compiler then sees that its tap is uniform.
    const int channels = problem.group_channels, power = channels & -channels;
    const Value index = cast(column, u32), tap = index / power / (channels / power);
    const Value down = tap / problem.across.taps, across = tap - down * problem.across.taps;
    const Value within = image.offset(2, down * problem.down.dilation) +
                         image.offset(3, across * problem.across.dilation) +
                         image.offset(1, index - tap * channels);
    return {patch.back() + within, mask.has(patch, {down, across}, tap < problem.taps())};
  };
  return gathered_rows(image.tensor.data, {describe, address}, image.promises());
}

MatrixView pixels_of(const Builder& b, const std::string& name, Scalar element, const ImageFormat& format,
                     int group_channels) {
  const ImageParam image(b, name, element, format);
  const PixelGrid pixels(b, name + "_pixels");
  const auto of_pixel = [=](const Value& index) -> std::vector<Value> {
    return {image.offset(pixels.at(cast(index, u32))), cast(index, u32) < pixels.count()};
  };
  const auto of_channel = [=](const Value& index) -> std::vector<Value> {
    return {image.offset(1, cast(index, u32)), cast(index, u32) < group_channels};
  };
  // A view's rows are what memory has in one piece. In NCHW, that is a channel.
  const bool is_planar = format.layout == ImageLayout::strided;
  const auto describe = [=](const Value& group, const Value& row) {
    std::vector<Value> described = is_planar ? of_channel(row) : of_pixel(row);
    described[0] = described[0] + image.offset(1, cast(group, u32) * group_channels);
    return described;
  };
  const auto address = [=](const std::vector<Value>& row, const Value& column) -> ElementAddress {
    const std::vector<Value> own = is_planar ? of_pixel(column) : of_channel(column);
    return {row[0] + own[0], row[1] && own[1]};
  };
  const MatrixView view = gathered_rows(image.tensor.data, {describe, address}, image.promises());
  return is_planar ? view.transposed() : view;
}

}  // namespace

PixelGrid::Divisor::Divisor(const Builder& b, const std::string& name)
    : value(b.param(name, u32)), reciprocal(b.param(name + "_reciprocal", u32)) {}

std::pair<Value, Value> PixelGrid::Divisor::divide(const Value& number) const {
  // The reciprocal is rounded down, so this is right or one short.
  const Value guess = mul_hi(number, reciprocal), rest = number - guess * value;
  const Value is_short = rest >= value;
  return {guess + cast(is_short, u32), select(is_short, rest - value, rest)};
}

PixelGrid::PixelGrid(const Builder& b, const std::string& name)
    : count_(b.param(name, u32)), height_(b, name + "_height"), width_(b, name + "_width") {}

LaunchArguments PixelGrid::arguments(const std::string& name, const BundleView& image) {
  LaunchArguments arguments = {{name, pixels_in(image)}};
  for (const auto& [side, axis] : {std::pair("_height", 2), {"_width", 3}}) {
    arguments[name + side] = image.extents[axis];
    arguments[name + side + "_reciprocal"] = fmt::format("{} / max({}, 1)", UINT32_MAX, image.extents[axis]);
  }
  return arguments;
}

Pixel PixelGrid::at(const Value& index) const {
  const auto [rows, column] = width_.divide(index);
  const auto [image, row] = height_.divide(rows);
  return {image, row, column};
}

ImageParam::ImageParam(const Builder& b, const std::string& name, Scalar element, const ImageFormat& format)
    : tensor(b.tensor_param(
          name, {element, 4, format.layout == ImageLayout::strided ? std::nullopt : std::optional(1),
                 format.vector * byte_size(element), format.vector})),
      b_(b),
      format_(format) {}

Value ImageParam::offset(int axis, const Value& index) const {
  if (format_.is_narrow) return index * cast(tensor.strides[axis], u32);
  return cast(cast(index, i32), i64) * tensor.strides[axis];
}

Value ImageParam::offset(const Pixel& pixel) const {
  return offset(0, pixel.image) + offset(2, pixel.row) + offset(3, pixel.column);
}

Value ImageParam::has(int axis, const Value& index) const { return index < cast(tensor.extents[axis], u32); }

ViewPromises ImageParam::promises() const {
  const Scalar element = tensor.format.element;
  return {format_.vector, format_.vector * byte_size(element),
          format_.is_narrow ? std::optional(narrow_limit(element)) : std::nullopt};
}

Value ImageParam::load(const Value& offset, const Value& valid, int length) const {
  if (!format_.is_narrow || !b_.target().has(Feature::buffer_instructions))
    return b_.load_if(valid, tensor.data + cast(offset, i64), length);
  return amd::buffer_load({tensor.data, amd::out_of_range},
                          select(valid, offset * byte_size(tensor.format.element), amd::out_of_range),
                          length);
}

Value first_tap(const ConvWindow& window, const Value& output) {
  return output * window.stride - static_cast<std::uint32_t>(window.pad_before);
}

ImplicitMatrix patch_matrix(const ConvProblem& problem, const BundleView& x, const BundleView& y,
                            const std::string& name) {
  LaunchArguments arguments = PixelGrid::arguments(name + "_patches", y);
  arguments[name] = x;
  return {[=](const Builder& b) { return patches_of(b, problem, name); }, arguments};
}

ImplicitMatrix pixel_matrix(const std::string& name, const BundleView& image, Scalar element,
                            const ImageFormat& format, int group_channels) {
  LaunchArguments arguments = PixelGrid::arguments(name + "_pixels", image);
  arguments[name] = image;
  return {[=](const Builder& b) { return pixels_of(b, name, element, format, group_channels); }, arguments};
}

BundleView dense_pixel_matrix(const BundleView& image, int groups, int group_channels) {
  const Formula width = std::to_string(group_channels);
  return {image.of,
          image.offset_bytes,
          {std::to_string(groups), pixels_in(image), width},
          {width, std::to_string(groups * group_channels), "1"}};
}

TensorFormat pixel_matrix_format(Scalar element, const ImageFormat& format, int channels) {
  return {element,
          3,
          format.layout == ImageLayout::strided ? 1 : 2,
          format.vector * byte_size(element),
          format.vector,
          channels <= usual_pitch_limit ? std::optional(usual_pitch_limit) : std::nullopt};
}

}  // namespace wavesmith::kernels
