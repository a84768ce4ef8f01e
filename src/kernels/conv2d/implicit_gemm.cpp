// A convolution as a GEMM for each group. M counts y's pixels, N the filters, and K the taps and the
// channels.
#include <numeric>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/conv2d/packing.hpp"

namespace wavesmith::kernels {
namespace {

int in_whole_vectors(const ConvProblem& problem, int channels) {
  return static_cast<int>(ceil_div(channels, problem.full_vector())) * problem.full_vector();
}

// Three channels padded to a vector would be mostly zeros. So the copy of x holds each window along the
// width as one pixel, unless that makes it much larger, and the filter becomes one column wide.
bool folds_width(const ConvProblem& problem) {
  constexpr std::int64_t most_bytes_for_a_pixel = 64;
  if (problem.groups > 1 || problem.group_channels >= problem.full_vector() || problem.across.taps == 1)
    return false;
  const std::int64_t folded = in_whole_vectors(problem, problem.across.taps * problem.group_channels);
  return folded * byte_size(problem.element) <= most_bytes_for_a_pixel * problem.across.stride;
}

// The copies that come first, and the problem that is left for the GEMM.
struct PackedConv {
  explicit PackedConv(const ConvProblem& given) : problem(given) {
    const int vector = given.full_vector();
    const bool folds = folds_width(given);
    problem.group_channels = in_whole_vectors(given, given.group_channels * (folds ? given.across.taps : 1));
    problem.y.vector = std::gcd(given.y.vector, given.group_filters);
    if (folds) problem.across = {};
    const bool is_padded = problem.group_channels != given.group_channels;
    if (is_padded || given.x.vector < vector) {
      x = {given.element,          given.x,
           given.groups,           given.group_channels,
           problem.group_channels, folds ? given.across : ConvWindow()};
      problem.x = {ImageLayout::dense, vector, given.has_narrow_copy};
    }
    if (is_padded || given.w.vector < vector || given.w.layout != ImageLayout::dense) {
      w = {given.element,
           given.w,
           1,
           given.group_channels,
           problem.group_channels,
           {.taps = folds ? given.across.taps : 1}};
    }
  }

  [[nodiscard]] std::int64_t depth() const { return std::int64_t{problem.taps()} * problem.group_channels; }
  [[nodiscard]] bool is_plain_gemm() const {
    return problem.is_pointwise() && problem.x.layout == ImageLayout::dense;
  }

  [[nodiscard]] GemmSpec gemm_spec() const {
    TensorFormat filters{problem.element, 3, 1, 16, problem.full_vector()};
    if (depth() <= usual_pitch_limit) filters.max_pitch = usual_pitch_limit;
    return {.m = problem.pixels,
            .n = problem.group_filters,
            .k = depth(),
            .batches = problem.groups,
            .a = pixel_matrix_format(problem.element, problem.x, problem.channels()),
            .b = filters,
            .c = pixel_matrix_format(problem.result, problem.y, problem.filters()),
            .bias = problem.bias,
            .epilogue = epilogue_of(problem.activation),
            .tf32 = problem.tf32};
  }

  ConvProblem problem;
  std::optional<ImagePacking> x, w;
};

std::variant<BundleView, ImplicitMatrix> a_of(const PackedConv& packed, const BundleView& x,
                                              const BundleView& y) {
  const ConvProblem& problem = packed.problem;
  if (packed.is_plain_gemm()) return dense_pixel_matrix(x, problem.groups, problem.group_channels);
  return patch_matrix(problem, x, y);
}

std::variant<BundleView, ImplicitMatrix> c_of(const ConvProblem& problem, const BundleView& y) {
  if (problem.y.layout == ImageLayout::dense)
    return dense_pixel_matrix(y, problem.groups, problem.group_filters);
  return pixel_matrix("y", y, problem.result, problem.y, problem.group_filters);
}

}  // namespace

bool has_narrow_copy(const ConvProblem& problem, const Tensor& x, std::int64_t out_width) {
  const PackedConv packed(problem);
  if (!packed.x) return false;
  const std::int64_t pixels = x.extents[0] * x.extents[2] * (folds_width(problem) ? out_width : x.extents[3]);
  return pixels <= narrow_limit(problem.element) / packed.problem.channels();
}

std::vector<Candidate> rank_implicit_gemm(const RankRequest& request, const ConvProblem& problem) {
  const PackedConv packed(problem);
  const auto reuse = [](const ConvWindow& window) {
    return std::max(1.0, 1.0 * window.taps / window.stride);
  };
  return rank_embedded_gemm(request, packed.gemm_spec(),
                            packed.is_plain_gemm() ? LoadOfA::as_a_tensor : LoadOfA::gathered,
                            reuse(packed.problem.down) * reuse(packed.problem.across));
}

void add_implicit_gemm(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                       const Settings& configuration, const ConvTensors& tensors) {
  PackedConv packed(problem);
  const bool folds = folds_width(problem);
  BundleView x = tensors.x, w = tensors.w;
  if (packed.x) {
    x = add_packed_image(variant, target, tensors.name + "_pack_x", *packed.x, x,
                         folds ? tensors.y.extents[3] : x.extents[3]);
    require_format(variant, x, {.is_narrow = problem.has_narrow_copy}, problem.element,
                   "copy of " + tensors.x.of);
  } else {
    require_format(variant, x, problem.x, problem.element, x.of);
  }
  if (packed.w) {
    if (tensors.w_group_stride) packed.w->groups = problem.groups;
    w = add_packed_image(variant, target, tensors.name + "_pack_w", *packed.w, w, folds ? "1" : w.extents[3],
                         tensors.w_group_stride);
  } else {
    require_format(variant, w, problem.w, problem.element, w.of);
  }
  require_format(variant, tensors.y, problem.y, problem.result, tensors.y.of);

  const Formula groups = std::to_string(problem.groups), filters = std::to_string(problem.group_filters),
                depth = std::to_string(packed.depth());
  add_embedded_gemm(
      variant, target, packed.gemm_spec(), configuration,
      {.name = tensors.name,
       .batches = groups,
       .m = pixels_in(tensors.y),
       .n = filters,
       .k = depth,
       .a = a_of(packed, x, tensors.y),
       .b = {w.of, w.offset_bytes, {groups, depth, filters}, {depth + " * " + filters, "1", depth}},
       .c = c_of(packed.problem, tensors.y),
       .bias = tensors.bias});
}

}  // namespace wavesmith::kernels
