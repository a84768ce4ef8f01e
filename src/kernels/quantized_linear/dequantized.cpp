// Many tokens, on chips whose matrix instructions cannot overlap the unpacking: the weights are unpacked
// once, into the workspace, and the dense GEMM multiplies them.
#include "kernels/gemm/variant.hpp"
#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/definition.hpp"
#include "kernels/quantized_linear/dense_weights.hpp"

namespace wavesmith::kernels {
namespace {

GemmSpec dense_spec(const Specialization& spec) {
  const auto& own = spec.as<QuantizedLinearSpec>();
  const StreamProblem problem = quantized_problem(spec);
  const auto like_y = [&](const std::string& name, bool has_vectors) {
    const Scalar element = spec.dtype(name);
    return has_vectors ? TensorFormat{element, 3, 2, own.y_vector * byte_size(element), own.y_vector}
                       : TensorFormat{element, 3, std::nullopt};
  };
  GemmSpec dense{.m = std::max<std::int64_t>(own.m, 1),
                 .n = problem.n,
                 .k = divided_up(problem.k, 8) * 8,
                 .a = {problem.activation, 3, 2, 16, 8, usual_pitch_limit},
                 .b = {problem.activation, 3, 1, 16, 8, usual_pitch_limit},
                 .c = like_y("y", true),
                 .bias = spec.has("bias") ? std::optional(spec.dtype("bias")) : std::nullopt};
  dense.epilogue = epilogue_of(spec);
  for (int i = 0; i < dense.epilogue.inputs; ++i)
    dense.inputs.push_back(like_y(epilogue_input_name(i), own.has_vector_inputs));
  return dense;
}

}  // namespace

Candidate dequantized_candidate(const Target& target, const Specialization& spec, int units) {
  const GemmSpec dense = dense_spec(spec);
  const double bytes = static_cast<double>(dense.n * dense.k) * (2 + quantized_problem(spec).bits() / 8.0);
  const double unpacking = (4000 + memory_cycles(target, bytes)) * 1e-6 / target.rates.megahertz;
  return {Settings::parse("dequantize=1"),
          unpacking + dense_choice(target, dense, units).seconds,
          {"dequantize"}};
}

BundleVariant quantized_linear_by_gemm(const Target& target, const Specialization& spec) {
  const PackedLayout layout = quantized_problem(spec).layout(target).value();
  const GemmSpec dense = dense_spec(spec);
  BundleVariant variant = gemm_variant(
      target, dense,
      choose_config(target, {target.compute_units}, dense, dense_choice(target, dense, 0).options));
  const Formula n = std::to_string(layout.n), depth = std::to_string(dense.k),
                stride = std::to_string(layout.steps() * PackedLayout::step);
  variant.name = "dequantize, then GEMM";
  variant.definitions.insert(variant.definitions.begin(), {{"batches", "1"}, {"n", n}, {"depth", depth}});
  variant.workspace_bytes = fmt::format("2 * {} * {}", n, stride);

  auto& arguments = variant.launches.at(0).arguments;
  arguments["alpha"] = "1";
  arguments["a"] = as_batch(whole_matrix("x"));
  arguments["b"] = as_batch({.extents = {depth, n}, .strides = {"1", stride}});
  arguments["c"] = as_batch(whole_matrix("y"));
  for (int i = 0; i < dense.epilogue.inputs; ++i)
    arguments[epilogue_input_name(i)] = as_batch(whole_matrix(epilogue_input_name(i)));
  if (!quantized_problem(spec).can_copy_x) {
    const BundleView ordered{
        .offset_bytes = variant.workspace_bytes, .extents = {"m", depth}, .strides = {stride, "1"}};
    arguments["a"] = as_batch(ordered);
    variant.workspace_bytes += fmt::format(" + 2 * m * {}", stride);
    variant.launches.insert(variant.launches.begin(), order_x(target, spec, ordered));
  }
  variant.launches.insert(
      variant.launches.begin(),
      dequantize_launch(target, layout, dense.a.element, {.extents = {n, stride}, .strides = {stride, "1"}},
                        DenseFor::forward));
  return variant;
}

}  // namespace wavesmith::kernels
