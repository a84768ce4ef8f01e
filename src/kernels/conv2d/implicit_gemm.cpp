// A convolution as a GEMM for each group. M counts y's pixels, N the filters, and K the taps and the
// channels.
#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/conv2d/packed_conv.hpp"

namespace wavesmith::kernels {
namespace {

GemmSpec gemm_spec_of(const PackedConv& packed) {
  const ConvProblem& problem = packed.problem;
  TensorFormat filters{problem.element, 3, problem.w_is_matrix ? 2 : 1, 16, problem.full_vector()};
  if ((problem.w_is_matrix ? problem.group_filters : packed.depth()) <= usual_pitch_limit)
    filters.max_pitch = usual_pitch_limit;
  return {.m = problem.pixels,
          .n = problem.group_filters,
          .k = packed.depth(),
          .batches = problem.groups,
          .a = pixel_matrix_format(problem.element, problem.x, problem.channels()),
          .b = filters,
          .c = pixel_matrix_format(problem.result, problem.y, problem.filters()),
          .bias = problem.bias,
          .epilogue = epilogue_of(problem.activation),
          .tf32 = problem.tf32};
}

std::variant<BundleView, ImplicitMatrix> c_of(const ConvProblem& problem, const BundleView& y) {
  if (problem.y.layout == ImageLayout::dense)
    return dense_pixel_matrix(y, problem.groups, problem.group_filters);
  return pixel_matrix("y", y, problem.result, problem.y, problem.group_filters);
}

}  // namespace

std::vector<Candidate> rank_implicit_gemm(const RankRequest& request, const ConvProblem& problem) {
  const PackedConv packed(problem);
  return rank_embedded_gemm(request, gemm_spec_of(packed), packed.load_of_a(), packed.reuse());
}

void add_implicit_gemm(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                       const Settings& configuration, const ConvTensors& tensors) {
  const PackedConv packed(problem);
  const BundleView x = packed.add_x(variant, target, tensors.name + "_pack_x", tensors.x, tensors.y);
  require_format(variant, tensors.y, problem.y, problem.result, tensors.y.of);

  const Formula groups = std::to_string(problem.groups), filters = std::to_string(problem.group_filters),
                depth = std::to_string(packed.depth());
  BundleView w = tensors.w;
  if (!problem.w_is_matrix) {
    w = packed.add_w(variant, target, tensors.name + "_pack_w", w);
    w = {w.of, w.offset_bytes, {groups, depth, filters}, {depth + " * " + filters, "1", depth}};
  }
  add_embedded_gemm(variant, target, gemm_spec_of(packed), configuration,
                    {.name = tensors.name,
                     .batches = groups,
                     .m = pixels_in(tensors.y),
                     .n = filters,
                     .k = depth,
                     .a = packed.patches(x, tensors.y),
                     .b = w,
                     .c = c_of(packed.problem, tensors.y),
                     .bias = tensors.bias});
}

}  // namespace wavesmith::kernels
