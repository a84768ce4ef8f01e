#include "wavesmith/kernels/measure.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {
namespace {

constexpr int threads = 256;
constexpr std::int64_t most_blocks = 1 << 16;
// Graphs are slow to build beyond this. It leaves inputs below 200 kB rotating through less than was asked.
constexpr double most_launches = 1024;

// In (0, 1], from the low 24 bits.
Value uniform_number(const Value& bits) { return cast(cast(bits & 0xFFFFFF, i32) + 1, f32) * 0x1p-24; }

// The Box-Muller transform.
Value normal_number(const Value& bits) {
  const Value radius = sqrt(log(uniform_number(bits)) * -2.0);
  return radius * cos(uniform_number(bits >> 32) * (2 * std::numbers::pi));
}

Kernel fill_kernel(const Target& target, Scalar element) {
  const Builder b("random_fill", target, {.threads = threads});
  const Value out = b.param("out", pointer_to(element));
  const Value count = b.param("count", i64);
  const Value sequence = b.param("sequence", u64);
  b.for_range(b.global_thread_id(), count, cast(b.grid_size(), i64) * threads, [&](const Value& i) {
    b.store(out + i, cast(normal_number(random_bits((sequence << 56) + cast(i, u64))), element));
  });
  return b.finish();
}

Graph record(const Stream& stream, const Contender& contender, int sets, int laps) {
  heed_interrupt();
  Graph graph = stream.capture([&] {
    for (int i = 0; i < sets * laps; ++i) contender(i % sets);
  });
  stream.launch(graph);  // The first replay also uploads the graph.
  stream.synchronize();
  return graph;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

// SplitMix64, by Steele, Lea and Flood.
Value random_bits(const Value& counter) {
  Value bits = (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

RandomFill::RandomFill(const Device& device, Scalar element)
    : device_(device), element_(element), program_(device.load(fill_kernel(device.target(), element))) {}

Buffer RandomFill::make(std::int64_t count, int sequence) const {
  Buffer buffer = device_.allocate(element_, count);
  program_.launch({.blocks = std::min(ceil_div(count, threads), most_blocks)}, buffer, count, sequence);
  device_.synchronize();
  return buffer;
}

TimingMethod TimingMethod::on(const Device& device) {
  return device.is_simulated() ? TimingMethod{0, 0, 0, 1} : TimingMethod();
}

TimingMethod TimingMethod::for_search() const {
  constexpr double shorter = 0.4;  // For both, so that the chip runs as hot as before.
  return {rotated_bytes, graph_seconds * shorter, pause_seconds * shorter, std::min(rounds, 3)};
}

int TimingMethod::sets_for(double set_bytes) const {
  return static_cast<int>(
      std::clamp(std::ceil(rotated_bytes / std::max(set_bytes, 1.0)), 1.0, most_launches));
}

std::vector<double> TimingMethod::time(const Stream& stream, const std::vector<Contender>& contenders,
                                       int sets) const {
  if (sets < 1 || sets > most_launches || rounds < 1)
    throw Error("timing takes 1 to 1024 input sets, and at least one round.");
  if (contenders.empty()) return {};
  // All get the same number of launches, in whole laps of the input sets.
  int laps = 1;
  if (graph_seconds > 0) {
    for (const Contender& contender : contenders) contender(0);  // A first launch may allocate.
    const Graph lap = record(stream, contenders.front(), sets, 1);
    const double wanted = std::ceil(graph_seconds / stream.time([&] { stream.launch(lap); }));
    laps = static_cast<int>(std::clamp(wanted, 1.0, std::floor(most_launches / sets)));
  }
  std::vector<Graph> graphs;
  for (const Contender& contender : contenders) graphs.push_back(record(stream, contender, sets, laps));

  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < graphs.size(); ++i) {
      sleep_heeding_interrupts(std::chrono::duration<double>(pause_seconds));
      samples[i].push_back(stream.time([&] { stream.launch(graphs[i]); }) / (laps * sets));
    }
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace wavesmith
