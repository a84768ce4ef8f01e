// The operator "quantized_linear_backward". Its product runs along N, across which the packed layout has no
// order that a matrix instruction could use, so the weights are unpacked for the dense GEMM.
#include <bit>

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "kernels/dot_product.hpp"
#include "kernels/gemm/operands.hpp"
#include "kernels/norm/column_sums.hpp"
#include "kernels/quantized_linear/dense_weights.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::kernels {
namespace {

struct QuantizedBackwardSpec {
  std::int64_t m = 0;
  std::int64_t out_features = 0;
  // Whether the GEMM can take the tensor as it lies. Otherwise it gets a padded copy.
  bool has_whole_dy = true;
  bool has_whole_dx = true;

  void fields(auto visit) {
    visit("m", m);
    visit("out_features", out_features);
    visit("has_whole_dy", has_whole_dy);
    visit("has_whole_dx", has_whole_dx);
  }
};

Signature quantized_backward_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16});
  s.dtype("bias_dtype", {f32, bf16, f16});
  const auto matrix = [](Declaration& tensor) {
    tensor.contiguous_rows().at_least(1).merging_leading_axes();
  };
  matrix(s.input("dy", {"m", "out_features"}, "dtype", "The gradient of the result."));
  s.input("packed", {{"experts", "1"}, {"words", packed_words("out_features", "in_features")}}, "i32",
          "The weights, from `pack_weights`. The attributes must be those that it was given.")
      .contiguous_rows()
      .at_least(1);
  matrix(s.output("dx", {"m", {"k", "in_features"}}, "dtype", "The gradient of x."));
  s.output("dbias", {"out_features"}, "bias_dtype", "The gradient of the bias.").optional().dense();
  s.integer("in_features", 0, "K, the columns of the weights before they were packed.").within(0, 1 << 20);
  declare_packed_format(s);
  s.require("in_features >= 1 && out_features >= 1 && max(m, out_features) <= 16777216",
            "\"in_features\" must be 1 or more, and \"dy\" have at most 2²⁴ rows and from 1 to 2²⁴ columns; "
            "they are {in_features}, {m} and {out_features}.");
  s.shardings = {{{"m"}, "!has_dbias"}, {.axes = {"m"}, .gives_partial_sums = true}};
  return s;
}

Specialization specialize_quantized_backward(const Call& call) {
  const auto is_whole = [&](const char* name) {
    const Tensor tensor = call.tensor(name);
    return call.row_alignment(name) >= 16 && tensor.extents[1] % 8 == 0 &&
           tensor.strides[0] <= usual_pitch_limit;
  };
  return {call,
          QuantizedBackwardSpec{call.axis("m"), call.axis("out_features"), is_whole("dy"), is_whole("dx")}};
}

GemmSpec transposed_product(const Specialization& spec) {
  const auto& own = spec.as<QuantizedBackwardSpec>();
  const std::int64_t depth = divided_up(own.out_features, 8) * 8;
  const TensorFormat format{spec.dtype("dy"), 3, 2, 16, 8, usual_pitch_limit};
  GemmSpec dense{.m = std::max<std::int64_t>(own.m, 1),
                 .n = divided_up(spec.integer("in_features"), 8) * 8,
                 .k = depth,
                 .a = format,
                 .b = format,
                 .c = format};
  if (depth > usual_pitch_limit) dense.a.max_pitch.reset();
  return dense;
}

std::vector<Candidate> rank_quantized_backward(const RankRequest& request) {
  auto pinned = request.pinned.as<GemmOptions>();
  pinned.schedule =
      GemmSchedule::tiles;  // With a block for each tile, the GEMM needs no workspace of its own.
  std::vector<Candidate> ranked;
  for (const GemmCandidate& one :
       rank_gemm(request.target, transposed_product(request.spec), pinned, request.compute_units).candidates)
    ranked.push_back({Settings::chosen_in(one.options), one.seconds});
  return ranked;
}

// Copies what the two matrices have in common, and fills the rest of `to` with zeros.
BundleLaunch padded_copy_launch(const Target& target, Scalar element, const BundleView& from,
                                const BundleView& to) {
  constexpr Shape shape{8, 128};
  const Builder b("quantized_linear_pad", target, {.threads = 256});
  const TensorParam source = b.tensor_param("from", {element}), destination = b.tensor_param("to", {element});
  follow_previous_kernel(b);
  const Value across = ceil_div(destination.extents[1], shape.columns);
  const Value tiles = ceil_div(destination.extents[0], shape.rows) * across;
  b.for_range(cast(b.block_id(), i64), tiles, cast(b.grid_size(), i64), [&](const Value& tile) {
    const TensorIndex index = {tile / across, tile % across};
    store(b, destination, index, load(b, source, index, shape));
  });
  const Formula blocks = fmt::format("min(ceil_div(m, {}) * ceil_div({}, {}), 1048576)", shape.rows,
                                     to.extents[1], shape.columns);
  return {b.finish(), {blocks}, {{"from", from}, {"to", to}}};
}

PackedLayout backward_layout(const Target& target, const Bindings& given, std::int64_t out_features) {
  return {target, packed_format_of(given).value(), out_features, given.integer("in_features")};
}

std::vector<BundleVariant> build_quantized_backward(const Target& target, const Specialization& spec,
                                                    const Settings& configuration) {
  const auto& own = spec.as<QuantizedBackwardSpec>();
  const Scalar element = spec.dtype("dy");
  const PackedLayout layout = backward_layout(target, spec, own.out_features);
  const GemmSpec dense = transposed_product(spec);
  BundleVariant variant = gemm_variant(
      target, dense, choose_config(target, {target.compute_units}, dense, configuration.as<GemmOptions>()));
  const Formula n = std::to_string(dense.n), depth = std::to_string(dense.k);
  variant.name = "dequantize, then GEMM";
  variant.definitions.insert(variant.definitions.begin(), {{"batches", "1"}, {"n", n}, {"depth", depth}});
  const auto reserve = [&](const Formula& rows, const Formula& columns, const Formula& stride) {
    BundleView view{
        .offset_bytes = variant.workspace_bytes, .extents = {rows, columns}, .strides = {stride, "1"}};
    variant.workspace_bytes += fmt::format(" + round_up(2 * {} * {}, 128)", rows, stride);
    return view;
  };
  const Formula padded = std::to_string(layout.steps() * PackedLayout::step);
  const BundleView weights = reserve(depth, padded, padded);
  const BundleView dy = own.has_whole_dy ? whole_matrix("dy") : reserve("m", depth, depth);
  const BundleView dx = own.has_whole_dx ? whole_matrix("dx") : reserve("m", n, n);

  std::vector<BundleLaunch>& launches = variant.launches;
  auto& arguments = launches.at(0).arguments;
  arguments["alpha"] = "1";
  arguments["a"] = as_batch(dy);
  arguments["b"] =
      as_batch({.offset_bytes = weights.offset_bytes, .extents = {depth, n}, .strides = weights.strides});
  arguments["c"] = as_batch(dx);
  launches.insert(launches.begin(), dequantize_launch(target, layout, element, weights, DenseFor::gradient));
  if (!own.has_whole_dy)
    launches.insert(launches.begin(), padded_copy_launch(target, element, whole_matrix("dy"), dy));
  if (!own.has_whole_dx) launches.push_back(padded_copy_launch(target, element, dx, whole_matrix("dx")));
  if (!spec.has("dbias")) return {variant};

  const int vector = own.has_whole_dy ? 8 : 1;
  launches.push_back(
      column_sums_launch(target, {.element = element, .alignment = 2 * vector, .extent_multiple = vector},
                         own.out_features, {{"dy", "dbias", spec.dtype("dbias")}}));
  return {{.name = "no rows", .launches = {launches.back()}, .when = "m == 0"}, variant};
}

void compare_quantized_backward(const Call& call, Comparison& comparison) {
  const std::int64_t m = call.axis("m"), n = call.axis("out_features");
  const PackedLayout layout = backward_layout(comparison.device().target(), call, n);
  const HostTensor& dy = comparison.input("dy");
  const auto chosen = comparison.choose({m, layout.k}, 4.0 * static_cast<double>(n));
  std::vector<std::vector<double>> columns(chosen[1].size(), std::vector<double>(n));
  for (std::int64_t row = 0; row < n; ++row) {
    const std::vector<double> weights = dequantized_row(layout, comparison.input("packed"), 0, row);
    for (std::size_t i = 0; i < columns.size(); ++i) columns[i][row] = weights[chosen[1][i]];
  }
  for (const std::int64_t token : chosen[0]) {
    const std::vector<double> row = dy.row({token});
    for (std::size_t i = 0; i < columns.size(); ++i)
      comparison.expect("dx", {token, chosen[1][i]}, quantized_dot(row, columns[i], call.dtype("dy"), false));
  }
  if (!call.has("dbias")) return;
  const std::vector<double> ones(m, 1);
  const auto outputs = comparison.choose({n}, 4.0 * static_cast<double>(m));
  for (const std::int64_t output : outputs[0]) {
    const DotProduct sum(dy.transposed().row({output}), ones);
    comparison.expect("dbias", {output}, {sum.sum, 0x1p-18L * sum.magnitude});
  }
}

// The GEMM's tiles follow the count of rows loosely, so a plan serves all up to the next power of two.
Specialization with_rounded_rows(const Specialization& exact, std::int64_t m) {
  QuantizedBackwardSpec spec = exact.as<QuantizedBackwardSpec>();
  spec.m = static_cast<std::int64_t>(std::bit_ceil(std::max<std::uint64_t>(m, 16)));
  return {exact, spec};
}

Operator define_quantized_linear_backward() {
  return {.name = "quantized_linear_backward",
          .description = "The gradients of `quantized_linear` for its input and its bias: dx = dy·w.",
          .signature = quantized_backward_signature(),
          .specialize = specialize_quantized_backward,
          .implementations = {{.name = "dequantize, then GEMM",
                               .rank = rank_quantized_backward,
                               .build = build_quantized_backward}},
          .reference = {.compute = compare_quantized_backward,
                        .samples = {"m=5 out_features=32 in_features=64",
                                    ("m=9 out_features=21 in_features=100 dtype=f16 weight_format=int8 "
                                     "group_size=32 scale_dtype=f32 zero_points=1 act_order=1 dbias=1"),
                                    "m=3 out_features=24 in_features=160 weight_format=mxfp4 dbias=bf16"},
                        .shape = {"m", "out_features", "in_features"},
                        .flops =
                            [](const Call& call) {
                              return 2.0 * static_cast<double>(call.axis("m") * call.axis("out_features")) *
                                     static_cast<double>(call.integer("in_features"));
                            },
                        .generate_for = [](const Target& target, const Call& call, std::string_view input,
                                           std::mt19937_64& random) -> std::optional<std::vector<double>> {
                          if (input != "packed") return std::nullopt;
                          return random_packed_words(backward_layout(target, call, call.axis("out_features")),
                                                     1, random);
                        }},
          .guides = {"m"},
          .shared_plan = with_rounded_rows};
}

const OperatorRegistration quantized_backward_registration("quantized_linear_backward",
                                                           define_quantized_linear_backward);

}  // namespace
}  // namespace wavesmith::kernels
