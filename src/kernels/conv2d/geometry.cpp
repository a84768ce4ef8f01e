// A convolution's attributes and shape rules, and the problem that a call's arguments make.
#include <bit>

#include <fmt/core.h>

#include "kernels/conv2d/definition.hpp"

namespace wavesmith::kernels {
namespace {

// With these, every coordinate of a tap fits 32 bits.
constexpr int max_window_step = 1 << 20;
constexpr int max_image_side = 1 << 29;
constexpr int max_filter_elements = 1 << 27;
constexpr std::int64_t max_conv_pixels = (1LL << 31) - 4096;

void declare_window(Signature& s, const std::string& side, const char* before, const char* after) {
  const std::string letter = side.substr(0, 1);
  s.integer("stride_" + letter, 1, fmt::format("The filter's step along the {}.", side))
      .within(1, max_window_step);
  s.integer("dilation_" + letter, 1,
            fmt::format("The distance between the filter's taps along the {}.", side))
      .within(1, max_window_step);
  for (const char* edge : {before, after}) {
    s.integer(fmt::format("pad_{}", edge), 0, fmt::format("The zeros that are added at the {} of x.", edge))
        .within(0, max_window_step);
  }
  s.define("padded_" + side, fmt::format("{} + pad_{} + pad_{}", side, before, after));
  s.define("window_" + side, fmt::format("(filter_{} - 1) * dilation_{} + 1", side, letter));
  s.define("out_" + side, fmt::format("(padded_{0} - window_{0}) / stride_{1} + 1", side, letter));
  s.require(fmt::format("{0} >= 1 && {0} <= {1}", side, max_image_side),
            fmt::format("the {0} of an image is 1 to {1}, and here it is {{{0}}}.", side, max_image_side));
  s.require(fmt::format("padded_{0} >= window_{0}", side),
            fmt::format("the output would have no {0}: the input's is {{{0}}}, or {{padded_{0}}} with its "
                        "padding, and a filter of {{filter_{0}}} with a dilation of {{dilation_{1}}} spans "
                        "{{window_{0}}}.\n  Add padding, or use a smaller filter.",
                        side, letter));
}

}  // namespace

void declare_conv_geometry(Signature& s) {
  s.require("min(filters, group_channels, filter_height, filter_width) >= 1",
            "the filters cannot be empty, and they are {filters}×{group_channels}×{filter_height}×"
            "{filter_width}.");
  s.require(
      fmt::format("max(filters, channels) <= {0} && group_channels <= {0} / filter_height / filter_width",
                  max_filter_elements),
      fmt::format("there are at most {} filters, channels, and elements in a filter; the filters are "
                  "{{filters}}×{{group_channels}}×{{filter_height}}×{{filter_width}}.",
                  max_filter_elements));
  s.require("channels == groups * group_channels",
            "the input has {channels} channels, and {groups} group(s) of filters with {group_channels} "
            "channels each need {groups * group_channels}.");
  s.require("filters % groups == 0", "{filters} filters cannot be divided among {groups} groups.");
  declare_window(s, "height", "top", "bottom");
  declare_window(s, "width", "left", "right");
  s.integer("groups", 1, "Divides the channels and the filters into groups that do not meet.")
      .within(1, max_filter_elements);
  s.flag("tf32", false,
         "Lets the tensor cores cut f32 operands to 10 mantissa bits, which is several times faster.");
  s.require(fmt::format("batch <= {} / max(height, out_height) / max(width, out_width)", max_conv_pixels),
            "{batch} images of {max(height, out_height)}×{max(width, out_width)} are 2^31 pixels or nearly."
            "\n  Convolve fewer in one call.");
  s.define("pixels", "batch * out_height * out_width");
}

ConvProblem conv_problem_of(const Call& call, std::string_view x, std::string_view w, std::string_view y) {
  const auto size = [&](std::string_view axis) { return static_cast<int>(call.axis(axis)); };
  const auto number = [&](std::string_view name) { return static_cast<int>(call.integer(name)); };
  const int groups = number("groups");
  ConvProblem problem{
      .element = call.dtype(x),
      .result = call.dtype(y),
      .tf32 = call.flag("tf32"),
      .groups = groups,
      .group_channels = size("group_channels"),
      .group_filters = size("filters") / groups,
      .down = {size("filter_height"), number("stride_h"), number("dilation_h"), number("pad_top"),
               number("pad_bottom")},
      .across = {size("filter_width"), number("stride_w"), number("dilation_w"), number("pad_left"),
                 number("pad_right")},
      // A depthwise kernel's vectors run across the groups.
      .x = ImageFormat::of(call.tensor(x), call.dtype(x), size("group_channels") == 1 ? 1 : groups),
      .w = ImageFormat::of(call.tensor(w), call.dtype(w), 1),
      .y = ImageFormat::of(call.tensor(y), call.dtype(y), size("group_channels") == 1 ? 1 : groups),
      .pixels = call.axis("pixels")};
  problem.has_narrow_copy = has_narrow_copy(problem, call.tensor(x), call.axis("out_width"));
  return problem;
}

Settings conv_fields(const ConvProblem& problem) {
  Settings fields;
  fields.set("pixels", problem.pixels);
  fields.set("filters", problem.filters());
  fields.set("group_channels", problem.group_channels);
  fields.set("filter_height", problem.down.taps);
  fields.set("filter_width", problem.across.taps);
  fields.set("x_format", problem.x.to_string());
  fields.set("w_format", problem.w.to_string());
  fields.set("y_format", problem.y.to_string());
  if (problem.has_narrow_copy) fields.set("has_narrow_copy", true);
  return fields;
}

// Eight sizes to each doubling, as for the GEMM's M.
Specialization shared_conv_plan(const Specialization& exact, std::int64_t pixels) {
  ConvProblem problem = exact.as<ConvProblem>();
  const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(pixels)));
  const std::int64_t unit = std::max<std::int64_t>(power / 16, 64);
  problem.pixels = std::clamp(ceil_div(pixels, unit) * unit, unit, max_conv_pixels);
  return Specialization(exact, conv_fields(problem), problem);
}

double conv_flops(const Call& call) {
  double flops = 2;
  for (const char* axis : {"pixels", "filters", "group_channels", "filter_height", "filter_width"})
    flops *= static_cast<double>(call.axis(axis));
  return flops;
}

}  // namespace wavesmith::kernels
