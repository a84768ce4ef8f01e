// The operators "quantize" and "quantize_mx", which make `gemm`'s narrow operands and their scales. They
// differ in their formats and in the type of their scales, and share their kernels.
#include <numeric>

#include <fmt/core.h>

#include "kernels/gated_activation/halves.hpp"
#include "kernels/quantize/definition.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

// The names are those of `gemm`, and each list starts with its operator's default.
constexpr std::array<std::pair<const char*, Scaling>, 4> f32_scalings = {{{"row", Scaling::row},
                                                                          {"tensor", Scaling::tensor},
                                                                          {"row_block", Scaling::row_block},
                                                                          {"block", Scaling::block}}};
constexpr std::array<std::pair<const char*, Scaling>, 4> mx_scalings = {{{"mx_e2m1", Scaling::mx_e2m1},
                                                                         {"mx_fp8", Scaling::mx_fp8},
                                                                         {"mx_e2m3", Scaling::mx_e2m3},
                                                                         {"mx_e3m2", Scaling::mx_e3m2}}};

Declaration& batch_of_matrices(Declaration& tensor) { return tensor.contiguous_rows().at_least(1); }

void declare_scaling(Signature& s, const auto& scalings, const char* description) {
  std::vector<std::string> names;
  for (const auto& scaling : scalings) names.emplace_back(scaling.first);
  s.choice("scaling", names, description);
}

void declare_f32_scales(Signature& s) {
  s.dtype("out_dtype", {e4m3, e5m2, e4m3fnuz, e5m2fnuz, i8});
  batch_of_matrices(s.output("y", {"batch", "rows", {"columns", "width"}}, "out_dtype",
                             "The values over their scales, in i8 or the chip's own fp8."));
  s.output("scales",
           {"batch",
            {"rows", "scaling_is_tensor ? 1 : scaling_is_block ? ceil_div(rows, 128) : rows"},
            {"blocks", "scaling_is_row_block || scaling_is_block ? ceil_div(width, 128) : 1"}},
           "f32", "The scales, with any strides. One is NaN if a value that it covers is not finite.")
      .at_least(1);
  declare_scaling(
      s, f32_scalings,
      "A scale covers a row, a matrix, 128 elements of a row, or a block of 128×128, as in gemm.");
  s.flag("power_of_two", false, "Rounds each scale up to a power of two.");
  s.input("fixed_scale", {{"one", "1"}}, "f32", "The scale to use, for static quantisation. Values saturate.")
      .optional()
      .dense();
  s.require("!has_fixed_scale || (scaling_is_tensor && !power_of_two)",
            "\"fixed_scale\" needs the \"scaling\" tensor, and takes no \"power_of_two\".");
  s.shardings = {{{"batch"}}, {{"rows"}, "scaling_is_row || scaling_is_row_block"}};
}

void declare_mx_scales(Signature& s) {
  s.dtype("out_dtype", {u8, e4m3, e5m2, e4m3fnuz, e5m2fnuz});
  batch_of_matrices(s.output(
      "y", {"batch", "rows", {"bytes", "width * (scaling_is_mx_e2m1 ? 4 : scaling_is_mx_fp8 ? 8 : 6) / 8"}},
      "out_dtype", "The values over their scales: fp8, or u8 that holds fp6 or fp4 from its lowest bit."));
  s.output(
       "scales", {"batch", "rows", {"blocks", "width / 32"}}, "u8",
       "The E8M0 scale of each 32 values, with any strides. It is 255 (NaN) if one of them is not finite.")
      .at_least(1);
  declare_scaling(s, mx_scalings, "The MX format, as in gemm.");
  s.choice(
      "scale_rounding", {"up", "down"},
      "With up, no value saturates. down is the rule of the OCP specification, with which the largest may.");
  s.require("width % 32 == 0",
            "the rows that come of \"x\" have {width} values, which is not whole MX blocks of 32.");
  s.shardings = {{{"batch"}}, {{"rows"}}};
}

Signature quantize_signature(bool is_mx) {
  Signature s;
  const std::vector<NamedAxis> axes = {"batch", "rows", "columns"};
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("weight_dtype", {bf16, f16, f32}, "dtype");
  batch_of_matrices(s.input("x", axes, "dtype", "The input."));
  if (is_mx) {
    declare_mx_scales(s);
  } else {
    declare_f32_scales(s);
  }

  s.input("norm_weight", {"columns"}, "weight_dtype", "Quantises the RMSNorm of x, with this weight.")
      .optional()
      .dense();
  s.real("epsilon", 1e-5, "The norm's constant under the square root.").at_run_time().within(0, 3.4e38);
  batch_of_matrices(s.input("residual", axes, "dtype",
                            "It is added to x before the norm, and the sum is rounded to their type."))
      .optional()
      .only_with("norm_weight");
  batch_of_matrices(s.output("sum", axes, "dtype", "Receives x + residual."))
      .optional()
      .only_with("residual")
      .in_place_with({"x", "residual"});

  s.flag("gated", false,
         "Quantises the gated activation of x, which holds the gate and then the up projection.");
  batch_of_matrices(s.input("up", axes, "dtype", "The up projection, if x is the gate alone.")).optional();
  declare_halves(s, "gated");
  declare_gate(s);
  s.require("gated || (activation_is_silu && !has_limit && !has_alpha && !has_up && !interleaved)",
            "\"activation\", \"limit\", \"alpha\", \"up\" and \"interleaved\" need \"gated\".");
  s.require("!(gated && has_norm_weight)", "give \"gated\" or \"norm_weight\", not both.");
  s.require("batch <= 65535 && columns <= 1073741824",
            "\"x\" has at most 65535 matrices and 1073741824 columns, not {batch} and {columns}.");
  return s;
}

Specialization specialize_quantize(const Call& call) {
  QuantizeSpec spec{.width = call.axis("width"),
                    .input = call.dtype("x"),
                    .quantizer = quantizer_of(call),
                    .adds_residual = call.has("residual"),
                    .stores_sum = call.has("sum")};
  const Quantizer& quantizer = spec.quantizer;
  if (quantizer.bits() < 8) {
    require_dtype("y", quantizer.element, u8);
  } else if (quantizer.is_mx()) {
    require_dtype("y", quantizer.element, std::array{e4m3, e5m2, e4m3fnuz, e5m2fnuz});
  }
  spec.has_fixed_scale = !quantizer.is_mx() && call.has("fixed_scale");
  if (call.has("norm_weight")) spec.norm_weight = call.dtype("norm_weight");
  if (call.flag("gated")) spec.gate = Gate::of(call);
  if (call.flag("interleaved")) spec.up = QuantizeSpec::Up::odd_columns;
  if (call.has("up")) spec.up = QuantizeSpec::Up::own_tensor;

  spec.vector = static_cast<int>(std::gcd(spec.width, 8));
  for (const char* name : {"x", "up", "residual", "sum", "norm_weight"}) {
    if (call.has(name) && call.row_alignment(name) < 16)
      spec.vector =
          std::min(spec.vector, std::max(call.row_alignment(name) / byte_size(call.dtype(name)), 1));
  }
  const int run_bytes = quantizer.run() * quantizer.bits() / 8;
  spec.store_bytes = static_cast<int>(std::gcd(spec.width, std::gcd(run_bytes, call.row_alignment("y"))));
  Settings fields;
  fields.set("width", spec.width);
  fields.set("vector", spec.vector);
  fields.set("store_bytes", spec.store_bytes);
  return Specialization(call, fields, spec);
}

// "share" is how many values a thread holds. With 0, that depends on the size.
std::vector<BundleVariant> build_quantize(const Target& target, const Specialization& given,
                                          const Settings& configuration) {
  const auto& spec = given.as<QuantizeSpec>();
  if (const int share = configuration.get<int>("share"); share > 0)
    return {quantize_variant(target, spec, share)};
  // The order of a norm's sum must not depend on the number of rows.
  if (spec.norm_weight) return {quantize_variant(target, spec, 16)};
  // Until the chip is full, more threads shorten the latency.
  BundleVariant few = quantize_variant(target, spec, 8);
  few.name = "few values";
  few.when = "batch * rows * width <= compute_units * 8192";
  return {few, quantize_variant(target, spec)};
}

Operator quantize_operator(bool is_mx, const char* description, std::vector<Sample> samples,
                           const char* defaults) {
  return {.name = is_mx ? "quantize_mx" : "quantize",
          .description = description,
          .signature = quantize_signature(is_mx),
          .specialize = specialize_quantize,
          .implementations = {{.name = "values in registers",
                               .rank = among({"share=0", "share=32", "share=16", "share=8", "share=64"}),
                               .build = build_quantize}},
          .reference = {.compute = compare_quantized,
                        .samples = std::move(samples),
                        .shape = {"rows", "columns"},
                        .defaults = Settings::parse(defaults)}};
}

Operator define_quantize() {
  return quantize_operator(
      false,
      "Quantises to fp8 or i8, with scales as gemm takes them: x alone, its RMSNorm, or its gated "
      "activation.",
      {"rows=5 columns=1200", "rows=3 columns=400 scaling=row_block gated=1 power_of_two=1 transposed=scales",
       "rows=3 columns=70 out_dtype=i8 norm_weight=1 residual=1 sum=1 dtype=f16",
       "batch=2 rows=3 columns=33 scaling=tensor dtype=f32 out_dtype=i8",
       "rows=130 columns=136 scaling=block",
       "rows=2 columns=48 scaling=tensor fixed_scale=1 gated=1 interleaved=1 activation=gpt_oss"},
      "batch=1 out_dtype=fp8");
}

Operator define_quantize_mx() {
  return quantize_operator(
      true,
      "Quantises to a microscaling (MX) format, as gemm takes it: x alone, its RMSNorm, or its gated "
      "activation.",
      {"rows=5 columns=288",
       "rows=3 columns=96 scaling=mx_fp8 out_dtype=fp8 norm_weight=1 scale_rounding=down",
       "rows=3 columns=64 scaling=mx_e2m3 gated=1 up=1",
       "batch=2 rows=2 columns=32 scaling=mx_e3m2 dtype=f32"},
      "batch=1");
}

const OperatorRegistration quantize_registration("quantize", define_quantize);
const OperatorRegistration quantize_mx_registration("quantize_mx", define_quantize_mx);

}  // namespace

Quantizer quantizer_of(const Bindings& given) {
  const int choice = given.choice_index("scaling");
  if (given.dtype("scales") == f32) {
    return {given.dtype("y"), f32_scalings.at(choice).second,
            given.flag("power_of_two") ? ScaleRounding::up : ScaleRounding::none};
  }
  return {given.dtype("y"), mx_scalings.at(choice).second,
          given.choice("scale_rounding") == "up" ? ScaleRounding::up : ScaleRounding::down};
}

}  // namespace wavesmith::kernels
