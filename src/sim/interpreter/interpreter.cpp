#include "sim/interpreter/interpreter.hpp"

#include <unordered_map>
#include <utility>

#include "sim/interpreter/wave.hpp"

namespace wavesmith::sim {
namespace {

// Lets values whose lives do not overlap share registers. A value lives until the end of the last operation
// of its own region that uses it, at any depth, so one that a loop reads outlasts the loop.
class RegisterAllocator {
 public:
  explicit RegisterAllocator(const ir::Function& function)
      : function_(function),
        first_register_(function.types.size()),
        depth_(function.types.size()),
        last_user_(function.types.size()) {
    find_last_users(function.body);
    for (std::size_t value = 0; value < last_user_.size(); ++value)
      dying_[last_user_[value]].push_back(static_cast<ir::ValueId>(value));
    assign(function.body);
  }

  [[nodiscard]] const std::vector<int>& first_registers() const { return first_register_; }
  [[nodiscard]] int count() const { return count_; }

 private:
  void find_last_users(const ir::Region& region) {
    // A loop writes its arguments at the end of every pass, so they last as long as it does.
    for (const ir::ValueId argument : region.arguments) {
      depth_[argument] = -1;
      last_user_[argument] = enclosing_.empty() ? nullptr : enclosing_.back();
    }
    for (const ir::Operation& operation : region.operations) {
      enclosing_.push_back(&operation);
      for (const ir::ValueId operand : operation.operands) {
        if (depth_[operand] >= 0) last_user_[operand] = enclosing_[depth_[operand]];
      }
      for (const ir::Region& inner : operation.regions) find_last_users(inner);
      enclosing_.pop_back();
      for (const ir::ValueId result : operation.results) {
        depth_[result] = static_cast<int>(enclosing_.size());
        last_user_[result] = &operation;
      }
    }
  }

  void take(ir::ValueId value) {
    const int length = function_.types[value].length;
    std::vector<int>& spare = free_[length];
    if (spare.empty()) spare.push_back(std::exchange(count_, count_ + length));
    first_register_[value] = spare.back();
    spare.pop_back();
  }

  void assign(const ir::Region& region) {
    for (const ir::ValueId argument : region.arguments) take(argument);
    for (const ir::Operation& operation : region.operations) {
      for (const ir::ValueId result : operation.results) take(result);
      for (const ir::Region& inner : operation.regions) assign(inner);
      for (const ir::ValueId dead : dying_[&operation])
        free_[function_.types[dead].length].push_back(first_register_[dead]);
    }
  }

  const ir::Function& function_;
  std::vector<int> first_register_;
  std::vector<int> depth_;
  std::vector<const ir::Operation*> last_user_;
  std::vector<const ir::Operation*> enclosing_;
  std::unordered_map<const ir::Operation*, std::vector<ir::ValueId>> dying_;
  std::map<int, std::vector<int>> free_;  // By length.
  int count_ = 0;
};

bool has_global_atomics(const ir::Function& function) {
  bool found = false;
  ir::walk(function.body, [&](const ir::Operation& operation) {
    if (operation.opcode < ir::Opcode::atomic_load || operation.opcode > ir::Opcode::compare_exchange) return;
    found = found || function.types[operation.operands[0]].space == AddressSpace::global;
  });
  return found;
}

}  // namespace

Interpreter::Interpreter(Kernel kernel) : kernel_(std::move(kernel)) {
  const RegisterAllocator allocator(function());
  first_register_ = allocator.first_registers();
  register_count_ = allocator.count();
}

Launch Interpreter::prepare(GlobalMemory& memory, const SimOptions& options, std::array<int, 3> grid,
                            std::span<const std::byte> arguments) const {
  return {.kernel_name = kernel_.name(),
          .target = kernel_.target(),
          .options = options,
          .grid = grid,
          .shape = kernel_.options(),
          .shared_arrays = function().shared_arrays,
          .shared_bytes = kernel_.shared_bytes(),
          .arguments = arguments,
          .memory = memory,
          .conversions = function().conversions,
          .bounds = bounds_to_check(function(), arguments, memory)};
}

void Interpreter::run_waves(Launch& launch, Checker* checker) const {
  const auto prepare_waves = [&](Launch& own) {
    return [this, &own, checker](Block& block, int index) {
      return std::make_unique<InterpretedWave>(*this, own, block, index, checker);
    };
  };
  run(launch, {prepare_waves, [&] { return checker == nullptr && !has_global_atomics(function()); }});
}

void Interpreter::launch(GlobalMemory& memory, const SimOptions& options, std::array<int, 3> grid,
                         std::span<const std::byte> arguments, CheckReport& report) const {
  Launch launch = prepare(memory, options, grid, arguments);
  const auto name_global = [&](std::uint64_t address, int bytes) {
    return name_global_address(function(), arguments, memory, address, bytes);
  };
  run_checked(launch, report, name_global, [&](Checker* checker) { run_waves(launch, checker); });
}

bool Interpreter::breaks_expectation(GlobalMemory& memory, SimOptions options, std::array<int, 3> grid,
                                     std::span<const std::byte> arguments) const {
  options.copies_land_early = false;  // As under the checker.
  Launch launch = prepare(memory, options, grid, arguments);
  if (launch.bounds.empty() && !function().uses(ir::Opcode::expect) && !function().uses(ir::Opcode::checked))
    return false;
  const GlobalMemory::Trial trial(memory);
  try {
    run_waves(launch, nullptr);
  } catch (const Error&) {
    return launch.broke_expectation;
  }
  return false;
}

}  // namespace wavesmith::sim
