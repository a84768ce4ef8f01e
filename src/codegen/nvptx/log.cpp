// Reads the log of ptxas, or of the driver's compiler, which words it the same way.
#include <sstream>

#include "codegen/assembly_marks.hpp"
#include "codegen/backend.hpp"
#include "codegen/report.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::codegen::nvptx {
namespace {

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// What follows "ptxas info    : " and the like.
std::string message_of(const std::string& line) {
  const std::size_t colon = line.find(": ");
  return colon == std::string::npos ? line : line.substr(colon + 2);
}

int blocks_per_sm(const ir::Function& function, int registers) {
  const Target& target = *function.target;
  // Each of an SM's four partitions holds a quarter of its warps, and 16,384 registers. It reserves 1 KiB for
  // each block.
  const int warps =
      4 * std::min(target.max_threads_per_unit / 128, 16384 / (32 * round_up(std::max(registers, 1), 8)));
  return std::min({target.max_blocks_per_unit,
                   warps / static_cast<int>(ceil_div(function.options.threads, 32)),
                   (target.shared_bytes + 1024) / round_up(function.shared_bytes() + 1024, 128)});
}

}  // namespace

void accept(CompiledKernel& compiled, AssemblerOutput output, const CompileOptions& options) {
  const ir::Function& function = ir::Function::of(compiled.kernel);
  Resources resources;
  bool kept_setmaxnreg = function.uses(ir::Opcode::set_registers);
  std::istringstream lines(output.log);
  for (std::string line; std::getline(lines, line);) {
    if (const auto number = number_after(line, ", line ");
        number && (has(line, "; error") || has(line, "; fatal"))) {
      fail_at_assembly_line(function, compiled.assembly, *number, message_of(line.substr(line.find("; "))));
    }
    const bool dropped_setmaxnreg = has(line, "setmaxnreg") && has(line, "ignored");
    const bool degraded = dropped_setmaxnreg || has(line, "are serialized");
    if (degraded && !options.allow_degraded) {
      fail(
          "ptxas degraded kernel \"{}\": {}\n  Remove the cause, or accept the slower code with "
          "`allow_degraded`.",
          function.name, message_of(line));
    }
    kept_setmaxnreg = kept_setmaxnreg && !dropped_setmaxnreg;
    if (degraded || has(line, "(C75") || has(line, "warning")) compiled.warnings.push_back(message_of(line));
    resources.registers = number_after(line, ": Used ").value_or(resources.registers);
    if (has(line, "bytes spill stores"))
      resources.spilled_bytes = number_after(line, "stack frame,").value_or(0);
  }
  if (!output.succeeded || resources.registers == 0 || resources.registers > 255) {
    fail("ptxas did not assemble kernel \"{}\". Its log:\n{}", function.name, output.log);
  }
  // Registers can only move within what the block starts with; a warpgroup that asks for more waits for ever.
  if (kept_setmaxnreg && resources.registers < function.entry_registers()) {
    fail("kernel \"{}\" would start with {} registers a thread, and `set_registers` counts on {}.",
         function.name, resources.registers, function.entry_registers());
  }
  resources.blocks_per_unit = blocks_per_sm(function, resources.registers);
  record_resources(compiled, resources);
  compiled.binary = std::move(output.cubin);
  compiled.log = std::move(output.log);
}

}  // namespace wavesmith::codegen::nvptx
