// Linked into a copy of the command line, this takes the place of the library's GemmPlan::run and
// AttentionPlan::run. The tests use it to show that wrong results are caught. The variable FAULT picks the
// GEMM's mistake.
#include <cstdlib>
#include <string_view>

#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith {
namespace {

// Of the first batch.
std::int64_t position(const Tensor& tensor, std::int64_t row, std::int64_t column) {
  return row * tensor.strides.rbegin()[1] + column * tensor.strides.back();
}

}  // namespace

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& /*stream*/) const {
  const char* setting = std::getenv("FAULT");
  const std::string_view fault = setting != nullptr ? setting : "none";
  if (fault == "crash") throw Error("the kernel faulted.", Error::Kind::fault);

  const std::int64_t m = arguments.c.extents.rbegin()[1];
  const std::int64_t n = arguments.c.extents.back();
  const std::int64_t k = arguments.a.extents.back() - (fault == "drops-a-k-step" ? 32 : 0);
  const std::vector<double> a = arguments.a.buffer.values();
  const std::vector<double> b = arguments.b.buffer.values();
  std::vector<double> c = arguments.c.buffer.values();
  for (std::int64_t i = 0; i < m * n - (fault == "misses-the-last-element" ? 1 : 0); ++i) {
    float sum = 0;
    for (std::int64_t j = 0; j < k; ++j)
      sum += static_cast<float>(a[position(arguments.a, i / n, j)] * b[position(arguments.b, j, i % n)]);
    c[i] = sum;
  }
  arguments.c.buffer.write(encode(arguments.c.buffer.element(), c));
}

// Each query gets the value of its own key alone. Under a causal mask that is right for the first.
void AttentionPlan::run(const AttentionArguments& arguments, const std::optional<Stream>& /*stream*/) const {
  arguments.o.buffer.write(encode(arguments.o.buffer.element(), arguments.v.buffer.values()));
}

}  // namespace wavesmith
