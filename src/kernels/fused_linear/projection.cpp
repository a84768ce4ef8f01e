#include "kernels/fused_linear/projection.hpp"

#include <bit>

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "kernels/fused_linear/input_norm.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/operator/tuning_file.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

// Each block that normalises reads all of x once more. Beyond this many tokens a kernel of its own is
// cheaper.
constexpr int most_tokens_to_normalize = 2;
constexpr int most_block_tokens = 32;
constexpr int normalizing_threads = 256;

TensorParam rows_param(const Builder& b, const char* name, Scalar element, int rank, int alignment) {
  return b.tensor_param(name, {.element = element, .rank = rank, .alignment = alignment});
}

// Small operands would otherwise come from DRAM after the wait, behind all the weights that are in flight.
void prefetch_vector(const Builder& b, const Value& data, std::int64_t count) {
  const int line = 128 / byte_size(data.type().element);
  b.for_range(b.thread_id() * line, select(b.block_id() == 0, static_cast<int>(count), b.constant(i32, 0)),
              b.options().threads * line, [&](const Value& index) { prefetch_to_l2(data + index); });
}

// A block for each token.
Kernel build_normalization(const Target& target, const Specialization& given) {
  const auto& spec = given.as<ProjectionSpec>();
  const Scalar element = given.dtype("x");
  const Builder b(given.op().name + "_norm", target, {.threads = normalizing_threads});
  const TensorParam x = rows_param(b, "x", element, 2, spec.alignment);
  const TensorParam weight = rows_param(b, "norm_weight", element, 1, spec.alignment);
  const Value normalized = b.param("normalized", pointer_to(element));
  const StreamProblem in_order{.activation = element, .k = spec.k};
  InputNorm norm(b, given, 1);
  const Value token = cast(b.block_id(), i64), row = x.data + token * x.strides[0];
  prefetch_vector(b, weight.data, spec.k);
  follow_previous_kernel(b, given);
  norm.measure(row, x.strides[0], b.constant(i32, 1));
  b.for_range(b.thread_id() * 8, static_cast<int>(spec.k), normalizing_threads * 8, [&](const Value& column) {
    const XPlace place{b.constant(i32, 0), column, b.constant(i1, true)};
    b.store(normalized + token * (ceil_div(spec.k, 8) * 8) + column,
            norm.apply(place.token, load_x(b, in_order, {}, row, spec.alignment, place),
                       load_x(b, in_order, {}, weight.data, spec.alignment, place)));
  });
  return b.finish();
}

Kernel build_projection(
    const Target& target, const Specialization& given, const StreamProblem& problem,
    const StreamConfig& config, bool normalizes,
    const std::function<ProjectionEpilogue(const Builder&, const Value&)>& make_epilogue) {
  const auto& spec = given.as<ProjectionSpec>();
  const Scalar element = problem.activation;
  const Builder b(given.op().name, target, config.kernel_options(target));
  const TensorParam x = rows_param(b, "x", element, 2, spec.alignment);
  const TensorParam weights =
      problem.packed ? rows_param(b, "packed", i32, 2, 16) : rows_param(b, "weight", element, 2, 16);
  const Value norm_weight =
      normalizes ? rows_param(b, "norm_weight", element, 1, spec.alignment).data : Value();
  const Value bias = given.has("bias") ? b.param("bias", pointer_to(element)) : Value();
  const Value tokens = cast(x.extents[0], i32);
  const ProjectionEpilogue epilogue = make_epilogue(b, tokens);
  const WeightStream stream(b, problem, config);
  std::optional<InputNorm> norm;
  if (normalizes) norm.emplace(b, given, config.tokens);

  const Value first_token = b.block_id(1) * config.tokens;
  const Value first_row = x.data + first_token * x.strides[0];
  const auto in_call = [&](PairPlace place) {
    place.token = place.token + first_token;
    return place;
  };
  StreamBlock block{.weights = weights.data,
                    .row_stride = weights.strides[0],
                    .first_pair = quotient_of(b.block_id(), config.splits) * config.pairs_per_block(),
                    .token_count = min(tokens - first_token, config.tokens),
                    .rows = epilogue.rows,
                    .loads_early = given.flag("constant_weights")};
  if (block.loads_early) declare_constant(weights.data);
  if (target.has(Feature::programmatic_dependent_launch)) {
    if (norm) prefetch_vector(b, norm_weight, problem.k);
    if (!bias.empty()) prefetch_vector(b, bias, problem.n);
    block.wait = [&] { follow_previous_kernel(b, given); };
  }
  block.load = [&](const XPlace& place) {
    std::vector<Value> loaded = {
        load_x(b, problem, weights.data, first_row + place.token * x.strides[0], spec.alignment, place)};
    if (norm) loaded.push_back(load_x(b, problem, weights.data, norm_weight, spec.alignment, place));
    return loaded;
  };
  block.x_address = [&](const XPlace& place) {
    return first_row + place.token * x.strides[0] + place.column;
  };
  if (norm) {
    block.prepare = [&] { norm->measure(first_row, x.strides[0], block.token_count); };
    block.convert = [&](const XPlace& place, const std::vector<Value>& loaded) {
      return select(place.inside, norm->apply(place.token, loaded[0], loaded[1]), 0);
    };
  }
  block.preload = [&](const PairPlace& place) {
    std::vector<Value> loaded = epilogue.preload ? epilogue.preload(in_call(place)) : std::vector<Value>();
    if (bias.empty()) return loaded;
    for (const Value& row : {place.rows.low, place.rows.high})
      loaded.push_back(b.load_if(place.inside && row < static_cast<int>(problem.n), bias + row));
    return loaded;
  };
  block.finish = [&](const PairPlace& place, RowPair sums, const std::vector<Value>& loaded) {
    if (!bias.empty())
      sums = {sums.low + cast(loaded[loaded.size() - 2], f32), sums.high + cast(loaded.back(), f32)};
    epilogue.finish(in_call(place), sums, loaded);
  };
  stream.multiply(block);
  return b.finish();
}

Specialization for_tokens(const Specialization& given, std::int64_t tokens) {
  ProjectionSpec spec = given.as<ProjectionSpec>();
  spec.tokens = static_cast<std::int64_t>(
      std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(tokens, most_block_tokens)));
  return {given, spec};
}

}  // namespace

void declare_projection_tensors(Signature& s) {
  s.dtype("dtype", {bf16, f16});
  s.input("x", {"tokens", "k"}, "dtype", "The activations.").contiguous_rows();
  s.input("weight", {"n", "k"}, "dtype",
          "The weights, as `nn.Linear` holds them. K must be a multiple of 8, and rows aligned to 16 bytes.")
      .optional()
      .contiguous_rows();
  s.input("packed", {{"matrices", "1"}, {"words", packed_words("rows", "k")}}, "i32",
          "In place of `weight`, the result of `pack_weights`.")
      .optional()
      .contiguous_rows()
      .at_least(1);
  s.input("norm_weight", {"k"}, "dtype", "Turns RMSNorm of x on. Its result is rounded to x's type.")
      .optional()
      .contiguous_rows();
  s.input("bias", {{"biases", "rows"}}, "dtype", "Added to the product.").optional().dense();
  s.define("rows", "has_out_features ? out_features : n");
}

void declare_projection_attributes(Signature& s) {
  s.real("epsilon", 1e-5, "RMSNorm adds it to the mean square.").within(0, 1e30);
  s.flag(
      "constant_weights", false,
      "Promises that no kernel that may still be running writes the weights, so that they can start loading "
      "before the previous kernel ends.");
  s.integer("out_features", {}, "The rows of the packed weights.").within(1, 1 << 24).only_with("packed");
  declare_packed_format(s);
  s.require("has_weight != has_packed && has_packed == has_out_features",
            "give either \"weight\", or \"packed\" with \"out_features\".");
  s.require("has_packed || k % 8 == 0",
            "axis \"k\" of \"weight\" must be a multiple of 8, and it is {k}.\n  Use `gemm`.");
  s.require(
      "tokens <= 32768 && k >= 1 && max(rows, k) <= 16777216",
      "a call takes at most 32768 tokens, and weights of 1 to 16777216 columns and at most as many rows; "
      "these are {tokens} tokens, and {rows}×{k} weights.");
}

ProjectionSpec projection_spec(const Call& call) {
  ProjectionSpec spec{call.axis("tokens"), call.axis("rows"), call.axis("k"), call.row_alignment("x")};
  if (call.has("norm_weight")) spec.alignment = std::min(spec.alignment, call.row_alignment("norm_weight"));
  return spec;
}

StreamProblem stream_problem(const Specialization& spec, std::int64_t pairs) {
  const auto& own = spec.as<ProjectionSpec>();
  const bool uses_x_as_it_is = !spec.has("norm_weight") || own.tokens > most_tokens_to_normalize;
  return {.activation = spec.dtype("x"),
          .packed = spec.has("packed") ? packed_format_of(spec) : std::nullopt,
          .element = spec.dtype("x"),
          .n = own.rows,
          .k = own.k,
          .pairs = pairs,
          .can_copy_x = uses_x_as_it_is && own.alignment >= 16 && own.k % 8 == 0 && !spec.flag("act_order")};
}

void follow_previous_kernel(const Builder& b, const Bindings& given) {
  follow_previous_kernel(b,
                         given.flag("constant_weights") ? NextKernel::before_wait : NextKernel::after_wait);
}

BundleVariant projection_variant(
    const Target& target, const Specialization& spec, const StreamProblem& problem,
    const StreamConfig& config,
    const std::function<ProjectionEpilogue(const Builder&, const Value& tokens)>& make_epilogue) {
  const bool normalizes_first =
      spec.has("norm_weight") && (problem.can_copy_x || config.tokens > most_tokens_to_normalize);
  BundleVariant variant{.name = fmt::format("{} tokens a block", config.tokens)};
  variant.requirements = {
      {fmt::format("rows == {}", problem.n),
       fmt::format("this plan was made for {} rows of weights, and these have {{rows}}.", problem.n)}};
  BundleLaunch product{
      build_projection(target, spec, problem, config, spec.has("norm_weight") && !normalizes_first,
                       make_epilogue),
      {std::to_string(config.blocks(problem)), fmt::format("ceil_div(tokens, {})", config.tokens)}};
  if (normalizes_first) {
    variant.workspace_bytes = "tokens * round_up(k, 8) * 2";
    variant.launches.push_back(
        {build_normalization(target, spec), {"tokens"}, {{"normalized", BundleView()}}});
    product.arguments["x"] = BundleView{"workspace", "0", {"tokens", "k"}, {"round_up(k, 8)", "1"}};
  }
  variant.launches.push_back(std::move(product));
  return variant;
}

void implement_projection(Operator& op, std::int64_t (*pairs_of)(const Specialization&),
                          BundleVariant (*build)(const Target&, const Specialization&, const StreamProblem&,
                                                 const StreamConfig&)) {
  const auto rank = [=](const RankRequest& request) {
    const std::int64_t tokens = request.spec.as<ProjectionSpec>().tokens;
    return rank_projection(request.target,
                           stream_problem(request.spec, std::max<std::int64_t>(pairs_of(request.spec), 1)),
                           {.tokens = std::clamp<std::int64_t>(tokens, 1, most_block_tokens),
                            .compute_units = request.compute_units,
                            .pinned = request.pinned});
  };
  const auto build_one = [=](const Target& target, const Specialization& spec,
                             const Settings& configuration) {
    if (pairs_of(spec) == 0) return std::vector<BundleVariant>{{.name = "no rows"}};
    return std::vector{
        build(target, spec, stream_problem(spec, pairs_of(spec)), configuration.as(StreamConfig()))};
  };
  op.implementations = {{.name = "weight stream", .rank = rank, .build = build_one}};
  op.guides = {"tokens"};
  op.shared_plan = for_tokens;
  op.bundle_variants = [=](const RankRequest& request, const TunedOn* tuned) {
    std::vector<BundleVariant> variants;
    for (const std::int64_t tokens : {1, 2, 4, 8, 16, most_block_tokens}) {
      const Specialization spec = for_tokens(request.spec, tokens);
      const std::optional<Settings> winner =
          tuned != nullptr ? tuned->file.find(tuned->device, spec) : std::nullopt;
      const Candidate best =
          rank({request.target, spec, winner.value_or(request.pinned), request.compute_units})[0];
      BundleVariant& variant = variants.emplace_back(build_one(request.target, spec, best.configuration)[0]);
      const bool is_last = tokens == most_block_tokens;
      variant.name = is_last ? "more tokens" : fmt::format("tokens <= {}", tokens);
      variant.when = is_last ? "1" : variant.name;
    }
    return variants;
  };
}

}  // namespace wavesmith::kernels
