#include "kernels/gemm_problem.hpp"

#include <cmath>

#include <fmt/core.h>

namespace wavesmith::test {

HostMatrix::HostMatrix(const Device& device, Scalar element, std::array<std::int64_t, 3> extents,
                       Storage storage, const std::function<double()>& next) {
  const auto [batches, rows, columns] = extents;
  const std::int64_t outer = storage.transposed ? columns : rows;
  const std::int64_t inner = storage.transposed ? rows : columns;
  const std::int64_t pitch = inner * storage.step + storage.padding;
  const std::int64_t batch_stride = storage.one_batch ? 0 : outer * pitch;
  tensor = {.extents = {batches, rows, columns},
            .strides = {batch_stride, storage.backwards ? -pitch : pitch, storage.step},
            .offset = storage.offset + (storage.backwards ? (outer - 1) * pitch : 0)};
  if (storage.transposed) std::swap(tensor.strides[1], tensor.strides[2]);
  if (batches * rows * columns > 0) {
    values.resize(
        storage.offset + (batches - 1) * batch_stride + (outer - 1) * pitch + (inner - 1) * storage.step + 1,
        NAN);
  }
  for (std::int64_t i = 0; i < batches * rows * columns; ++i)
    values[index(i / columns / rows, i / columns % rows, i % columns)] = next();
  tensor.buffer = device.upload(element, values);
}

std::string GemmProblem::describe() const {
  const auto stored = [](const Storage& s) {
    return fmt::format("{{{}, {}, {}, {}, {}, {}}}", s.transposed, s.padding, s.step, s.offset, s.backwards,
                       s.one_batch);
  };
  return fmt::format(
      "{}×({}×{}×{}) {} to {}, A {}, B {}, C {}, bias {}, alpha {}, beta {}, schedule {}, reduction {}, "
      "blocks {}, "
      "splits {}, tile {}×{}, stages {}, cluster {}",
      batches, m, n, k, name_of(input), name_of(output), stored(a), stored(b), stored(c),
      bias ? name_of(*bias) : "none", alpha, beta, static_cast<int>(options.schedule),
      static_cast<int>(options.reduction), options.blocks, options.splits, options.tile_m, options.tile_n,
      options.stages, options.cluster);
}

testing::AssertionResult GemmProblem::is_exact_on(const Device& device) const {
  std::mt19937 random(seed);
  const auto small = [&] { return static_cast<double>(random() % 7) - 3; };
  const HostMatrix left(device, input, {batches, m, k}, a, small);
  const HostMatrix right(device, input, {batches, k, n}, b, small);
  HostMatrix result(device, output, {batches, m, n}, c, [&] { return beta != 0 ? small() : NAN; });
  const HostMatrix shift(device, bias.value_or(f32), {1, 1, n}, {}, [&] { return bias ? small() : 0; });
  try {
    gemm(device,
         {left.tensor, right.tensor, result.tensor, bias ? shift.tensor.buffer : Buffer(), alpha, beta},
         options);
  } catch (const Error& error) {
    return testing::AssertionFailure() << describe() << "\n" << error.what();
  }

  for (std::int64_t i = 0; i < batches * m * n; ++i) {
    const std::int64_t batch = i / n / m, row = i / n % m, column = i % n;
    const std::int64_t a_start = left.index(batch, row, 0), a_step = left.tensor.strides[2];
    const std::int64_t b_start = right.index(batch, 0, column), b_step = right.tensor.strides[1];
    double sum = 0;
    for (std::int64_t j = 0; j < k; ++j)
      sum += left.values[a_start + j * a_step] * right.values[b_start + j * b_step];
    double& cell = result.values[result.index(batch, row, column)];
    cell = decode(output, encode(output, alpha * sum + (beta != 0 ? beta * cell : 0) + shift.values[column]));
  }
  const std::vector<double> actual = result.tensor.buffer.values();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == result.values[i] || (std::isnan(actual[i]) && std::isnan(result.values[i]))) continue;
    return testing::AssertionFailure() << describe() << "\nelement " << i << " of C's buffer is " << actual[i]
                                       << ", not " << result.values[i];
  }
  return testing::AssertionSuccess();
}

Tensor filled(const Device& device, Scalar element, std::int64_t rows, std::int64_t columns, double value) {
  return Tensor::dense(device.upload(element, std::vector(rows * columns, value)), {rows, columns});
}

Tensor normal_random(const Device& device, std::int64_t rows, std::int64_t columns, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::vector<double> values(rows * columns);
  for (double& value : values) value = normal(random);
  return Tensor::dense(device.upload(bf16, values), {rows, columns});
}

testing::AssertionResult all_equal(const Buffer& buffer, double expected) {
  const std::vector<double> values = buffer.values();
  if (values.empty()) return testing::AssertionFailure() << "the buffer is empty";
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] != expected)
      return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", not " << expected;
  }
  return testing::AssertionSuccess();
}

}  // namespace wavesmith::test
