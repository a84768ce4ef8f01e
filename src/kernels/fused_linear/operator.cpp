// The operator "fused_linear": a linear layer for decode, with the norm before it, and the gated activation
// and the residual after it.
#include <cmath>

#include "kernels/fused_linear/exact_projection.hpp"
#include "kernels/gated_activation/gate.hpp"

namespace wavesmith::kernels {
namespace {

Signature fused_linear_signature() {
  Signature s;
  declare_projection_tensors(s);
  s.dtype("out_dtype", {bf16, f16, f32}, "dtype");
  s.define("outputs", "gated ? rows / 2 : rows");
  s.input("residual", {"tokens", {"columns", "outputs"}}, "out_dtype", "Added last.")
      .optional()
      .contiguous_rows();
  s.output("y", {"tokens", {"columns", "outputs"}}, "out_dtype", "The result.")
      .contiguous_rows()
      .in_place_with({"residual"});
  s.flag("gated", false,
         "The weights are the gate's rows and then the up projection's, and the result is activation(gate) · "
         "up.");
  declare_gate(s);
  declare_projection_attributes(s);
  s.require("!gated || rows % 2 == 0",
            "gated weights must have an even number of rows, and these have {rows}.");
  s.require("gated || activation_is_silu && !has_limit && !has_alpha",
            "\"activation\", \"limit\" and \"alpha\" go with \"gated\".");
  s.shardings = {{{"tokens"}}};
  return s;
}

std::int64_t linear_pairs(const Specialization& spec) {
  const std::int64_t rows = spec.as<ProjectionSpec>().rows;
  return spec.flag("gated") ? rows / 2 : neighbouring_pairs(rows);
}

ProjectionEpilogue linear_epilogue(const Builder& b, const Specialization& spec) {
  const Scalar element = spec.dtype("y");
  const bool is_gated = spec.flag("gated");
  const int outputs = static_cast<int>(spec.as<ProjectionSpec>().rows) / (is_gated ? 2 : 1);
  const TensorParam y = b.tensor_param("y", {element});
  const auto columns_of = [=](const PairPlace& place) {
    return is_gated ? std::vector{place.pair} : std::vector{place.rows.low, place.rows.high};
  };

  ProjectionEpilogue epilogue;
  if (is_gated) epilogue.rows = [=](const Value& pair) { return RowPair{pair, pair + outputs}; };
  // A thread reads only the elements that it writes, so the residual may be y.
  if (spec.has("residual")) {
    epilogue.preload = [=, residual = b.tensor_param("residual", {element})](const PairPlace& place) {
      std::vector<Value> loaded;
      for (const Value& column : columns_of(place)) {
        loaded.push_back(b.load_if(place.inside && column < outputs,
                                   residual.data + place.token * residual.strides[0] + column));
      }
      return loaded;
    };
  }
  epilogue.finish = [=, &spec](const PairPlace& place, const RowPair& sums,
                               const std::vector<Value>& loaded) {
    const std::vector<Value> columns = columns_of(place);
    const std::vector<Value> results =
        is_gated ? std::vector{Gate::of(spec)(sums.low, sums.high)} : std::vector{sums.low, sums.high};
    for (std::size_t i = 0; i < columns.size(); ++i) {
      b.store_if(place.inside && columns[i] < outputs, y.data + place.token * y.strides[0] + columns[i],
                 cast(spec.has("residual") ? results[i] + cast(loaded[i], f32) : results[i], element));
    }
  };
  return epilogue;
}

BundleVariant build_fused_linear(const Target& target, const Specialization& spec,
                                 const StreamProblem& problem, const StreamConfig& config) {
  return projection_variant(target, spec, problem, config,
                            [&](const Builder& b, const Value&) { return linear_epilogue(b, spec); });
}

void compare_fused_linear(const Call& call, Comparison& comparison) {
  const std::int64_t outputs = call.axis("outputs");
  const auto chosen =
      comparison.choose({call.axis("tokens"), outputs}, 16.0 * static_cast<double>(call.axis("k")));
  const ExactProjection projection(call, comparison, chosen[0]);
  for (const std::int64_t column : chosen[1]) {
    const std::vector<Expected> first = projection.row(column);
    const std::vector<Expected> up = call.flag("gated") ? projection.row(outputs + column) : first;
    for (std::size_t i = 0; i < first.size(); ++i) {
      Expected y = call.flag("gated") ? Gate::of(call).exactly(first[i], up[i]) : first[i];
      if (call.has("residual")) y.value += comparison.input("residual")(chosen[0][i], column);
      y.error += 0x1p-23 * std::abs(y.value);
      comparison.expect("y", {chosen[0][i], column}, y);
    }
  }
}

Operator define_fused_linear() {
  Operator op{
      .name = "fused_linear",
      .description =
          "A linear layer for a few tokens: y = residual + gate(RMSNorm(x) · weightᵀ + bias), where "
          "all but the product is optional.",
      .signature = fused_linear_signature(),
      .specialize = [](const Call& call) { return Specialization(call, projection_spec(call)); },
      .reference = {
          .compute = compare_fused_linear,
          .samples = {"tokens=1 n=48 k=512 norm_weight=1 gated=1 constant_weights=1",
                      "tokens=2 n=21 k=136 norm_weight=1 bias=1 residual=1 dtype=f16 out_dtype=f32",
                      ("tokens=7 n=0 k=256 weight=0 packed=1 out_features=40 zero_points=1 norm_weight=1 "
                       "bias=1 gated=1 activation=gelu_tanh constant_weights=1")},
          .shape = {"tokens", "n", "k"},
          .defaults = Settings::parse("weight=1"),
          .flops = projection_flops,
          .generate_for = generate_weights}};
  implement_projection(op, linear_pairs, build_fused_linear);
  return op;
}

const OperatorRegistration fused_linear_registration("fused_linear", define_fused_linear);

}  // namespace
}  // namespace wavesmith::kernels
