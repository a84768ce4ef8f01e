#include "runtime/cuda/graph_chain.hpp"

namespace wavesmith::cuda {
namespace {

using detail::KernelLaunch;

const Module& module_of(const KernelLaunch& launch) { return static_cast<const Module&>(*launch.module); }

}  // namespace

void GraphChain::queue(std::span<const KernelLaunch> launches, void* stream) {
  const auto queue_plainly = [&] { LaunchChain::queue(launches, stream); };
  if (launches.size() < 2 || !graph_driver() || std::ranges::any_of(launches, &KernelLaunch::is_empty))
    return queue_plainly();
  // A graph runs in the context that it was built in, even on a green context's stream, which has fewer SMs.
  const InContext scope(device_.driver_context(), stream);
  if (scope.context() != device_.driver_context()->primary()) return queue_plainly();
  // A capture must record the kernels themselves.
  const detail::StreamIdentity identity = device_.identify(stream);
  if (identity.is_captured) return queue_plainly();
  const auto turn = graphs_.take(identity);
  std::optional<Graph>& graph = *turn.value;
  if (!graph) graph = build_if_possible(launches);
  if (graph->instance == nullptr) return queue_plainly();
  // Launches that are already queued keep the arguments that they had.
  for (std::size_t i = 0; const KernelLaunch& launch : launches) {
    Module::Pointers pointers;
    const KernelNode node = module_of(launch).node(launch.grid, launch.arguments, pointers);
    graph_driver()->update_kernel(graph->instance.get(), graph->nodes[i++], &node);
  }
  driver().launch_graph(graph->instance.get(), stream);
}

GraphChain::Graph GraphChain::build_if_possible(std::span<const KernelLaunch> launches) {
  // Building one takes long, so a program that keeps making streams is better off without.
  constexpr int most_graphs = 64;
  if (attempts_++ >= most_graphs) return {};
  try {
    return build(launches);
  } catch (const Error&) {
    return {};  // A graph takes device memory, which may have run out. Plain launches take none.
  }
}

// This adds the nodes by hand. During a capture, any other thread that waited for the device would get an
// error.
GraphChain::Graph GraphChain::build(std::span<const KernelLaunch> launches) const {
  const Backend::Scope scope(device_.driver_context());
  Handle definition = nullptr;
  graph_driver()->create(&definition, 0);
  Graph graph{device_.owned(definition, [](Handle handle) { driver().destroy_graph.unchecked(handle); })};
  for (const KernelLaunch& launch : launches) {
    Module::Pointers pointers;
    const KernelNode node = module_of(launch).node(launch.grid, launch.arguments, pointers);
    Handle added = nullptr;
    graph_driver()->add_kernel(&added, definition, nullptr, 0, &node);
    if (!graph.nodes.empty()) {
      const GraphEdge edge = module_of(launch).starts_early() ? edge_that_starts_early : GraphEdge();
      graph_driver()->add_edges(definition, &graph.nodes.back(), &added, &edge, 1);
    }
    graph.nodes.push_back(added);
  }
  graph.instance = device_.instantiate(definition);
  return graph;
}

}  // namespace wavesmith::cuda
