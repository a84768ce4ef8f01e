#include "sim/timing/tracer.hpp"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <utility>

#include "support/bits.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::sim::timing {
namespace {

using emu::Instruction;
using emu::MemoryInstruction;
using emu::Operand;

constexpr I64 most_steps = 1 << 26;
constexpr int most_first_loads = 128;  // For each wave.

struct TracedWave {
  TracedWave(emu::Dispatch& dispatch, Block& block, int index) : wave(dispatch, block, index) {}

  [[nodiscard]] bool is_data(const Operand& operand) const {
    if (!operand.is_vector()) return false;
    for (int word = 0; word < operand.count; ++word) {
      if (!data[operand.first - emu::first_vector + word]) return false;
    }
    return true;
  }

  [[nodiscard]] bool reads_unwritten(const Instruction& instruction) const {
    return std::ranges::any_of(instruction.reads, [&](const Operand& operand) {
      return operand.is_vector() && unwritten[operand.first - emu::first_vector];
    });
  }

  void mark_results(const Instruction& instruction, bool are_data, bool are_unwritten = false) {
    for (const Operand& operand : instruction.writes) {
      for (int word = 0; word < operand.count && operand.is_vector(); ++word) {
        data[operand.first - emu::first_vector + word] = are_data;
        unwritten[operand.first - emu::first_vector + word] = are_unwritten;
      }
    }
  }

  void fill_data(const std::vector<Operand>& operands, U32 bits = 0) {
    for (const Operand& operand : operands) {
      for (int word = 0; word < operand.count && operand.is_vector(); ++word) {
        if (data[operand.first - emu::first_vector + word]) wave.vector(operand, word).fill(bits);
      }
    }
  }

  // Such as the start of a running maximum. No data outweighs it.
  [[nodiscard]] bool is_huge_float(const Operand& operand) {
    return operand.is_vector() && !is_data(operand) &&
           std::abs(std::bit_cast<float>(wave.vector(operand)[0])) > 0x1p64F;
  }

  // A float of 0, such as softmax's sum, would send a kernel down the path of its rare cases.
  void execute(const Instruction& instruction, bool reads_floats = false) {
    fill_data(instruction.writes);
    fill_data(instruction.reads, reads_floats ? std::bit_cast<U32>(1.0F) : 0);
    instruction.execute(wave);
    mark_results(instruction, false);
  }

  // In place of a load. Inactive lanes may hold an address, which must survive.
  void load_data(const Instruction& instruction, bool is_unwritten = false) {
    if (wave.active() == emu::all_lanes) return mark_results(instruction, true, is_unwritten);
    for (const Operand& operand : instruction.writes) {
      for (int word = 0; word < operand.count; ++word)
        emu::for_each_lane(wave.active(), [&](int lane) { wave.vector(operand, word)[lane] = 0; });
    }
  }

  // Call it at each backward jump. True if a whole pass has changed no register.
  bool is_spinning() {
    const bool are_scalars_same = std::exchange(last_scalars, wave.scalars) == wave.scalars;
    same_passes = are_scalars_same ? same_passes + 1 : 0;
    if (are_scalars_same && last_vectors == wave.vectors) return true;
    last_vectors.clear();
    if (std::has_single_bit(same_passes)) last_vectors = wave.vectors;
    return false;
  }

  emu::EmulatedWave wave;
  std::array<bool, 512> data{};       // By vector register.
  std::array<bool, 512> unwritten{};  // The data that stands for what an earlier launch would have stored.
  std::vector<Step> steps;
  bool is_at_barrier = false;
  bool has_ended = false;

  std::array<U32, emu::first_vector> last_scalars{};
  std::vector<emu::VectorRegister> last_vectors;
  U64 same_passes = 0;
  // To leave a spin, its first conditional branch is sent the other way; if that fails, its second; and so
  // on.
  int escapes = 0;
  int branches_until_escape = 0;
};

class BlockTracer {
 public:
  BlockTracer(Tracer& tracer, I64 number, Tracer::Extent extent)
      : tracer_(tracer),
        launch_(tracer.dispatch.launch),
        extent_(extent),
        block_{.cluster = cluster_,
               .id = {static_cast<int>(number % launch_.grid[0]),
                      static_cast<int>(number / launch_.grid[0] % launch_.grid[1]),
                      static_cast<int>(number / launch_.grid[0] / launch_.grid[1])},
               .rank = 0,
               .shared = {launch_.shared_arrays, launch_.shared_bytes, 0},
               .running_waves = launch_.waves_per_block()},
        lines_(tracer.resident, extent == Tracer::Extent::first_loads) {
    for (int index = 0; index < block_.running_waves; ++index)
      waves_.emplace_back(tracer.dispatch, block_, index);
  }

  BlockTrace run() {
    for (I64 next_check = 0; block_.running_waves > 0 && !has_enough();) {
      for (TracedWave& traced : waves_) take_turn(traced);
      if (trace_.steps < next_check) continue;
      next_check = trace_.steps + (1 << 16);
      if (launch_.options.check_interrupt) launch_.options.check_interrupt();
      if (trace_.steps > most_steps) {
        fail("{} of kernel \"{}\" executes more than {} instructions, which is the timing model's limit.",
             block_.name(), launch_.kernel_name, most_steps);
      }
    }
    for (TracedWave& traced : waves_) trace_.waves.push_back(std::move(traced.steps));
    return std::move(trace_);
  }

 private:
  [[nodiscard]] bool has_enough() const {
    if (extent_ != Tracer::Extent::first_loads) return false;
    const auto is_loaded = [&](const auto& wanted) {
      const auto loads = trace_.loads.find(wanted.first);
      return loads != trace_.loads.end() && loads->second.new_lines >= wanted.second;
    };
    return loads_ >= most_first_loads * std::ssize(waves_) ||
           std::ranges::all_of(tracer_.wanted_lines, is_loaded);
  }

  // A turn ends at each global access, so that L1 sees the waves side by side.
  void take_turn(TracedWave& traced) {
    const ForkDelay delay;
    emu::EmulatedWave& wave = traced.wave;
    for (bool goes_on = true; goes_on && !traced.has_ended && !traced.is_at_barrier;) {
      const U64 address = wave.next_address;
      wave.current = nullptr;
      try {
        goes_on = step(traced);
      } catch (const Fault& error) {
        throw wave.located(error, address);
      }
    }
    if (waves_at_barrier_ < block_.running_waves) return;
    waves_at_barrier_ = 0;
    for (TracedWave& waiting : waves_) waiting.is_at_barrier = false;
  }

  const Cost& cost_of(const Instruction& instruction) {
    if (instruction.number >= std::ssize(tracer_.costs)) tracer_.costs.resize(instruction.number + 1);
    Cost& cost = tracer_.costs[instruction.number];
    if (cost.instruction == nullptr)
      cost = Cost::of(instruction, tracer_.dispatch.emulator.object(), tracer_.terms);
    return cost;
  }

  // False if the wave's turn ends with it.
  bool step(TracedWave& traced) {
    const Instruction& instruction = traced.wave.fetch();
    const Cost& cost = cost_of(instruction);
    if (traced.wave.mode.skips_vector_instructions() && !instruction.is_scalar()) return true;
    Step step{static_cast<U32>(instruction.number)};
    switch (cost.kind) {
      case Kind::matrix: traced.mark_results(instruction, true); break;
      case Kind::vector:
      case Kind::transcendental: compute(traced, cost); break;
      case Kind::lds_read:
      case Kind::lds_write: access_lds(traced, cost, step); break;
      case Kind::global_load:
      case Kind::global_store: access_global(traced, instruction, step); break;
      case Kind::scalar_load: access_scalars(traced, instruction); break;
      case Kind::branch: step.cycles = branch(traced, instruction) ? 1 : 0; break;
      case Kind::barrier:
        traced.is_at_barrier = true;
        ++waves_at_barrier_;
        break;
      case Kind::end:
        traced.has_ended = true;
        --block_.running_waves;
        break;
      default: instruction.execute(traced.wave);
    }
    ++trace_.steps;
    if (extent_ == Tracer::Extent::whole) traced.steps.push_back(step);
    return instruction.unit != emu::Unit::vector_memory && cost.kind != Kind::branch;
  }

  void compute(TracedWave& traced, const Cost& cost) {
    const Instruction& instruction = *cost.instruction;
    const auto is_huge = [&](const Operand& operand) { return traced.is_huge_float(operand); };
    const auto is_data = [&](const Operand& operand) { return traced.is_data(operand); };
    // Swaps and packed moves keep their sources apart, so one of the results may still be an address.
    const bool keeps_apart = instruction.writes.size() > 1 || instruction.name == "v_pk_mov_b32";
    const bool makes_data = keeps_apart ? std::ranges::all_of(instruction.reads, is_data)
                                        : std::ranges::any_of(instruction.reads, is_data);
    const bool lacks_integer = makes_data && !cost.reads_floats && traced.reads_unwritten(instruction);
    if (makes_data && !(cost.reads_floats && std::ranges::any_of(instruction.reads, is_huge)) &&
        traced.wave.active() == emu::all_lanes &&
        std::ranges::all_of(instruction.writes, &Operand::is_vector))
      return traced.mark_results(instruction, true, lacks_integer);
    if (lacks_integer && std::ranges::none_of(instruction.writes, &Operand::is_vector))
      trace_.lacked_indices = true;
    traced.execute(instruction, cost.reads_floats);
  }

  bool branch(TracedWave& traced, const Instruction& instruction) {
    constexpr int most_escapes = 1024;
    emu::EmulatedWave& wave = traced.wave;
    const U64 following = wave.next_address;
    instruction.execute(wave);
    const bool counts = traced.branches_until_escape > 0 && instruction.name.starts_with("s_cbranch");
    if (counts) --traced.branches_until_escape;
    if (counts && traced.branches_until_escape == 0) {
      const U64 distance = read_bits(&tracer_.dispatch.emulator.object().image[instruction.address], 2);
      wave.next_address =
          wave.next_address != following ? following : following + 4 * sign_extend(distance, 16);
    } else if (wave.next_address < following && traced.is_spinning()) {
      if (traced.escapes == most_escapes) fault("this loop never ends.");
      traced.branches_until_escape = 1 + traced.escapes++ % 4;
      trace_.left_a_wait = true;
    }
    return wave.next_address != following;
  }

  void access_scalars(TracedWave& traced, const Instruction& instruction) {
    const std::string& name = instruction.name;
    // Scalar registers carry no marks, and what is loaded into them is nearly always a count or an index.
    if (name.starts_with("s_load_") && !tracer_.unwritten.empty()) {
      const U64 base = traced.wave.read(instruction.reads[0]);
      if (tracer_.unwritten.contains(launch_.memory.allocation_at(base).first) &&
          !launch_.memory.has_content(base))
        trace_.lacked_indices = true;
    }
    if (name.find("store") == std::string::npos && name.find("atomic") == std::string::npos)
      return instruction.execute(traced.wave);
    for (const Operand& result : instruction.writes) traced.wave.write(result, 0);
  }

  template <typename Visit>
  static void for_each_lds_word(const MemoryInstruction& memory, const emu::EmulatedWave& wave, Visit visit) {
    emu::for_each_lane(wave.active(), [&](int lane) {
      const U64 start = memory.adds_lane ? (wave.scalars[emu::m0] & 0xFFFF) + 4 * lane
                                         : wave.read(memory.lane_address, lane);
      for (const MemoryInstruction::Part& part : memory.parts) {
        for (int byte = 0; byte < memory.bytes; byte += 4)
          visit((start + part.offset + byte) / 4 % lds_words);
      }
    });
  }

  void access_lds(TracedWave& traced, const Cost& cost, Step& step) {
    const Instruction& instruction = *cost.instruction;
    const MemoryInstruction* memory = instruction.memory.get();
    if (extent_ == Tracer::Extent::whole) step.cycles = tracer_.banks.cycles(cost, traced.wave);
    if (memory == nullptr) {
      if (instruction.name.starts_with("ds_read")) return traced.load_data(instruction);
      return compute(traced, cost);
    }
    bool is_known = false;
    if (memory->action == MemoryInstruction::Action::store) {
      is_known =
          std::ranges::none_of(instruction.reads, [&](const Operand& one) { return traced.is_data(one); });
      has_known_lds_ = has_known_lds_ || is_known;
      if (has_known_lds_)
        for_each_lds_word(*memory, traced.wave, [&](U64 word) { known_lds_[word] = is_known; });
    } else if (has_known_lds_ && !traced.is_data(memory->lane_address)) {
      for_each_lds_word(*memory, traced.wave, [&](U64 word) { is_known = is_known || known_lds_[word]; });
    }
    if (is_known) return traced.execute(instruction);
    traced.load_data(instruction);
  }

  void access_global(TracedWave& traced, const Instruction& instruction, Step& step) {
    using enum MemoryInstruction::Action;
    const MemoryInstruction* memory = instruction.memory.get();
    step.cycles = slot_cycles;
    if (memory == nullptr) return;
    emu::EmulatedWave& wave = traced.wave;
    if (memory->action == load || memory->action == copy_to_lds) ++loads_;
    if (extent_ != Tracer::Extent::count_only) lines_.count(*memory, wave, step, trace_);
    if (memory->action == copy_to_lds) trace_.loaded_data = true;
    if (wave.active() == 0 || memory->action == copy_to_lds) return;
    // The first lane that reaches global memory stands for the others.
    emu::GlobalAccess first;
    for (U64 lanes = wave.active(); lanes != 0 && first.bytes == 0; lanes &= lanes - 1)
      first = emu::global_access(*memory, wave, std::countr_zero(lanes));
    if (first.bytes == 0 && memory->family != MemoryInstruction::Family::buffer)
      return traced.execute(instruction);
    const U64 allocation = launch_.memory.allocation_at(first.address).first;
    if (memory->action == store) trace_.stored_to.insert(allocation);
    if (instruction.writes.empty()) return;
    if (memory->action == atomic) return update(traced, instruction);
    if (launch_.memory.has_content(first.address) && !traced.is_data(memory->lane_address))
      return traced.execute(instruction);
    if (first.bytes != 0) trace_.loaded_data = true;
    traced.load_data(instruction, first.bytes != 0 && tracer_.unwritten.contains(allocation));
  }

  // An atomic that returns the old value. A counter may hand out work, so every other resident block is taken
  // to advance it too.
  void update(TracedWave& traced, const Instruction& instruction) {
    const MemoryInstruction& memory = *instruction.memory;
    emu::EmulatedWave& wave = traced.wave;
    const bool counts = !memory.adds_floats && (instruction.name.find("_add") != std::string::npos ||
                                                instruction.name.find("_inc") != std::string::npos);
    const I64 blocks = std::min(I64{launch_.grid[0]} * launch_.grid[1] * launch_.grid[2],
                                I64{tracer_.resident} * launch_.target.compute_units);
    traced.fill_data(instruction.reads);
    emu::LaneValues results{};
    emu::for_each_lane(wave.active(), [&](int lane) {
      const auto [address, bytes] = emu::global_access(memory, wave, lane);
      if (bytes == 0) return;
      const auto [held, is_new] = atomics_.try_emplace(address);
      if (is_new && launch_.memory.has_content(address))
        held->second = read_bits(launch_.memory.access(address, bytes), bytes);
      if (is_new && counts) held->second += tracer_.earlier_arrivals;
      if (counts) trace_.most_tickets = std::max(trace_.most_tickets, ++tickets_[address]);
      results[lane] = held->second;
      const U64 next = memory.update(held->second, wave.read(memory.parts[0].data, lane),
                                     wave.read(memory.second_data, lane));
      held->second = (counts ? held->second + (next - held->second) * blocks : next) & low_bits(8 * bytes);
    });
    wave.write(memory.parts[0].result, wave.active(), results);
    traced.mark_results(instruction, false);
  }

  static constexpr std::size_t lds_words = 1 << 16;

  Tracer& tracer_;
  Launch& launch_;
  Tracer::Extent extent_;
  Cluster cluster_;
  Block block_;
  LineCounter lines_;
  std::deque<TracedWave> waves_;
  int waves_at_barrier_ = 0;
  I64 loads_ = 0;
  std::bitset<lds_words> known_lds_;  // The words that hold something other than data.
  bool has_known_lds_ = false;
  std::unordered_map<U64, U64> atomics_;  // What they would have left in memory.
  std::unordered_map<U64, int> tickets_;
  BlockTrace trace_;
};

}  // namespace

BlockTrace Tracer::trace(I64 block, Extent extent) { return BlockTracer(*this, block, extent).run(); }

}  // namespace wavesmith::sim::timing
