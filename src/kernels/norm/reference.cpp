// The norms and their gradients, in more precision than f64.
#include <algorithm>
#include <cmath>

#include "kernels/norm/backward.hpp"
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

struct ExactMoments {
  long double mean, variance;
  long double scale;  // 1 / √(variance + epsilon)
};

ExactMoments exact_moments(const std::vector<double>& row, bool subtracts_mean, double epsilon) {
  const auto count = static_cast<long double>(row.size());
  long double mean = 0;
  for (const double x : row) mean += subtracts_mean ? x : 0;
  mean /= count;
  long double variance = 0;
  for (const double x : row) variance += (x - mean) * (x - mean) / count;
  return {mean, variance, 1 / std::sqrt(variance + epsilon)};
}

std::vector<Expected> exact_norm(const std::vector<double>& row, bool subtracts_mean, double epsilon) {
  const auto [mean, variance, scale] = exact_moments(row, subtracts_mean, epsilon);
  // The error of the mean is a share of the deviation, however near to it an element lies.
  const long double floor = subtracts_mean ? std::sqrt(variance) * scale : 0;
  std::vector<Expected> results;
  for (const double x : row)
    results.push_back(
        {(x - mean) * scale, arithmetic_error * (std::abs(x - mean) * scale + floor) + smallest_f32});
  return results;
}

// A row of x, with any residual.
std::vector<double> exact_input(const Call& call, Comparison& comparison, std::int64_t row, bool stores_sum) {
  std::vector<double> x = comparison.input("x").row({row});
  if (!call.has("residual")) return x;
  const Scalar element = call.dtype("x");
  const std::vector<double> residual = comparison.input("residual").row({row});
  for (std::int64_t i = 0; i < std::ssize(x); ++i) {
    const double sum = x[i] + residual[i];
    const double rounded = decode(element, encode(element, decode(f32, encode(f32, sum))));
    if (stores_sum) comparison.expect("sum", {row, i}, {rounded});
    x[i] = std::isinf(rounded) ? sum : rounded;
  }
  return x;
}

void compare_norm(Norm kind, const Call& call, Comparison& comparison) {
  constexpr double cost_of_an_element = 64;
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
    const std::vector<double> x = exact_input(call, comparison, row, stores_sum);
    const std::vector<Expected> normalised =
        kind == Norm::softmax ? exact_softmax(x) : exact_norm(x, kind == Norm::layer, call.number("epsilon"));
    for (std::int64_t i = 0; i < columns; ++i) {
      const long double y = normalised[i].value * weight[i] + bias[i];
      comparison.expect("y", {row, i},
                        {y, normalised[i].error * std::abs(weight[i]) + 0x1p-23L * std::abs(y)});
    }
  }
}

std::vector<Expected> exact_softmax_gradient(const std::vector<double>& dy, const std::vector<double>& y) {
  long double dot = 0, magnitude = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    dot += static_cast<long double>(dy[i]) * y[i];
    magnitude += std::abs(dy[i] * y[i]);
  }
  std::vector<Expected> dx(y.size());
  for (std::size_t i = 0; i < y.size(); ++i)
    dx[i] = {y[i] * (dy[i] - dot), arithmetic_error * std::abs(y[i]) * (std::abs(dy[i]) + magnitude)};
  return dx;
}

// `g` is dy · weight.
std::vector<Expected> exact_norm_gradient(const std::vector<double>& g,
                                          const std::vector<Expected>& normalised, long double scale,
                                          bool subtracts_mean) {
  const auto count = static_cast<long double>(g.size());
  Expected mean, projection;
  for (std::size_t i = 0; i < g.size(); ++i) {
    if (subtracts_mean)
      mean = {mean.value + g[i] / count, mean.error + arithmetic_error * std::abs(g[i]) / count};
    projection.value += g[i] * normalised[i].value / count;
    projection.error += std::abs(g[i]) * normalised[i].error / count;
  }
  std::vector<Expected> dx(g.size());
  for (std::size_t i = 0; i < g.size(); ++i) {
    const Expected& x = normalised[i];
    dx[i] = {scale * (g[i] - mean.value - x.value * projection.value),
             scale * (arithmetic_error * std::abs(g[i]) + mean.error + std::abs(x.value) * projection.error +
                      x.error * (std::abs(projection.value) + projection.error))};
  }
  return dx;
}

void compare_norm_backward(Norm kind, const Call& call, Comparison& comparison) {
  const std::int64_t rows = call.axis("rows"), columns = call.axis("columns");
  const bool is_norm = kind != Norm::softmax, is_centred = kind == Norm::layer;
  const bool has_sums = is_norm && (call.has("dweight") || call.has("dbias"));
  const std::vector<double> weight =
      is_norm && call.has("weight") ? comparison.input("weight").row({}) : std::vector<double>(columns, 1);
  const std::vector<std::int64_t> chosen = comparison.choose({rows}, 128 * static_cast<double>(columns))[0];
  // An addition's error is a share of the sum so far, whose size grows as a random walk's does at the least.
  const long double sum_error = 0x1p-23L * std::sqrt(static_cast<long double>(rows));
  std::vector<Expected> dweight(columns), dbias(columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    const bool is_chosen = std::ranges::binary_search(chosen, row);
    if (!is_chosen && !has_sums) continue;
    std::vector<double> g = comparison.input("dy").row({row});
    std::vector<Expected> dx;
    if (is_norm) {
      const std::vector<double> x = exact_input(call, comparison, row, false);
      const double epsilon = call.number("epsilon");
      const ExactMoments moments = exact_moments(x, is_centred, epsilon);
      std::vector<Expected> normalised = exact_norm(x, is_centred, epsilon);
      // The kernel takes a mean off in one step while it is below √(variance + epsilon).
      const long double of_mean = arithmetic_error * std::min(1.0L, std::abs(moments.mean) * moments.scale);
      for (std::int64_t i = 0; i < columns; ++i) {
        const long double term = g[i] * normalised[i].value;
        normalised[i].error += of_mean;
        dweight[i].value += term;
        dweight[i].error += std::abs(g[i]) * normalised[i].error + sum_error * std::abs(term) + smallest_f32;
        dbias[i].value += g[i];
        dbias[i].error += sum_error * std::abs(g[i]);
        g[i] *= weight[i];
      }
      dx = exact_norm_gradient(g, normalised, moments.scale, is_centred);
    } else {
      dx = exact_softmax_gradient(g, comparison.input("y").row({row}));
    }
    const bool has_dsum = call.has("dsum");
    for (std::int64_t i = 0; is_chosen && i < columns; ++i) {
      const long double value = dx[i].value + (has_dsum ? comparison.input("dsum")(row, i) : 0);
      comparison.expect("dx", {row, i}, {value, dx[i].error + 0x1p-23L * std::abs(value) + smallest_f32});
    }
  }
  for (const auto& [name, sums] : {std::pair("dweight", &dweight), {"dbias", &dbias}}) {
    if (!is_norm || !call.has(name)) continue;
    for (std::int64_t i = 0; i < columns; ++i) comparison.expect(name, {i}, (*sums)[i]);
  }
}

}  // namespace

Reference norm_backward_reference(Norm kind) {
  Reference reference{
      .compute = [kind](const Call& call,
                        Comparison& comparison) { compare_norm_backward(kind, call, comparison); },
      .flops =
          [kind](const Call& call) {
            constexpr std::array for_each_element = {11, 16, 4};
            return static_cast<double>(call.axis("rows")) * static_cast<double>(call.axis("columns")) *
                   for_each_element.at(static_cast<int>(kind));
          }};
  if (kind == Norm::softmax) {
    reference.samples = {"rows=5 columns=256", "rows=9 columns=77 dtype=f32 dsum=1"};
  } else {
    reference.samples = {"rows=5 columns=256 weight=1", "rows=19 columns=21 dtype=f32 epsilon=0.5 dbias=1",
                         "rows=2 columns=600 dtype=f16 weight=f32 residual=1 dsum=1 dweight=1 dbias=1"};
  }
  return reference;
}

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
