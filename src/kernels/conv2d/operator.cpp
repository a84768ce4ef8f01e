#include "kernels/conv2d/definition.hpp"

namespace wavesmith::kernels {
namespace {

Signature conv2d_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("bias_dtype", {f32, bf16, f16}, "dtype");
  s.input("x", {"batch", "channels", "height", "width"}, "dtype",
          "The images, with any strides. Channels-last is the fast layout.")
      .at_least(3);
  s.input("w", {"filters", "group_channels", "filter_height", "filter_width"}, "dtype",
          "The filters, with any strides. Unless they are channels-last, each call copies them.");
  s.output("y", {"batch", "filters", {"height", "out_height"}, {"width", "out_width"}}, "dtype",
           "The result, with any strides. In Python it is channels-last if x or w is.")
      .at_least(3);
  s.input("bias", {"filters"}, "bias_dtype", "Is added before the activation.").optional().dense();
  declare_conv_geometry(s);
  s.choice("activation", {"none", "relu", "gelu", "gelu_tanh", "silu"},
           "Is applied before the result is stored.");
  s.shardings = {{{"batch"}}, {{"filters"}, "groups == 1"}};
  return s;
}

Specialization specialize_conv2d(const Call& call) {
  ConvProblem problem = conv_problem_of(call, "x", "w", "y");
  if (call.has("bias")) problem.bias = call.dtype("bias");
  problem.activation = static_cast<ConvActivation>(call.choice_index("activation"));
  return Specialization(call, conv_fields(problem), problem);
}

std::vector<Candidate> rank_conv2d(const RankRequest& request) {
  return rank_convolution(request, request.spec.as<ConvProblem>());
}

std::vector<BundleVariant> build_conv2d(const Target& target, const Specialization& spec,
                                        const Settings& configuration) {
  BundleVariant variant{configuration.to_string()};
  add_convolution(
      variant, target, spec.as<ConvProblem>(), configuration,
      {"conv2d", whole_image("x"), whole_image("w"), whole_image("y"), spec.has("bias") ? "bias" : "null"});
  return {variant};
}

Operator define_conv2d() {
  return {
      .name = "conv2d",
      .description =
          "y = activation(x ⋆ w + bias), the cross-correlation that PyTorch calls a convolution. It "
          "accumulates in f32.",
      .signature = conv2d_signature(),
      .specialize = specialize_conv2d,
      .implementations = {{.name = "implicit GEMM or direct", .rank = rank_conv2d, .build = build_conv2d}},
      .reference = conv2d_reference(),
      .guides = {"pixels"},
      .shared_plan = shared_conv_plan};
}

const OperatorRegistration conv2d_registration("conv2d", define_conv2d);

}  // namespace
}  // namespace wavesmith::kernels
