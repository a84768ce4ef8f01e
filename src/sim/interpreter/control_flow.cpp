#include <algorithm>

#include "sim/interpreter/wave.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim {
namespace {

using ir::Opcode;

// Maps integers to unsigned ones in the same order.
std::uint64_t in_order(Scalar type, std::uint64_t bits) {
  return is_signed_integer(type) ? bits ^ 1ULL << (bit_width(type) - 1) : bits;
}

}  // namespace

void InterpretedWave::enter(const Operation& owner, std::size_t region, Lanes lanes) {
  frames_.push_back({&owner, &owner.regions[region], owner.regions[region].operations.data(), lanes_});
  lanes_ = lanes;
}

void InterpretedWave::leave() {
  lanes_ = frames_.back().outer_lanes;
  frames_.pop_back();
}

void InterpretedWave::move(std::span<const ir::ValueId> to, std::span<const ir::ValueId> from, Lanes lanes) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    const Registers source = registers(from[i]);
    const Registers destination = registers(to[i]);
    if (!wgmma_states_.empty()) wgmma_states_[to[i]] = wgmma_states_[from[i]];
    if (held_registers_ && lanes != 0) held_registers_->moved(to[i], from[i]);
    if (lanes == existing_lanes_) {
      std::ranges::copy(source.all(), destination.data);
      continue;
    }
    for (int element = 0; element < source.type.length; ++element) {
      for_each_lane(lanes, [&](int lane) { destination(lane, element) = source(lane, element); });
    }
  }
}

void InterpretedWave::start_assembly(const Operation& operation) {
  if (operation.regions.empty())
    fault("the simulator cannot run inline assembly.\n  Give the block a `meaning`.");
  const std::vector<std::string>& constraints = operation.assembly->constraints;
  for (std::size_t i = 0; i < operation.operands.size(); ++i) {
    // A tied input has the number of its result in place of a register.
    const std::string& own = constraints[operation.results.size() + i];
    if (!(own[0] <= '9' ? constraints[std::stoi(own)] : own).ends_with('s')) continue;
    const Registers input = operand(operation, i);
    for (int element = 0; element < input.type.length; ++element)
      uniform_value(input, "an input in a scalar register", element);
  }
  enter(operation, 0, lanes_);
}

void InterpretedWave::start_if(const Operation& operation) {
  const Lanes taking = lanes_where(operand(operation, 0));
  enter(operation, taking != 0 ? 0 : 1, taking != 0 ? taking : lanes_);
}

void InterpretedWave::start_for(const Operation& operation) {
  const Registers begin = operand(operation, 0);
  const Registers end = operand(operation, 1);
  const Registers step = operand(operation, 2);
  const Scalar type = begin.type.element;
  Lanes entering = 0;
  for_each_lane(lanes_, [&](int lane) {
    if (in_order(type, begin(lane)) >= in_order(type, end(lane))) return;
    if (in_order(type, step(lane)) <= in_order(type, 0)) {
      fault("a loop's step must be positive, and lane {}'s is {}.", lane, decode(type, step(lane)));
    }
    entering |= 1ULL << lane;
  });
  const std::span arguments = operation.regions[0].arguments;
  move(operation.results, std::span(operation.operands).subspan(3), lanes_);
  if (entering == 0) return;
  move(arguments.first(1), operation.operands, lanes_);
  move(arguments.subspan(1), operation.results, lanes_);
  enter(operation, 0, entering);
}

void InterpretedWave::repeat_for(const Operation& yield) {
  Frame& frame = frames_.back();
  const Operation& loop = *frame.owner;
  const std::span arguments = frame.region->arguments;
  // By way of the results, since a value may be yielded in the place of another.
  move(loop.results, yield.operands, lanes_);
  const Registers index = registers(arguments[0]);
  const Registers end = operand(loop, 1);
  const Registers step = operand(loop, 2);
  const std::uint64_t mask = low_bits(bit_width(index.type.element));
  for_each_lane(lanes_, [&](int lane) {
    if (((end(lane) - index(lane)) & mask) <= step(lane)) lanes_ &= ~(1ULL << lane);
    index(lane) = (index(lane) + step(lane)) & mask;
  });
  if (lanes_ == 0) return leave();
  if (held_registers_) held_registers_->changed(arguments[0]);
  move(arguments.subspan(1), loop.results, lanes_);
  frame.next = frame.region->operations.data();
  ++launch_.loop_passes;
}

void InterpretedWave::exit_unless(const Operation& operation) {
  const Lanes staying = lanes_where(operand(operation, 0));
  move(frames_.back().owner->results, std::span(operation.operands).subspan(1), lanes_ & ~staying);
  if (staying != lanes_) frames_.back().changes_at_last_pass.reset();
  lanes_ = staying;
  if (lanes_ == 0) leave();
}

bool InterpretedWave::repeat_while(const Operation& yield) {
  Frame& frame = frames_.back();
  const std::vector<ir::ValueId>& arguments = frame.region->arguments;
  // Lanes that are still in the loop have no results yet, so those registers can hold the values in passing.
  const std::vector<ir::ValueId>& results = frame.owner->results;
  bool changed = frame.changes_at_last_pass != launch_.changes;
  for (std::size_t i = 0; i < arguments.size() && !changed; ++i) {
    const Registers old = registers(arguments[i]);
    const Registers next = operand(yield, i);
    for (int element = 0; element < old.type.length; ++element) {
      for_each_lane(lanes_,
                    [&](int lane) { changed = changed || old(lane, element) != next(lane, element); });
    }
  }
  if (!changed) return false;  // The next pass would be this one again, until another wave does something.
  move(results, yield.operands, lanes_);
  move(arguments, results, lanes_);
  frame.changes_at_last_pass = launch_.changes;
  frame.next = frame.region->operations.data();
  ++launch_.loop_passes;
  return true;
}

bool InterpretedWave::execute_yield(const Operation& yield) {
  const Frame frame = frames_.back();
  if (frame.owner == nullptr) {
    if (std::ranges::any_of(tensor_stores_, [](const auto& queue) { return !queue.pending.empty(); })) {
      fault(
          "the kernel ends while a TMA store still reads shared memory.\n  Commit it, then "
          "`tma_store_wait`.");
    }
    leave();
  } else if (frame.owner->opcode == Opcode::while_loop) {
    return repeat_while(yield);
  } else if (frame.owner->opcode == Opcode::for_range) {
    repeat_for(yield);
  } else {
    move(frame.owner->results, yield.operands, lanes_);
    const Lanes others = frame.region == frame.owner->regions.data() ? frame.outer_lanes & ~lanes_ : 0;
    leave();
    if (others != 0) enter(*frame.owner, 1, others);
  }
  return true;
}

}  // namespace wavesmith::sim
