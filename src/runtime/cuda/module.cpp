#include "runtime/cuda/module.hpp"

#include <bit>

namespace wavesmith::cuda {
namespace {

// The node of a capture that the stream's next launch will follow. It is null at the capture's start.
struct CapturedNode {
  static std::optional<CapturedNode> last_on(Handle stream) {
    int status = gpu::capture_status_none;
    unsigned long long capture = 0;
    const Handle* nodes = nullptr;
    std::size_t count = 0;
    if (stream == nullptr ||
        driver().capture_info.unchecked(stream, &status, &capture, nullptr, &nodes, &count) != 0 ||
        status != gpu::capture_status_active || count > 1)
      return std::nullopt;
    return CapturedNode{capture, count == 1 ? nodes[0] : nullptr};
  }

  // A kernel that starts early most likely lets the next one do so too.
  [[nodiscard]] bool starts_early() const {
    Handle before = nullptr;
    GraphEdge edge;
    std::size_t count = 1;
    return node == nullptr || graph_driver() == nullptr ||
           graph_driver()->edges_into.unchecked(node, &before, &edge, &count) != 0 ||
           edge.type == edge_that_starts_early.type;
  }

  bool operator==(const CapturedNode&) const = default;

  unsigned long long capture = 0;
  Handle node = nullptr;
};

}  // namespace

CompilerLog::CompilerLog()
    : values{notes.data(), std::bit_cast<void*>(bytes), errors.data(), std::bit_cast<void*>(bytes),
             std::bit_cast<void*>(std::uintptr_t{1})} {}

std::string CompilerLog::text() const { return fmt::format("{}\n{}", errors.data(), notes.data()); }

Module::Module(Backend& device, const detail::Executable& executable, const void* code,
               std::shared_ptr<CompilerLog> log)
    : contexts_(device.driver_context()),
      log_(std::move(log)),
      threads_(executable.kernel.options().threads),
      shared_bytes_(executable.kernel.shared_bytes()),
      starts_early_(executable.starts_early) {
  const Kernel& kernel = executable.kernel;
  for (const ir::ArgumentSlot& slot : ir::Function::of(kernel).slots)
    argument_offsets_.push_back(slot.offset);
  const InContext primary(contexts_->primary());
  const gpu::RelaxedCapture<driver> relaxed;
  Handle library = nullptr;
  if (log_) {
    driver().load_library(&library, code, log_->keys.data(), log_->values.data(), log_->keys.size(), nullptr,
                          nullptr, 0);
  } else {
    driver().load_library(&library, code, nullptr, nullptr, 0, nullptr, nullptr, 0);
  }
  library_ = device.owned(library, [](Handle handle) { driver().unload_library.unchecked(handle); });
  driver().find_kernel(&kernel_, library, kernel.name().c_str());
  driver().function_of_kernel(&function_, kernel_);
  driver().set_kernel_attribute(function_max_dynamic_shared_bytes, kernel.shared_bytes(), kernel_,
                                contexts_->device());
  if (const int cluster = kernel.options().cluster; cluster > 1) {
    const LaunchConfig one_cluster{shape({cluster, 1, 1})};
    driver().resident_clusters(&resident_blocks, function_, &one_cluster);
    resident_blocks *= cluster;
  } else {
    driver().blocks_per_multiprocessor(&resident_blocks, function_, kernel.options().threads, shared_bytes_);
    resident_blocks *= device.compute_units;
  }
}

void Module::launch(detail::GridSize grid, std::span<std::byte> arguments, void* stream) const {
  static constexpr LaunchAttribute early_start = {launch_may_start_early, {1}};
  Pointers pointers;
  contexts_->require_no_reset();
  // The driver runs a kernel in its stream's context, so the current one matters only for a default stream.
  const InContext scope(contexts_);
  // After a kernel that knows nothing of PDL, asking for it only delays the start, by about 0.25 µs on an
  // H200. What comes before is known only in a capture.
  thread_local std::optional<CapturedNode> last_with_pdl;
  const std::optional<CapturedNode> previous = starts_early_ ? CapturedNode::last_on(stream) : std::nullopt;
  const bool asks_for_pdl =
      starts_early_ && (!previous || previous == last_with_pdl || previous->starts_early());
  const LaunchConfig config{shape(grid), stream, &early_start, asks_for_pdl ? 1U : 0U};
  driver().launch(&config, kernel_, point_into(arguments, pointers), nullptr);
  if (previous) last_with_pdl = CapturedNode::last_on(stream);
}

KernelNode Module::node(detail::GridSize grid, std::span<std::byte> arguments, Pointers& pointers) const {
  return {function_, shape(grid), point_into(arguments, pointers)};
}

LaunchShape Module::shape(detail::GridSize grid) const {
  const auto count = [&](int axis) { return static_cast<unsigned>(grid[axis]); };
  return {{count(0), count(1), count(2)}, {threads_, 1, 1}, shared_bytes_};
}

void** Module::point_into(std::span<std::byte> arguments, Pointers& pointers) const {
  std::ranges::transform(argument_offsets_, pointers.begin(), [&](int offset) { return &arguments[offset]; });
  return pointers.data();
}

}  // namespace wavesmith::cuda
