#include "kernels/math_f64.hpp"

#include <array>
#include <numbers>

#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// The coefficients come lowest power first.
Value horner(const Value& x, std::span<const double> coefficients) {
  auto next = coefficients.rbegin();
  Value sum = fma(x, next[0], next[1]);
  for (next += 2; next != coefficients.rend(); ++next) sum = fma(sum, x, *next);
  return sum;
}

// e^x for x <= 0, as 2^n · e^r with |r| <= ln(2) / 2.
Value decay(const Value& x) {
  constexpr double ln2_low = 0x1.abc9e3b39803fp-56;  // What the nearest double leaves of ln 2.
  std::array<double, 14> taylor = {1};
  for (std::size_t i = 1; i < taylor.size(); ++i) taylor[i] = taylor[i - 1] / static_cast<double>(i);
  const Value clamped = select(x < -750.0, -750.0, x);
  const Value n = round_even(clamped * std::numbers::log2e);
  const Value r = fma(n, -ln2_low, fma(n, -std::numbers::ln2, clamped));
  // 2^n may be subnormal, but its two halves cannot.
  const Value exponent = cast(n, i32);
  const auto power_of_two = [&](const Value& power) {
    return bitcast(cast(power + 1023, i64) << 52, x.type());
  };
  return horner(r, taylor) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

}  // namespace

Value sigmoid_f64(const Value& x) {
  const Value small = decay(-abs(x));
  return select(x < 0.0, small, 1.0) / (small + 1.0);
}

Value normal_cdf_f64(const Value& x) {
  // Φ(-a) · e^(a²/2) · (a + 5) in powers of (a - 5) / (a + 5), interpolated at Chebyshev nodes for a up to
  // 40, beyond which Φ(-a) is 0.
  constexpr std::array scaled_tail = {
      0.769193049750063,      -0.6653825028900568,    0.4953056159699761,     -0.31353315667128745,
      0.16502036617040755,    -0.06911863870687827,   0.020795066799251923,   -0.0029933767618711546,
      -0.0007978693892060231, 0.0005448989928207337,  -5.937580789806318e-05, -4.9762456719378356e-05,
      1.668164148733726e-05,  3.979807458462373e-06,  -2.770724172517054e-06, -3.345807048082705e-07,
      4.3629597769055444e-07, 4.0188502351482565e-08, -7.014151855271518e-08, -8.56412008240974e-09,
      1.0793477810959656e-08, 2.2231550232580247e-09, -1.158706706841708e-09, -3.8115912168599914e-10};
  const Value a = select(abs(x) > 40.0, 40.0, abs(x));
  const Value tail = horner((a - 5.0) / (a + 5.0), scaled_tail) / (a + 5.0) * decay(a * a * -0.5);
  return select(x < 0.0, tail, 1.0 - tail);
}

}  // namespace wavesmith::kernels
