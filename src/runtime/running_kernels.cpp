#include "runtime/running_kernels.hpp"

#include "runtime/bundle/outputs.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {
namespace {

// Whether the next kernel may start while the previous one runs.
bool releases_before_waiting(const ir::Function& function) {
  std::optional<ir::Opcode> first;
  ir::walk(function.body, [&](const ir::Operation& operation) {
    if (operation.opcode == ir::Opcode::let_next_kernel_start ||
        operation.opcode == ir::Opcode::wait_for_previous_kernel)
      first = first.value_or(operation.opcode);
  });
  return first == ir::Opcode::let_next_kernel_start;
}

}  // namespace

void RunningKernels::add(const sim::Interpreter& interpreter, std::span<const std::byte> arguments) {
  const Kernel& kernel = interpreter.kernel();
  const ir::Function& function = interpreter.function();
  if (have_ended_.exchange(false) || !interpreter.starts_early()) writes_.clear();
  for (const int parameter : interpreter.constant_parameters()) {
    const sim::ArgumentBounds constant(function, arguments, parameter);
    for (const Write& write : writes_) {
      const std::uint64_t first = std::max(write.range.start, constant.range().start);
      if (first - write.range.start >= write.range.bytes || !constant.covers(first, 1)) continue;
      throw Error(
          fmt::format("kernel \"{}\" takes \"{}\" to be constant, but kernel \"{}\" writes that memory as "
                      "\"{}\", and may still be running.\n  Synchronise between them, or do not declare "
                      "it constant.",
                      kernel.name(), function.parameters[parameter].name, write.kernel, write.parameter),
          Error::Kind::fault);
    }
  }
  if (!releases_before_waiting(function)) writes_.clear();
  const std::vector<bool> is_written = accessed_parameters(kernel, ParameterUse::written);
  for (int parameter = 0; parameter < std::ssize(is_written); ++parameter) {
    if (!is_written[parameter]) continue;
    // The gaps of a view may hold a constant.
    if (const sim::ArgumentBounds bounds(function, arguments, parameter); !bounds.has_gaps())
      writes_.push_back({bounds.range(), kernel.name(), function.parameters[parameter].name});
  }
}

}  // namespace wavesmith::detail
