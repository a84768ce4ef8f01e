// `quantize_weights` rounds weights to int4, int8 or MXFP4, in the tensors that a checkpoint would have.
#include "kernels/quantize_weights/definition.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

Signature quantize_weights_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("code_dtype", {i32, u8});
  s.dtype("scales_dtype", {bf16, f16, f32, u8}, "dtype");
  s.input("weight", {"experts", "n", "k"}, "dtype", "The weights, with any strides.").at_least(2);
  s.output("qweight", {"experts", "n", {"k_words", "ceil_div(k, codes_per_word)"}}, "code_dtype",
           "The codes: compressed-tensors' `weight_packed` in i32, or MXFP4's blocks in u8.")
      .at_least(2)
      .contiguous_rows();
  s.output("scales", {"experts", "n", {"scale_columns", "groups"}}, "scales_dtype",
           "Each group's scale, or MXFP4's exponent in u8. A group with a NaN or an infinity gets NaN.")
      .at_least(2);
  s.output("qzeros", {"experts", {"n_words", "ceil_div(n, codes_per_word)"}, {"zero_columns", "groups"}},
           "i32",
           "If it is given, the rounding is asymmetric, and these are its zero points, packed along N.")
      .at_least(2)
      .optional();
  s.choice("weight_format", {"int4", "int8", "mxfp4"}, "What to round to.");
  s.integer(
       "group_size", 128,
       "The weights along K that share an integer format's scale: a multiple of 32, or 0 for all of them.")
      .within(0, 1 << 30);
  s.define("codes_per_word", "weight_format_is_mxfp4 ? 2 : weight_format_is_int8 ? 4 : 8");
  s.define("groups", "weight_format_is_mxfp4 ? k / 32 : group_size == 0 ? 1 : ceil_div(k, group_size)");
  s.require("group_size % 32 == 0", "\"group_size\" must be a multiple of 32, or 0, and it is {group_size}.");
  s.require("!weight_format_is_mxfp4 || k % 32 == 0",
            "with MXFP4, axis \"k\" of \"weight\" must be a multiple of 32, and it is {k}.");
  s.require("!weight_format_is_mxfp4 || !has_qzeros", "MXFP4 has no zero points, so it has no \"qzeros\".");
  s.shardings = {{{"experts"}}};
  return s;
}

Specialization specialize_quantize_weights(const Call& call) {
  const bool is_mxfp4 = WeightRounding(call).is_mxfp4;
  require_dtype("qweight", call.dtype("qweight"), is_mxfp4 ? u8 : i32);
  require_dtype("scales", call.dtype("scales"), is_mxfp4 ? std::vector{u8} : std::vector{bf16, f16, f32});
  return {call, WeightQuantizerSpec{call.axis("k") % 8 == 0 && call.tensor("weight").strides.back() == 1 &&
                                    call.row_alignment("weight") == 16}};
}

Operator define_quantize_weights() {
  return {.name = "quantize_weights",
          .description =
              "Rounds weights to the nearest int4, int8 or MXFP4. `pack_weights` takes the results, in the "
              "format compressed_tensors or mxfp4.",
          .signature = quantize_weights_signature(),
          .specialize = specialize_quantize_weights,
          .implementations = {{.name = "wave for each group of a few rows",
                               .rank = among({"threads=256", "threads=128"}),
                               .build = build_weight_quantizer}},
          .reference = {.compute = compare_quantized_weights,
                        .samples = {"experts=2 n=12 k=320",
                                    "n=11 k=77 group_size=32 qzeros=1 dtype=f16 transposed=weight",
                                    "n=6 k=203 weight_format=int8 group_size=0 qzeros=1 dtype=f32",
                                    "n=8 k=128 weight_format=int8 group_size=64 scales_dtype=f32",
                                    "experts=2 n=9 k=96 weight_format=mxfp4 code_dtype=u8 scales_dtype=u8"},
                        .shape = {"n", "k"},
                        .defaults = Settings::parse("experts=1")}};
}

const OperatorRegistration quantize_weights_registration("quantize_weights", define_quantize_weights);

}  // namespace

WeightRounding::WeightRounding(const Bindings& bindings)
    : is_mxfp4(bindings.choice("weight_format") == "mxfp4"),
      has_zero_points(bindings.has("qzeros")),
      bits(bindings.choice("weight_format") == "int8" ? 8 : 4),
      group_size(is_mxfp4 ? 32 : bindings.integer("group_size")),
      scale_type(bindings.dtype("scales")) {}

}  // namespace wavesmith::kernels
