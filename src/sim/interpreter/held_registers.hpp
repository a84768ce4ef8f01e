#pragma once

#include <unordered_map>

#include "ir/function.hpp"

// A wgmma reads its registers until the wait that covers it. In SSA nothing seems to overwrite them, but a
// value has one set of registers however often its operation runs, so the next pass of a loop does.
namespace wavesmith::sim {

// For each wgmma of a kernel, the values that may share registers with its A or with its first sums.
class WgmmaSources {
 public:
  struct Source {
    ir::ValueId value;
    bool is_a;
  };

  explicit WgmmaSources(const ir::Function& function);

  [[nodiscard]] bool empty() const { return sources_.empty(); }
  [[nodiscard]] std::span<const Source> of(const ir::Operation& wgmma) const;

 private:
  std::unordered_map<const ir::Operation*, std::vector<Source>> sources_;
};

// Faults when one wave writes such a value anew under a wgmma in flight. What counts is where a value came
// from, not its bits, so the fault shows whatever the data. A value that no pass changes is not written anew.
class HeldRegisters {
 public:
  explicit HeldRegisters(std::size_t values) : values_(values) {}

  // Groups are counted from 1.
  void hold(const ir::Operation& wgmma, std::span<const WgmmaSources::Source> sources, std::uint64_t group);
  void release_up_to(std::uint64_t group) { finished_ = group; }

  // After each operation, each copy from one value to another, and each step of a loop's index.
  void executed(const ir::Operation& operation);
  void moved(ir::ValueId to, ir::ValueId from) { write(to, values_[from].version); }
  void changed(ir::ValueId value) { write(value, ++versions_); }

 private:
  struct State {
    std::uint64_t version = 0;  // Equal versions of a value were computed from the same inputs.
    std::uint64_t held_by_group = 0;
    const ir::Operation* holder = nullptr;
    bool is_a = false;
  };

  void write(ir::ValueId value, std::uint64_t version);

  std::vector<State> values_;
  std::uint64_t versions_ = 0;
  std::uint64_t finished_ = 0;
};

[[noreturn]] void fault_for_rewritten_operand(const ir::Operation& wgmma, bool is_a);

}  // namespace wavesmith::sim
