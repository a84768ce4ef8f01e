#pragma once

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <optional>

#include "sim/checker/wave_checker.hpp"
#include "sim/fault.hpp"
#include "sim/interpreter/interpreter.hpp"
#include "sim/matrix_units.hpp"

namespace wavesmith::sim {

using Lanes = std::uint64_t;  // A bit for each lane.

template <typename Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// A value in a wave's registers.
struct Registers {
  std::uint64_t* data;
  Type type;
  int width;  // The wave's size.

  std::uint64_t& operator()(int lane, int element = 0) const { return data[element * width + lane]; }
  [[nodiscard]] std::span<std::uint64_t> all() const {
    return {data, static_cast<std::size_t>(type.length * width)};
  }
  // One lane's elements, to and from their form in memory.
  void read_lane(int lane, const std::byte* from) const;
  void write_lane(int lane, std::byte* to) const;
  [[nodiscard]] bool lane_equals(int lane, const std::byte* bytes) const;
};

// Executes the IR for all the lanes of one wave at once. Lanes that branch apart take turns under a mask, and
// meet again where the branch ends.
class InterpretedWave : public Wave {
 public:
  InterpretedWave(const Interpreter& program, Launch& launch, Block& block, int index, Checker* checker);

  Status run(int steps) override;
  [[nodiscard]] std::string describe() const override;

 private:
  using Operation = ir::Operation;

  struct Frame {
    const Operation* owner;  // None for the kernel's body.
    const ir::Region* region;
    const Operation* next;
    Lanes outer_lanes;
    std::optional<std::uint64_t> changes_at_last_pass = {};
  };
  struct TensorStore {
    std::uint64_t group;
    TensorCopy copy;
    bool adds;
  };
  // What one lane has in flight, oldest first. It belongs to the group that the next commit closes.
  template <typename Work>
  struct Queue {
    std::vector<Work> pending;
    std::uint64_t commits = 0;

    template <typename Land>
    void wait(std::uint64_t groups_in_flight, Land land) {
      const auto end = std::ranges::find_if(
          pending, [&](const Work& work) { return work.group + groups_in_flight >= commits; });
      std::for_each(pending.begin(), end, land);
      pending.erase(pending.begin(), end);
    }
  };
  // Asynchronous work whose end the checker has yet to hear of.
  struct Watched {
    AccessId access;
    AccessKind kind;
    Lanes lanes;
    std::uint64_t group;
  };
  struct WgmmaState {
    std::uint64_t group = 0;  // The one, counted from 1, that still computes the value.
    bool is_fenced = false;   // Whether only wgmma has written it since a fence.
    const Operation* maker = nullptr;
  };
  struct WgmmaRead {
    std::uint64_t group;
    WgmmaOperand operand;
    std::vector<std::byte> bytes;
    SourceLocation where;
  };

  [[nodiscard]] Registers registers(ir::ValueId value) {
    return {&registers_[static_cast<std::size_t>(program_.first_register(value)) * width_], types_[value],
            width_};
  }
  [[nodiscard]] Registers operand(const Operation& operation, std::size_t index) {
    return registers(operation.operands[index]);
  }
  [[nodiscard]] Registers result(const Operation& operation) { return registers(operation.results[0]); }

  // wave.cpp. These give false if the wave must wait, and are then called again.
  bool execute(const Operation& operation);
  void execute_pure(const Operation& operation);
  void check_expectation(const Operation& operation);
  void execute_cross_lane(const Operation& operation);
  void load_arguments();
  Lanes lanes_where(const Registers& flag) const;
  void require_whole_wave(const Operation& operation) const;
  std::uint64_t uniform_value(const Registers& value, std::string_view what, int element = 0) const;

  // control_flow.cpp
  void enter(const Operation& owner, std::size_t region, Lanes lanes);
  void leave();
  void move(std::span<const ir::ValueId> to, std::span<const ir::ValueId> from, Lanes lanes);
  void start_assembly(const Operation& operation);
  void start_if(const Operation& operation);
  void start_for(const Operation& operation);
  void exit_unless(const Operation& operation);
  void repeat_for(const Operation& yield);
  bool repeat_while(const Operation& yield);
  bool execute_yield(const Operation& yield);

  // memory.cpp
  std::byte* access(Type pointer, std::uint64_t address, int bytes, int alignment);
  void execute_load(const Operation& operation);
  void execute_store(const Operation& operation);
  void execute_atomic(const Operation& operation);
  void start_copy(int lane, SharedAddress to, const std::array<std::byte, 16>& data, int bytes);
  void commit_copies(Lanes lanes);
  void wait_for_copies(Lanes lanes, int groups_in_flight);
  bool wait_at(const Operation& operation, Barrier& barrier, int waves);

  // bounds.cpp
  void check_bounds(const Operation& operation);
  void check_bounds(ir::ValueId pointer, std::uint64_t address, std::uint64_t bytes, bool writes);

  // constants.cpp
  void check_constants(const Operation& operation);
  bool reads_only_constants(const Operation& operation);
  const ArgumentBounds* constant_at(ir::ValueId pointer, std::uint64_t address);
  [[nodiscard]] bool is_map_of_constant(ir::ValueId map) const;

  // amd.cpp
  void execute_amd(const Operation& operation);
  std::array<std::byte, 16> read_buffer(const Operation& operation, int lane, int bytes);
  template <typename Visit>
  void for_each_buffer_word(const Operation& operation, int lane, int bytes, Visit visit);
  void copy_to_lds(const Operation& operation);
  void read_transposed(const Operation& operation);

  // hopper.cpp
  bool execute_hopper(const Operation& operation);
  bool set_registers(int count);
  void require_previous_kernel_ended() const;
  bool wait_on_mbarrier(const Operation& operation);
  void copy_async(const Operation& operation, int lane);
  void await_copies(const Operation& operation);
  TensorCopy tensor_copy(const Operation& operation, int lane);
  Lanes receivers_of(const Operation& load, int lane);
  void tma_load(const Operation& operation, int lane);
  void access_matrices(const Operation& operation);

  // matrix.cpp
  void execute_mma(const Operation& operation);
  void execute_scaled_mma(const Operation& operation);
  void execute_wgmma(const Operation& operation);
  void claim_registers(const Operation& wgmma);
  void order_wgmma(const Operation& operation);
  void check_not_in_flight(const Operation& operation) const;

  // observe.cpp, while the checker is on.
  void observe(const Operation& operation);
  void observe_arrival(const Operation& operation, const Barrier& barrier, std::uint64_t round);
  void observe_lanes(const Registers& pointer, Lanes lanes, int bytes, SharedAccess access,
                     bool as_one_wave = false);
  void observe_atomic(const Operation& operation);
  void observe_buffer(const Operation& operation, AccessKind kind, int bytes);
  void observe_copy(const Operation& operation);
  void observe_tma(const Operation& operation, int lane);
  void observe_wgmma(const Operation& operation);
  void observe_mbarrier(const Operation& operation);
  void observe_awaited_copies(const Operation& operation);
  void observe_completions();
  [[nodiscard]] const Block& owner_of(const Registers& pointer, int lane) const;

  const Interpreter& program_;
  const std::vector<Type>& types_;
  Launch& launch_;
  Block& block_;
  int index_;
  int width_;
  Lanes existing_lanes_;  // The last wave of a block may be short.
  Lanes lanes_;           // Those that are active.
  std::vector<std::uint64_t> registers_;
  std::vector<Frame> frames_;

  std::optional<std::uint64_t> barrier_round_;  // While the wave waits at a barrier.
  const Barrier* awaited_barrier_ = nullptr;
  const Mbarrier* awaited_mbarrier_ = nullptr;
  std::vector<Queue<LaneCopy>> copies_;  // By lane.
  std::vector<Queue<TensorStore>> tensor_stores_;
  bool has_set_registers_ = false;
  bool previous_kernel_may_run_ = program_.starts_early();
  bool reads_constants_ = false;           // The operation that is running may come before that kernel's end.
  std::vector<ArgumentBounds> constants_;  // Of the constant parameters, once they are needed.

  std::vector<WgmmaState> wgmma_states_;  // By value, from the first fence on.
  std::deque<WgmmaRead> wgmma_reads_;
  std::optional<HeldRegisters> held_registers_;
  // For a wgmma, the last of its groups whose result it overwrote in flight.
  std::map<const Operation*, std::uint64_t> overwritten_groups_;
  bool has_fenced_since_wait_ = false;
  std::uint64_t wgmma_commits_ = 0;
  std::uint64_t wgmma_finished_ = 0;

  std::unique_ptr<WaveChecker> checker_;
  std::vector<Watched> watched_;
  Lanes unchanged_lanes_ = 0;  // Those whose store, just now, left memory as it was.
};

}  // namespace wavesmith::sim
