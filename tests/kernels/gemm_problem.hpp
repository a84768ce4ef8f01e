#pragma once

#include <random>

#include "common/devices.hpp"

namespace wavesmith::test {

// How a matrix lies in its buffer.
struct Storage {
  bool transposed = false;
  std::int64_t padding = 0;  // Between rows, as stored.
  std::int64_t step = 1;     // Between neighbours in a row.
  std::int64_t offset = 0;
  bool backwards = false;  // The last row comes first.
  bool one_batch = false;  // A batch stride of 0.
};

// A tensor in a buffer of exactly the size that it needs, with NaN in every gap, and a copy on the host.
struct HostMatrix {
  HostMatrix(const Device& device, Scalar element, std::array<std::int64_t, 3> extents, Storage storage,
             const std::function<double()>& next);

  [[nodiscard]] std::int64_t index(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return tensor.offset + batch * tensor.strides[0] + row * tensor.strides[1] + column * tensor.strides[2];
  }

  Tensor tensor;
  std::vector<double> values;
};

// A product of small integers, with scales that are powers of two, so that its sums are exact in any order.
struct GemmProblem {
  std::int64_t m = 1, n = 1, k = 1, batches = 1;
  Scalar input = bf16;
  Scalar output = f32;
  Storage a = {}, b = {.transposed = true}, c = {};
  std::optional<Scalar> bias = {};
  double alpha = 1;
  double beta = 0;
  GemmOptions options = {};
  Scaling a_scaling = Scaling::none;  // Not MX.
  Scaling b_scaling = Scaling::none;
  bool fast_fp8_sums = false;
  bool tf32 = false;
  // An epilogue that tells its values apart: x - 2 · up + inputs[0] + row % 3 + 4 · (column % 5).
  bool has_epilogue = false;
  bool gated = false;
  std::vector<int> group_sizes = {};  // `batches` of them. They may leave some of the M rows over.
  // Given the configurations that agree with `options`, gives the index of the one to run.
  std::function<std::size_t(std::size_t count)> choose = nullptr;
  unsigned seed = 1;
  // The plan first runs on other memory, this many bytes off a cache line, so the real run is moved from that
  // one.
  std::optional<int> first_run_shift = {};
  // In place of a plan.
  std::function<void(const GemmSpec&, const GemmOptions&, const GemmArguments&)> run = nullptr;

  [[nodiscard]] std::string describe() const;
  // Whether every element of C is right, and everything around it untouched.
  [[nodiscard]] testing::AssertionResult is_exact_on(const Device& device) const;
};

Tensor filled(const Device& device, Scalar element, std::int64_t rows, std::int64_t columns, double value);
Tensor normal_random(const Device& device, std::int64_t rows, std::int64_t columns, unsigned seed);
testing::AssertionResult all_equal(const Buffer& buffer, double expected);

}  // namespace wavesmith::test
