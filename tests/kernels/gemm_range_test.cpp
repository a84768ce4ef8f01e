// GEMM over the whole finite range of each type, and where NaN and infinity must not reach C.
#include <cmath>
#include <numbers>

#include "kernels/gemm_problem.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::test {
namespace {

// Its range holds every product of two doubles.
using Wide = long double;

double smallest_value(Scalar type) { return decode(type, 1); }
double rounded_to(Scalar type, Wide value) { return decode(type, encode(type, static_cast<double>(value))); }
double ulp_of_one(Scalar type) { return decode(type, encode(type, 1) + 1) - 1; }

// Random numbers whose magnitudes rise, line after line, from a type's smallest to its largest.
std::vector<double> whole_range(Scalar type, int lines, int length, std::mt19937& random) {
  const double lowest = std::log2(smallest_value(type));
  const double highest = std::log2(largest_value(type));
  std::uniform_real_distribution<double> spread(-1.5, 1.5);
  std::vector<double> values;
  for (int i = 0; i < lines * length; ++i) {
    const int line = i / length;
    const double exponent = lowest + (highest - lowest) * line / (lines - 1) + spread(random);
    const double magnitude = std::min(std::exp2(exponent), largest_value(type));
    values.push_back(rounded_to(type, random() % 2 == 0 ? magnitude : -magnitude));
  }
  return values;
}

class GemmRange : public OnDevice {
 protected:
  [[nodiscard]] Tensor matrix(Scalar type, const std::vector<double>& values, std::int64_t rows) const {
    return Tensor::dense(device().upload(type, values), {rows, std::ssize(values) / rows});
  }

  [[nodiscard]] bool flushes_subnormals(Scalar input) const {
    return target().has(Feature::flushed_subnormals) && (input == f16 || input == bf16);
  }

  // What the matrix instruction reads.
  [[nodiscard]] double factor(Scalar input, double value) const {
    return flushes_subnormals(input) && std::abs(value) < smallest_value(input) / ulp_of_one(input) ? 0
                                                                                                    : value;
  }

  // Every magnitude of A meets every magnitude of B. With `scaling`, their scales cover the square root of
  // f32's range, less what fp8 adds, so that the products reach both of its ends.
  void check_products(Scalar input, Scalar output, Scaling scaling = Scaling::none) const {
    constexpr int side = 48, k = 16;
    std::mt19937 random(
        static_cast<unsigned>(input));  // NOLINT(bugprone-random-generator-seed): it must repeat.
    const std::vector<double> a = whole_range(input, side, k, random),
                              w = whole_range(input, side, k, random);
    std::vector<double> scales(side, 1);
    GemmArguments arguments{matrix(input, a, side), matrix(input, w, side).transposed(),
                            filled(device(), output, side, side, NAN)};
    if (scaling != Scaling::none) {
      for (int i = 0; i < side; ++i)
        scales[i] = std::ldexp(1 + i / 64.0, i * 29 % side * 125 / (side - 1) - 63);
      arguments.a_scales = {scaling, matrix(f32, scales, side)};
      arguments.b_scales = {scaling, arguments.a_scales.values.transposed()};
    }
    gemm(device(), arguments);

    const Scalar accumulator = GemmSpec::of(arguments).accumulator();
    // The chips' fp8 instructions truncate each product to about 13 bits of the largest. Matrix instructions
    // take a subnormal to be as large as the smallest normal number in that.
    const double ulp = is_fp8(input) && !device().is_simulated() ? 0x1p-13 : ulp_of_one(accumulator);
    const double least = device().is_simulated() ? 0 : smallest_value(input) / ulp_of_one(input);
    const double least_sum = flushes_subnormals(input) ? 0x1p-126 : smallest_value(accumulator);
    const std::vector<double> c = arguments.c.buffer.values();
    for (int i = 0; i < side * side; ++i) {
      const Wide scale = Wide{scales[i / side]} * scales[i % side];
      Wide sum = 0, magnitude = 0;
      for (int j = 0; j < k; ++j) {
        const double x = factor(input, a[i / side * k + j]), y = factor(input, w[i % side * k + j]);
        sum += scale * x * y;
        magnitude += scale * std::max(std::abs(x), least) * std::max(std::abs(y), least);
      }
      if (!std::isfinite(c[i]) && magnitude > largest_value(accumulator)) continue;
      const Wide bound = (k + 2) * (magnitude * ulp + least_sum);
      ASSERT_TRUE(rounded_to(output, sum - bound) <= c[i] && c[i] <= rounded_to(output, sum + bound))
          << name_of(input) << " to " << name_of(output) << ": element " << i << " is " << c[i] << ", not "
          << sum;
    }
  }
};
WAVESMITH_TEST_EVERYWHERE(GemmRange);

TEST_P(GemmRange, ProductsAreAccurateAtEveryMagnitude) {
  for (const auto& [input, output] :
       {std::pair(bf16, f32), {bf16, bf16}, {f16, f16}, {f16, f32}, {f32, f32}, {f64, f64}, {f64, bf16}})
    check_products(input, output);
}

TEST_P(GemmRange, ScaledFp8IsAccurateAtEveryMagnitude) {
  WAVESMITH_SKIP_WITHOUT(fp8_products);
  for (const Scalar input : {target().native_e4m3, target().native_e5m2}) {
    for (const Scaling scaling : {Scaling::row, Scaling::row_block}) check_products(input, f32, scaling);
  }
}

TEST_P(GemmRange, EpiloguesAreAccurateAtEveryMagnitude) {
  const auto sigmoid = [](Wide x) { return 1 / (1 + std::exp(-x)); };
  const auto cubic = [](Wide x) {
    return std::sqrt(8 / std::numbers::pi_v<Wide>) * (x + 0.044715L * x * x * x);
  };
  struct Case {
    Epilogue epilogue;
    std::function<Wide(Wide)> gate;      // The epilogue is x times this.
    std::function<Wide(Wide)> exponent;  // In the gate's tail, where a rounding of it costs as many ulp.
  };
  const auto itself = [](Wide x) { return x; };
  const std::vector<Case> cases = {
      {Epilogue::gelu(), [](Wide x) { return std::erfc(-x / std::numbers::sqrt2_v<Wide>) / 2; },
       [](Wide x) { return x * x; }},
      {Epilogue::gelu_tanh(), [&](Wide x) { return sigmoid(cubic(x)); }, cubic},
      {Epilogue::silu(), sigmoid, itself},
      {Epilogue::swiglu(), sigmoid, itself}};
  for (const Scalar type : {bf16, f32, f64}) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
    std::vector<double> x = whole_range(type, 256, 1, random);
    // The gates' tails, down to where they vanish.
    for (int i = 0; i < 128; ++i)
      x.push_back(rounded_to(type, (i % 4 == 0 ? 1 : -1) * std::exp2(i / 11.0 - 1)));
    const int n = static_cast<int>(x.size());
    const Scalar output = type == f64 ? f64 : f32;
    for (std::size_t index = 0; index < cases.size(); ++index) {
      const auto& [epilogue, gate, exponent] = cases[index];
      std::vector<double> b = x;
      if (epilogue.gated) b.resize(2UL * n, 0.75);
      const Tensor c = filled(device(), output, 1, n, NAN);
      gemm(device(), {filled(device(), type, 1, 1, 1), matrix(type, b, 1), c}, {}, epilogue);
      const std::vector<double> found = c.buffer.values();
      for (int i = 0; i < n; ++i) {
        const Wide exact = factor(type, x[i]) * gate(x[i]) * (epilogue.gated ? 0.75 : 1);
        const Wide ulps = 8 + (x[i] < 0 ? 4 * std::abs(exponent(x[i])) : 0);
        // As in PyTorch, f32's `erf` leaves the gate an absolute error, and a gate below f32's normal range
        // is 0.
        Wide gate_error = smallest_value(f64);
        if (output == f32) gate_error = index == 0 ? 0x1p-22 : 0x1p-126;
        const Wide bound = ulps * ulp_of_one(output) * std::abs(exact) +
                           std::min(std::abs(x[i]) * gate_error, std::abs(exact)) +
                           2 * smallest_value(output);
        ASSERT_LE(std::abs(found[i] - exact), bound)
            << name_of(type) << ", epilogue " << index << " of " << x[i] << " is " << found[i];
      }
    }
  }
}

class GemmZeroFactors : public OnDevice {
 protected:
  // 8×k times k×8 of `poison`, with a bias of 2, and a C of 5.
  [[nodiscard]] GemmArguments poisoned(Scalar input, int k, double poison) const {
    return {filled(device(), input, 8, k, poison),
            filled(device(), input, 8, k, poison).transposed(),
            filled(device(), f32, 8, 8, 5),
            filled(device(), f32, 1, 8, 2).buffer,
            0,
            1};
  }

  [[nodiscard]] std::vector<std::string> schedules() const {
    std::vector<std::string> list = {"", "schedule=stream-k blocks=2",
                                     "splits=2 fix_up=last-block reduction=atomic",
                                     "splits=2 fix_up=second-kernel"};
    if (target().max_cluster > 1) list.insert(list.end(), {"splits=2 fix_up=cluster", "ping_pong=1"});
    return list;
  }
};
WAVESMITH_TEST_EVERYWHERE(GemmZeroFactors);

TEST_P(GemmZeroFactors, WithAnAlphaOfZeroTheOperandsDoNotCount) {
  for (const std::string& options : schedules()) {
    const GemmArguments arguments = poisoned(bf16, 256, NAN);
    gemm(device(), arguments, GemmOptions::parse(options));
    EXPECT_TRUE(all_equal(arguments.c.buffer, 7)) << options;
  }
  for (const Scalar input : {f16, f32, f64}) {
    const GemmArguments arguments = poisoned(input, 8, INFINITY);
    gemm(device(), arguments);
    EXPECT_TRUE(all_equal(arguments.c.buffer, 7)) << name_of(input);
  }
}

TEST_P(GemmZeroFactors, WithAnAlphaOfZeroTheScalesDoNotCount) {
  for (const Scaling scaling : {Scaling::tensor, Scaling::row, Scaling::row_block, Scaling::block}) {
    for (const char* options : {"", "splits=2 fix_up=second-kernel"}) {
      GemmArguments arguments = poisoned(narrowest_input(target()), 128, NAN);
      const int count = scaling == Scaling::row || scaling == Scaling::row_block ? 8 : 1;
      arguments.a_scales = {scaling, filled(device(), f32, count, 1, NAN)};
      arguments.b_scales = {scaling, filled(device(), f32, 1, count, INFINITY)};
      gemm(device(), arguments, GemmOptions::parse(options));
      EXPECT_TRUE(all_equal(arguments.c.buffer, 7)) << static_cast<int>(scaling) << " " << options;
    }
  }
}

TEST_P(GemmZeroFactors, AnAlphaOfZeroHoldsForGroupsAndGates) {
  GemmArguments arguments = poisoned(bf16, 16, NAN);
  arguments.b = Tensor::dense(filled(device(), bf16, 32, 16, NAN).buffer, {2, 16, 16});
  arguments.c = filled(device(), f32, 8, 8, NAN);
  arguments.bias = filled(device(), f32, 2, 16, 3).buffer;
  arguments.beta = 0;
  arguments.group_sizes = device().upload(std::vector{3, 5});
  gemm(device(), arguments, {},
       {.function = [](const EpilogueValues& v) { return v.x * v.up; }, .gated = true});
  EXPECT_TRUE(all_equal(arguments.c.buffer, 9));
}

TEST_P(GemmZeroFactors, WithNoKAlphaAndTheScalesDoNotCount) {
  for (const char* options : {"", "splits=2 fix_up=second-kernel"}) {
    for (const Scalar input : {bf16, f32, narrowest_input(target())}) {
      GemmArguments arguments = poisoned(input, 0, 0);
      arguments.alpha = INFINITY;
      if (is_fp8(input)) arguments.a_scales = {Scaling::row, filled(device(), f32, 8, 1, NAN)};
      gemm(device(), arguments, GemmOptions::parse(options));
      EXPECT_TRUE(all_equal(arguments.c.buffer, 7)) << name_of(input) << " " << options;
    }
  }
}

TEST_P(GemmZeroFactors, WithABetaOfZeroCDoesNotCount) {
  for (const std::string& options : schedules()) {
    GemmArguments arguments = poisoned(bf16, 256, 1);
    const GemmPlan plan(device(), GemmSpec::of(arguments), GemmOptions::parse(options));
    arguments.c = filled(device(), f32, 8, 8, NAN);
    arguments.alpha = 1;
    arguments.beta = 0;
    plan.run(arguments);
    EXPECT_TRUE(all_equal(arguments.c.buffer, 258)) << options;
  }
}

}  // namespace
}  // namespace wavesmith::test
