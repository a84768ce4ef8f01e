#pragma once

#include <functional>

#include "sim/timing/profile.hpp"

namespace wavesmith::sim::timing {

// The note on a launch whose estimate is unsound without `EstimateOptions::computes`.
inline constexpr std::string_view lacks_indices =
    "its work depends on what an earlier launch writes, which was taken to be 0, so this estimate may be far "
    "too "
    "short; use --timing-computes, or the option `computes`";

// While one lives, its device gives it this thread's launches, in place of running them.
class Estimator {
 public:
  Estimator(const void* device, const Target& target, EstimateOptions options);
  Estimator(const Estimator&) = delete;
  Estimator& operator=(const Estimator&) = delete;
  ~Estimator();

  // Null if this thread is estimating nothing on that device.
  static Estimator* on(const void* device);

  // `trace` must pass the launch's dispatch to `add`, and `run` runs the launch in full.
  void take(const std::function<void()>& trace, std::function<void()> run);
  void add(emu::Dispatch& dispatch);
  [[nodiscard]] Estimate result() const;

 private:
  void add_details(const Replay& replay, emu::Emulator& emulator, LaunchEstimate& estimate);

  const void* device_;
  EstimateOptions options_;
  Terms terms_;
  Estimator* outer_;
  std::vector<LaunchEstimate> launches_;
  Timeline timeline_;
  std::function<void()> planner_;  // Runs the last launch, if the next may depend on it.
  bool last_is_planner_ = false;
  std::set<U64> last_stores_;  // The allocations that the last launch stores to.
  std::set<U64> unwritten_;    // Those of all the launches that were not run.
};

}  // namespace wavesmith::sim::timing
