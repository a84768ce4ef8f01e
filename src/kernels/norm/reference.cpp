// The norms in more precision than f64.
#include <algorithm>
#include <cmath>

#include "kernels/norm/config.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {
namespace {

// The kernel computes in f32, and its sums are pairwise. This is 32 units in the last place.
constexpr long double arithmetic_error = 0x1p-18;
constexpr long double smallest_f32 = 0x1p-126;

std::vector<Expected> exact_softmax(const std::vector<double>& row) {
  const double largest = std::ranges::max(row);
  const double shift = largest == -HUGE_VAL ? 0 : largest;
  long double total = 0;
  for (const double x : row) total += std::exp(x - shift);
  std::vector<Expected> results;
  for (const double x : row) {
    const long double share = total == 0 ? 0 : std::exp(x - shift) / total;
    // The exponent is rounded before it is raised.
    const long double relative = share == 0 ? 0 : arithmetic_error + (shift - x) * 0x1p-22L;
    results.push_back({share, share * relative + smallest_f32});
  }
  return results;
}

std::vector<Expected> exact_norm(const std::vector<double>& row, bool subtracts_mean, double epsilon) {
  const auto count = static_cast<long double>(row.size());
  long double mean = 0;
  for (const double x : row) mean += subtracts_mean ? x : 0;
  mean /= count;
  long double variance = 0;
  for (const double x : row) variance += (x - mean) * (x - mean) / count;
  const long double scale = 1 / std::sqrt(variance + epsilon);
  // The error of the mean is a share of the deviation, however near to it an element lies.
  const long double floor = subtracts_mean ? std::sqrt(variance) * scale : 0;
  std::vector<Expected> results;
  for (const double x : row)
    results.push_back(
        {(x - mean) * scale, arithmetic_error * (std::abs(x - mean) * scale + floor) + smallest_f32});
  return results;
}

void compare_norm(Norm kind, const Call& call, Comparison& comparison) {
  constexpr double cost_of_an_element = 64;
  const Scalar element = call.dtype("x");
  const std::int64_t columns = call.axis("columns");
  const auto per_column = [&](const char* name, double otherwise) {
    return kind != Norm::softmax && call.has(name) ? comparison.input(name).row({})
                                                   : std::vector(columns, otherwise);
  };
  const std::vector<double> weight = per_column("weight", 1), bias = per_column("bias", 0);
  const bool stores_sum = call.has("sum");
  const auto chosen =
      comparison.choose({call.axis("rows")}, static_cast<double>(columns) * cost_of_an_element);
  for (const std::int64_t row : chosen[0]) {
    std::vector<double> x = comparison.input("x").row({row});
    if (call.has("residual")) {
      const std::vector<double> residual = comparison.input("residual").row({row});
      for (std::int64_t i = 0; i < columns; ++i) {
        const double sum = x[i] + residual[i];
        const double rounded = decode(element, encode(element, decode(f32, encode(f32, sum))));
        if (stores_sum) comparison.expect("sum", {row, i}, {rounded});
        x[i] = std::isinf(rounded) ? sum : rounded;
      }
    }
    const std::vector<Expected> normalised =
        kind == Norm::softmax ? exact_softmax(x) : exact_norm(x, kind == Norm::layer, call.number("epsilon"));
    for (std::int64_t i = 0; i < columns; ++i) {
      const long double y = normalised[i].value * weight[i] + bias[i];
      comparison.expect("y", {row, i},
                        {y, normalised[i].error * std::abs(weight[i]) + 0x1p-23L * std::abs(y)});
    }
  }
}

}  // namespace

Reference norm_reference(Norm kind) {
  Reference reference{
      .compute = [kind](const Call& call, Comparison& comparison) { compare_norm(kind, call, comparison); },
      .flops =
          [kind](const Call& call) {
            constexpr std::array for_each_element = {4, 7, 4};
            return static_cast<double>(call.axis("rows")) * static_cast<double>(call.axis("columns")) *
                   for_each_element.at(static_cast<int>(kind));
          }};
  if (kind == Norm::softmax) {
    reference.samples = {"rows=5 columns=1024", "rows=9 columns=77 dtype=f32",
                         "rows=2 columns=3000 dtype=f16 residual=1 sum=1"};
  } else {
    reference.samples = {"rows=5 columns=1024 weight=1", "rows=9 columns=77 dtype=f32 epsilon=0.5",
                         "rows=2 columns=3000 dtype=f16 weight=f32 bias=1 residual=1 sum=1"};
  }
  return reference;
}

}  // namespace wavesmith::kernels
