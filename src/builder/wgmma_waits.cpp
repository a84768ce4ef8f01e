#include "builder/wgmma_waits.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <span>

namespace wavesmith::detail {
namespace {

bool is_loop(const ir::Operation& operation) {
  return operation.opcode == ir::Opcode::for_range || operation.opcode == ir::Opcode::while_loop;
}

// Of a loop's operands or its body's arguments, those that are its variables.
std::span<const ir::ValueId> carried_by(const ir::Operation& loop, std::span<const ir::ValueId> values) {
  return values.last(loop.results.size());
}

bool waits_for_every_wgmma(const ir::Region& region) {
  return std::ranges::any_of(region.operations, [](const ir::Operation& operation) {
    return operation.opcode == ir::Opcode::wgmma_wait && operation.attribute(0) == 0;
  });
}

// Adds the waits that one loop needs. Its inner loops have theirs already.
class LoopGuard {
 public:
  LoopGuard(const ir::Function& function, ir::Operation& loop) : function_(function), body_(loop.regions[0]) {
    const std::span arguments = carried_by(loop, body_.arguments);
    for (std::size_t i = 0; i < arguments.size(); ++i) variable_of_[arguments[i]] = i;
    follow_accumulators(body_);
    find_next_operands(body_);
  }

  void run() { guard(body_, never, true); }

 private:
  static constexpr int never = std::numeric_limits<int>::max();
  static constexpr std::size_t none = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] std::size_t variable_of(ir::ValueId value) const {
    const auto found = variable_of_.find(value);
    return found == variable_of_.end() ? none : found->second;
  }

  // Finds the values that are still in the registers of one of the loop's variables.
  void follow_accumulators(const ir::Region& region) {
    for (const ir::Operation& operation : region.operations) {
      if (operation.opcode == ir::Opcode::if_else) {
        follow_branches(operation);
      } else if (is_loop(operation)) {
        follow_inner_loop(operation);
      } else if (operation.opcode == ir::Opcode::wgmma || operation.opcode == ir::Opcode::wgmma_fence ||
                 operation.opcode == ir::Opcode::wgmma_wait || operation.opcode == ir::Opcode::slice) {
        for (std::size_t i = 0; i < operation.results.size(); ++i)
          variable_of_[operation.results[i]] = variable_of(operation.operands[i]);
      }
      if (operation.opcode == ir::Opcode::wgmma && function_.types[operation.operands[1]] != u64) {
        if (const std::size_t variable = variable_of(operation.operands[1]); variable != none)
          next_operands_.insert(body_.operations.back().operands[variable]);
      }
    }
  }

  // Adds the parts that the next As are put together from, since those go straight into the same registers.
  void find_next_operands(const ir::Region& region) {
    for (auto operation = region.operations.rbegin(); operation != region.operations.rend(); ++operation) {
      const bool renames = operation->opcode == ir::Opcode::concat ||
                           operation->opcode == ir::Opcode::slice || operation->opcode == ir::Opcode::bitcast;
      if (renames && next_operands_.contains(operation->results[0]))
        next_operands_.insert(operation->operands.begin(), operation->operands.end());
    }
  }

  void follow_branches(const ir::Operation& branch) {
    for (const ir::Region& side : branch.regions) follow_accumulators(side);
    for (const ir::Region& side : branch.regions) {
      if (waits_for_every_wgmma(side)) continue;  // It may start an accumulator afresh.
      for (std::size_t i = 0; i < branch.results.size(); ++i) {
        const std::size_t variable = variable_of(side.operations.back().operands[i]);
        std::size_t& merged = variable_of_.try_emplace(branch.results[i], variable).first->second;
        if (merged != variable) merged = none;
      }
    }
  }

  void follow_inner_loop(const ir::Operation& loop) {
    const ir::Region& body = loop.regions[0];
    const std::span initial = carried_by(loop, loop.operands);
    for (std::size_t i = 0; i < initial.size(); ++i)
      variable_of_[carried_by(loop, body.arguments)[i]] = variable_of(initial[i]);
    follow_accumulators(body);
    for (std::size_t i = 0; i < initial.size(); ++i) {
      if (variable_of(body.operations.back().operands[i]) == variable_of(initial[i]))
        variable_of_[loop.results[i]] = variable_of(initial[i]);
    }
  }

  // Whether the next pass would write a register of the group that this commit closes.
  [[nodiscard]] bool next_pass_rewrites(const ir::Region& region, std::size_t commit) const {
    for (std::size_t i = commit; i-- > 0;) {
      const ir::Operation& operation = region.operations[i];
      if (operation.opcode == ir::Opcode::wgmma_fence) break;
      if (operation.opcode != ir::Opcode::wgmma) continue;
      if (function_.types[operation.operands[1]] != u64) return true;  // A is in registers.
      const std::size_t variable = variable_of(operation.results[0]);
      if (variable == none || variable_of(body_.operations.back().operands[variable]) != variable)
        return true;
    }
    return false;
  }

  // Goes through a region backwards. On every path from the current point, the rest of the pass waits for a
  // group if it has at least `later` groups after it. Gives that number for the region's start. Inside an
  // inner loop it only notes that a wait is needed, since one after that loop is enough.
  int guard(ir::Region& region, const int later_at_end, bool may_add) {
    int later = later_at_end;
    for (std::size_t i = region.operations.size(); i-- > 0;) {
      ir::Operation& operation = region.operations[i];
      // A wait after the next pass's A has been computed comes too late.
      if (std::ranges::any_of(operation.results,
                              [&](ir::ValueId value) { return next_operands_.contains(value); }))
        later = never;
      if (operation.opcode == ir::Opcode::wgmma_wait) {
        later = std::min(later, operation.attribute(0));
      } else if (operation.opcode == ir::Opcode::wgmma_commit) {
        if (later > 0 && operation.attribute(0) == guarded_commit && next_pass_rewrites(region, i))
          needs_wait_ = true;
        if (later > 0 && later != never) --later;
      } else if (operation.opcode == ir::Opcode::exit_unless) {
        later = std::max(later, later_at_end);
      } else if (operation.opcode == ir::Opcode::if_else) {
        later = std::max(guard(operation.regions[0], later, may_add),
                         guard(operation.regions[1], later, may_add));
      } else if (is_loop(operation)) {
        guard(operation.regions[0], later, false);  // It may make no pass, so its waits do not count.
      }
      if (!may_add || !needs_wait_) continue;
      needs_wait_ = false;
      region.operations.insert(region.operations.begin() + static_cast<std::ptrdiff_t>(i) + 1,
                               {.opcode = ir::Opcode::wgmma_wait, .where = operation.where});
    }
    return later;
  }

  const ir::Function& function_;
  ir::Region& body_;
  std::map<ir::ValueId, std::size_t> variable_of_;
  std::set<ir::ValueId> next_operands_;  // What the pass leaves in variables that hold an A.
  bool needs_wait_ = false;
};

void guard_loops(const ir::Function& function, ir::Region& region) {
  for (ir::Operation& operation : region.operations) {
    for (ir::Region& inner : operation.regions) guard_loops(function, inner);
    if (is_loop(operation)) LoopGuard(function, operation).run();
  }
}

void remove_marks(ir::Region& region) {
  for (ir::Operation& operation : region.operations) {
    if (operation.opcode == ir::Opcode::wgmma_commit) operation.attributes = {};
    if (operation.opcode == ir::Opcode::wgmma_wait) operation.attributes[1] = 0;
    for (ir::Region& inner : operation.regions) remove_marks(inner);
  }
}

}  // namespace

void add_wgmma_waits(ir::Function& function) {
  if (!function.uses(ir::Opcode::wgmma)) return;
  defer_wgmma_waits(function);
  guard_loops(function, function.body);
  remove_marks(function.body);
}

}  // namespace wavesmith::detail
