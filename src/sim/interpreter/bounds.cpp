// Holds each global access to the argument that its pointer came from.
#include "sim/interpreter/wave.hpp"

namespace wavesmith::sim {

using ir::Opcode;

// Reading the padding between rows is harmless if it goes unused, so only the checker objects to it.
void InterpretedWave::check_bounds(ir::ValueId pointer, std::uint64_t address, std::uint64_t bytes,
                                   bool writes) {
  const ArgumentBounds* overrun = nullptr;
  for (std::uint64_t origins = program_.origins_of(pointer); origins != 0; origins &= origins - 1) {
    const ArgumentBounds& bounds = launch_.bounds[std::countr_zero(origins)];
    if (writes || launch_.options.check ? bounds.covers(address, bytes) : bounds.spans(address, bytes))
      return;
    if (launch_.memory.in_one_allocation(bounds.range().start, address)) overrun = &bounds;
  }
  if (overrun == nullptr) return;
  launch_.memory.access(address, bytes);  // It reports what is outside the allocation too.
  throw BrokenExpectation(fmt::format("out of bounds: this {} {} bytes at {}.", writes ? "writes" : "reads",
                                      bytes, overrun->describe(address)));
}

void InterpretedWave::check_bounds(const Operation& operation) {
  const auto check_lanes = [&](int pointer, Lanes lanes, int bytes, bool writes) {
    if (program_.origins_of(operation.operands[pointer]) == 0) return;
    const Registers addresses = operand(operation, pointer);
    for_each_lane(
        lanes, [&](int lane) { check_bounds(operation.operands[pointer], addresses(lane), bytes, writes); });
  };
  const auto check_buffer = [&](std::uint64_t bytes, bool writes) {
    const Registers base = operand(operation, 0), size = operand(operation, 1),
                    offset = operand(operation, 2);
    for_each_lane(lanes_, [&](int lane) {
      if (offset(lane) >= size(lane)) return;
      check_bounds(operation.operands[0], base(lane) + offset(lane),
                   std::min(bytes, size(lane) - offset(lane)), writes);
    });
  };
  switch (operation.opcode) {
    case Opcode::load:
      return check_lanes(0, lanes_where(operand(operation, 1)), result(operation).type.bytes(), false);
    case Opcode::store:
      return check_lanes(0, lanes_where(operand(operation, 2)), operand(operation, 1).type.bytes(), true);
    case Opcode::atomic_load: return check_lanes(0, lanes_, result(operation).type.bytes(), false);
    case Opcode::atomic_store:
    case Opcode::atomic_update:
    case Opcode::compare_exchange: return check_lanes(0, lanes_, operand(operation, 1).type.bytes(), true);
    case Opcode::buffer_load: return check_buffer(result(operation).type.bytes(), false);
    case Opcode::buffer_store: return check_buffer(operand(operation, 3).type.bytes(), true);
    case Opcode::buffer_load_to_lds: return check_buffer(operation.attribute(1), false);
    case Opcode::global_load_to_lds: return check_lanes(0, lanes_, operation.attribute(1), false);
    case Opcode::copy_async:
      return check_lanes(1, lanes_where(operand(operation, 2)), operation.attribute(0), false);
    // TMA keeps to its tensor, but for a store's last 16 bytes in each row. Those may be mere padding,
    // so again only the checker objects.
    case Opcode::tma_store:
      if (!launch_.options.check) return;
      return for_each_lane(lanes_, [&](int lane) {
        tensor_copy(operation, lane).for_each_global_row(true, [&](std::uint64_t address, int bytes) {
          check_bounds(operation.operands[0], address, bytes, true);
        });
      });
    default: return;
  }
}

}  // namespace wavesmith::sim
