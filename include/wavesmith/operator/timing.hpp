// The timing harness of the tuner and the benchmarks. You can use it for your own kernels too.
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

/// How times are measured. Launches are replayed from a graph, and the contenders are interleaved.
struct TimingMethod {
  double rotated_bytes = 200 << 20;  ///< Input sets rotate, so that L2 holds none of them.
  double graph_seconds = 0.005;      ///< Long enough to hide the cost of launching a graph.
  double pause_seconds = 0.02;       ///< Lets the GPU cool between contenders.
  int rounds = 7;

  /// The defaults for a GPU. A simulator gets a shorter method, because it is slow and has no cache to flush
  /// or heat to lose.
  static TimingMethod on(const Device& device);
  /// A method that takes about a sixth of the time, for finding the best of many. Time the finalists again,
  /// because the minimum of many noisy measurements is biased low.
  [[nodiscard]] TimingMethod for_search() const;

  /// How many input sets of this size to make: 1 to 1,024.
  [[nodiscard]] int sets_for(double set_bytes) const;
  /// The median seconds of one launch, for each contender. The stream must not be the default one.
  [[nodiscard]] std::vector<double> time(const Stream& stream, const std::vector<Contender>& contenders,
                                         int sets, const Recorder& recorder = nullptr) const;
};

/// Copies of a call on which to time plans, so that none of the caller's tensors is written. They have the
/// same strides, alignment and content, so lengths and indices stay valid. The inputs are copied once for
/// each set that the method rotates through, and the outputs are copied once.
class Trials {
 public:
  Trials(const Device& device, const Call& like, const TimingMethod& method);

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] const std::vector<Call>& sets() const { return sets_; }
  /// The contender must not outlive this object.
  [[nodiscard]] Contender contender(const Plan& plan) const;
  [[nodiscard]] std::vector<double> time(const std::vector<Contender>& contenders,
                                         const TimingMethod& method) const;

 private:
  Stream stream_;
  std::vector<Call> sets_;
};

}  // namespace wavesmith
