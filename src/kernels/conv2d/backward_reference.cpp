// The gradients of a convolution, term by term from its definition.
#include "kernels/conv2d/backward_reference.hpp"

#include "kernels/conv2d/definition.hpp"
#include "kernels/dot_product.hpp"

namespace wavesmith::kernels {
namespace {

// The two factors of each term of one element.
struct GradientTerms {
  void add(double first, double second) {
    left.push_back(first);
    right.push_back(second);
  }

  [[nodiscard]] Expected sum(bool is_tf32) const {
    const DotProduct dot(left, right);
    const Wide error = dot.error(0x1p-23, 0x1p-126) + (is_tf32 ? 0x1p-9 * dot.magnitude : 0);
    return {dot.sum, error, std::isfinite(dot.sum) && dot.magnitude + error > 0x1p127};
  }

  std::vector<double> left, right;
};

bool multiplies_in_tf32(const ConvProblem& problem) { return problem.tf32 && problem.element == f32; }

std::int64_t input_under(const ConvWindow& window, std::int64_t output, int tap) {
  return output * window.stride + std::int64_t{tap} * window.dilation - window.pad_before;
}

// The taps that read an input, each with the output for which it does.
std::vector<std::pair<int, std::int64_t>> readers_of(const ConvWindow& window, std::int64_t input,
                                                     std::int64_t outputs) {
  std::vector<std::pair<int, std::int64_t>> readers;
  for (int tap = 0; tap < window.taps; ++tap) {
    const std::int64_t distance = input - input_under(window, 0, tap);
    if (distance >= 0 && distance % window.stride == 0 && distance / window.stride < outputs)
      readers.emplace_back(tap, distance / window.stride);
  }
  return readers;
}

void compare_backward_data(const Call& call, Comparison& comparison) {
  const ConvProblem problem = conv_problem_of(call, "dx", "w", "dy");
  const HostTensor &dy = comparison.input("dy"), &w = comparison.input("w");
  const auto chosen =
      comparison.choose(call.tensor("dx").extents, 16.0 * problem.taps() * problem.group_filters);
  for (const std::int64_t row : chosen[2]) {
    const auto down = readers_of(problem.down, row, dy.extents[2]);
    for (const std::int64_t column : chosen[3]) {
      const auto across = readers_of(problem.across, column, dy.extents[3]);
      for (const std::int64_t image : chosen[0]) {
        for (const std::int64_t channel : chosen[1]) {
          const std::int64_t first = channel / problem.group_channels * problem.group_filters;
          GradientTerms terms;
          for (const auto& [r, p] : down) {
            for (const auto& [s, q] : across) {
              for (std::int64_t filter = first; filter < first + problem.group_filters; ++filter)
                terms.add(dy(image, filter, p, q), w(filter, channel % problem.group_channels, r, s));
            }
          }
          comparison.expect("dx", {image, channel, row, column}, terms.sum(multiplies_in_tf32(problem)));
        }
      }
    }
  }
}

// Of one filter, in the order of the pixels.
std::vector<double> plane_of(const HostTensor& dy, std::int64_t filter) {
  std::vector<double> plane;
  for (std::int64_t image = 0; image < dy.extents[0]; ++image) {
    for (std::int64_t p = 0; p < dy.extents[2]; ++p)
      std::ranges::copy(dy.row({image, filter, p}), std::back_inserter(plane));
  }
  return plane;
}

// What one tap reads of one channel for each of dy's pixels.
std::vector<double> plane_under(const ConvProblem& problem, const HostTensor& x, const HostTensor& dy,
                                std::int64_t channel, int r, int s) {
  std::vector<double> plane;
  for (std::int64_t image = 0; image < dy.extents[0]; ++image) {
    for (std::int64_t p = 0; p < dy.extents[2]; ++p) {
      for (std::int64_t q = 0; q < dy.extents[3]; ++q) {
        const std::int64_t row = input_under(problem.down, p, r), column = input_under(problem.across, q, s);
        const bool is_inside = row >= 0 && row < x.extents[2] && column >= 0 && column < x.extents[3];
        plane.push_back(is_inside ? x(image, channel, row, column) : 0);
      }
    }
  }
  return plane;
}

void compare_backward_weight(const Call& call, Comparison& comparison) {
  const ConvProblem problem = conv_problem_of(call, "x", "dw", "dy");
  const HostTensor &x = comparison.input("x"), &dy = comparison.input("dy");
  const auto chosen =
      comparison.choose(call.tensor("dw").extents, 16.0 * static_cast<double>(problem.pixels));
  for (const std::int64_t filter : chosen[0]) {
    GradientTerms terms{.left = plane_of(dy, filter)};
    if (call.has("dbias")) {
      terms.right.assign(terms.left.size(), 1);
      comparison.expect("dbias", {filter}, terms.sum(false));
    }
    const std::int64_t first = filter / problem.group_filters * problem.group_channels;
    for (const std::int64_t channel : chosen[1]) {
      for (const std::int64_t r : chosen[2]) {
        for (const std::int64_t s : chosen[3]) {
          terms.right =
              plane_under(problem, x, dy, first + channel, static_cast<int>(r), static_cast<int>(s));
          comparison.expect("dw", {filter, channel, r, s}, terms.sum(multiplies_in_tf32(problem)));
        }
      }
    }
  }
}

}  // namespace

Reference backward_data_reference() {
  return {.compute = compare_backward_data,
          .samples = {"batch=2 filters=16 dy_height=5 dy_width=4 group_channels=16 filter_height=3 "
                      "filter_width=3 pad_top=1 pad_bottom=1 pad_left=1 pad_right=1",
                      "filters=8 dy_height=3 dy_width=4 group_channels=16 filter_height=3 filter_width=1 "
                      "stride_h=2 stride_w=2 pad_top=1 output_padding_w=1 dtype=f16",
                      "filters=8 dy_height=3 dy_width=3 group_channels=3 filter_height=3 filter_width=3 "
                      "stride_h=2 stride_w=2 pad_left=1 channels_last=none"},
          .shape = {"batch", "dy_height", "dy_width", "group_channels", "filters", "filter_height"},
          .defaults = Settings::parse("batch=1 filter_width=filter_height channels_last=dy,w,dx"),
          .flops = conv_flops};
}

Reference backward_weight_reference() {
  return {.compute = compare_backward_weight,
          .samples =
              {"batch=2 channels=16 height=7 width=6 filters=16 filter_size_h=3 filter_size_w=3 pad_top=1 "
               "pad_left=1 stride_w=2 dbias=1",
               "channels=3 height=7 width=8 filters=6 filter_size_h=2 filter_size_w=3 dilation_h=2 dtype=f16 "
               "channels_last=none",
               "channels=8 height=6 width=7 filters=8 groups=8 filter_size_h=3 filter_size_w=3 pad_right=1"},
          .shape = {"batch", "height", "width", "channels", "filters"},
          .defaults = Settings::parse("batch=1 filter_size_h=1 filter_size_w=1 channels_last=x,dy,dw"),
          .flops = conv_flops};
}

}  // namespace wavesmith::kernels
