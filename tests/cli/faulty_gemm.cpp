// Linked into a copy of the command line, this takes the place of the library's Plan::run. The tests use it
// to show that wrong results are caught. The variable FAULT picks the GEMM's mistake.
#include <cstdlib>
#include <string_view>

#include "wavesmith/operator/plan.hpp"

namespace wavesmith {
namespace {

// Of the first batch.
std::int64_t position(const Tensor& tensor, std::int64_t row, std::int64_t column) {
  return row * tensor.strides.rbegin()[1] + column * tensor.strides.back();
}

void multiply(const Tensor& left, const Tensor& right, const Tensor& result) {
  const char* setting = std::getenv("FAULT");
  const std::string_view fault = setting != nullptr ? setting : "none";
  if (fault == "crash") throw Error("the kernel faulted.", Error::Kind::fault);

  const std::int64_t m = result.extents.rbegin()[1];
  const std::int64_t n = result.extents.back();
  const std::int64_t k = left.extents.back() - (fault == "drops-a-k-step" ? 32 : 0);
  const std::vector<double> a = left.buffer.values();
  const std::vector<double> b = right.buffer.values();
  std::vector<double> c = result.buffer.values();
  for (std::int64_t i = 0; i < m * n - (fault == "misses-the-last-element" ? 1 : 0); ++i) {
    if (fault == "misses-an-inner-element" && i == n + 1) continue;
    float sum = 0;
    for (std::int64_t j = 0; j < k; ++j)
      sum += static_cast<float>(a[position(left, i / n, j)] * b[position(right, j, i % n)]);
    c[i] = sum;
  }
  result.buffer.write(encode(result.buffer.element(), c));
}

}  // namespace

void Plan::run(const Call& call, const BundleRunOptions& /*options*/) const {
  if (call.op().name == "gemm") multiply(call.tensor("a"), call.tensor("b"), call.tensor("c"));
  // Each query gets the value of its own key alone. Under a causal mask that is right for the first.
  if (call.op().name == "attention") {
    const Buffer o = call.tensor("o").buffer;
    o.write(encode(o.element(), call.tensor("v").buffer.values()));
  }
  // Any other operator writes nothing.
}

}  // namespace wavesmith
