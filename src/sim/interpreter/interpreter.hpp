#pragma once

#include "sim/checker/checker.hpp"
#include "sim/interpreter/held_registers.hpp"

namespace wavesmith::sim {

// Those for which the kernel calls `declare_constant`.
std::vector<int> find_constant_parameters(const ir::Function& function);

// A kernel, ready to be run from its IR.
class Interpreter {
 public:
  explicit Interpreter(Kernel kernel);

  void launch(GlobalMemory& memory, const SimOptions& options, std::array<int, 3> grid,
              std::span<const std::byte> arguments, CheckReport& report) const;
  // Whether that launch would stop at a `Builder::expect`, a helper's check or an argument's bounds. Machine
  // code knows none of them. The memory is left as it was.
  [[nodiscard]] bool breaks_expectation(GlobalMemory& memory, SimOptions options, std::array<int, 3> grid,
                                        std::span<const std::byte> arguments) const;

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }
  [[nodiscard]] const ir::Function& function() const { return ir::Function::of(kernel_); }
  // A wave has `register_count` registers, each with 64 bits for every lane. A value takes one for each
  // element.
  [[nodiscard]] int register_count() const { return register_count_; }
  [[nodiscard]] int first_register(ir::ValueId value) const { return first_register_[value]; }

  [[nodiscard]] std::uint64_t origins_of(ir::ValueId pointer) const { return origins_[pointer]; }
  [[nodiscard]] bool starts_early() const { return starts_early_; }
  [[nodiscard]] const std::vector<int>& constant_parameters() const { return constant_parameters_; }
  [[nodiscard]] const WgmmaSources& wgmma_sources() const { return wgmma_sources_; }

 private:
  [[nodiscard]] Launch prepare(GlobalMemory& memory, const SimOptions& options, std::array<int, 3> grid,
                               std::span<const std::byte> arguments) const;
  void run_waves(Launch& launch, Checker* checker) const;

  Kernel kernel_;
  std::vector<int> first_register_;
  int register_count_ = 0;
  std::vector<std::uint64_t> origins_ = find_pointer_origins(function());
  bool starts_early_ = function().uses(ir::Opcode::wait_for_previous_kernel);
  std::vector<int> constant_parameters_ = find_constant_parameters(function());
  WgmmaSources wgmma_sources_{function()};
};

Place name_global_address(const ir::Function& function, std::span<const std::byte> arguments,
                          GlobalMemory& memory, std::uint64_t address, int bytes);

}  // namespace wavesmith::sim
