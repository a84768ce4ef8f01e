#include "bench/workload.hpp"

#include <algorithm>
#include <cmath>
#include <thread>

namespace wavesmith::cli {
namespace {

// Graphs are slow to build beyond this. It leaves inputs below 200 kB rotating through less than was asked.
constexpr double most_launches = 1024;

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

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

Workload::Workload(const Device& device, Stream stream, const RandomFill& random, const Shape& shape,
                   const Formats& formats)
    : stream_(std::move(stream)), method_(Method::on(device)) {
  const double set_bytes = (shape.a_elements() + shape.b_elements()) * byte_size(formats.input);
  const auto count =
      static_cast<std::int64_t>(std::clamp(std::ceil(method_.rotated_bytes / set_bytes), 1.0, most_launches));
  const std::vector<std::int64_t> extents = {shape.m, shape.n};
  const Tensor c = Tensor::dense(device.allocate(formats.output, element_count(extents)), extents);
  const std::vector<Tensor> a = random_matrices(random, count, shape.m, shape.k, formats.layout[0] == 't', 0);
  const std::vector<Tensor> b = random_matrices(random, count, shape.k, shape.n, formats.layout[1] == 't', 1);
  for (std::int64_t i = 0; i < count; ++i) sets_.push_back({a[i], b[i], c});
}

Graph Workload::record(const Multiply& multiply, std::int64_t launches) const {
  Graph graph = stream_.capture([&] {
    for (std::int64_t i = 0; i < launches; ++i) multiply(sets_[i % std::ssize(sets_)]);
  });
  stream_.launch(graph);  // The first replay also uploads the graph.
  stream_.synchronize();
  return graph;
}

std::vector<double> Workload::time(const std::vector<Multiply>& contenders, int rounds) const {
  // All get the same number of launches, in whole laps of the input sets.
  const auto sets = static_cast<double>(sets_.size());
  const Graph lap = record(contenders.front(), std::ssize(sets_));
  const double lap_seconds = stream_.time([&] { stream_.launch(lap); });
  const double laps =
      std::clamp(std::ceil(method_.graph_seconds / lap_seconds), 1.0, std::floor(most_launches / sets));

  std::vector<Graph> graphs;
  graphs.reserve(contenders.size());
  for (const Multiply& multiply : contenders) graphs.push_back(record(multiply, std::llround(laps * sets)));

  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < graphs.size(); ++i) {
      std::this_thread::sleep_for(method_.pause);
      samples[i].push_back(stream_.time([&] { stream_.launch(graphs[i]); }) / (laps * sets));
    }
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace wavesmith::cli
