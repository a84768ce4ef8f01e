#include "sim/interpreter/wave.hpp"

#include <algorithm>

#include "ir/evaluate.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim {

using ir::Opcode;

void Registers::read_lane(int lane, const std::byte* from) const {
  const int size = byte_size(type.element);
  const auto read = [to = data + lane, from, length = type.length, stride = width](auto bytes) {
    for (int element = 0; element < length; ++element)
      to[element * stride] = read_bits(from + element * bytes, bytes);
  };
  if (size == 2) return read(std::integral_constant<int, 2>());
  if (size == 4) return read(std::integral_constant<int, 4>());
  read(size);
}

void Registers::write_lane(int lane, std::byte* to) const {
  const int size = byte_size(type.element);
  for (int element = 0; element < type.length; ++element, to += size)
    write_bits(to, size, (*this)(lane, element));
}

bool Registers::lane_equals(int lane, const std::byte* bytes) const {
  const int size = byte_size(type.element);
  for (int element = 0; element < type.length; ++element, bytes += size) {
    if ((*this)(lane, element) != read_bits(bytes, size)) return false;
  }
  return true;
}

InterpretedWave::InterpretedWave(const Interpreter& program, Launch& launch, Block& block, int index,
                                 Checker* checker)
    : program_(program),
      types_(program.function().types),
      launch_(launch),
      block_(block),
      index_(index),
      width_(launch.target.wave_size),
      existing_lanes_(low_bits(std::min(width_, launch.shape.threads - index * width_))),
      lanes_(existing_lanes_),
      registers_(static_cast<std::size_t>(program.register_count()) * width_),
      copies_(width_),
      tensor_stores_(width_) {
  const ir::Region& body = program.function().body;
  frames_.push_back({nullptr, &body, body.operations.data(), lanes_});
  if (!program.wgmma_sources().empty()) held_registers_.emplace(types_.size());
  load_arguments();
  if (checker != nullptr) checker_ = std::make_unique<WaveChecker>(*checker, block, index);
}

void InterpretedWave::load_arguments() {
  const ir::Function& function = program_.function();
  for (std::size_t i = 0; i < function.slots.size(); ++i) {
    const ir::ArgumentSlot& slot = function.slots[i];
    // A tensor map stays among the arguments, and its value says where.
    const bool is_map = slot.field == ir::ArgumentSlot::Field::tensor_map;
    std::ranges::fill(registers(function.body.arguments[i]).all(),
                      is_map ? slot.offset : read_bits(&launch_.arguments[slot.offset], slot.bytes()));
    if (held_registers_) held_registers_->changed(function.body.arguments[i]);
  }
}

Wave::Status InterpretedWave::run(int steps) {
  for (int step = 0; step < steps; ++step) {
    const Operation& operation = *frames_.back().next++;
    try {
      if (!wgmma_states_.empty()) check_not_in_flight(operation);
      if (!launch_.bounds.empty()) check_bounds(operation);
      if (!program_.constant_parameters().empty()) check_constants(operation);
      if (!execute(operation)) {
        --frames_.back().next;
        return step == 0 ? Status::blocked : Status::ran;
      }
      if (held_registers_) held_registers_->executed(operation);
      if (checker_ != nullptr) observe(operation);
      unchanged_lanes_ = 0;
    } catch (const Fault& error) {
      launch_.broke_expectation = dynamic_cast<const BrokenExpectation*>(&error) != nullptr;
      throw Error(operation.where,
                  fmt::format("{}\n  In wave {} of {} of kernel \"{}\".", error.what(), index_, block_.name(),
                              launch_.kernel_name),
                  Error::Kind::fault);
    }
    if (frames_.empty()) return Status::ended;
  }
  return Status::ran;
}

std::string InterpretedWave::describe() const {
  const Operation& operation = *frames_.back().next;
  const std::string where = operation.where.to_string();
  if (barrier_round_) {
    return fmt::format("{}: waiting at a barrier that {} of {} waves have reached", where,
                       awaited_barrier_->arrived(), awaited_barrier_->expected());
  }
  if (awaited_mbarrier_ != nullptr)
    return fmt::format("{}: waiting on {}", where, awaited_mbarrier_->describe());
  if (operation.opcode == Opcode::set_registers)
    return where + ": waiting for registers that no warp gives back";
  for (auto frame = frames_.rbegin(); frame->owner != nullptr; ++frame) {
    if (frame->owner->opcode == Opcode::while_loop || frame->owner->opcode == Opcode::for_range) {
      return frame->owner->where.to_string() + ": going round a loop";
    }
  }
  return where + ": running";
}

Lanes InterpretedWave::lanes_where(const Registers& flag) const {
  Lanes lanes = 0;
  for (int lane = 0; lane < width_; ++lane) lanes |= (flag(lane) & 1) << lane;
  return lanes & lanes_;
}

void InterpretedWave::require_whole_wave(const Operation& operation) const {
  if (lanes_ == existing_lanes_) return;
  fault(
      "`{}` needs every lane of the wave, and only {} of {} are here.\n  Move it out of the branch or loop "
      "where the lanes diverge.",
      ir::info(operation.opcode).name, std::popcount(lanes_), std::popcount(existing_lanes_));
}

std::uint64_t InterpretedWave::uniform_value(const Registers& value, std::string_view what,
                                             int element) const {
  const int first = std::countr_zero(lanes_);
  for_each_lane(lanes_, [&](int lane) {
    if (value(lane, element) == value(first, element)) return;
    fault("{} must be the same throughout the wave, and differs between lanes {} and {}.", what, first, lane);
  });
  return value(first, element);
}

// Inactive lanes compute too. Nothing reads their results, and this keeps the loops simple.
void InterpretedWave::execute_pure(const Operation& operation) {
  const Registers out = result(operation);
  const auto fill = [&](std::uint64_t bits) { std::ranges::fill(out.all(), bits); };
  const auto per_lane = [&](auto compute) {
    for (int lane = 0; lane < width_; ++lane) out(lane) = compute(lane);
  };
  const int attribute = operation.attribute(0);
  switch (operation.opcode) {
    case Opcode::constant: return fill(operation.attribute<std::uint64_t>(0));
    case Opcode::thread_id: return per_lane([&](int lane) { return index_ * width_ + lane; });
    case Opcode::block_id: return fill(block_.id.at(attribute));
    case Opcode::grid_size: return fill(launch_.grid.at(attribute));
    case Opcode::zero_bytes: return fill(launch_.memory.zero_bytes());
    case Opcode::cluster_rank: return fill(block_.rank);
    case Opcode::shared_array:
      return fill(SharedAddress::of(attribute, block_.rank, launch_.shared_arrays[attribute].offset).bits);
    default: break;
  }

  const Registers first = operand(operation, 0);
  const Registers last = operand(operation, operation.operands.size() - 1);
  // These make a shared pointer into something that no longer shows whether it may be used.
  if ((operation.opcode == Opcode::address_of || operation.opcode == Opcode::map_to_rank) &&
      first.type.space == AddressSpace::shared) {
    for_each_lane(lanes_, [&](int lane) { block_.shared.require_unspoiled({first(lane)}); });
  }
  switch (operation.opcode) {
    case Opcode::checked: std::ranges::copy(first.all(), out.data); return check_expectation(operation);
    case Opcode::bitcast: {
      if (first.type.length == out.type.length) return void(std::ranges::copy(first.all(), out.data));
      std::vector<std::byte> bytes(out.type.bytes());
      return for_each_lane(lanes_, [&](int lane) {
        first.write_lane(lane, bytes.data());
        out.read_lane(lane, bytes.data());
      });
    }
    case Opcode::concat: {
      std::uint64_t* next = out.data;
      for (const ir::ValueId part : operation.operands)
        next = std::ranges::copy(registers(part).all(), next).out;
      return;
    }
    case Opcode::slice: return void(std::copy_n(&first(0, attribute), out.all().size(), out.data));
    case Opcode::offset: {
      const int size = byte_size(out.type.element);
      if (out.type.space == AddressSpace::global)
        return per_lane([&](int lane) { return first(lane) + last(lane) * size; });
      return per_lane([&](int lane) { return SharedAddress{first(lane)}.plus(last(lane) * size).bits; });
    }
    case Opcode::address_of:
      return per_lane([&](int lane) { return first(lane) & low_bits(bit_width(out.type.element)); });
    case Opcode::map_to_rank:
      return per_lane([&](int lane) {
        return SharedAddress{first(lane)}
            .in_rank(static_cast<int>(std::min<std::uint64_t>(last(lane), 0xFF)))
            .bits;
      });
    default: break;
  }

  if ((operation.opcode == Opcode::div || operation.opcode == Opcode::rem) && is_integer(out.type.element)) {
    for (int element = 0; element < out.type.length; ++element) {
      for_each_lane(lanes_, [&](int lane) {
        if (ir::integer_division_is_defined(out.type.element, first(lane, element), last(lane, element)))
          return;
        fault("lane {} divides an integer by {}.", lane,
              last(lane, element) == 0 ? "0" : "-1, which overflows");
      });
    }
  }
  const Registers second = operand(operation, operation.operands.size() / 2);
  ir::evaluate(operation.opcode, first.type.element, out.type.element, {first.data, second.data, last.data},
               out.all());
}

void InterpretedWave::check_expectation(const Operation& operation) {
  const std::size_t condition = operation.opcode == Opcode::checked ? 1 : 0;
  for_each_lane(lanes_ & ~lanes_where(operand(operation, condition)), [&](int lane) {
    std::string message = operation.assembly->text;
    for (std::size_t i = condition + 1; i < operation.operands.size(); ++i)
      message.replace(message.find("{}"), 2, std::to_string(sign_extend(operand(operation, i)(lane), 64)));
    if (!operand(operation, 0).type.is_pointer(AddressSpace::shared)) throw BrokenExpectation(message);
    std::uint64_t& pointer = result(operation)(lane);
    message = fmt::format("this uses a pointer from {}, where {}", operation.where.to_string(), message);
    pointer = block_.shared.spoiled({pointer}, message).bits;
  });
}

void InterpretedWave::execute_cross_lane(const Operation& operation) {
  require_whole_wave(operation);
  const Registers value = operand(operation, 0);
  const Registers out = result(operation);
  if (operation.opcode == Opcode::shuffle) {
    const Registers source = operand(operation, 1);
    for (int lane = 0; lane < width_; ++lane) out(lane) = value(static_cast<int>(source(lane) % width_));
  } else if (operation.opcode == Opcode::shuffle_xor) {
    for (int lane = 0; lane < width_; ++lane) out(lane) = value(lane ^ operation.attribute(0));
  } else if (operation.opcode == Opcode::shuffle_shift) {
    for (int lane = 0; lane < width_; ++lane) {
      const int source = lane + operation.attribute(0);
      const int group = operation.attribute(1);
      out(lane) = value(source >= 0 && source / group == lane / group ? source : lane);
    }
  } else {
    std::ranges::fill(out.all(), operation.opcode == Opcode::ballot
                                     ? lanes_where(value)
                                     : uniform_value(value, "a `uniform` value"));
  }
}

bool InterpretedWave::execute(const Operation& operation) {
  if (ir::info(operation.opcode).effect == ir::Effect::pure) {
    execute_pure(operation);
    return true;
  }
  switch (operation.opcode) {
    case Opcode::if_else: start_if(operation); break;
    case Opcode::for_range: start_for(operation); break;
    case Opcode::while_loop:
      move(operation.regions[0].arguments, operation.operands, lanes_);
      enter(operation, 0, lanes_);
      break;
    case Opcode::exit_unless: exit_unless(operation); break;
    case Opcode::yield: return execute_yield(operation);
    case Opcode::assembly: start_assembly(operation); break;
    case Opcode::expect:
      if (launch_.options.check || !operation.attribute<bool>(1)) check_expectation(operation);
      break;
    case Opcode::load: execute_load(operation); break;
    case Opcode::store: execute_store(operation); break;
    case Opcode::atomic_load:
    case Opcode::atomic_store:
    case Opcode::atomic_update:
    case Opcode::compare_exchange: execute_atomic(operation); break;
    case Opcode::fence: break;  // Every access is visible at once.
    case Opcode::barrier:
      if (!barrier_round_ && !operation.attribute<bool>(0)) {
        commit_copies(lanes_);
        wait_for_copies(lanes_, 0);
      }
      return wait_at(operation, block_.barriers[0], launch_.waves_per_block());
    case Opcode::wave_barrier: require_whole_wave(operation); break;
    case Opcode::shuffle:
    case Opcode::shuffle_xor:
    case Opcode::shuffle_shift:
    case Opcode::ballot:
    case Opcode::uniform: execute_cross_lane(operation); break;
    case Opcode::mma: execute_mma(operation); break;
    default:
      if (!launch_.target.is_amd()) return execute_hopper(operation);
      execute_amd(operation);
  }
  return true;
}

}  // namespace wavesmith::sim
