#pragma once

#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

struct PlanCacheOptions {
  /// Beyond this many plans, the least recently used are dropped. Plans that a graph has captured or that
  /// were compiled ahead are not counted, and are never dropped.
  int capacity = 1024;
  /// After a second size of one problem has been seen, each compilation also compiles the plans for
  /// neighbouring sizes, up to this many in total. 0 means about one a CPU core, from 4 to 20, for a GPU,
  /// and 1 for a simulated device.
  int plans_at_once = 0;
};

struct CachedRunOptions {
  std::optional<Stream> stream = {};  ///< If it is unset, the default stream is used.
  /// It is called for a workspace that is large or that a graph captures, so that the memory can come from a
  /// framework's allocator. If it is unset or returns null, the plan keeps its own.
  std::function<Buffer(std::int64_t bytes)> allocate_workspace = nullptr;
  Settings pinned = {};  ///< Options that the caller fixes. The call then gets a plan for its exact sizes.
};

/// Runs any call, and compiles a plan when it has none that fits. Any number of threads may use it. The plan
/// for a call depends only on the call and the tuning file, so results never depend on what ran before.
class PlanCache {
 public:
  using Progress = std::function<void(int done, int total)>;

  explicit PlanCache(const PlanCacheOptions& options = {});
  /// The cache that Python uses. It is never destroyed, because at exit the drivers may be unloaded first.
  static const PlanCache& shared();

  /// Queues the work.
  void run(const Device& device, const Call& call, const CachedRunOptions& options = {}) const;
  /// The plan that `run` would use. The tensors need no memory.
  [[nodiscard]] Plan plan_for(const Device& device, const Call& call, const Settings& pinned = {}) const;

  /// Runs `work` once, and notes which of this cache's plans it uses. It then compiles those plans for every
  /// value of their varying size up to `largest_size`, on all cores, and returns how many it compiled.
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
