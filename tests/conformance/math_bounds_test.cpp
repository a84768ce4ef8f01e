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

const std::array<Expansion, 8> bounded_functions = {
    {{"exp2", exp2, std::exp2, 3},
     {"exp", exp, std::exp, 3},
     {"log", log, std::log, 2},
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

using MathBounds = OnDevice;

TEST_P(MathBounds, HoldForEdgesAndScatteredInputs) {
  const std::vector<float> xs =
      inputs((device().is_simulated() ? 1U << 17 : 1U << 24) << (is_long_run() ? 4 : 0));
  const Buffer in = device().upload(xs);
  const Buffer out = device().allocate(f32, in.size());
  for (const Expansion& expansion : bounded_functions) {
    const Builder b("expansion", target());
    const Value from = b.param("from", pointer_to(f32));
    const Value to = b.param("to", pointer_to(f32));
    const Value i = b.global_thread_id();
    b.when(i < in.size(), [&] { b.store(to + i, expansion.in_kernel(b.load(from + i))); });
    const Program program = device().load(b.finish());
    program.launch({.blocks = ceil_div(in.size(), 256)}, in, out);
    const std::vector<float> ys = out.download<float>();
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

WAVESMITH_TEST_EVERYWHERE(MathBounds);

}  // namespace
}  // namespace wavesmith::test
