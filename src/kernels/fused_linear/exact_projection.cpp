#include "kernels/fused_linear/exact_projection.hpp"

#include <cmath>

#include "wavesmith/support/conversion.hpp"

namespace wavesmith::kernels {
namespace {

PackedLayout projection_layout(const Target& target, const Call& call) {
  return {target, packed_format_of(call).value(), call.axis("rows"), call.axis("k")};
}

// Only an element that lies near the middle between two numbers of its type may be rounded either way.
std::vector<Expected> input_row(const Call& call, const Comparison& comparison, std::int64_t token) {
  const std::vector<double> x = comparison.input("x").row({token});
  std::vector<Expected> row;
  row.reserve(x.size());
  double squares = 0;
  for (const double element : x) {
    row.push_back({element});
    squares += element * element;
  }
  if (!call.has("norm_weight")) return row;
  const double factor = 1 / std::sqrt(squares / static_cast<double>(x.size()) + call.real("epsilon"));
  const std::vector<double> weight = comparison.input("norm_weight").row({});
  const Scalar element = call.dtype("x");
  const auto rounded = [&](double value) { return decode(element, encode(element, value)); };
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double exact = x[i] * factor * weight[i];
    row[i] = {rounded(exact), std::abs(rounded(exact * (1 + 0x1p-18)) - rounded(exact * (1 - 0x1p-18)))};
  }
  return row;
}

}  // namespace

ExactProjection::ExactProjection(const Call& call, const Comparison& comparison,
                                 const std::vector<std::int64_t>& tokens)
    : call_(call), comparison_(comparison) {
  for (const std::int64_t token : tokens) inputs_.push_back(input_row(call, comparison, token));
}

std::vector<Expected> ExactProjection::row(std::int64_t index) const {
  const std::vector<double> weights =
      call_.has("packed") ? dequantized_row(projection_layout(comparison_.device().target(), call_),
                                            comparison_.input("packed"), 0, index)
                          : comparison_.input("weight").row({index});
  const double bias = call_.has("bias") ? comparison_.input("bias")(index) : 0;
  // Matrix instructions truncate, once for every 16 products.
  const double roundings = static_cast<double>(weights.size()) / 8 + 32;
  std::vector<Expected> sums;
  for (const std::vector<Expected>& input : inputs_) {
    double sum = bias, magnitude = std::abs(bias), error = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double product = static_cast<double>(input[i].value) * weights[i];
      sum += product;
      magnitude += std::abs(product);
      error += static_cast<double>(input[i].error) * std::abs(weights[i]);
    }
    sums.push_back({sum, error + magnitude * roundings * 0x1p-23});
  }
  return sums;
}

std::optional<std::vector<double>> generate_weights(const Target& target, const Call& call,
                                                    std::string_view input, std::mt19937_64& random) {
  if (input != "packed") return std::nullopt;
  return random_packed_words(projection_layout(target, call), 1, random);
}

double projection_flops(const Call& call) {
  return 2.0 * static_cast<double>(call.axis("tokens")) *
         static_cast<double>(call.axis("rows") * call.axis("k"));
}

}  // namespace wavesmith::kernels
