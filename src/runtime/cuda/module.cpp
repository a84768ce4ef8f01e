#include "runtime/cuda/module.hpp"

#include <bit>

namespace wavesmith::cuda {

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
  const LaunchConfig config{shape(grid), stream, &early_start, starts_early_ ? 1U : 0U};
  Pointers pointers;
  contexts_->require_no_reset();
  // The driver runs a kernel in its stream's context, so the current one matters only for a default stream.
  const InContext scope(contexts_);
  driver().launch(&config, kernel_, point_into(arguments, pointers), nullptr);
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
