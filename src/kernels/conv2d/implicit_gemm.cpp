// A convolution as a GEMM for each group. M counts y's pixels, N the filters, and K the taps and the
// channels.
#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/conv2d/packed_conv.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/stacked_view.hpp"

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

// See `ConvProblem::w_is_matrix`.
std::variant<BundleView, ImplicitMatrix> reversed_taps(const ConvProblem& problem, BundleView w) {
  if (problem.taps() == 1) {
    for (std::vector<Formula>* sizes : {&w.extents, &w.strides})
      sizes->erase(sizes->begin() + 1, sizes->begin() + 3);
    return w;
  }
  const auto tap_at = [problem](const Value& group, const Value& tap) -> std::vector<Operand> {
    return {group, problem.down.taps - 1 - quotient_of(tap, problem.across.taps),
            problem.across.taps - 1 - remainder_of(tap, problem.across.taps)};
  };
  const auto view = [=](const Builder& b) {
    return hopper::stacked_view(b.tensor_param("w", {problem.element, 5, 4, 16}), problem.group_channels,
                                tap_at);
  };
  return ImplicitMatrix{view, {{"w", w}}};
}

std::variant<BundleView, ImplicitMatrix> c_of(const ConvProblem& problem, const BundleView& y) {
  if (problem.y.layout == ImageLayout::dense)
    return dense_pixel_matrix(y, problem.groups, problem.group_filters);
  return pixel_matrix("y", y, problem.result, problem.y, problem.group_filters);
}

}  // namespace

std::vector<Candidate> rank_implicit_gemm(const RankRequest& request, const ConvProblem& problem) {
  const PackedConv packed(problem);
  return packed.rank(request, gemm_spec_of(packed));
}

void add_implicit_gemm(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                       const Settings& configuration, const ConvTensors& tensors) {
  const PackedConv packed(problem);
  const BundleView x = packed.add_x(variant, target, tensors.name + "_pack_x", tensors.x, tensors.y);
  require_format(variant, tensors.y, problem.y, problem.result, tensors.y.of);

  const Formula groups = std::to_string(problem.groups), filters = std::to_string(problem.group_filters),
                depth = std::to_string(packed.depth());
  std::variant<BundleView, ImplicitMatrix> w;
  if (problem.w_is_matrix) {
    w = reversed_taps(problem, tensors.w);
  } else {
    const BundleView dense = packed.add_w(variant, target, tensors.name + "_pack_w", tensors.w);
    w = BundleView{
        dense.of, dense.offset_bytes, {groups, depth, filters}, {depth + " * " + filters, "1", depth}};
  }
  add_embedded_gemm(variant, target, gemm_spec_of(packed), gemm_options_in(configuration),
                    {.name = tensors.name,
                     .batches = groups,
                     .m = pixels_in(tensors.y),
                     .n = filters,
                     .k = depth,
                     .a = packed.patches(configuration, x, tensors.y),
                     .b = w,
                     .c = c_of(packed.problem, tensors.y),
                     .bias = tensors.bias});
}

}  // namespace wavesmith::kernels
