// The GEMM's baseline: the fastest of the vendor's kernels that gives the right result.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "front_door.hpp"
#include "messages.hpp"
#include "problem.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/runtime/vendor_blas.hpp"

namespace wavesmith::cli {
namespace {

constexpr int swiglu_threads = 256;

// A fair baseline is bound by memory: a thread moves one vector of each, and a block lies within a row.
Kernel swiglu_kernel(const Target& target, Scalar element, int vector) {
  const Builder b("swiglu", target, {.threads = swiglu_threads});
  const Value product = b.param("product", pointer_to(element));
  const Value result = b.param("result", pointer_to(element));
  const Value columns = b.param("columns", i64);
  const Value blocks_per_row = b.param("blocks_per_row", i32);
  const Value row = cast(b.block_id() / blocks_per_row, i64);
  const Value column = cast(b.block_id() % blocks_per_row * swiglu_threads + b.thread_id(), i64) * vector;
  b.when(column < columns, [&] {
    const Value gate = cast(b.load(product + row * 2 * columns + column, vector), f32);
    const Value up = cast(b.load(product + (row * 2 + 1) * columns + column, vector), f32);
    const Value root = rsqrt(1.0F + exp2(gate * -std::numbers::log2e));  // Cheaper than a division.
    b.store(result + row * columns + column, cast(gate * root * root * up, element));
  });
  return b.finish();
}

// The vendor has no fused SwiGLU, so its whole product goes through an elementwise kernel into C.
Contender followed_by_swiglu(const Device& device, const Trials& trials, const Contender& multiply,
                             const Buffer& product) {
  const Tensor c = trials.sets().front().tensor("c");
  const auto vector = static_cast<int>(std::gcd(16 / byte_size(product.element()), c.extents[2]));
  const Program swiglu = device.load(swiglu_kernel(device.target(), product.element(), vector));
  const std::int64_t blocks_per_row = ceil_div(c.extents[2], swiglu_threads * vector);
  return [=, stream = trials.stream()](int set) {
    multiply(set);
    swiglu.launch({c.extents[1] * blocks_per_row, stream}, product, c.buffer, c.extents[2], blocks_per_row);
  };
}

// The products that the vendor computes. There are none unless the call is a plain GEMM, or that with SwiGLU.
std::vector<Call> plain_products(const Device& device, std::vector<Call> sets) {
  const GemmSpec spec = specialize(sets.front()).as<GemmSpec>();
  if (spec.batches != 1 || sets.front().number("alpha") != 1 || spec.bias || spec.reads_c || spec.grouped ||
      spec.a_scaling != Scaling::none || spec.b_scaling != Scaling::none || spec.accumulator() == f64 ||
      spec.tf32 || spec.a.element == i8 || (spec.epilogue.function && !spec.epilogue.gated))
    return {};
  if (!spec.epilogue.gated) return sets;
  const Tensor product = Tensor::dense(device.allocate(spec.c.element, spec.m * spec.n), {1, spec.m, spec.n});
  for (Call& set : sets) set.set("epilogue", AttributeValue()).set("c", product);
  return sets;
}

std::optional<Contender> fastest_vendor_gemm(const Device& device, const Trials& trials) {
  const std::vector<Call> products = plain_products(device, trials.sets());
  if (products.empty()) return std::nullopt;
  const Call& first = products.front();
  const auto matrix = [&](const char* name) {
    const Tensor batch = first.tensor(name);
    return Tensor{batch.buffer, {batch.extents[1], batch.extents[2]}, {batch.strides[1], batch.strides[2]}};
  };
  const VendorBlas library(device, trials.stream());
  std::vector<Contender> contenders;
  for (const VendorBlas::Gemm& gemm :
       library.gemm_candidates(matrix("a"), matrix("b"), matrix("c"), first.flag("fast_fp8_accumulation"))) {
    contenders.emplace_back([products, gemm](int set) {
      gemm(products[set].tensor("a").buffer, products[set].tensor("b").buffer,
           products[set].tensor("c").buffer);
    });
  }
  if (contenders.empty()) return std::nullopt;
  // Verifying a large product takes far longer than timing it, so only the fastest are verified.
  std::vector<double> seconds = trials.time(contenders, TimingMethod::on(device).for_search());
  for (std::size_t tried = 0; tried < contenders.size(); ++tried) {
    const auto best = std::ranges::min_element(seconds);
    const Contender& fastest = contenders[best - seconds.begin()];
    *best = HUGE_VAL;
    if (const auto error = find_error(device, first, [&] { fastest(0); })) {
      note("  warning: passing over a kernel of {}: {}.", library.name(), *error);
    } else if (trials.sets().front().choice("epilogue") == "none") {
      return fastest;
    } else {
      return followed_by_swiglu(device, trials, fastest, matrix("c").buffer);
    }
  }
  return std::nullopt;
}

}  // namespace

Baseline open_vendor_gemm(const Device& device) {
  return {VendorBlas(device, device.create_stream()).name(),
          [device](const Trials& trials) { return fastest_vendor_gemm(device, trials); }};
}

}  // namespace wavesmith::cli
