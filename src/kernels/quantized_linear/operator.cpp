#include <bit>
#include <numeric>
#include <span>

#include "kernels/gemm/operands.hpp"
#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/definition.hpp"
#include "wavesmith/operator/tuning_file.hpp"

namespace wavesmith::kernels {
namespace {

Signature quantized_linear_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  s.dtype("out_dtype", {bf16, f16, f32}, "dtype");
  s.dtype("bias_dtype", {f32, bf16, f16}, "dtype");
  const std::vector<NamedAxis> result = {"m", {"n", "is_gated ? out_features / 2 : out_features"}};
  s.input("x", {"m", "k"}, "dtype", "The activations.").contiguous_rows().at_least(1).merging_leading_axes();
  s.input("packed", {{"experts", "1"}, {"words", packed_words("out_features", "k")}}, "i32",
          "The weights, from `pack_weights`. The attributes must be those that it was given.")
      .contiguous_rows()
      .at_least(1);
  s.output("y", result, "out_dtype", "The result. With a gated epilogue it has half of out_features columns.")
      .contiguous_rows()
      .at_least(1)
      .merging_leading_axes()
      .in_place_with(epilogue_input_names());
  s.input("bias", {{"n", "out_features"}}, "bias_dtype", "A vector that is added to every row.")
      .optional()
      .dense();
  declare_epilogue_inputs(s, result);
  for (Declaration& input : std::span(s.declarations).last(max_epilogue_inputs)) input.merging_leading_axes();
  s.integer("out_features", 0, "N, the rows of the weights before they were packed.").within(0, 1 << 24);
  declare_packed_format(s);
  declare_epilogue(s);
  s.flag("constant_weights", false,
         "Promises that no kernel which may still be running writes the weights, so that their loads may "
         "start early.");
  s.require("k >= 1 && k <= 1048576 && m <= 16777216",
            "axis \"k\" of \"x\" must be from 1 to 2²⁰, and axis \"m\" at most 2²⁴; they are {k} and {m}.");
  s.require("ceil_div(m, 8) * ceil_div(out_features, 64) < 2147483648",
            "\"y\" is too large: it has {m} rows and {out_features} columns.");
  s.require("!is_gated || out_features % 2 == 0",
            "with a gated epilogue, \"out_features\" must be even, and it is {out_features}.");
  s.shardings = {{{"m"}, "!has_epilogue_function"}};
  return s;
}

Specialization specialize_quantized_linear(const Call& call) {
  QuantizedLinearSpec spec{call.axis("m"), call.axis("k"), std::max(call.row_alignment("x"), 2)};
  // The loaders for aligned rows take 32-bit offsets.
  if (call.tensor("x").strides[0] > usual_pitch_limit) spec.x_alignment = std::min(spec.x_alignment, 8);
  const auto vector_of_tensor = [&](const std::string& name) {
    const Tensor tensor = call.tensor(name);
    const std::int64_t aligned = std::max(call.row_alignment(name) / byte_size(call.dtype(name)), 1);
    return tensor.strides[1] == 1 ? std::gcd(std::gcd(aligned, tensor.extents[1]), 8) : 0;
  };
  spec.y_vector = static_cast<int>(std::max<std::int64_t>(vector_of_tensor("y"), 1));
  for (const std::string& name : epilogue_input_names()) {
    if (!call.has(name)) continue;
    if (call.dtype(name) == f64)
      throw Error(fmt::format("\"{}\" cannot hold f64, as the epilogue computes in f32.", name));
    if (vector_of_tensor(name) < spec.y_vector) spec.has_vector_inputs = false;
  }
  return {call, spec};
}

// Up to 128 tokens, the next power of two. Beyond, the next quarter of the way to it.
std::int64_t tokens_of_plan(std::int64_t m) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil(std::max<std::uint64_t>(m, 1)));
  if (power <= 32) return power == 2 ? 4 : power;
  const std::int64_t unit = power / (power <= 128 ? 4 : 8);
  return divided_up(m, unit) * unit;
}

Specialization with_tokens(const Specialization& like, std::int64_t m) {
  QuantizedLinearSpec spec = like.as<QuantizedLinearSpec>();
  spec.m = m;
  return {like, spec};
}

bool names_unpacking(const Settings& settings) {
  return settings.find("tile_m") != nullptr || settings.find("consumers") != nullptr ||
         settings.find("stages") != nullptr;
}

std::vector<Candidate> rank_quantized_linear(const RankRequest& request) {
  const StreamProblem problem = quantized_problem(request.spec);
  const StreamRequest work{.tokens = std::max<std::int64_t>(request.spec.as<QuantizedLinearSpec>().m, 1),
                           .compute_units = request.compute_units,
                           .pinned = request.pinned};
  const bool can_unpack = request.target.has(Feature::wgmma) && request.target.has(Feature::tma) &&
                          (!epilogue_of(request.spec).gated || problem.pairs % 8 == 0);
  if (request.pinned.find("dequantize") != nullptr) {
    request.pinned.require_names({"dequantize"});
    static_cast<void>(Choices(request.pinned).of("dequantize", {}, 1, 1));
    return {dequantized_candidate(request.target, request.spec, request.compute_units)};
  }
  if (names_unpacking(request.pinned)) {
    if (!can_unpack)
      throw Error("the unpacking pipeline needs wgmma, TMA, and gated halves of a multiple of 8 rows.");
    return rank_unpacking(request.target, problem, work, true);
  }
  std::vector<Candidate> ranked = rank_stream(request.target, problem, work);
  if (!request.pinned.empty() || work.tokens <= 8) return ranked;
  if (can_unpack) {
    std::ranges::copy(rank_unpacking(request.target, problem, work, true), std::back_inserter(ranked));
  } else if (work.tokens > 64) {
    ranked.push_back(dequantized_candidate(request.target, request.spec, request.compute_units));
  }
  std::ranges::sort(ranked, {}, &Candidate::seconds);
  return ranked;
}

std::vector<BundleVariant> build_quantized_linear(const Target& target, const Specialization& spec,
                                                  const Settings& configuration) {
  if (configuration.find("dequantize") != nullptr) return {quantized_linear_by_gemm(target, spec)};
  if (names_unpacking(configuration))
    return {quantized_linear_by_unpacking(target, spec, configuration.as<UnpackingConfig>())};
  return {quantized_linear_by_stream(target, spec, configuration.as<StreamConfig>())};
}

// A kernel for each of a few sizes, among which is the one that the bundle was asked for.
std::vector<BundleVariant> quantized_linear_for_any_m(const RankRequest& request, const TunedOn* tuned) {
  std::set<std::int64_t> ladder = {1, 8, 16, 32, 64, 128, 256, 1024, 4096};
  ladder.insert(std::max<std::int64_t>(request.spec.as<QuantizedLinearSpec>().m, 1));
  std::vector<BundleVariant> variants;
  Settings previous;
  for (const std::int64_t m : ladder) {
    const Specialization spec = with_tokens(request.spec, m);
    const std::optional<Settings> winner =
        tuned != nullptr ? tuned->file.find(tuned->device, spec) : std::nullopt;
    const Settings best = rank_quantized_linear({request.target, spec, winner.value_or(request.pinned),
                                                 request.compute_units})[0]
                              .configuration;
    if (best != std::exchange(previous, best))
      variants.push_back(build_quantized_linear(request.target, spec, best)[0]);
    variants.back().when = m == *ladder.rbegin() ? "1" : fmt::format("m <= {}", m);
  }
  for (BundleVariant& variant : variants)
    variant.name += variant.when == "1" ? ", for any other m" : ", for " + variant.when;
  return variants;
}

Operator define_quantized_linear() {
  return {
      .name = "quantized_linear",
      .description = "y = epilogue(x·wᵀ + bias), for weights of 4 or 8 bits that `pack_weights` has packed.",
      .signature = quantized_linear_signature(),
      .specialize = specialize_quantized_linear,
      .implementations = {{.name = "tiled", .rank = rank_quantized_linear, .build = build_quantized_linear}},
      .reference = quantized_linear_reference(),
      .guides = {"m"},
      .shared_plan = [](const Specialization& exact,
                        std::int64_t m) { return with_tokens(exact, tokens_of_plan(m)); },
      .bundle_variants = quantized_linear_for_any_m};
}

const OperatorRegistration quantized_linear_registration("quantized_linear", define_quantized_linear);

}  // namespace

StreamProblem quantized_problem(const Specialization& spec) {
  const auto& own = spec.as<QuantizedLinearSpec>();
  // Without rows nothing is launched, but a kernel is still built.
  const std::int64_t n = spec.integer("out_features") > 0 ? spec.integer("out_features") : 16;
  return {.activation = spec.dtype("x"),
          .packed = packed_format_of(spec),
          .n = n,
          .k = own.k,
          .pairs = epilogue_of(spec).gated ? n / 2 : neighbouring_pairs(n),
          .can_copy_x = own.x_alignment >= 16 && own.k % 8 == 0 && !spec.flag("act_order")};
}

}  // namespace wavesmith::kernels
