#include "sim/interpreter/held_registers.hpp"

#include <algorithm>
#include <set>

#include "sim/fault.hpp"

namespace wavesmith::sim {
namespace {

using ir::Opcode;

bool passes_registers_on(Opcode opcode) {
  return opcode == Opcode::wgmma_fence || opcode == Opcode::wgmma_wait;
}

// The operands whose registers a result simply takes over. None if the operation computes it.
std::span<const ir::ValueId> renamed_operands(const ir::Operation& maker, ir::ValueId result) {
  if (passes_registers_on(maker.opcode))
    return {&maker.operands[std::ranges::find(maker.results, result) - maker.results.begin()], 1};
  if (maker.opcode == Opcode::slice || maker.opcode == Opcode::concat || maker.opcode == Opcode::bitcast)
    return maker.operands;
  return {};
}

}  // namespace

WgmmaSources::WgmmaSources(const ir::Function& function) {
  std::vector<const ir::Operation*> makers(function.types.size());
  const auto add_sources = [&](const ir::Operation& wgmma, bool is_a) {
    std::set<ir::ValueId> seen;
    for (std::vector pending = {wgmma.operands[is_a ? 1 : 0]}; !pending.empty();) {
      const ir::ValueId value = pending.back();
      pending.pop_back();
      if (!seen.insert(value).second) continue;
      const ir::Operation* maker = makers[value];
      const auto renamed = maker != nullptr ? renamed_operands(*maker, value) : std::span<ir::ValueId>();
      pending.insert(pending.end(), renamed.begin(), renamed.end());
      // An accumulator changes from pass to pass by design, wherever it comes from a wgmma or a variable.
      const bool is_first_sums = maker != nullptr && renamed.empty() && maker->regions.empty() &&
                                 maker->opcode != Opcode::wgmma && maker->opcode != Opcode::constant;
      if (is_a || is_first_sums) sources_[&wgmma].push_back({value, is_a});
    }
  };
  ir::walk(function.body, [&](const ir::Operation& operation) {
    for (const ir::ValueId result : operation.results) makers[result] = &operation;
    if (operation.opcode != Opcode::wgmma) return;
    add_sources(operation, false);
    if (function.types[operation.operands[1]] != u64) add_sources(operation, true);
  });
}

std::span<const WgmmaSources::Source> WgmmaSources::of(const ir::Operation& wgmma) const {
  const auto found = sources_.find(&wgmma);
  return found == sources_.end() ? std::span<const Source>() : found->second;
}

void HeldRegisters::hold(const ir::Operation& wgmma, std::span<const WgmmaSources::Source> sources,
                         std::uint64_t group) {
  for (const auto& [value, is_a] : sources) values_[value] = {values_[value].version, group, &wgmma, is_a};
}

void HeldRegisters::executed(const ir::Operation& operation) {
  // Those results are copies, which `moved` hears of.
  if (!operation.regions.empty() || passes_registers_on(operation.opcode)) return;
  for (const ir::ValueId result : operation.results) {
    if (ir::info(operation.opcode).effect != ir::Effect::pure) {
      changed(result);
      continue;
    }
    constexpr std::uint64_t odd_multiplier = 0x9E3779B97F4A7C15;
    std::uint64_t hash = static_cast<std::uint64_t>(result + 1) * odd_multiplier;
    for (const ir::ValueId operand : operation.operands)
      hash = (hash ^ hash >> 32 ^ values_[operand].version) * odd_multiplier;
    write(result, hash);
  }
}

void HeldRegisters::write(ir::ValueId value, std::uint64_t version) {
  State& state = values_[value];
  if (state.held_by_group > finished_ && state.version != version)
    fault_for_rewritten_operand(*state.holder, state.is_a);
  state.version = version;
}

void fault_for_rewritten_operand(const ir::Operation& wgmma, bool is_a) {
  fault(
      "this overwrites the registers of {} of the wgmma at {}, which may still be in flight from an earlier "
      "pass.\n  Put a `wgmma_wait` that covers it before this, or alternate between two sets of registers.",
      is_a ? "operand A" : "the accumulator", wgmma.where.to_string());
}

}  // namespace wavesmith::sim
