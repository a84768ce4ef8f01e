// `pack_weights` turns a checkpoint's tensors into the layout that the matrix kernels read.
#include <fmt/format.h>

#include "kernels/pack_weights/checkpoint.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

Signature pack_weights_signature() {
  Signature s;
  s.dtype("code_dtype", {i32, u8});
  s.dtype("scales_dtype", {bf16, f16, f32, u8}, "code_dtype");
  s.dtype("index_dtype", {i32, i64});
  s.input("qweight",
          {"experts",
           {"code_rows", "format_is_awq ? k : n_major ? n : k_words"},
           {"code_columns", "format_is_awq ? n_words : n_major ? k_words : n"}},
          "code_dtype",
          "The codes, in i32: [K, N/8] for AWQ, [K/8, N] for GPTQ, and [N, K/8] for compressed-tensors, with "
          "4 in place of 8 for int8. MXFP4's blocks are u8 [N, K/2].")
      .at_least(2);
  s.input("scales",
          {"experts", {"scale_rows", "n_major ? n : groups"}, {"scale_columns", "n_major ? groups : n"}},
          "scales_dtype",
          "[groups, N] for AWQ and GPTQ, and [N, groups] for the others. MXFP4's are exponent bytes.")
      .at_least(2);
  s.input("qzeros",
          {"experts",
           {"zero_rows", "n_major ? n_words : groups"},
           {"zero_columns", "n_major ? groups : n_words"}},
          "i32", "With `zero_points`, those. They lie as the scales do, and are packed along N.")
      .at_least(2)
      .optional();
  s.input(
       "g_idx", {"experts", {"inputs", "k"}}, "index_dtype",
       "With `act_order`, the group of each input. Every group but the last must have `group_size` inputs, "
       "or the packed weights give NaN.")
      .at_least(1)
      .optional();
  s.output("packed", {"experts", {"words", packed_words("n", "k")}}, "i32",
           "The packed weights, for this chip and this release only.")
      .at_least(1)
      .contiguous_rows();
  s.choice("format", {"awq", "gptq", "gptq_v2", "compressed_tensors", "mxfp4"}, "The checkpoint's format.");
  s.integer("out_features", std::nullopt, "N, the layer's outputs. It is required.").within(1, 1 << 30);
  s.integer("in_features", std::nullopt, "K, the layer's inputs. It is required.").within(1, 1 << 30);
  declare_packed_format(s);

  s.define("n", "out_features");
  s.define("k", "in_features");
  s.define("n_major", "format_is_compressed_tensors || format_is_mxfp4");
  s.define("codes_per_word", "weight_format_is_mxfp4 ? 2 : weight_format_is_int8 ? 4 : 8");
  s.define("n_words", "ceil_div(n, codes_per_word)");
  s.define("k_words", "ceil_div(k, codes_per_word)");
  s.define("groups", "weight_format_is_mxfp4 ? k / 32 : group_size == 0 ? 1 : ceil_div(k, group_size)");
  s.require("has_out_features && has_in_features", "\"out_features\" and \"in_features\" must be given.");
  s.require("format_is_mxfp4 == weight_format_is_mxfp4",
            "\"format\" and \"weight_format\" must both be mxfp4, or neither.");
  s.require("!format_is_mxfp4 || k % 32 == 0",
            "with MXFP4, \"in_features\" must be a multiple of 32, and it is {k}.");
  s.require("has_qzeros || !zero_points", "\"qzeros\" is missing, and \"zero_points\" is set.");
  s.require("zero_points || !has_qzeros", "\"qzeros\" can be given only with \"zero_points\" set.");
  s.require("has_g_idx || !act_order", "\"g_idx\" is missing, and \"act_order\" is set.");
  s.require("act_order || !has_g_idx", "\"g_idx\" can be given only with \"act_order\" set.");
  s.shardings = {{{"experts"}}};
  return s;
}

Specialization specialize_pack_weights(const Call& call) {
  const Checkpoint checkpoint(call);
  require_dtype("qweight", call.dtype("qweight"), checkpoint.format == CheckpointFormat::mxfp4 ? u8 : i32);
  if (checkpoint.format == CheckpointFormat::mxfp4 || call.dtype("scales") == u8)
    require_dtype("scales", call.dtype("scales"), checkpoint.packed.scale);
  if (call.dtype("scales") != checkpoint.packed.scale) {
    throw Error(fmt::format("\"scales\" holds {0}, and \"scale_dtype\" is {1}.\n  Set it to {0}.",
                            name_of(call.dtype("scales")), name_of(checkpoint.packed.scale)));
  }
  return Specialization(call);
}

Operator define_pack_weights() {
  return {
      .name = "pack_weights",
      .description =
          "Repacks a checkpoint's quantised weights for `quantized_linear` and `moe`, which take the same "
          "`weight_format`, `group_size`, `scale_dtype`, `zero_points` and `act_order`.",
      .signature = pack_weights_signature(),
      .specialize = specialize_pack_weights,
      .implementations = {{.name = "thread for each 32 weights",
                           .rank = among({"threads=256", "threads=128"}),
                           .build = build_weight_packing}},
      .reference = {
          .compute = compare_packed_weights,
          .samples =
              {("format=gptq experts=2 out_features=24 in_features=200 group_size=64 qzeros=1 "
                "zero_points=1 g_idx=1 act_order=1"),
               ("format=awq out_features=72 in_features=256 scales_dtype=f16 scale_dtype=f16 qzeros=1 "
                "zero_points=1"),
               ("format=gptq_v2 out_features=12 in_features=192 weight_format=int8 group_size=96 qzeros=1 "
                "zero_points=1"),
               ("format=compressed_tensors out_features=13 in_features=147 group_size=0 scales_dtype=f32 "
                "scale_dtype=f32 qzeros=1 zero_points=1 transposed=qweight"),
               "format=compressed_tensors out_features=16 in_features=130 weight_format=int8",
               "format=mxfp4 weight_format=mxfp4 code_dtype=u8 experts=3 out_features=17 in_features=160"},
          .shape = {"out_features", "in_features"},
          .defaults = Settings::parse("experts=1"),
          .generate = generate_checkpoint}};
}

const OperatorRegistration pack_weights_registration("pack_weights", define_pack_weights);

}  // namespace

Checkpoint::Checkpoint(const Bindings& bindings)
    : format(static_cast<CheckpointFormat>(bindings.choice_index("format"))),
      packed(packed_format_of(bindings).value()),
      bits(packed.code == WeightCode::int8 ? 8 : 4),
      n(bindings.integer("out_features")),
      k(bindings.integer("in_features")),
      group_size(format == CheckpointFormat::mxfp4 ? 32 : bindings.integer("group_size")) {
  if (group_size == 0) group_size = ceil_div(k, PackedLayout::step) * PackedLayout::step;
}

std::uint32_t Checkpoint::zero_word_offset() const {
  if (format != CheckpointFormat::gptq) return 0;
  return bits == 4 ? 0x11111111 : 0x01010101;
}

}  // namespace wavesmith::kernels
