#include "sim/interpreter/wave.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim {

using ir::Opcode;

// Visits the parts of a lane's access that pass the range check, which takes 4 bytes at a time.
template <typename Visit>
void InterpretedWave::for_each_buffer_word(const Operation& operation, int lane, int bytes, Visit visit) {
  if (lane == std::countr_zero(lanes_)) {
    uniform_value(operand(operation, 0), "a buffer's base");
    uniform_value(operand(operation, 1), "a buffer's size");
  }
  const std::uint64_t base = operand(operation, 0)(lane);
  const std::uint64_t size = operand(operation, 1)(lane);
  const std::uint64_t offset = operand(operation, 2)(lane);
  const int word = std::min(bytes, 4);
  if (offset + bytes <= size) {
    check_alignment(base + offset, word, "a buffer access");
    return visit(0, launch_.memory.access(base + offset, bytes), bytes);
  }
  for (int byte = 0; byte < bytes && offset + byte < size; byte += word) {
    if (offset + byte + word > size) {
      fault(
          "lane {} accesses {} bytes at offset {} of a buffer of {}. AMD's sources disagree on a word that "
          "is partly "
          "in range.\n  Use a narrower access for the tail.",
          lane, bytes, offset, size);
    }
    check_alignment(base + offset, word, "a buffer access");
    visit(byte, launch_.memory.access(base + offset + byte, word), word);
  }
}

std::array<std::byte, 16> InterpretedWave::read_buffer(const Operation& operation, int lane, int bytes) {
  std::array<std::byte, 16> data{};
  for_each_buffer_word(operation, lane, bytes, [&](int at, const std::byte* place, int size) {
    std::memcpy(&data.at(at), place, size);
  });
  return data;
}

void InterpretedWave::copy_to_lds(const Operation& operation) {
  const int bytes = operation.attribute(1);
  const std::uint64_t lane_stride = bytes == 4 ? 4 : 16;
  const SharedAddress base{
      uniform_value(operand(operation, operation.operands.size() - 1), "the LDS base of a copy")};
  for_each_lane(lanes_, [&](int lane) {
    std::array<std::byte, 16> data{};
    if (operation.opcode == Opcode::buffer_load_to_lds) {
      data = read_buffer(operation, lane, bytes);
    } else {
      const Registers from = operand(operation, 0);
      std::memcpy(data.data(), access(from.type, from(lane), bytes, 4), bytes);
    }
    start_copy(lane, base.plus(lane * lane_stride), data, bytes);
  });
  commit_copies(existing_lanes_);  // The wave has one counter, and it counts instructions.
}

void InterpretedWave::read_transposed(const Operation& operation) {
  require_whole_wave(operation);
  const Registers pointer = operand(operation, 0);
  const Registers out = result(operation);
  const int length = out.type.length;
  const int size = 8 / length;
  for (int lane = 0; lane < width_; ++lane) {
    for (int element = 0; element < length; ++element) {
      const int supplier = (lane & 48) + 16 / length * element + lane % 16 / length;
      const int byte = size * (lane % length);
      out(lane, element) = read_bits(access(pointer.type, pointer(supplier), 8, 8) + byte, size);
    }
  }
}

void InterpretedWave::execute_amd(const Operation& operation) {
  switch (operation.opcode) {
    case Opcode::buffer_load: {
      const Registers out = result(operation);
      return for_each_lane(lanes_, [&](int lane) {
        out.read_lane(lane, read_buffer(operation, lane, out.type.bytes()).data());
      });
    }
    case Opcode::buffer_store: {
      const Registers value = operand(operation, 3);
      ++launch_.changes;
      return for_each_lane(lanes_, [&](int lane) {
        std::array<std::byte, 16> data{};
        value.write_lane(lane, data.data());
        if (checker_ != nullptr && read_buffer(operation, lane, value.type.bytes()) == data)
          unchanged_lanes_ |= 1ULL << lane;
        for_each_buffer_word(operation, lane, value.type.bytes(), [&](int at, std::byte* place, int size) {
          std::memcpy(place, &data.at(at), size);
        });
      });
    }
    case Opcode::buffer_load_to_lds:
    case Opcode::global_load_to_lds: return copy_to_lds(operation);
    case Opcode::wait_lds_copies: return wait_for_copies(existing_lanes_, operation.attribute(0));
    case Opcode::read_transposed: return read_transposed(operation);
    case Opcode::scaled_mma: return execute_scaled_mma(operation);
    default: return;  // Hints to the schedulers.
  }
}

}  // namespace wavesmith::sim
