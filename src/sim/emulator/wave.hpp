#pragma once

#include <deque>

#include "sim/checker/wave_checker.hpp"
#include "sim/emulator/emulator.hpp"
#include "sim/emulator/hazards.hpp"

namespace wavesmith::sim::emu {

using VectorRegister = std::array<U32, wave_size>;
using LaneValues = std::array<U64, wave_size>;

// The MODE register.
struct Mode {
  U32 bits = 0;

  // Bit 0 keeps denormal inputs, and bit 1 results.
  [[nodiscard]] U32 denormals(Scalar format) const { return (bits >> (format == f32 ? 4 : 6)) & 3; }
  [[nodiscard]] bool clamps_nan() const { return has_bit(bits, 8); }
  [[nodiscard]] bool is_ieee() const { return has_bit(bits, 9); }
  [[nodiscard]] bool saturates_narrow_floats() const { return has_bit(bits, 23); }
  [[nodiscard]] bool indexes_registers() const { return has_bit(bits, 27); }
  [[nodiscard]] bool skips_vector_instructions() const { return has_bit(bits, 28); }
};

class EmulatedWave : public Wave {
 public:
  EmulatedWave(Dispatch& own_dispatch, Block& own_block, int own_index);

  Status run(int steps) override;
  [[nodiscard]] std::string describe() const override;

  // Makes the next instruction the current one.
  const Instruction& fetch();
  // A fault of the instruction at this address, with its line, its wave and its block.
  [[nodiscard]] Error located(const Fault& error, U64 address) const;

  // A constant, or one or two scalar registers.
  [[nodiscard]] U64 read(const Operand& operand) const {
    if (operand.count == 0) return operand.constant;
    if (operand.is_vector()) refuse_vector_register();
    return scalars[operand.first] | (operand.count > 1 ? U64{scalars[operand.first + 1]} << 32 : 0);
  }
  // The same, or one or two vector registers.
  [[nodiscard]] U64 read(const Operand& operand, int lane) const;
  void read(const Operand& operand, LaneValues& values) const;
  void write(const Operand& scalar, U64 value);
  void write(const Operand& vector, U64 lanes, const LaneValues& values);
  [[nodiscard]] U64 active() const { return scalars[exec] | U64{scalars[exec + 1]} << 32; }
  VectorRegister& vector(const Operand& operand, int word = 0) {
    return vectors[operand.first - first_vector + word];
  }

  void set_mode(U32 bits);
  void jump(U64 address);
  void pass_wait_state();
  void arrive_at_barrier();
  void end();

  // Counts the current instruction as in flight. `on_completion` runs as late as the waits allow.
  void issue(Queue queue, std::function<void()> on_completion = nullptr);
  void wait(Queue queue, std::size_t left_in_flight);
  // Tells the checker, which must be on, that the current instruction starts an access.
  WaveChecker& observe(AccessKind kind, Scope scope = Scope::device);

  Dispatch& dispatch;
  Block& block;
  const int index;
  const Instruction* current = nullptr;
  U64 next_address = 0;  // In the code object.
  std::array<U32, first_vector> scalars{};
  std::vector<VectorRegister> vectors;
  std::vector<std::byte> scratch;  // Each lane's in turn.
  Mode mode;
  U64 executed = 0;
  int stores_in_flight = 0;  // To global memory. They are counted only where that decides what is released.
  std::unique_ptr<WaveChecker> checker;

 private:
  struct Snapshot {
    U64 address;
    U64 changes;
    std::array<U32, first_vector> scalars;
    std::vector<VectorRegister> vectors;
  };

  [[noreturn]] static void refuse_vector_register();
  void set_up_scalars();
  void set_up_lanes();
  [[nodiscard]] Indexing indexing() const;
  bool is_blocked();
  void notice_spinning();

  std::array<std::deque<std::function<void()>>, queue_count> in_flight_;
  std::unique_ptr<Hazards> hazards_;
  std::optional<U64> barrier_round_;
  U64 loop_passes_ = 0;
  std::optional<Snapshot> snapshot_;
  std::optional<U64> spinning_since_;  // The launch's count of changes.
  bool ended_ = false;
};

// Nearly every instruction calls these, whose loops become vector code where they are inlined.

inline U64 EmulatedWave::read(const Operand& operand, int lane) const {
  if (!operand.is_vector()) return read(operand);
  const VectorRegister* words = &vectors[operand.first - first_vector];
  return words[0][lane] | (operand.count > 1 ? U64{words[1][lane]} << 32 : 0);
}

inline void EmulatedWave::read(const Operand& operand, LaneValues& values) const {
  if (!operand.is_vector()) return values.fill(read(operand));
  const VectorRegister* words = &vectors[operand.first - first_vector];
  if (operand.count == 1) {
    for (int lane = 0; lane < wave_size; ++lane) values[lane] = words[0][lane];
  } else {
    for (int lane = 0; lane < wave_size; ++lane) values[lane] = words[0][lane] | U64{words[1][lane]} << 32;
  }
}

inline void EmulatedWave::write(const Operand& scalar, U64 value) {
  if (scalar.is_vector()) refuse_vector_register();
  scalars[scalar.first] = static_cast<U32>(value);
  if (scalar.count > 1) scalars[scalar.first + 1] = value >> 32;
}

inline void EmulatedWave::write(const Operand& vector_operand, U64 lanes, const LaneValues& values) {
  for (int word = 0; word < vector_operand.count; ++word) {
    VectorRegister& to = vector(vector_operand, word);
    const auto write_lane = [&](int lane) { to[lane] = static_cast<U32>(values[lane] >> (32 * word)); };
    if (lanes == all_lanes) {
      for (int lane = 0; lane < wave_size; ++lane) write_lane(lane);
    } else {
      for_each_lane(lanes, write_lane);
    }
  }
}

}  // namespace wavesmith::sim::emu
