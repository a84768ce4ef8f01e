// The operator "conv2d_backward_weight". For each group it is the GEMM patchesᵀ · dy, whose M counts the taps
// and the channels, N the filters, and K the pixels.
#include <algorithm>
#include <bit>
#include <set>

#include <fmt/core.h>

#include "kernels/conv2d/backward_ranking.hpp"
#include "kernels/conv2d/backward_reference.hpp"
#include "kernels/conv2d/backward_sums.hpp"
#include "kernels/conv2d/definition.hpp"
#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/packed_conv.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/gathered_rows.hpp"

namespace wavesmith::kernels {
namespace {

Signature backward_weight_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("result", {f32, bf16, f16}, "dtype");
  s.dtype("bias_dtype", {f32, bf16, f16}, "result");
  s.input("x", {"batch", "channels", "height", "width"}, "dtype", "The images that conv2d was given.");
  s.input("dy", {"batch", "filters", {"out_height", "out_height"}, {"out_width", "out_width"}}, "dtype",
          "The gradient of conv2d's y.");
  s.output("dw",
           {"filters",
            {"group_channels", "group_channels"},
            {"filter_height", "filter_height"},
            {"filter_width", "filter_width"}},
           "result", "The gradient of w. In Python it is channels-last if x or dy is.");
  s.output("dbias", {"filters"}, "bias_dtype", "The gradient of the bias, which is the sum of dy's pixels.")
      .optional();
  s.integer("filter_size_h", std::nullopt, "The filters' height. It must be given.").within(1, 1 << 27);
  s.integer("filter_size_w", std::nullopt, "The filters' width. It must be given.").within(1, 1 << 27);
  s.define("group_channels", "channels / groups");
  s.define("filter_height", "filter_size_h");
  s.define("filter_width", "filter_size_w");
  s.require("has_filter_size_h && has_filter_size_w",
            "\"filter_size_h\" and \"filter_size_w\" must give the filters' size.");
  s.require("channels % groups == 0", "{channels} channels cannot be divided among {groups} groups.");
  declare_conv_geometry(s);
  s.shardings = {{.axes = {"batch"}, .gives_partial_sums = true}, {{"filters"}, "groups == 1"}};
  return s;
}

// Its w is dw, and its `result` is the type of that.
Specialization specialize_backward_weight(const Call& call) {
  ConvProblem forward = conv_problem_of(call, "x", "dw", "dy");
  forward.result = call.dtype("dw");
  return Specialization(call, conv_fields(forward), forward);
}

// Puts each element of the GEMM's result in its place in dw, and drops those of the padded channels.
MatrixView scattered_filters(const Builder& b, const ConvProblem& forward, const PackedConv& packed) {
  ImageFormat format = forward.w;
  format.vector = 1;
  const ImageParam dw(b, "dw", forward.result, format);
  const auto describe = [=](const Value& group, const Value& row) -> std::vector<Value> {
    const Value filter = cast(row, u32);
    return {dw.offset(0, cast(group, u32) * forward.group_filters + filter), filter < forward.group_filters};
  };
  const auto address = [=](const std::vector<Value>& filter, const Value& column) -> ElementAddress {
    const int channels = forward.group_channels, folded_taps = packed.folds_width ? forward.across.taps : 1;
    const Value index = cast(column, u32), inner = index % packed.problem.group_channels;
    const Value tap = index / packed.problem.group_channels * folded_taps + inner / channels;
    const Value within = dw.offset(1, inner % channels) + dw.offset(2, tap / forward.across.taps) +
                         dw.offset(3, tap % forward.across.taps);
    return {filter[0] + within, filter[1] && inner < folded_taps * channels && tap < forward.taps()};
  };
  return gathered_rows(dw.tensor.data, {describe, address}, dw.promises()).transposed();
}

// Exchanges the last two axes.
std::variant<BundleView, ImplicitMatrix> transposed_operand(
    std::variant<BundleView, ImplicitMatrix> operand) {
  if (auto* view = std::get_if<BundleView>(&operand)) {
    std::swap(view->extents[1], view->extents[2]);
    std::swap(view->strides[1], view->strides[2]);
  } else {
    ViewMaker& maker = std::get<ImplicitMatrix>(operand).view;
    maker = [upright = maker](const Builder& b) { return upright(b).transposed(); };
  }
  return operand;
}

class WeightGemm {
 public:
  explicit WeightGemm(const ConvProblem& forward) : forward_(forward), packed_(forward) {}

  [[nodiscard]] std::vector<Candidate> rank(RankRequest request) const {
    const auto ranked = [&] { return packed_.rank(request, spec()); };
    if (!request.pinned.empty()) return ranked();
    request.wants_all = true;
    std::vector<Candidate> candidates = ranked();
    for (const Settings& split : further_splits()) {
      request.pinned = split;
      std::ranges::move(ranked(), std::back_inserter(candidates));
    }
    for (Candidate& candidate : candidates)
      candidate.seconds *= slowdown(request.target, candidate.configuration);
    sort_by_seconds(candidates);
    // A split that was asked for may also have been the GEMM's own choice.
    std::set<std::string> seen;
    std::erase_if(candidates,
                  [&](const Candidate& one) { return !seen.insert(one.configuration.to_string()).second; });
    return candidates;
  }

  void add(BundleVariant& variant, const Target& target, const Settings& configuration) const {
    const std::string name = "conv2d_backward_weight";
    BundleView dy = whole_image("dy");
    const BundleView x = packed_.add_x(variant, target, name + "_pack_x", whole_image("x"), dy);
    if (forward_.y.layout == ImageLayout::dense && forward_.y.vector == forward_.full_vector()) {
      require_format(variant, dy, {ImageLayout::dense}, forward_.element, "dy");
    } else {
      dy = add_packed_image(
          variant, target, name + "_pack_dy",
          {forward_.element, forward_.y, forward_.groups, forward_.group_filters, padded_filters()}, dy,
          dy.extents[3]);
    }
    require_format(variant, whole_image("dw"), forward_.w, forward_.result, "dw");
    add_embedded_gemm(variant, target, spec(), gemm_options_in(configuration),
                      {.name = name,
                       .batches = std::to_string(forward_.groups),
                       .m = std::to_string(packed_.depth()),
                       .n = std::to_string(forward_.group_filters),
                       .k = "pixels",
                       .a = transposed_operand(packed_.patches(configuration, x, whole_image("dy"))),
                       .b = dense_pixel_matrix(dy, forward_.groups, padded_filters()),
                       .c = result()});
  }

 private:
  // By itself the GEMM splits K only as far as one round of blocks goes, and in f32 not at all. Here K is so
  // long that several full rounds are worth their partial sums.
  [[nodiscard]] std::vector<Settings> further_splits() const {
    constexpr int shortest_split = 1024;
    const Settings in_two_kernels = Settings::parse("fix_up=second-kernel");
    std::vector<Settings> list;
    if (is_wide(spec())) list.push_back(in_two_kernels);
    for (const int splits : {2, 3, 5, 7, 11}) {
      if (forward_.pixels / splits >= shortest_split) list.emplace_back(in_two_kernels).set("splits", splits);
    }
    return list;
  }

  [[nodiscard]] double slowdown(const Target& target, const Settings& configuration) const {
    const int m = configuration.get<int>("tile_m"), n = configuration.get<int>("tile_n");
    const std::string* im2col = configuration.find("im2col");
    // A gather finds all its pixels anew in each step, so TMA is better where it can load the patches.
    if (im2col != nullptr && *im2col == "0") return awkward_tile_slowdown * awkward_tile_slowdown;
    // Threads that gather keep their columns from pass to pass only if the side is a power of two.
    // Beside mma.sync's largest accumulators, a thread has no room to gather more than two rows.
    const bool gathers = !packed_.is_plain_gemm() && im2col == nullptr;
    const bool is_awkward = has_narrow_rows(m, packed_.depth(), forward_.element) ||
                            has_narrow_rows(n, forward_.group_filters, forward_.element) ||
                            (gathers && !std::has_single_bit(static_cast<unsigned>(m))) ||
                            (gathers && m >= n && m * n >= 128 * 128 && is_multistage(target, spec()));
    return is_awkward ? awkward_tile_slowdown : 1;
  }

  [[nodiscard]] int padded_filters() const {
    return divided_up(forward_.group_filters, forward_.full_vector()) * forward_.full_vector();
  }

  [[nodiscard]] bool is_dw_a_matrix() const {
    return forward_.w.layout == ImageLayout::dense &&
           packed_.depth() == std::int64_t{forward_.taps()} * forward_.group_channels;
  }

  [[nodiscard]] GemmSpec spec() const {
    const ImageFormat whole_vectors{ImageLayout::dense, forward_.full_vector()};
    TensorFormat a = pixel_matrix_format(forward_.element, whole_vectors, packed_.problem.channels());
    a.contiguous_axis = 1;
    const int vector = is_dw_a_matrix() ? forward_.w.vector : 1;
    return {.m = packed_.depth(),
            .n = forward_.group_filters,
            .k = forward_.pixels,
            .batches = forward_.groups,
            .a = a,
            .b = pixel_matrix_format(forward_.element, whole_vectors, forward_.groups * padded_filters()),
            .c = {forward_.result, 3, 1, vector * byte_size(forward_.result), vector},
            .tf32 = forward_.tf32};
  }

  [[nodiscard]] std::variant<BundleView, ImplicitMatrix> result() const {
    if (!is_dw_a_matrix()) {
      const auto view = [forward = forward_, packed = packed_](const Builder& b) {
        return scattered_filters(b, forward, packed);
      };
      return ImplicitMatrix{view, {{"dw", whole_image("dw")}}};
    }
    const Formula depth = std::to_string(packed_.depth()), filters = std::to_string(forward_.group_filters);
    return BundleView{
        "dw", "0", {std::to_string(forward_.groups), depth, filters}, {depth + " * " + filters, "1", depth}};
  }

  ConvProblem forward_;
  PackedConv packed_;
};

void add_bias_gradient(BundleVariant& variant, const Target& target, const Specialization& spec) {
  if (!spec.has("dbias")) return;
  add_pixel_sums(variant, target, spec.as<ConvProblem>(),
                 {.name = "conv2d_backward_bias",
                  .dy = whole_image("dy"),
                  .sums = {"dbias", "0", {"filters", "1", "1", "1"}, {"dbias.strides[0]", "0", "0", "0"}},
                  .result = spec.dtype("dbias")});
}

std::vector<BundleVariant> build_weight_gemm(const Target& target, const Specialization& spec,
                                             const Settings& configuration) {
  BundleVariant variant{configuration.to_string()};
  WeightGemm(spec.as<ConvProblem>()).add(variant, target, configuration);
  add_bias_gradient(variant, target, spec);
  return {variant};
}

std::vector<BundleVariant> build_depthwise_sums(const Target& target, const Specialization& spec,
                                                const Settings& configuration) {
  BundleVariant variant{configuration.to_string()};
  add_pixel_sums(variant, target, spec.as<ConvProblem>(),
                 {"conv2d_backward_depthwise", whole_image("x"), whole_image("dy"), whole_image("dw"),
                  spec.dtype("dw"), configuration.get<int>("blocks_per_unit")});
  add_bias_gradient(variant, target, spec);
  return {variant};
}

Operator define_backward_weight() {
  const Implementation depthwise{
      .name = "depthwise sums",
      .applies = [](const Specialization& spec) { return spec.as<ConvProblem>().is_depthwise(); },
      .rank = among({"blocks_per_unit=3", "blocks_per_unit=6", "blocks_per_unit=4", "blocks_per_unit=12"}),
      .build = build_depthwise_sums};
  const Implementation gemm{
      .name = "implicit GEMM over the pixels",
      .rank =
          [](const RankRequest& request) { return WeightGemm(request.spec.as<ConvProblem>()).rank(request); },
      .build = build_weight_gemm};
  return {.name = "conv2d_backward_weight",
          .description =
              "The gradients of conv2d with respect to w and the bias. They are summed in f32, in a "
              "fixed order.",
          .signature = backward_weight_signature(),
          .specialize = specialize_backward_weight,
          .implementations = {depthwise, gemm},
          .reference = backward_weight_reference(),
          .guides = {"pixels"},
          .shared_plan = shared_conv_plan};
}

const OperatorRegistration backward_weight_registration("conv2d_backward_weight", define_backward_weight);

}  // namespace
}  // namespace wavesmith::kernels
