// The convolution by its definition, with the GEMM's bound on what a right kernel may lose.
#include "kernels/conv2d/definition.hpp"
#include "kernels/dot_product.hpp"
#include "kernels/gemm/epilogue_arguments.hpp"

namespace wavesmith::kernels {
namespace {

// The inputs under one window, in the order in which the kernels sum them. A filter is such a window too.
std::vector<double> window_values(const HostTensor& image, std::int64_t index, std::int64_t first_channel,
                                  int channels, const std::array<ConvWindow, 2>& windows,
                                  const std::array<std::int64_t, 2>& output) {
  const auto input_of = [&](int axis, std::int64_t tap) {
    const ConvWindow& window = windows.at(axis);
    return output.at(axis) * window.stride + tap * window.dilation - window.pad_before;
  };
  std::vector<double> values;
  for (int down = 0; down < windows[0].taps; ++down) {
    for (int across = 0; across < windows[1].taps; ++across) {
      const std::int64_t row = input_of(0, down), column = input_of(1, across);
      const bool is_inside = row >= 0 && row < image.extents[2] && column >= 0 && column < image.extents[3];
      for (int channel = 0; channel < channels; ++channel)
        values.push_back(is_inside ? image(index, first_channel + channel, row, column) : 0);
    }
  }
  return values;
}

Expected expected_output(const Call& call, const ConvProblem& problem, const DotProduct& dot, Wide bias) {
  // In tf32, each factor loses up to 2^-10 of itself.
  const Wide cut = problem.tf32 && problem.element == f32 ? 0x1p-9 * dot.magnitude : 0;
  Expected x{dot.sum + bias,
             dot.error(0x1p-23, 0x1p-126) + cut + 0x1p-23 * (std::abs(dot.sum) + std::abs(bias)),
             std::isfinite(dot.sum) && dot.magnitude > 0x1p127};
  if (problem.activation != ConvActivation::relu)
    return after_epilogue(call.choice("activation"), x, {}, f32);
  if (x.value < 0) x.value = 0;
  return x;
}

void compare_conv2d(const Call& call, Comparison& comparison) {
  const ConvProblem problem = specialize(call).as<ConvProblem>();
  const int channels = problem.group_channels;
  constexpr double cost_of_a_term = 4;
  const auto chosen = comparison.choose(call.tensor("y").extents, cost_of_a_term * problem.taps() * channels);
  std::vector<std::vector<double>> filters;
  for (const std::int64_t filter : chosen[1]) {
    filters.push_back(window_values(comparison.input("w"), filter, 0, channels,
                                    {{{problem.down.taps}, {problem.across.taps}}}, {0, 0}));
  }
  const auto compare_pixel = [&](std::int64_t image, std::int64_t row, std::int64_t column) {
    std::vector<double> patch;
    for (std::size_t i = 0; i < filters.size(); ++i) {
      const std::int64_t filter = chosen[1][i], group = filter / problem.group_filters;
      if (i == 0 || group != chosen[1][i - 1] / problem.group_filters) {
        patch = window_values(comparison.input("x"), image, group * channels, channels,
                              {problem.down, problem.across}, {row, column});
      }
      const Wide bias = problem.bias ? comparison.input("bias")(filter) : 0;
      comparison.expect("y", {image, filter, row, column},
                        expected_output(call, problem, {patch, filters[i]}, bias));
    }
  };
  for (const std::int64_t image : chosen[0]) {
    for (const std::int64_t row : chosen[2]) {
      for (const std::int64_t column : chosen[3]) compare_pixel(image, row, column);
    }
  }
}

}  // namespace

Reference conv2d_reference() {
  return {
      .compute = compare_conv2d,
      .samples =
          {("batch=2 channels=16 height=6 width=5 filters=24 pad_top=1 pad_bottom=1 pad_left=1 "
            "pad_right=1 bias=1"),
           ("channels=3 height=9 width=11 filters=10 filter_height=5 stride_h=2 stride_w=2 pad_left=2 "
            "pad_bottom=1 dtype=f16 activation=gelu channels_last=none"),
           "channels=16 height=4 filters=16 group_channels=8 groups=2 filter_height=1 dtype=f32 bias=1",
           ("channels=16 height=7 filters=16 group_channels=1 groups=16 dilation_w=2 pad_left=2 "
            "bias=f32 activation=silu"),
           {"batch=2 channels=32 height=5 width=4 filters=8 filter_width=2 stride_h=2 pad_top=1 pad_right=1",
            {Feature::tma}}},
      .shape = {"batch", "channels", "height", "width", "filters"},
      .defaults = Settings::parse("batch=1 width=height group_channels=channels filter_height=3 "
                                  "filter_width=filter_height channels_last=x,w,y"),
      .flops = conv_flops};
}

}  // namespace wavesmith::kernels
