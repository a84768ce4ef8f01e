#include "wavesmith/operator/timing.hpp"

#include <algorithm>
#include <cmath>

#include "operator/access.hpp"
#include "operator/scratch_copies.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {
namespace {

// Graphs are slow to build beyond this. It leaves inputs below 200 kB rotating through less than was asked.
constexpr double most_launches = 1024;

using Replay = std::function<void()>;

Replay record(const Stream& stream, const Recorder& recorder, const Contender& contender, int sets,
              int laps) {
  heed_interrupt();
  const auto enqueue = [contender, sets, laps] {
    for (int i = 0; i < sets * laps; ++i) contender(i % sets);
  };
  Replay replay;
  if (recorder) {
    replay = recorder(enqueue);
  } else {
    replay = [stream, graph = stream.capture(enqueue)] { stream.launch(graph); };
  }
  replay();  // The first replay also uploads the graph.
  stream.synchronize();
  return replay;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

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
                                       int sets, const Recorder& recorder) const {
  if (sets < 1 || sets > most_launches || rounds < 1)
    throw Error("timing takes 1 to 1024 input sets, and at least one round.");
  if (contenders.empty()) return {};
  // All get the same number of launches, in whole laps of the input sets.
  int laps = 1;
  if (graph_seconds > 0) {
    for (const Contender& contender : contenders) contender(0);  // A first launch may allocate.
    const Replay lap = record(stream, recorder, contenders.front(), sets, 1);
    const double wanted = std::ceil(graph_seconds / stream.time(lap));
    laps = static_cast<int>(std::clamp(wanted, 1.0, std::floor(most_launches / sets)));
  }
  std::vector<Replay> graphs;
  for (const Contender& contender : contenders)
    graphs.push_back(record(stream, recorder, contender, sets, laps));

  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < graphs.size(); ++i) {
      sleep_heeding_interrupts(std::chrono::duration<double>(pause_seconds));
      samples[i].push_back(stream.time(graphs[i]) / (laps * sets));
    }
  }
  std::vector<double> medians(samples.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

Trials::Trials(const Device& device, const Call& like, const TimingMethod& method)
    : stream_(device.create_stream()) {
  like.check();
  const std::vector<Declaration>& declarations = like.signature().declarations;
  const auto quoted = [&](int index) { return '"' + declarations[index].name + '"'; };
  std::vector<int> tensors;
  double input_bytes = 0;
  for (int index = 0; index < std::ssize(declarations); ++index) {
    const Tensor* tensor = like.given_tensor(index);
    // An empty input is left as it is. An empty output leaves nothing to time, which `Reach` says.
    if (tensor == nullptr || (tensor->is_empty() && !declarations[index].is_output())) continue;
    const detail::Reach reach(*tensor, quoted(index));
    if (!declarations[index].is_output()) input_bytes += reach.bytes;
    tensors.push_back(index);
  }
  sets_.assign(method.sets_for(input_bytes), like);
  for (const int index : tensors) {
    const int count = declarations[index].is_output() ? 1 : static_cast<int>(sets_.size());
    const std::vector<Tensor> copies =
        detail::scratch_copies(device, *like.given_tensor(index), quoted(index), count);
    for (std::size_t set = 0; set < sets_.size(); ++set) sets_[set].set(index, copies[set % count]);
  }
}

Contender Trials::contender(const Plan& plan) const {
  std::ignore = plan.workspace_bytes(sets_.front());  // It refuses a plan for other arguments.
  return [this, plan](int set) { detail::OperatorAccess::run_unchecked(plan, sets_[set], {stream_}); };
}

std::vector<double> Trials::time(const std::vector<Contender>& contenders, const TimingMethod& method) const {
  return method.time(stream_, contenders, static_cast<int>(sets_.size()));
}

}  // namespace wavesmith
