// Branches, calls, waits, barriers, cache control and the wave's special registers.
#include <map>
#include <set>

#include "sim/emulator/wave.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim::emu {
namespace {

Execute decode_branch(Decoder& decoder) {
  using Condition = bool (*)(const EmulatedWave&);
  static const std::map<std::string_view, Condition> conditions = {
      {"s_branch", [](const EmulatedWave&) { return true; }},
      {"s_cbranch_scc0", [](const EmulatedWave& wave) { return wave.scalars[scc] == 0; }},
      {"s_cbranch_scc1", [](const EmulatedWave& wave) { return wave.scalars[scc] != 0; }},
      {"s_cbranch_vccz", [](const EmulatedWave& wave) { return wave.read({vcc, 2}) == 0; }},
      {"s_cbranch_vccnz", [](const EmulatedWave& wave) { return wave.read({vcc, 2}) != 0; }},
      {"s_cbranch_execz", [](const EmulatedWave& wave) { return wave.active() == 0; }},
      {"s_cbranch_execnz", [](const EmulatedWave& wave) { return wave.active() != 0; }}};
  const auto found = conditions.find(decoder.name);
  if (found == conditions.end()) return nullptr;
  if (decoder.name.starts_with("s_cbranch_vcc")) decoder.implicit_source({vcc, 2});
  // LLVM counts an `s_branch` that follows as a wait state on both paths. CDNA2's long hazards often span a
  // loop's end, where they rely on a branch that is taken lasting as long as the two.
  constexpr U64 s_branch = 0xBF82;
  const std::span<const std::byte> next = decoder.object.code_at(decoder.instruction.address + 4);
  const bool counts_twice = decoder.object.target->chip == Chip::gfx90a && decoder.name != "s_branch" &&
                            next.size() >= 4 && read_bits(next.data(), 4) >> 16 == s_branch;
  return [counts_twice, is_taken = found->second,
          distance = 4 * sign_extend(decoder.immediate(), 16)](EmulatedWave& wave) {
    if (!is_taken(wave)) return;
    if (counts_twice) wave.pass_wait_state();
    wave.jump(wave.next_address + distance);
  };
}

// Programs see their own code at its address in global memory.
Execute decode_call(Decoder& decoder) {
  const std::string& name = decoder.name;
  const bool is_relative = name == "s_call_b64";
  const bool saves = is_relative || name == "s_getpc_b64" || name == "s_swappc_b64";
  const bool is_absolute = name == "s_setpc_b64" || name == "s_swappc_b64";
  if (!saves && !is_absolute) return nullptr;
  const Operand link = saves ? decoder.destination(2) : Operand{};
  const Operand target = is_absolute ? decoder.source(2) : Operand{};
  const I64 distance = is_relative ? 4 * sign_extend(decoder.immediate(), 16) : 0;
  return [=](EmulatedWave& wave) {
    const U64 image = wave.dispatch.emulator.image_address();
    const U64 address = is_absolute ? wave.read(target) - image : wave.next_address + distance;
    if (saves) wave.write(link, image + wave.next_address);
    wave.jump(address);
  };
}

// Whatever order scalar loads finish in, no more LDS operations are left than the counter says.
Execute decode_wait(U16 counts) {
  const int vector_memory = (counts & 15) | (counts >> 14) << 4;
  const int others = (counts >> 8) & 15;
  return [=](EmulatedWave& wave) {
    wave.wait(Queue::vector_memory, vector_memory);
    wave.wait(Queue::lds, others);
    if (others == 0) wave.wait(Queue::scalar_memory, 0);
  };
}

// Every access is visible at once here, so these matter only to the checker. sc1 makes them reach L2.
Execute decode_cache_control(Decoder& decoder) {
  decoder.instruction.unit = Unit::vector_memory;
  decoder.flag("sc0");
  return [reaches_device = decoder.flag("sc1"),
          writes_back = decoder.name == "buffer_wbl2"](EmulatedWave& wave) {
    if (!wave.checker || !reaches_device) return wave.issue(Queue::vector_memory);
    if (writes_back) return wave.issue(Queue::vector_memory, wave.checker->start_write_back());
    wave.checker->fence(Order::acquire, Scope::device);
    wave.issue(Queue::vector_memory);
  };
}

// CDNA2 has one L2, which is written back and invalidated only for the host's sake. So an acquire is the
// invalidation of L1, and a release is a wait for the wave's stores.
Execute decode_cdna2_cache_control(Decoder& decoder) {
  decoder.instruction.unit = Unit::vector_memory;
  return [invalidates_l1 = decoder.name.starts_with("buffer_wbinvl1")](EmulatedWave& wave) {
    if (wave.checker && invalidates_l1) wave.checker->fence(Order::acquire, Scope::device);
    wave.issue(Queue::vector_memory);
  };
}

Execute decode_hardware_register(Decoder& decoder) {
  constexpr int mode_register = 1;
  constexpr int chiplet_register = 20;
  const U16 field = decoder.immediate("hwreg");
  const int id = field & 63;
  const int shift = (field >> 6) & 31;
  const auto mask = static_cast<U32>(low_bits((field >> 11) + 1) << shift);
  const bool reads = decoder.name == "s_getreg_b32";
  if (id != mode_register && !(reads && id == chiplet_register)) Decoder::refuse("this hardware register");
  if (!reads) {
    return [=, value = decoder.source(1)](EmulatedWave& wave) {
      wave.set_mode((wave.mode.bits & ~mask) | ((wave.read(value) << shift) & mask));
    };
  }
  return [=, to = decoder.destination(1)](EmulatedWave& wave) {
    const Launch& launch = wave.dispatch.launch;
    const auto [x, y, z] = wave.block.id;
    const U64 chiplet = (x + launch.grid[0] * (y + U64{1} * launch.grid[1] * z)) % launch.target.chiplets;
    wave.write(to, ((id == mode_register ? wave.mode.bits : chiplet) & mask) >> shift);
  };
}

// M0 holds an index, and which operands of vector instructions it is added to.
Execute decode_indexing(Decoder& decoder) {
  constexpr U32 enabled = 1U << 27;
  if (decoder.name == "s_set_gpr_idx_off") return [](EmulatedWave& wave) { wave.mode.bits &= ~enabled; };
  if (decoder.name == "s_set_gpr_idx_mode") {
    return [operands = (decoder.immediate("gpr_idx") & 15U) << 12](EmulatedWave& wave) {
      wave.scalars[m0] = (wave.scalars[m0] & ~0xF000U) | operands;
    };
  }
  const bool turns_on = decoder.name == "s_set_gpr_idx_on";
  if (!turns_on && decoder.name != "s_set_gpr_idx_idx") return nullptr;
  const Operand index = decoder.source(1);
  const U32 operands = turns_on ? (decoder.immediate("gpr_idx") & 0xF00) << 4 : 0;
  return [=](EmulatedWave& wave) {
    wave.scalars[m0] =
        (wave.scalars[m0] & (turns_on ? ~0xF0FFU : ~0xFFU)) | operands | (wave.read(index) & 0xFF);
    if (turns_on) wave.mode.bits |= enabled;
  };
}

// While VSKIP is set, the wave issues no vector, matrix, LDS or vector memory instruction, and no counter
// counts them.
Execute decode_vector_skip(Decoder& decoder) {
  constexpr U32 enabled = 1U << 28;
  const Operand bits = decoder.source(1);
  const Operand index = decoder.source(1);
  return [=](EmulatedWave& wave) {
    const bool skips = has_bit(wave.read(bits), static_cast<int>(wave.read(index) % 32));
    wave.mode.bits = (wave.mode.bits & ~enabled) | (skips ? enabled : 0);
  };
}

}  // namespace

Execute decode_control(Decoder& decoder) {
  static const std::set<std::string_view> hints = {
      "s_nop",          "s_sleep",        "s_setprio",    "s_wakeup",    "s_icache_inv",     "s_ttracedata",
      "s_incperflevel", "s_decperflevel", "s_dcache_inv", "s_dcache_wb", "s_dcache_inv_vol", "v_nop"};
  const std::string& name = decoder.name;
  if (hints.contains(name)) {
    const U16 count = decoder.immediate();
    if (name == "s_nop") decoder.instruction.timing.wait_states = (count & 15) + 1;
    return [](EmulatedWave&) {};
  }
  if (name == "s_endpgm") return [](EmulatedWave& wave) { wave.end(); };
  if (name == "s_barrier") return [](EmulatedWave& wave) { wave.arrive_at_barrier(); };
  if (name == "s_waitcnt") return decode_wait(decoder.immediate());
  if (name == "s_trap") {
    decoder.immediate();
    return [](EmulatedWave&) { fault("the kernel traps, as a failed assertion does."); };
  }
  if (name == "s_memtime" || name == "s_memrealtime") {
    decoder.instruction.unit = Unit::scalar_memory;
    return [to = decoder.destination(2)](EmulatedWave& wave) {
      wave.write(to, wave.executed);
      wave.issue(Queue::scalar_memory);
    };
  }
  if (decoder.object.target->chip == Chip::gfx90a &&
      (name.starts_with("buffer_wb") || name == "buffer_invl2"))
    return decode_cdna2_cache_control(decoder);
  if (name == "buffer_wbl2" || name == "buffer_inv") return decode_cache_control(decoder);
  if (name == "s_getreg_b32" || name.starts_with("s_setreg_")) return decode_hardware_register(decoder);
  if (name == "s_setvskip") return decode_vector_skip(decoder);
  if (name.starts_with("s_set_gpr_idx_")) return decode_indexing(decoder);
  if (Execute call = decode_call(decoder)) return call;
  return decode_branch(decoder);
}

}  // namespace wavesmith::sim::emu
