// Holds a kernel to what it has declared constant.
#include "sim/interpreter/wave.hpp"

namespace wavesmith::sim {

using ir::Opcode;

std::vector<int> find_constant_parameters(const ir::Function& function) {
  std::vector<int> parameters;
  ir::walk(function.body, [&](const ir::Operation& operation) {
    if (operation.opcode == Opcode::expect && operation.attribute(0) > 0)
      parameters.push_back(operation.attribute(0) - 1);
  });
  return parameters;
}

// A buffer may hold other arguments too, so a pointer that is known to come from one of those does not count.
const ArgumentBounds* InterpretedWave::constant_at(ir::ValueId pointer, std::uint64_t address) {
  const std::vector<int>& parameters = program_.constant_parameters();
  if (constants_.empty()) {
    for (const int parameter : parameters)
      constants_.emplace_back(program_.function(), launch_.arguments, parameter);
  }
  const std::uint64_t origins = program_.origins_of(pointer);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const bool may_be_origin = origins == 0 || (parameters[i] < 64 && (origins >> parameters[i] & 1) != 0);
    if (may_be_origin && constants_[i].spans(address, 1)) return &constants_[i];
  }
  return nullptr;
}

bool InterpretedWave::is_map_of_constant(ir::ValueId map) const {
  std::uint64_t origins = program_.origins_of(map);
  if (origins == 0) return false;
  for (const int parameter : program_.constant_parameters()) {
    if (parameter < 64) origins &= ~(1ULL << parameter);
  }
  return origins == 0;
}

bool InterpretedWave::reads_only_constants(const Operation& operation) {
  const auto in_lanes = [&](int pointer, Lanes lanes) {
    const Registers addresses = operand(operation, pointer);
    bool all = true;
    for_each_lane(lanes, [&](int lane) {
      all = all && constant_at(operation.operands[pointer], addresses(lane)) != nullptr;
    });
    return all;
  };
  switch (operation.opcode) {
    case Opcode::load: return in_lanes(0, lanes_where(operand(operation, 1)));
    case Opcode::atomic_load: return in_lanes(0, lanes_);
    case Opcode::copy_async: return in_lanes(1, lanes_where(operand(operation, 2)));
    case Opcode::tma_load: return is_map_of_constant(operation.operands[0]);
    default: return false;
  }
}

void InterpretedWave::check_constants(const Operation& operation) {
  reads_constants_ = previous_kernel_may_run_ && reads_only_constants(operation);
  const auto refuse_write = [&](std::uint64_t address) {
    if (const ArgumentBounds* constant = constant_at(operation.operands[0], address)) {
      throw BrokenExpectation(fmt::format("this writes {}, and the kernel has declared it constant.",
                                          constant->describe(address)));
    }
  };
  const auto refuse_lanes = [&](Lanes lanes) {
    const Registers pointer = operand(operation, 0);
    if (pointer.type.space == AddressSpace::global)
      for_each_lane(lanes, [&](int lane) { refuse_write(pointer(lane)); });
  };
  switch (operation.opcode) {
    case Opcode::store: return refuse_lanes(lanes_where(operand(operation, 2)));
    case Opcode::atomic_store:
    case Opcode::atomic_update:
    case Opcode::compare_exchange: return refuse_lanes(lanes_);
    case Opcode::buffer_store:
      return for_each_lane(lanes_, [&](int lane) {
        const std::uint64_t offset = operand(operation, 2)(lane);
        if (offset < operand(operation, 1)(lane)) refuse_write(operand(operation, 0)(lane) + offset);
      });
    case Opcode::tma_store:
      if (is_map_of_constant(operation.operands[0]))
        throw BrokenExpectation("this writes a tensor that the kernel has declared constant.");
      return;
    default: return;
  }
}

}  // namespace wavesmith::sim
