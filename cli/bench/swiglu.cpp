#include "bench/swiglu.hpp"

#include <numbers>
#include <numeric>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"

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

}  // namespace

SwigluKernel::SwigluKernel(const Device& device, Scalar element, std::int64_t columns)
    : vector_(static_cast<int>(std::gcd(16 / byte_size(element), columns))),
      program_(device.load(swiglu_kernel(device.target(), element, vector_))) {}

void SwigluKernel::run(const Tensor& product, const Tensor& result, const Stream& stream) const {
  const std::int64_t blocks_per_row = ceil_div(result.extents[1], swiglu_threads * vector_);
  program_.launch({result.extents[0] * blocks_per_row, stream}, product.buffer, result.buffer,
                  result.extents[1], blocks_per_row);
}

}  // namespace wavesmith::cli
