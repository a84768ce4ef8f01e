#pragma once

#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

struct PlanCacheOptions {
  /// Beyond this many plans, those that were used longest ago are dropped. Plans that a graph has recorded or
  /// that were compiled ahead are not counted, and stay.
  int capacity = 1024;
  /// Once a second size of one problem is seen, each compilation brings along its neighbours, this many in
  /// all. At 0 that is one for each core, from 4 to 16, on a GPU, and 1 on a simulated device.
  int plans_at_once = 0;
};

struct CachedRunOptions {
  std::optional<Stream> stream = {};  ///< Else the default stream.
  /// Asked for a workspace that is large, or that a graph records, so that it can come from a framework's
  /// allocator. If it is unset or gives null, the plan keeps its own.
  std::function<Buffer(std::int64_t bytes)> allocate_workspace = nullptr;
  Settings pinned = {};  ///< Choices of configuration, which get a plan for the call's exact sizes.
};

/// Runs any call, and compiles what it lacks. Any number of threads may use it. Which plan serves a call
/// depends on the call and the tuning file alone, so results never depend on what ran before.
class PlanCache {
 public:
  using Progress = std::function<void(int done, int total)>;

  explicit PlanCache(const PlanCacheOptions& options = {});
  /// The one that Python uses. It is never destroyed, because at exit the drivers may go first.
  static const PlanCache& shared();

  /// Queues the work.
  void run(const Device& device, const Call& call, const CachedRunOptions& options = {}) const;
  /// The plan that `run` would use. The tensors need no memory.
  [[nodiscard]] Plan plan_for(const Device& device, const Call& call, const Settings& pinned = {}) const;

  /// Runs `work` once, and notes which plans this cache gives out meanwhile. It then compiles those for every
  /// value of their varying size up to `largest_size`, on all cores, and gives how many it had to make.
  /// `progress` is called on this thread.
  int compile_ahead(const std::function<void()>& work, std::int64_t largest_size,
                    const Progress& progress = nullptr) const;

  struct Counts {
    std::int64_t plans_made = 0;
    std::int64_t waits = 0;  ///< Calls that found no plan ready.
  };
  [[nodiscard]] Counts counts() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace wavesmith
