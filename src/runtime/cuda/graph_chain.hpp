// The driver takes as long for each plain launch as it does to give a whole graph new arguments and launch
// that. So several kernels are queued as a graph. docs/performance.md has the gain and the price.
#pragma once

#include "runtime/cuda/module.hpp"
#include "runtime/per_stream.hpp"

namespace wavesmith::cuda {

class GraphChain : public detail::LaunchChain {
 public:
  explicit GraphChain(Backend& device) : device_(device) {}

  void queue(std::span<const detail::KernelLaunch> launches, void* stream) override;

 private:
  struct Graph {
    std::shared_ptr<void> definition;  // An instance's nodes are named by those of its definition.
    std::vector<Handle> nodes;
    std::shared_ptr<void> instance;  // Null, if the stream gets plain launches.
  };

  [[nodiscard]] Graph build_if_possible(std::span<const detail::KernelLaunch> launches);
  [[nodiscard]] Graph build(std::span<const detail::KernelLaunch> launches) const;

  Backend& device_;
  // An instance waits for its own last launch, so one for all streams would make them take turns.
  detail::PerStream<std::optional<Graph>> graphs_;
  std::atomic<std::int64_t> attempts_ = 0;
};

}  // namespace wavesmith::cuda
