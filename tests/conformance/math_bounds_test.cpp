// The expansions keep the bounds that builder/math.hpp states.
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

struct Expansion {
  const char* name;
  Value (*in_kernel)(const Operand&);
  double (*exact)(double);
  double bound;
};

const std::array<Expansion, 9> bounded_functions = {
    {{"exp2", exp2, std::exp2, 3},
     {"exp", exp, std::exp, 3},
     {"log", log, std::log, 2},
     {"log2", log2, std::log2, 2},
     {"rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); }, 3},
     {"tanh", tanh, std::tanh, 3},
     {"erf", erf, std::erf, 3},
     {"sin", sin, std::sin, 2},
     {"cos", cos, std::cos, 2}}};

std::vector<float> inputs(std::uint32_t count) {
  std::vector<float> list = {NAN};
  const auto add_around = [&](float x) {
    for (std::uint32_t step = 0; step < 17; ++step) {
      const auto near = std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) + step - 8);
      list.insert(list.end(), {near, -near});
    }
  };
  // Where the expansions change method, and where results overflow or turn subnormal.
  for (const float x : {0.0F, FLT_MIN, 0.625F, 0.70710678F, 1.0F, 1.41421356F, 4.0F, 87.336544F, 88.722839F,
                        89.0F, 103.97208F, 105.0F, 126.0F, 128.0F, 149.0F, 150.0F, 32768.0F, INFINITY}) {
    add_around(x);
  }
  // Multiples of π/2 cancel in the reduction. The last three are among the floats nearest to one.
  for (int turns = 1; turns < 30000; turns += 1 + turns / 64)
    add_around(static_cast<float>(turns * std::numbers::pi / 2));
  for (const float x : {0x1.f9cbe2p+7F, 0x1.47d0fep+34F, 0x1.f37c8ap+95F}) add_around(x);
  // An odd multiplier scatters the counter over all bit patterns; the second list stays within 2^-8 to 2^8.
  for (std::uint32_t i = 0; i < count / 2; ++i) {
    const std::uint32_t bits = i * 2654435761U;
    list.insert(list.end(),
                {std::bit_cast<float>(bits), std::bit_cast<float>((bits & 0x87ffffff) + 0x3b800000)});
  }
  return list;
}

double error_in_ulps(float found, double exact) {
  if (std::isnan(found) || std::isnan(exact)) return std::isnan(found) && std::isnan(exact) ? 0 : INFINITY;
  if (std::signbit(found) != std::signbit(exact)) return INFINITY;
  if (exact == 0 || std::isinf(exact)) return found == exact ? 0 : INFINITY;
  const auto clamped = [](double x) { return std::min(std::abs(x), 0x1p128); };
  return std::ldexp(std::abs(clamped(found) - clamped(exact)), 23 - std::clamp(std::ilogb(exact), -126, 127));
}

class MathBounds : public OnDevice {
 protected:
  using Function = std::function<Value(const Value& x, const Value& y)>;

  [[nodiscard]] std::uint32_t count(int simulated_bits) const {
    return 1U << ((device().is_simulated() ? simulated_bits : simulated_bits + 7) + (is_long_run() ? 4 : 0));
  }

  [[nodiscard]] std::vector<float> results(const Function& function, const Buffer& xs,
                                           const Buffer& ys) const {
    const Builder b("expansion", target());
    const Value first = b.param("first", pointer_to(f32));
    const Value second = b.param("second", pointer_to(f32));
    const Value to = b.param("to", pointer_to(f32));
    const Value i = b.global_thread_id();
    b.when(i < xs.size(), [&] { b.store(to + i, function(b.load(first + i), b.load(second + i))); });
    const Buffer out = device().allocate(f32, xs.size());
    const Program program = device().load(b.finish());
    program.launch({.blocks = ceil_div(xs.size(), 256)}, xs, ys, out);
    return out.download<float>();
  }
};

TEST_P(MathBounds, HoldForEdgesAndScatteredInputs) {
  const std::vector<float> xs = inputs(count(17));
  const Buffer in = device().upload(xs);
  for (const Expansion& expansion : bounded_functions) {
    const std::vector<float> ys = results([&](Value x, Value) { return expansion.in_kernel(x); }, in, in);
    std::pair<double, float> worst;
    for (std::size_t k = 0; k < xs.size(); ++k) {
      if (const double error = error_in_ulps(ys[k], expansion.exact(xs[k])); error > worst.first)
        worst = {error, xs[k]};
    }
    fmt::print("{:>6}: at most {:.3f} ulp, at {:a}, over {} inputs\n", expansion.name, worst.first,
               worst.second, xs.size());
    EXPECT_LE(worst.first, expansion.bound) << expansion.name << " of " << worst.second;
  }
}

TEST_P(MathBounds, PowHoldsItsBoundAndFollowsC) {
  std::vector<float> xs = inputs(count(14));
  std::vector<float> ys;
  // Exponents that spread the results over the whole range, and whole ones for a negative base.
  for (const float x : xs) {
    const double power = std::fmod(static_cast<double>(ys.size()) * std::numbers::phi * 31, 290) - 156;
    const auto y = static_cast<float>(power / std::log2(std::abs(x)));
    ys.push_back(x < 0 ? std::round(y) : y);
  }
  const std::array special = {0.0F, 0x1p-149F,      0.5F,    1.0F,    2.0F,     2.5F,
                              3.0F, 0x1.fffffep23F, 0x1p24F, FLT_MAX, INFINITY, NAN};
  for (const float x : special) {
    for (const float y : special) {
      xs.insert(xs.end(), {x, x, -x, -x});
      ys.insert(ys.end(), {y, -y, y, -y});
    }
  }
  const std::vector<float> found =
      results([](Value x, Value y) { return pow(x, y); }, device().upload(xs), device().upload(ys));
  std::pair<double, std::size_t> worst;
  for (std::size_t k = 0; k < xs.size(); ++k) {
    // A double can overflow or vanish too, but only where a float must.
    const double exact = std::pow(double{xs[k]}, double{ys[k]});
    worst = std::max(worst, {error_in_ulps(found[k], exact), k});
    const bool is_special =
        !std::isnormal(xs[k] * 0x1p24) || !std::isnormal(ys[k] * 0x1p24) || std::abs(xs[k]) == 1;
    if (is_special && !std::isnan(exact)) {
      ASSERT_EQ(found[k], exact) << xs[k] << " to the " << ys[k];
    }
  }
  fmt::print("   pow: at most {:.3f} ulp, over {} inputs\n", worst.first, xs.size());
  EXPECT_LE(worst.first, 4) << xs[worst.second] << " to the " << ys[worst.second];
}

TEST_P(MathBounds, FastFormsHoldTheirsForNormalNumbers) {
  std::vector<float> xs = inputs(count(12));
  std::erase_if(xs, [](float x) { return std::fpclassify(x) == FP_SUBNORMAL; });
  const Buffer in = device().upload(xs);
  const auto check = [&](const Expansion& form, double ulps_per_unit = 0, double absolute = 0) {
    const std::vector<float> ys = results([&](Value x, Value) { return form.in_kernel(x); }, in, in);
    for (std::size_t k = 0; k < xs.size(); ++k) {
      const double exact = form.exact(xs[k]);
      const bool is_flushed = ys[k] == 0 && std::abs(exact) < FLT_MIN * 1.0001;
      if (is_flushed || std::abs(ys[k] - exact) <= absolute) continue;
      const double growth = std::isfinite(xs[k]) ? ulps_per_unit * std::abs(xs[k]) : 0;
      ASSERT_LE(error_in_ulps(ys[k], exact), form.bound + growth) << form.name << " of " << xs[k];
    }
  };
  check({"fast_exp", fast_exp, std::exp, 3}, 2);
  check({"fast_log2", fast_log2, std::log2, 3}, 0, 0x1p-22);
  check({"fast_log", fast_log, std::log, 5}, 0, 0x1p-21);
  check({"fast_sqrt", fast_sqrt, std::sqrt, 3});
  check({"fast_rsqrt", fast_rsqrt, [](double x) { return 1 / std::sqrt(x); }, 3});
  check({"fast_reciprocal", fast_reciprocal, [](double x) { return 1 / x; }, 2});
  check({"fast_divide", [](const Operand& x) { return fast_divide(0.875F, x); },
         [](double x) { return 0.875 / x; }, 4});
}

WAVESMITH_TEST_EVERYWHERE(MathBounds);

}  // namespace
}  // namespace wavesmith::test
