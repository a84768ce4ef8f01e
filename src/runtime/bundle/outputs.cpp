#include "runtime/bundle/outputs.hpp"

#include <ranges>

#include "ir/function.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {
namespace {

using ir::Opcode;
using ir::ValueId;

bool writes_through_first_operand(Opcode opcode) {
  using enum Opcode;
  return opcode == store || opcode == atomic_store || opcode == atomic_update || opcode == compare_exchange ||
         opcode == buffer_store || opcode == tma_store;
}

// What is done with a pointer in assembly, or with its address, cannot be seen.
bool may_read_through_operands(const ir::Operation& operation) {
  using enum Opcode;
  if (operation.opcode == tma_store) return operation.attribute<bool>(0);  // An addition.
  constexpr std::array readers = {load,        atomic_load,        atomic_update,      compare_exchange,
                                  buffer_load, buffer_load_to_lds, global_load_to_lds, copy_async,
                                  tma_load,    assembly,           address_of};
  return std::ranges::count(readers, operation.opcode) > 0;
}

// For each pointer, the pointers that it may have been made from.
class PointerOrigins {
 public:
  explicit PointerOrigins(const ir::Function& function) : types_(function.types), of_(types_.size()) {
    ir::walk(function.body, [&](const ir::Operation& operation) { add(operation); });
  }

  [[nodiscard]] const std::vector<ValueId>& of(ValueId value) const { return of_[value]; }

 private:
  void link(ValueId value, ValueId origin) {
    if (types_[value].is_pointer() && types_[origin].is_pointer()) of_[value].push_back(origin);
  }

  // What a loop carries comes last in each list.
  void link_from_end(const std::vector<ValueId>& values, const std::vector<ValueId>& origins) {
    for (std::size_t back = 1; back <= std::min(values.size(), origins.size()); ++back)
      link(values[values.size() - back], origins[origins.size() - back]);
  }

  void add(const ir::Operation& operation) {
    if (operation.opcode == Opcode::assembly) return;
    if (operation.regions.empty()) {
      for (const ValueId result : operation.results) {
        for (const ValueId operand : operation.operands) link(result, operand);
      }
    }
    for (const ir::Region& region : operation.regions) {
      link_from_end(region.arguments, operation.operands);
      if (operation.opcode == Opcode::for_range) link_from_end(operation.results, region.arguments);
      for (const ir::Operation& inner : region.operations) {
        if (inner.opcode == Opcode::exit_unless) link_from_end(operation.results, inner.operands);
        if (inner.opcode == Opcode::yield)
          link_from_end(operation.opcode == Opcode::if_else ? operation.results : region.arguments,
                        inner.operands);
      }
    }
  }

  const std::vector<Type>& types_;
  std::vector<std::vector<ValueId>> of_;
};

// A tensor that no kernel of the variant takes has not been held to its buffer, so the sums may wrap.
OverlapRule::Reach reach_of(const StridedMemory& memory) {
  if (memory.run_length == 0 || std::ranges::count(memory.extents, 0) > 0) return {};
  std::uint64_t first = 0;
  std::uint64_t end = memory.run_length;
  for (std::size_t axis = 0; axis < memory.extents.size(); ++axis) {
    const std::int64_t stride = memory.strides[axis];
    (stride < 0 ? first : end) += static_cast<std::uint64_t>(memory.extents[axis] - 1) * stride;
  }
  return {static_cast<std::int64_t>(first * memory.element_bytes),
          static_cast<std::int64_t>(end * memory.element_bytes)};
}

bool do_reaches_meet(std::uint64_t one_place, const OverlapRule::Reach& one, std::uint64_t other_place,
                     const OverlapRule::Reach& other) {
  return one_place + one.first < other_place + other.end && other_place + other.first < one_place + one.end;
}

}  // namespace

std::vector<bool> accessed_parameters(const Kernel& kernel, ParameterUse use) {
  const ir::Function& function = ir::Function::of(kernel);
  const PointerOrigins origins(function);
  std::vector<ValueId> pending;
  ir::walk(function.body, [&](const ir::Operation& operation) {
    if (use == ParameterUse::written && writes_through_first_operand(operation.opcode))
      pending.push_back(operation.operands.front());
    if (use == ParameterUse::read && may_read_through_operands(operation))
      std::ranges::copy(operation.operands, std::back_inserter(pending));
  });
  std::vector<bool> is_accessed(function.types.size());
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (is_accessed[value]) continue;
    is_accessed[value] = true;
    std::ranges::copy(origins.of(value), std::back_inserter(pending));
  }
  std::vector<bool> accessed(function.parameters.size());
  for (std::size_t index = 0; index < function.body.arguments.size(); ++index) {
    const ir::ArgumentSlot& slot = function.slots[index];
    if (slot.field != ir::ArgumentSlot::Field::print_log && is_accessed[function.body.arguments[index]])
      accessed[slot.parameter] = true;
  }
  return accessed;
}

OverlapRule::OverlapRule(const std::vector<Parameter>& parameters, std::vector<BundleOutput> outputs)
    : outputs_(std::move(outputs)) {
  const auto is_memory = [&](int index) {
    return ArgumentView::kind_of(parameters[index]) != ArgumentView::Kind::number;
  };
  const auto index_of = [&](const std::string& name) {
    const int index =
        static_cast<int>(std::ranges::find(parameters, name, &Parameter::name) - parameters.begin());
    if (index == std::ssize(parameters) || !is_memory(index))
      fail("`outputs` names \"{}\", which is not one of its buffers or tensors.", name);
    return index;
  };
  for (const Parameter& parameter : parameters) names_.push_back(fmt::format("\"{}\"", parameter.name));
  for (const BundleOutput& output : outputs_) {
    const int index = index_of(output.name);
    if (std::ranges::count(written_, index) > 0) fail("`outputs` has \"{}\" twice.", output.name);
    written_.push_back(index);
    std::vector<InPlace> in_place(parameters.size(), InPlace::refused);
    for (const std::string& name : output.in_place_with) in_place[index_of(name)] = InPlace::allowed;
    for (int other = 0; other < std::ssize(parameters); ++other) {
      if (other != index && is_memory(other)) pairs_.push_back({index, other, in_place[other]});
    }
  }
}

void OverlapRule::check_shapes(std::span<const ArgumentView> arguments, std::vector<Reach>& reaches) const {
  for (const int index : written_) check_output(names_[index], arguments[index].memory());
  reaches.clear();
  for (const ArgumentView& argument : arguments) reaches.push_back(reach_of(argument.memory()));
}

// Every run comes here, and most arguments lie far apart. So only those whose reaches meet get the exact
// test.
void OverlapRule::check_places(std::span<const ArgumentView> arguments, std::span<const Reach> reaches,
                               const Buffer& workspace) const {
  for (const auto& [output, other, in_place] : pairs_) {
    if (do_reaches_meet(arguments[output].place(), reaches[output], arguments[other].place(), reaches[other]))
      check_output(names_[output], arguments[output].memory(), names_[other], arguments[other].memory(),
                   in_place);
  }
  if (workspace.is_null()) return;
  const StridedMemory scratch = StridedMemory::of(workspace);
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (do_reaches_meet(scratch.address, {0, workspace.bytes()}, arguments[index].place(), reaches[index]))
      check_output("the workspace", scratch, names_[index], arguments[index].memory());
  }
}

}  // namespace wavesmith::detail
