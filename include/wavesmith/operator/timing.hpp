// What the tuner and the benchmarks measure with. It suits your own kernels too.
#pragma once

#include <functional>
#include <vector>

#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

/// Queues one launch on the stream, with the input set whose number it is given.
using Contender = std::function<void(int set)>;

/// Records what `enqueue` launches, and gives a function that queues all of it again on the same stream. It
/// is for contenders that `Stream::capture` cannot record, such as PyTorch's, whose allocator must know the
/// graph.
using Recorder = std::function<std::function<void()>(const std::function<void()>& enqueue)>;

/// How times are taken. Launches are replayed from a graph, and contenders take turns.
struct TimingMethod {
  double rotated_bytes = 200 << 20;  ///< Input sets take turns, so that L2 holds none of them.
  double graph_seconds = 0.005;      ///< Enough to drown the cost of starting a graph.
  double pause_seconds = 0.02;       ///< So that no contender inherits the heat of the one before.
  int rounds = 7;

  /// The defaults; but a simulator has neither a cache nor a temperature, and is slow.
  static TimingMethod on(const Device& device);
  /// About a sixth of the time, for finding the best of many. Time those afresh, as the least of many noisy
  /// figures is too low.
  [[nodiscard]] TimingMethod for_search() const;

  /// How many input sets of this size to make: 1 to 1,024.
  [[nodiscard]] int sets_for(double set_bytes) const;
  /// The median seconds of one launch, for each contender. The stream must not be the default one.
  [[nodiscard]] std::vector<double> time(const Stream& stream, const std::vector<Contender>& contenders,
                                         int sets, const Recorder& recorder = nullptr) const;
};

/// Copies of a call to time plans on, so that nothing of the caller's is written. They have its strides, its
/// alignment and its content, so lengths and indices keep their meaning. The inputs are copied as often as
/// the method rotates them, and the outputs once.
class Trials {
 public:
  Trials(const Device& device, const Call& like, const TimingMethod& method);

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] const std::vector<Call>& sets() const { return sets_; }
  /// It must not outlive these trials.
  [[nodiscard]] Contender contender(const Plan& plan) const;
  [[nodiscard]] std::vector<double> time(const std::vector<Contender>& contenders,
                                         const TimingMethod& method) const;

 private:
  Stream stream_;
  std::vector<Call> sets_;
};

}  // namespace wavesmith
