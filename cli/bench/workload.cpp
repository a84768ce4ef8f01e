#include "bench/workload.hpp"

#include <algorithm>

namespace wavesmith::cli {
namespace {

std::vector<Tensor> random_matrices(const RandomFill& random, std::int64_t count, std::int64_t rows,
                                    std::int64_t columns, bool stored_transposed, int sequence) {
  constexpr std::int64_t alignment = 256;  // As if each had been allocated alone, which cuBLASLt assumes.
  const std::int64_t elements = element_count(std::vector{rows, columns});
  const std::int64_t pitch = ceil_div(elements, alignment) * alignment;
  const Buffer all = random.make(count * pitch, sequence);
  std::vector<Tensor> matrices;
  for (std::int64_t i = 0; i < count; ++i) {
    const Buffer part = all.slice(i * pitch, elements);
    matrices.push_back(stored_transposed ? Tensor::dense(part, {columns, rows}).transposed()
                                         : Tensor::dense(part, {rows, columns}));
  }
  return matrices;
}

}  // namespace

Workload::Workload(const Device& device, Stream stream, const RandomFill& random, const Shape& shape,
                   const Formats& formats, bool gated)
    : stream_(std::move(stream)) {
  const int count =
      TimingMethod::on(device).sets_for((shape.a_elements() + shape.b_elements()) * byte_size(formats.input));
  const std::vector<std::int64_t> extents = {shape.m, gated ? shape.n / 2 : shape.n};
  const Tensor c = Tensor::dense(device.allocate(formats.output, element_count(extents)), extents);
  const std::vector<Tensor> a = random_matrices(random, count, shape.m, shape.k, formats.layout[0] == 't', 0);
  const std::vector<Tensor> b = random_matrices(random, count, shape.k, shape.n, formats.layout[1] == 't', 1);
  for (std::int64_t i = 0; i < count; ++i) sets_.push_back({a[i], b[i], c});
}

std::vector<double> Workload::time(const std::vector<Multiply>& contenders,
                                   const TimingMethod& method) const {
  std::vector<Contender> on_sets;
  for (const Multiply& multiply : contenders) on_sets.emplace_back([&](int set) { multiply(sets_[set]); });
  return method.time(stream_, on_sets, static_cast<int>(sets_.size()));
}

Multiply Workload::fastest(const std::vector<Multiply>& contenders, const TimingMethod& method) const {
  const std::vector<double> seconds = time(contenders, method.for_search());
  return contenders.at(std::ranges::min_element(seconds) - seconds.begin());
}

}  // namespace wavesmith::cli
