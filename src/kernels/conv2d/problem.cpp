#include "kernels/conv2d/problem.hpp"

#include <numeric>

#include <fmt/format.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"

namespace wavesmith::kernels {
namespace {

// NCHW's axes from the innermost to the outermost, as NHWC stores them.
constexpr std::array nhwc_inside_out = {1, 3, 2, 0};

}  // namespace

ImageFormat ImageFormat::of(const Tensor& image, Scalar element, std::int64_t groups) {
  const int size = byte_size(element);
  if (image.is_empty()) return {ImageLayout::strided, 1, true};
  bool is_dense = true, is_narrow = true;
  std::int64_t packed_stride = 1, farthest = 0;
  std::int64_t vector = std::gcd(16 / size, image.extents[1] / groups);
  vector = std::gcd(vector, static_cast<std::int64_t>(image.buffer.address() / size) + image.offset);
  for (const int axis : nhwc_inside_out) {
    const std::int64_t extent = image.extents[axis], stride = image.strides[axis];
    if (extent == 1) continue;  // Its stride means nothing.
    is_dense = is_dense && stride == packed_stride && !__builtin_mul_overflow(stride, extent, &packed_stride);
    is_narrow = is_narrow && stride >= 0 && stride <= (narrow_limit(element) - farthest) / (extent - 1);
    if (is_narrow) farthest += (extent - 1) * stride;
    // TMA cannot step backwards.
    if (axis != 1) vector = stride < 0 ? 1 : std::gcd(vector, stride);
  }
  if (image.extents[1] > 1 && image.strides[1] != 1) return {ImageLayout::strided, 1, is_narrow};
  return {is_dense ? ImageLayout::dense : ImageLayout::channels_last, static_cast<int>(vector), is_narrow};
}

std::string ImageFormat::to_string() const {
  constexpr std::array layouts = {"strided", "channels_last", "dense"};
  return fmt::format("{},{},{}", layouts.at(static_cast<int>(layout)), vector, is_narrow ? "narrow" : "wide");
}

Epilogue epilogue_of(ConvActivation activation) {
  // Unlike a maximum, this keeps NaN.
  const Epilogue relu{[](const EpilogueValues& v) { return select(v.x < 0, 0, v.x); }};
  const std::array named = {Epilogue(), relu, Epilogue::gelu(), Epilogue::gelu_tanh(), Epilogue::silu()};
  return named.at(static_cast<int>(activation));
}

BundleView whole_image(const std::string& parameter) {
  BundleView view{parameter};
  for (int axis = 0; axis < 4; ++axis) {
    view.extents.push_back(fmt::format("{}.extents[{}]", parameter, axis));
    view.strides.push_back(fmt::format("{}.strides[{}]", parameter, axis));
  }
  return view;
}

Formula pixels_in(const BundleView& image) {
  return fmt::format("({}) * ({}) * ({})", image.extents[0], image.extents[2], image.extents[3]);
}

Settings without_option(const Settings& configuration, std::string_view option) {
  Settings others;
  for (const auto& [name, value] : configuration.entries()) {
    if (name != option) others.set(name, value);
  }
  return others;
}

// The kernels' own formats check the alignment.
void require_format(BundleVariant& variant, const BundleView& image, const ImageFormat& format,
                    Scalar element, const std::string& what) {
  Formula is_in_order = "1", is_forward = "1", packed_stride = "1", farthest = "0";
  for (const int axis : nhwc_inside_out) {
    const Formula extent = "(" + image.extents[axis] + ")", stride = "(" + image.strides[axis] + ")";
    if (format.layout == ImageLayout::dense || (format.layout == ImageLayout::channels_last && axis == 1))
      is_in_order += fmt::format(" && ({} <= 1 || {} == {})", extent, stride, packed_stride);
    packed_stride += " * " + extent;
    is_forward += fmt::format(" && ({} <= 1 || {} >= 0)", extent, stride);
    farthest += fmt::format(" + ({} - 1) * {}", extent, stride);
  }
  const auto require = [&](const Formula& holds, const char* property) {
    variant.requirements.push_back(
        {fmt::format("{} == 0 || {}", packed_stride, holds),
         fmt::format("this plan was made for a \"{}\" that {}, and it has extents ({{{}}}) and strides "
                     "({{{}}}).\n  Make another for these arguments.",
                     what, property, fmt::join(image.extents, "}, {"), fmt::join(image.strides, "}, {"))});
  };
  if (format.layout != ImageLayout::strided)
    require(is_in_order,
            format.layout == ImageLayout::dense ? "is channels-last without gaps" : "is channels-last");
  if (format.is_narrow) {
    require(fmt::format("{} && {} <= {}", is_forward, farthest, narrow_limit(element)),
            "spans less than 2 GiB with no negative stride");
  }
}

std::vector<Candidate> rank_convolution(const RankRequest& request, const ConvProblem& problem) {
  return (suits_direct_kernel(problem) ? rank_direct : rank_implicit_gemm)(request, problem);
}

void add_convolution(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                     const Settings& configuration, const ConvTensors& tensors) {
  (suits_direct_kernel(problem) ? add_direct : add_implicit_gemm)(variant, target, problem, configuration,
                                                                  tensors);
}

}  // namespace wavesmith::kernels
