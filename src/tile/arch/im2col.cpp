#include "tile/arch/im2col_source.hpp"
#include "tile/global_access.hpp"

namespace wavesmith {

using namespace detail;

namespace {

std::int64_t last_offset(const hopper::FilterAxis& axis) {
  return (std::int64_t{axis.taps} - 1) * axis.dilation;
}

// The first tap goes from the start of the padding to where the last tap meets its end.
hopper::Im2colAxis bounding_box(const hopper::FilterAxis& axis) {
  return {-axis.pad_before, static_cast<int>(axis.pad_after - last_offset(axis)), axis.stride};
}

}  // namespace

Im2colSource::Im2colSource(const TensorParam& images, const hopper::Im2colGeometry& geometry)
    : images_(images), geometry_(geometry) {
  for (int axis = 0; axis < images.format.rank; ++axis) {
    if (axis != images.format.contiguous_axis) pixel_axes_.push_back(axis);
  }
  for (std::size_t i = 0; i < geometry.spatial.size(); ++i) {
    const auto [lower, upper, stride] = bounding_box(geometry.spatial[i]);
    const Value travel = cast(images.extents[pixel_axes_[i + 1]], i32) + (upper - lower - 1);
    outputs_.push_back(quotient(max(travel, 0), stride) + 1);
    reciprocals_.push_back(quick_reciprocal(cast(outputs_.back(), u32)));
  }
}

hopper::TensorMap Im2colSource::map(Shape box, int swizzle_bytes) const {
  std::vector<hopper::Im2colAxis> spatial(geometry_.spatial.size());
  std::ranges::transform(geometry_.spatial, spatial.begin(), bounding_box);
  return hopper::im2col_map(images_, box.rows, box.columns, spatial, swizzle_bytes);
}

Im2colSource::Start Im2colSource::start_of(const Cell<Value>& corner, int columns, const Value& group) const {
  const int channel_axis = images_.format.contiguous_axis.value();
  const int channels = geometry_.channels;
  Start start{std::vector<Operand>(images_.format.rank, 0), std::vector<Operand>(outputs_.size(), 0)};
  Value pixel =
      checked(corner.row, corner.row >= 0, "a tile of an im2col view cannot start at row {}.", {corner.row});
  Value tap = quotient(corner.column, channels);
  for (std::size_t i = outputs_.size(); i-- > 0;) {
    const hopper::FilterAxis& axis = geometry_.spatial[i];
    const Value outer = quotient_by_reciprocal(pixel, outputs_[i], reciprocals_[i]);
    start.coordinates[pixel_axes_[i + 1]] = (pixel - outer * outputs_[i]) * axis.stride - axis.pad_before;
    start.offsets[i] = remainder(tap, axis.taps) * axis.dilation;
    pixel = outer;
    tap = quotient(tap, axis.taps);
  }
  // Beyond the last tap, the zeros come from beyond the last image.
  start.coordinates[pixel_axes_[0]] = select(tap == 0, pixel, cast(images_.extents[pixel_axes_[0]], i32));
  const Value channel = remainder(corner.column, channels);
  start.coordinates[channel_axis] = checked(
      group * channels + channel, channel + columns <= channels,
      fmt::format("a box of {} columns starts at column {{}} of an im2col view, so it crosses from one "
                  "tap to the next.",
                  columns),
      {corner.column});
  return start;
}

std::optional<std::string> hopper::im2col_obstacle(const Im2colGeometry& geometry, Scalar element) {
  const auto axes = static_cast<int>(geometry.spatial.size());
  if (axes < 1 || axes > 3) return fmt::format("there must be 1 to 3 spatial axes, not {}", axes);
  const std::int64_t bytes = std::int64_t{geometry.channels} * byte_size(element);
  if (bytes < 32 || bytes % 32 != 0 || bytes > INT32_MAX)
    return fmt::format("a group's channels must be a multiple of 32 bytes, and they are {}", bytes);
  const int reach = 1 << (ir::im2col_bits(axes) - 1);
  std::optional<std::string> obstacle;
  const auto require_range = [&](std::string_view what, std::int64_t value, int lowest, int highest) {
    if (!obstacle && (value < lowest || value > highest))
      obstacle = fmt::format("{} must be {} to {}, not {}", what, lowest, highest, value);
  };
  for (const FilterAxis& axis : geometry.spatial) {
    require_range("`taps`", axis.taps, 1, 2 * reach);
    require_range("`dilation`", axis.dilation, 1, INT32_MAX);
    require_range("`stride`", axis.stride, 1, 8);
    require_range("(taps - 1) · dilation", last_offset(axis), 0, 2 * reach - 1);
    require_range("`pad_before`", axis.pad_before, 1 - reach, reach);
    require_range("pad_after - (taps - 1) · dilation", axis.pad_after - last_offset(axis), -reach, reach - 1);
  }
  return obstacle;
}

MatrixView hopper::im2col_view(const TensorParam& images, const Im2colGeometry& geometry,
                               SourceLocation where) {
  const Builder b = builder_of({images.data, where});
  const SourceScope scope(b, where);
  const TensorFormat& format = images.format;
  require(scope, b.target().has(Feature::tma),
          "an im2col view needs TMA, which {} lacks; it exists on {}.\n  Use `MatrixView::gathered`.",
          b.target().name, Target::names_with(Feature::tma));
  if (const std::optional<std::string> obstacle = im2col_obstacle(geometry, format.element))
    scope.fail(fmt::format("for TMA's im2col mode, {}.\n  Use `MatrixView::gathered`.", *obstacle));
  require(scope, format.contiguous_axis && format.rank == std::ssize(geometry.spatial) + 2,
          "an im2col view with {} spatial axes needs a tensor of {} axes, whose channels are contiguous.",
          geometry.spatial.size(), geometry.spatial.size() + 2);
  const auto refuse = [where](const auto&...) -> ElementAddress {
    throw Error(where, "only TMA can read this im2col view.\n  Load it with a `TileLoader`.");
  };
  return ViewData{.pointer = images.data,
                  .address = refuse,
                  .im2col = std::make_shared<const Im2colSource>(images, geometry)}
      .view();
}

}  // namespace wavesmith
