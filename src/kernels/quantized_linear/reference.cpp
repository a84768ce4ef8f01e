#include "kernels/dot_product.hpp"
#include "kernels/quantized_linear/definition.hpp"

namespace wavesmith::kernels {
namespace {

PackedLayout layout_for(const Target& target, const Call& call) {
  return {target, packed_format_of(call).value(), call.integer("out_features"), call.axis("k")};
}

void compare_quantized_linear(const Call& call, Comparison& comparison) {
  if (call.has("epilogue_function")) throw Error("the reference cannot compute an epilogue of your own.");
  const PackedLayout layout = layout_for(comparison.device().target(), call);
  const std::string& epilogue = call.choice("epilogue");
  const std::vector<std::int64_t> extents = call.tensor("y").extents;
  const auto chosen = comparison.choose(
      extents, 4.0 * static_cast<double>(layout.k) * (1 + 20.0 / static_cast<double>(extents[0] + 1)));
  std::vector<std::vector<double>> x;
  for (const std::int64_t token : chosen[0]) x.push_back(comparison.input("x").row({token}));

  const bool rounds_scales =
      call.dtype("x") == bf16 && (layout.format.scale == f16 || layout.format.scale == f32);
  const auto column_of_product = [&](std::int64_t row) {
    const std::vector<double> weights = dequantized_row(layout, comparison.input("packed"), 0, row);
    const double bias = call.has("bias") ? comparison.input("bias")(row) : 0;
    std::vector<Expected> sums;
    for (const std::vector<double>& token : x) {
      Expected sum = quantized_dot(token, weights, call.dtype("x"), rounds_scales);
      sum.error += 0x1p-22 * (std::abs(sum.value) + std::abs(bias));
      sum.value += bias;
      sums.push_back(sum);
    }
    return sums;
  };
  for (const std::int64_t column : chosen[1]) {
    const std::vector<Expected> sums = column_of_product(column);
    std::vector<Expected> others =
        epilogue == "swiglu" ? column_of_product(extents[1] + column) : std::vector<Expected>(x.size());
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (epilogue == "residual") others[i].value = comparison.input("input0")(chosen[0][i], column);
      comparison.expect("y", {chosen[0][i], column}, after_epilogue(epilogue, sums[i], others[i], f32));
    }
  }
}

}  // namespace

Reference quantized_linear_reference() {
  return {
      .compute = compare_quantized_linear,
      .samples =
          {"m=3 k=256 out_features=64",
           "m=40 k=320 out_features=80 zero_points=1 group_size=64 bias=1 epilogue=swiglu",
           ("m=9 k=100 out_features=21 dtype=f16 out_dtype=f32 weight_format=int8 group_size=0 "
            "scale_dtype=f32"),
           "m=1 k=192 out_features=48 weight_format=mxfp4 epilogue=residual input0=bf16",
           "m=20 k=128 out_features=32 dtype=f16 scale_dtype=f16 group_size=32 zero_points=1 act_order=1"},
      .shape = {"m", "out_features", "k"},
      .flops =
          [](const Call& call) {
            return 2.0 * static_cast<double>(call.axis("m") * call.axis("k")) *
                   static_cast<double>(call.integer("out_features"));
          },
      .generate_for = [](const Target& target, const Call& call, std::string_view input,
                         std::mt19937_64& random) -> std::optional<std::vector<double>> {
        if (input != "packed") return std::nullopt;
        return random_packed_words(layout_for(target, call), 1, random);
      }};
}

}  // namespace wavesmith::kernels
