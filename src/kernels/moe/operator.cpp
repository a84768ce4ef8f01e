// A mixture-of-experts (MoE) layer, from the router's choices to the weighted sum of the experts' outputs.
#include <fmt/core.h>

#include "kernels/gated_activation/gate.hpp"
#include "kernels/moe/definition.hpp"

namespace wavesmith::kernels::moe {
namespace {

void declare_expert_weights(Signature& s) {
  s.input("gate_up", {"experts", "gate_up_rows", "hidden"}, "weight_dtype",
          "Each expert's gate projection, followed by its up projection.")
      .contiguous_rows()
      .optional()
      .only_with("down");
  s.input("down", {"experts", "hidden", {"intermediate", "intermediate"}}, "weight_dtype",
          "Each expert's down projection.")
      .contiguous_rows()
      .optional()
      .only_with("gate_up");
  const auto blocks = [](const std::string& name, const Formula& size) {
    return NamedAxis(name, fmt::format("ceil_div({}, {})", size, weight_block));
  };
  s.input("gate_up_scales",
          {"experts", blocks("gate_up_blocks", "2 * intermediate"), blocks("hidden_blocks", "hidden")}, "f32",
          "For fp8 weights: a factor for each 128×128 block.")
      .optional()
      .only_with("down_scales");
  s.input("down_scales",
          {"experts", blocks("hidden_blocks", "hidden"), blocks("intermediate_blocks", "intermediate")},
          "f32", "The same for `down`.")
      .optional()
      .only_with("gate_up_scales");
  s.input("packed_gate_up", {"experts", {"gate_up_words", packed_words("2 * intermediate", "hidden")}}, "i32",
          "In place of `gate_up`, from `pack_weights`.")
      .contiguous_rows()
      .optional()
      .only_with("packed_down");
  s.input("packed_down", {"experts", {"down_words", packed_words("hidden", "intermediate")}}, "i32",
          "In place of `down`, in the same format.")
      .contiguous_rows()
      .optional()
      .only_with("packed_gate_up");
}

Signature moe_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  s.dtype("weight_dtype", {bf16, f16, e4m3, e4m3fnuz}, "dtype");
  s.dtype("id_dtype", {i32, i64});
  s.dtype("routing_dtype", {f32, bf16, f16});
  s.input("x", {"tokens", "hidden"}, "dtype", "The tokens.").contiguous_rows().merging_leading_axes();
  s.input("expert_ids", {"tokens", "top_k"}, "id_dtype",
          "Each token's experts. An id of -1 is skipped, and any other that is out of range makes the token "
          "NaN.")
      .merging_leading_axes();
  s.input("expert_weights", {"tokens", "top_k"}, "routing_dtype", "The factors of those experts' outputs.")
      .merging_leading_axes();
  s.output("y", {"tokens", "hidden"}, "dtype", "The result.")
      .contiguous_rows()
      .merging_leading_axes()
      .in_place_with({"x", "residual"});
  declare_expert_weights(s);
  s.input("gate_up_bias", {"experts", {"gate_up_rows", "2 * intermediate"}}, "dtype",
          "Is added before the activation.")
      .optional();
  s.input("down_bias", {"experts", "hidden"}, "dtype", "Is added to each expert's output, before its weight.")
      .optional();
  s.input("residual", {"tokens", "hidden"}, "dtype",
          "Is added to the result, as a shared expert's output may be.")
      .contiguous_rows()
      .merging_leading_axes()
      .optional();
  declare_gate(s);
  s.flag("interleaved", false,
         "The even rows of `gate_up` are the gates and the odd ones the up projections.");
  s.flag("quantize_activations", false,
         "Lets many tokens be multiplied in fp8, with a scale for each token and 128 elements. It needs fp8 "
         "weights.");
  s.integer("intermediate_size", {}, "An expert's width, which packed weights do not show.")
      .within(1, 1 << 20);
  declare_packed_format(s, {"plain"});

  s.define("intermediate", "has_gate_up ? gate_up_rows / 2 : intermediate_size");
  s.define("slots", "tokens * top_k");
  s.require("has_gate_up != has_packed_gate_up",
            "give either \"gate_up\" and \"down\", or \"packed_gate_up\" and \"packed_down\".");
  s.require("has_packed_gate_up != weight_format_is_plain && has_packed_gate_up == has_intermediate_size",
            "packed weights, and only those, need a \"weight_format\" and an \"intermediate_size\".");
  s.require("gate_up_rows % 2 == 0",
            "axis \"gate_up_rows\" of \"gate_up\" must be even, and it is {gate_up_rows}.");
  s.require("experts >= 1 && experts <= 4096", "there must be 1 to 4096 experts, and there are {experts}.");
  s.require("top_k >= 1 && top_k <= 64",
            "axis \"top_k\" of \"expert_ids\" must be 1 to 64, and it is {top_k}.");
  s.require("hidden >= 1 && intermediate >= 1 && max(hidden, intermediate) <= 1048576",
            "the hidden and intermediate sizes must be 1 to 2^20, and they are {hidden} and {intermediate}.");
  s.require("slots * ceil_div(max(hidden, intermediate), 8) < 2147483648 && slots <= 268435456",
            "{tokens} tokens with {top_k} experts each are too many for one call.\n  Split the batch.");
  s.require("!quantize_activations || (has_gate_up_scales && hidden % 16 == 0 && intermediate % 16 == 0)",
            "\"quantize_activations\" needs fp8 weights, whose sizes are multiples of 16.");
  s.shardings = {{{"tokens"}}};
  return s;
}

void check_weight_types(const Call& call) {
  const bool holds_fp8 = call.has("gate_up") && is_fp8(call.dtype("gate_up"));
  if (call.has("gate_up") && !holds_fp8) require_dtype("gate_up", call.dtype("gate_up"), call.dtype("x"));
  if (holds_fp8 != call.has("gate_up_scales"))
    throw Error(R"(fp8 weights, and only those, need "gate_up_scales" and "down_scales".)");
}

Specialization specialize_moe(const Call& call) {
  check_weight_types(call);
  const auto size = [&](const char* axis) { return static_cast<int>(call.axis(axis)); };
  const auto alignment = [&](std::initializer_list<const char*> names) {
    int least = 16;
    for (const char* name : names) {
      if (call.has(name)) least = std::min(least, call.row_alignment(name));
    }
    return least;
  };
  return {call,
          MoeSpec{call.axis("tokens"), size("hidden"), size("intermediate"), size("experts"), size("top_k"),
                  alignment({"x"}), alignment({"gate_up", "down"}), alignment({"y", "residual"})}};
}

Specialization with_tokens(const Specialization& given, std::int64_t tokens) {
  MoeSpec spec = given.as<MoeSpec>();
  spec.tokens = shared_token_count(spec, tokens);
  return {given, spec};
}

std::vector<BundleVariant> build_moe(const Target& target, const Specialization& spec,
                                     const Settings& settings) {
  const auto config = settings.as<MoeConfig>();
  return {build_variant(Experts(target, spec, config), config)};
}

// One variant for each count of tokens at which the choice changes, among the powers of four.
std::vector<BundleVariant> variants_for_any_tokens(const RankRequest& request, const TunedOn* tuned) {
  const auto& sizes = request.spec.as<MoeSpec>();
  const std::int64_t most = shared_token_count(sizes, INT32_MAX);
  std::set<std::int64_t> counts = {shared_token_count(sizes, sizes.tokens), most};
  for (std::int64_t tokens = 1; tokens < most; tokens *= 4) counts.insert(tokens);
  std::vector<BundleVariant> variants;
  Settings previous;
  for (const std::int64_t tokens : counts) {
    const Specialization spec = with_tokens(request.spec, tokens);
    const std::optional<Settings> winner =
        tuned != nullptr ? tuned->file.find(tuned->device, spec) : std::nullopt;
    const Settings chosen =
        rank_moe({request.target, spec, winner.value_or(request.pinned), request.compute_units})
            .front()
            .configuration;
    if (std::exchange(previous, chosen) != chosen) {
      variants.push_back(build_moe(request.target, spec, chosen).front());
      variants.back().name += fmt::format(" for {} tokens", tokens);
    }
    variants.back().when = tokens == most ? "1" : fmt::format("tokens <= {}", tokens);
  }
  return variants;
}

Operator define_moe() {
  return {.name = "moe",
          .description =
              "A mixture-of-experts layer: y = Σ weight · down(activation(gate(x)) · up(x)) over each "
              "token's experts.",
          .signature = moe_signature(),
          .specialize = specialize_moe,
          .implementations = {{.name = "grouped by expert", .rank = rank_moe, .build = build_moe}},
          .reference = moe_reference(),
          .guides = {"tokens"},
          .shared_plan = with_tokens,
          .bundle_variants = variants_for_any_tokens};
}

const OperatorRegistration moe_registration("moe", define_moe);

}  // namespace
}  // namespace wavesmith::kernels::moe
