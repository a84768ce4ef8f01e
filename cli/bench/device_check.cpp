#include "bench/device_check.hpp"

#include <fmt/core.h>

#include "error_bound.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/kernels/measure.hpp"

namespace wavesmith::cli {
namespace {

constexpr int threads = 128;
constexpr std::int64_t most_samples = 1 << 16;

struct DotProduct {
  Value sum;
  Value magnitude;
  Value reach;  // As ErrorBound defines it.
};

DotProduct dot_product(const Builder& b, const Value& k, const std::function<Value(const Value&)>& term_at) {
  const Value zero = b.constant(f64, 0.0);
  Var sum = b.var(zero);
  Var magnitude = b.var(zero);
  Var lowest = b.var(zero);
  Var highest = b.var(zero);
  Var largest_chunk = b.var(zero);
  b.for_range(0, k, ErrorBound::chunk, [&](const Value& first) {
    Var chunk = b.var(zero);
    b.for_range(first, min(first + ErrorBound::chunk, k), [&](const Value& i) {
      const Value term = term_at(i);
      sum += term;
      chunk += abs(term);
    });
    magnitude += chunk;
    lowest = min(lowest, sum);
    highest = max(highest, sum);
    largest_chunk = max(largest_chunk, chunk);
  });
  return {sum, magnitude, min(magnitude, highest - lowest + largest_chunk * 2.0)};
}

struct Estimate {
  Value exact;
  Value bound;
};

// SiLU's slope is under 1.1. The last term allows for two roundings to bf16, and for our own f32.
Estimate swiglu_of(const Estimate& gate, const Estimate& up) {
  const Value silu = gate.exact / (1.0 + cast(exp(cast(-gate.exact, f32)), f64));
  const Value silu_bound = 1.1 * (gate.bound + abs(gate.exact) * 0x1p-8);
  return {silu * up.exact,
          silu_bound * (abs(up.exact) + up.bound) + abs(silu) * (up.bound + abs(up.exact) * 0x1p-7)};
}

// The fp8 instructions of Hopper and gfx950 keep about 14 bits. These are ample for random inputs; they are
// not worst cases.
double lost_per_magnitude(const Target& target, Scalar input, bool fast_fp8_sums) {
  if (target.chip == Chip::gfx942 || !is_fp8(input)) return 0;
  return fast_fp8_sums ? 0x1p-8 : 0x1p-10;
}

// Each thread takes one run of C's elements.
Kernel check_kernel(const Target& target, Scalar input, Scalar output, bool swiglu) {
  const Builder b("check_product", target, {.threads = threads});
  const TensorFormat any_strides = {.element = input, .contiguous_axis = std::nullopt};
  const TensorParam left = b.tensor_param("a", any_strides);
  const TensorParam right = b.tensor_param("b", any_strides);
  const Value c = b.param("c", pointer_to(output));
  const Value run_length = b.param("run_length", i64);
  const Value per_reach = b.param("per_reach", f64);
  const Value per_magnitude = b.param("per_magnitude", f64);
  const Value first_wrong = b.param("first_wrong", pointer_to(i64));

  const Value n = right.extents[1] / (swiglu ? 2 : 1);
  const Value begin = b.global_thread_id() * run_length;
  const Value end = min(begin + run_length, left.extents[0] * n);
  const auto report_unless = [&](const Value& is_right, const Value& index) {
    b.when(!is_right, [&] { b.atomic(AtomicOp::min, first_wrong, index); });
  };
  const auto element = [&](const TensorParam& matrix, const Value& row, const Value& column) {
    return cast(cast(b.load(matrix.data + row * matrix.strides[0] + column * matrix.strides[1]), f32), f64);
  };
  const auto rounded = [&](const Value& value) { return cast(cast(cast(value, f32), output), f32); };

  b.when(begin < end, [&] {
    b.for_range(begin, end, [&](const Value& index) {
      report_unless(abs(cast(b.load(c + index), f32)) >= 0.0, index);  // Only NaN fails this.
    });
    const Value index = begin + cast(random_bits(cast(begin, u64)) >> 1, i64) % (end - begin);
    const Value row = index / n;
    const Value column = index % n;
    const auto estimate = [&](const Value& at) {
      const DotProduct dot = dot_product(
          b, left.extents[1], [&](const Value& i) { return element(left, row, i) * element(right, i, at); });
      return Estimate{dot.sum, dot.reach * per_reach + dot.magnitude * per_magnitude};
    };
    const auto [exact, bound] = swiglu ? swiglu_of(estimate(column), estimate(column + n)) : estimate(column);
    const Value found = cast(b.load(c + index), f32);
    report_unless(rounded(exact - bound) <= found && found <= rounded(exact + bound), index);
  });
  return b.finish();
}

}  // namespace

DeviceCheck::DeviceCheck(const Device& device, Scalar input, Scalar output, bool swiglu, bool fast_fp8_sums)
    : device_(device),
      program_(device.load(check_kernel(device.target(), input, output, swiglu))),
      lost_per_magnitude_(lost_per_magnitude(device.target(), input, fast_fp8_sums)) {}

std::optional<std::string> DeviceCheck::find_error(const GemmArguments& product) const {
  const Buffer& c = product.c.buffer;
  const std::int64_t run_length = ceil_div(c.size(), most_samples);
  const ErrorBound bound(product.a.extents[1]);
  const Buffer first_wrong = device_.upload(std::vector{c.size()});
  device_.synchronize();
  program_.launch({.blocks = ceil_div(ceil_div(c.size(), run_length), threads)}, product.a, product.b, c,
                  run_length, bound.per_reach, bound.per_magnitude + lost_per_magnitude_, first_wrong);

  const std::int64_t index = first_wrong.download<std::int64_t>().front();
  if (index == c.size()) return std::nullopt;
  const std::int64_t n = product.c.extents[1];
  return fmt::format("row {}, column {} is {}, which disagrees with f64", index / n, index % n,
                     c.slice(index, 1).values().front());
}

}  // namespace wavesmith::cli
