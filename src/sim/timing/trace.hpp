#pragma once

#include <map>
#include <set>
#include <unordered_set>

#include "sim/emulator/instruction.hpp"
#include "sim/timing/terms.hpp"

namespace wavesmith::sim::timing {

using emu::I64;
using emu::U16;
using emu::U32;
using emu::U64;
using emu::U8;

inline constexpr int simds = 4;
// A CU visits its SIMDs in turn, so a wave issues at most one instruction in this many cycles.
inline constexpr int slot_cycles = 4;
inline constexpr int line_bytes = 128;
inline constexpr int l1_lines = 256;

enum class Kind : U8 {
  matrix,
  vector,
  transcendental,
  lds_read,
  lds_write,
  global_load,
  global_store,
  scalar_load,
  scalar,
  branch,
  wait,
  barrier,
  nop,
  set_priority,
  end,
};

// What an instruction costs whenever it is executed.
struct Cost {
  static Cost of(const emu::Instruction& instruction, const codegen::amdgpu::CodeObject& object,
                 const Terms& terms);

  const emu::Instruction* instruction = nullptr;
  Kind kind = Kind::scalar;
  int wave_cycles = slot_cycles;  // Until its wave can issue again.
  int vector_cycles = 0;          // In which the SIMD can issue no other vector instruction.
  int matrix_cycles = 0;
  bool needs_idle_matrix_unit = false;
  bool reads_floats = false;  // Its sources are f32.
  int bus_cycles = 0;         // On the bus between a pair of SIMDs and LDS.
  int copy_cycles = 0;        // That LDS needs to take in a direct-to-LDS load.
  int vmcnt = 0;
  int lgkmcnt = 0;
  int priority = 0;
};

// One execution of an instruction.
struct Step {
  U32 cost;        // The instruction's number, by which the costs are indexed.
  U16 cycles = 0;  // That the banks of LDS, or L1, are busy with it. For a branch, 1 if it is taken.
  U16 missed_lines = 0;
};

// A block's loads from one allocation.
struct Loads {
  U64 allocation_bytes = 0;
  I64 l1_misses = 0;
  I64 new_lines = 0;  // Those that the block has not loaded lately, so that L2 has them only from others.
  std::unordered_set<U64> lines;  // Only for `Extent::first_loads`.
};

struct BlockTrace {
  std::vector<std::vector<Step>> waves;
  std::map<U64, Loads> loads;  // By the allocation's address.
  std::set<U64> stored_to;     // The allocations' addresses.
  I64 steps = 0;
  I64 stored_bytes = 0;
  int most_tickets = 0;         // That it drew from any one counter.
  bool left_a_wait = false;     // It spun on something that only another block could change.
  bool loaded_data = false;     // Some of what it loaded has no content.
  bool lacked_indices = false;  // It tested an integer from one of `Tracer::unwritten`.
};

}  // namespace wavesmith::sim::timing
