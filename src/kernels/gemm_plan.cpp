#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include <fmt/core.h>

#include "kernels/gemm_config.hpp"

namespace wavesmith {

struct GemmPlan::State {
  State(Device on, const GemmSpec& problem, const GemmOptions& options)
      : device(std::move(on)),
        spec(problem),
        config(kernels::choose_config(device.target(), device.compute_units(), spec, options)),
        program(device.load(kernels::build_gemm(device.target(), spec, config))),
        has_fixed_grid(options.blocks > 0) {
    if (!has_fixed_grid && config.options.schedule != GemmSchedule::tiles)
      config.options.blocks = program.resident_blocks();
    const std::int64_t sums =
        config.policy.partial_sums(config.options.blocks, {config.tile.m, config.tile.n});
    if (sums == 0) return;
    constexpr std::int64_t cache_line = 128;
    counter_bytes = ceil_div(4LL * config.options.blocks, cache_line) * cache_line;
    workspace_bytes = counter_bytes + 4 * sums;
  }

  [[nodiscard]] std::int64_t blocks_for(const kernels::GemmTensors& tensors) const {
    if (has_fixed_grid) return config.options.blocks;
    // The kernel loops over tiles anyway, so a grid need not pass what every chip can launch.
    constexpr std::int64_t max_workers = 1 << 22;
    const int cluster = config.options.cluster;
    const std::int64_t per_batch =
        ceil_div(tensors.m, std::int64_t{config.tile.m} * cluster) * ceil_div(tensors.n, config.tile.n);
    const std::int64_t tiles = std::min(per_batch, max_workers) * tensors.batches;
    const std::int64_t limit =
        config.options.schedule == GemmSchedule::tiles ? max_workers : config.options.blocks / cluster;
    return cluster * config.policy.workers(tiles, ceil_div(tensors.k, config.tile.k), limit);
  }

  // The part of a workspace that the kernel needs at zero, and leaves so.
  void clear(const Buffer& workspace, const Stream& stream) const {
    stream.fill(
        workspace.slice(0, config.policy.reduction == Reduction::atomic ? workspace_bytes : counter_bytes),
        0);
  }

  Buffer callers_workspace(const Buffer& workspace, const Stream& stream) const {
    if (workspace.bytes() < workspace_bytes || workspace.address() % 16 != 0) {
      throw Error(fmt::format(
          "this plan needs a workspace of {} bytes, aligned to 16; the one given has {}, at address {:#x}.",
          workspace_bytes, workspace.bytes(), workspace.address()));
    }
    Buffer bytes = workspace.as(u8);
    clear(bytes, stream);
    return bytes;
  }

  // Launches on one stream never overlap, so they can share one.
  Buffer own_workspace(const Stream& stream) {
    // CUDA's handle 2 means a different stream in each thread.
    const bool per_thread = reinterpret_cast<std::uintptr_t>(stream.native_handle()) == 2;
    const std::scoped_lock lock(mutex);
    Buffer& workspace =
        workspaces[{stream.native_handle(), per_thread ? std::this_thread::get_id() : std::thread::id()}];
    if (workspace.is_null()) {
      // Not on the caller's stream, which may be recording a graph rather than running.
      const Stream aside = device.create_stream();
      const Buffer fresh = device.allocate(u8, workspace_bytes);
      clear(fresh, aside);
      aside.synchronize();
      workspace = fresh;
    }
    return workspace;
  }

  Device device;
  GemmSpec spec;
  kernels::GemmConfig config;
  Program program;
  bool has_fixed_grid;
  std::int64_t counter_bytes = 0;
  std::int64_t workspace_bytes = 0;
  std::mutex mutex;
  std::map<std::pair<void*, std::thread::id>, Buffer> workspaces;
};

GemmPlan::GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options)
    : state_(std::make_shared<State>(device, spec, options)) {}

const GemmOptions& GemmPlan::options() const { return state_->config.options; }
const Kernel& GemmPlan::kernel() const { return state_->program.kernel(); }
std::int64_t GemmPlan::workspace_bytes() const { return state_->workspace_bytes; }

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& stream) const {
  State& plan = *state_;
  kernels::GemmTensors tensors(arguments);
  if (tensors.batches == 0 || tensors.m == 0 || tensors.n == 0) return;
  if (arguments.bias.is_null() == plan.spec.bias.has_value()) {
    throw Error(
        fmt::format("this plan was made {} a bias.\n  Make another from `GemmSpec::of` these arguments.",
                    plan.spec.bias ? "for" : "without"));
  }
  if (arguments.beta != 0 && !plan.spec.reads_c) {
    throw Error(fmt::format("beta is {}, and this plan never reads C.\n  Set `reads_c` in its spec.",
                            arguments.beta));
  }

  Buffer counters;
  Buffer partial_sums;
  if (plan.workspace_bytes > 0) {
    const Stream on = stream ? *stream : plan.device.wrap_stream();
    const Buffer workspace = arguments.workspace.is_null() ? plan.own_workspace(on)
                                                           : plan.callers_workspace(arguments.workspace, on);
    counters = workspace.slice(0, plan.counter_bytes).as(i32);
    partial_sums = workspace.slice(plan.counter_bytes, plan.workspace_bytes - plan.counter_bytes).as(f32);
  }
  const LaunchOptions launch{.blocks = plan.blocks_for(tensors), .stream = stream};
  const std::array<Argument, 8> list = {std::move(tensors.a),
                                        std::move(tensors.b),
                                        std::move(tensors.c),
                                        arguments.bias,
                                        arguments.alpha,
                                        arguments.beta,
                                        counters,
                                        partial_sums};
  plan.program.launch(launch, list);
}

Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  return kernels::build_gemm(target, spec,
                             kernels::choose_config(target, target.compute_units, spec, options));
}

void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options) {
  const GemmPlan plan(device, GemmSpec::of(arguments), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
