// Decodes SMEM, DS, MUBUF, FLAT, GLOBAL and SCRATCH.
#include <cmath>
#include <map>

#include "sim/emulator/memory.hpp"
#include "support/bits.hpp"

namespace wavesmith::sim::emu {
namespace {

using Action = MemoryInstruction::Action;
using Family = MemoryInstruction::Family;

template <Scalar format>
U64 add_pairs(U64 old, U64 value, U64 /*unused*/) {
  const auto sum = [&](int shift) {
    return encode(format, decode(format, (old >> shift) & 0xFFFF) + decode(format, (value >> shift) & 0xFFFF))
           << shift;
  };
  return sum(0) | sum(16);
}

template <Scalar format>
void add_float_updates(std::map<std::string, AtomicUpdate>& updates) {
  const std::string type = fmt::format("_{}", name_of(format));
  updates["add" + type] = [](U64 old, U64 a, U64) {
    return encode(format, decode(format, old) + decode(format, a));
  };
  updates["min" + type] = [](U64 old, U64 a, U64) {
    return encode(format, std::fmin(decode(format, old), decode(format, a)));
  };
  updates["max" + type] = [](U64 old, U64 a, U64) {
    return encode(format, std::fmax(decode(format, old), decode(format, a)));
  };
  updates["cmpst" + type] = [](U64 old, U64 a, U64 b) {
    return decode(format, old) == decode(format, a) ? b : old;
  };
}

// By the names that global atomics have, with LDS's own added. Values come zero-extended.
AtomicUpdate update_named(const std::string& name) {
  static const std::map<std::string, AtomicUpdate> table = [] {
    std::map<std::string, AtomicUpdate> updates = {
        {"swap", [](U64, U64 a, U64) { return a; }},
        {"cmpswap", [](U64 old, U64 a, U64 b) { return old == b ? a : old; }},
        {"cmpst", [](U64 old, U64 a, U64 b) { return old == a ? b : old; }},
        {"add", [](U64 old, U64 a, U64) { return old + a; }},
        {"sub", [](U64 old, U64 a, U64) { return old - a; }},
        {"rsub", [](U64 old, U64 a, U64) { return a - old; }},
        {"inc", [](U64 old, U64 a, U64) { return old >= a ? 0 : old + 1; }},
        {"dec", [](U64 old, U64 a, U64) { return old == 0 || old > a ? a : old - 1; }},
        {"and", [](U64 old, U64 a, U64) { return old & a; }},
        {"or", [](U64 old, U64 a, U64) { return old | a; }},
        {"xor", [](U64 old, U64 a, U64) { return old ^ a; }},
        {"mskor", [](U64 old, U64 a, U64 b) { return (old & ~a) | b; }},
        {"umin", [](U64 old, U64 a, U64) { return std::min(old, a); }},
        {"umax", [](U64 old, U64 a, U64) { return std::max(old, a); }},
        {"smin4", [](U64 old, U64 a, U64) { return sign_extend(a, 32) < sign_extend(old, 32) ? a : old; }},
        {"smax4", [](U64 old, U64 a, U64) { return sign_extend(a, 32) > sign_extend(old, 32) ? a : old; }},
        {"smin8", [](U64 old, U64 a, U64) { return sign_extend(a, 64) < sign_extend(old, 64) ? a : old; }},
        {"smax8", [](U64 old, U64 a, U64) { return sign_extend(a, 64) > sign_extend(old, 64) ? a : old; }},
        {"pk_add_f16", add_pairs<f16>},
        {"pk_add_bf16", add_pairs<bf16>}};
    add_float_updates<f32>(updates);
    add_float_updates<f64>(updates);
    return updates;
  }();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

bool set_update(MemoryInstruction& instruction, std::string name) {
  if (name == "smin" || name == "smax") name += std::to_string(instruction.bytes);
  instruction.action = Action::atomic;
  instruction.update = update_named(name);
  instruction.adds_floats = name.find("add_") != std::string::npos;
  return instruction.update != nullptr;
}

bool set_size(MemoryInstruction& instruction, std::string_view name) {
  static const std::map<std::string_view, int> sizes = {
      {"ubyte", 1}, {"sbyte", 1}, {"byte", 1},    {"ushort", 2},   {"sshort", 2},
      {"short", 2}, {"dword", 4}, {"dwordx2", 8}, {"dwordx3", 12}, {"dwordx4", 16},
      {"u8", 1},    {"i8", 1},    {"b8", 1},      {"u16", 2},      {"i16", 2},
      {"b16", 2},   {"b32", 4},   {"b64", 8},     {"b96", 12},     {"b128", 16}};
  if (take_suffix(name, "_d16_hi")) instruction.half = MemoryInstruction::Half::high;
  if (take_suffix(name, "_d16")) instruction.half = MemoryInstruction::Half::low;
  const auto found = sizes.find(name);
  if (found == sizes.end()) return false;
  instruction.bytes = found->second;
  instruction.sign_extends = name == "sbyte" || name == "sshort" || name.starts_with('i');
  return true;
}

int words_of(const MemoryInstruction& instruction) { return (instruction.bytes + 3) / 4; }

Execute executor(Decoder& decoder, const MemoryInstruction& instruction) {
  decoder.instruction.memory = std::make_shared<const MemoryInstruction>(instruction);
  return [instruction](EmulatedWave& wave) { execute_memory(instruction, wave); };
}

void use_m0(Decoder& decoder) {
  decoder.implicit_source({m0, 1});
  decoder.instruction.timing.uses_m0_early = true;
}

Execute decode_scalar_load(Decoder& decoder) {
  decoder.instruction.unit = Unit::scalar_memory;
  const Operand to = decoder.destination(std::max(decoder.words_ahead(0), 1));
  const Operand base = decoder.source(decoder.name.starts_with("s_buffer") ? 4 : 2);
  const Operand offset = decoder.source(1);
  const int more = decoder.number("offset").value_or(0);
  const bool is_coherent = decoder.flag("glc");
  return [=](EmulatedWave& wave) { load_scalars(wave, to, base, wave.read(offset) + more, is_coherent); };
}

Execute decode_transposed_read(Decoder& decoder, int bits) {
  const Operand to = decoder.vector_destination(bits == 6 ? 3 : 2);
  const Operand address = decoder.vector_source(1);
  const int offset = decoder.number("offset").value_or(0);
  return [=](EmulatedWave& wave) { read_transposed(wave, to, address, offset, bits); };
}

// `name` is like "add_rtn_u32" or "pk_add_f16".
bool set_lds_update(MemoryInstruction& instruction, std::string name) {
  if (const std::size_t at = name.find("_rtn"); at != std::string::npos) name.erase(at, 4);
  instruction.bytes = name.ends_with("64") ? 8 : 4;
  if (name.find("f16") != std::string::npos || name.ends_with("_f32") || name.ends_with("_f64"))
    return set_update(instruction, name);
  const std::string stem = name.substr(0, name.find('_'));
  if (stem == "min" || stem == "max") return set_update(instruction, (name[4] == 'i' ? "s" : "u") + stem);
  return set_update(instruction, stem == "wrxchg" ? "swap" : stem);
}

Execute decode_lds(Decoder& decoder, std::string_view name) {
  decoder.instruction.unit = Unit::lds;
  if (take_prefix(name, "read_b64_tr_b") || take_prefix(name, "read_b96_tr_b"))
    return decode_transposed_read(decoder, static_cast<int>(take_integer(name).value_or(0)));
  MemoryInstruction instruction{.family = Family::lds};
  bool returns = name.starts_with("read");
  int stride = 0;
  if (take_prefix(name, "read") || take_prefix(name, "write")) {
    instruction.action = returns ? Action::load : Action::store;
    stride = take_prefix(name, "2st64") ? 64 : take_prefix(name, "2") ? 1 : 0;
    instruction.adds_lane = take_prefix(name, "_addtid");
    if (!set_size(instruction, name.substr(1))) return nullptr;
  } else {
    returns = name.find("_rtn") != std::string_view::npos;
    if (!set_lds_update(instruction, std::string(name))) return nullptr;
  }
  const int words = words_of(instruction);
  instruction.parts.resize(stride == 0 ? 1 : 2);
  const Operand result = returns ? decoder.vector_destination(words * (stride == 0 ? 1 : 2)) : Operand{};
  if (instruction.adds_lane) use_m0(decoder);
  if (!instruction.adds_lane) instruction.lane_address = decoder.vector_source(1);
  for (int i = 0; i < std::ssize(instruction.parts); ++i) {
    MemoryInstruction::Part& part = instruction.parts[i];
    if (returns) part.result = {result.first + i * words, words};
    if (instruction.action != Action::load) part.data = decoder.vector_source(words);
    part.offset =
        stride == 0 ? decoder.number("offset").value_or(0)
                    : decoder.number(i == 0 ? "offset0" : "offset1").value_or(0) * stride * instruction.bytes;
  }
  if (name.starts_with("cmpst") || name.starts_with("mskor"))
    instruction.second_data = decoder.vector_source(words);
  return executor(decoder, instruction);
}

// `name` is like "load_dword" or "atomic_add_x2".
bool set_action(Decoder& decoder, MemoryInstruction& instruction, std::string_view name) {
  if (take_prefix(name, "atomic_")) {
    instruction.bytes = take_suffix(name, "_x2") || name.ends_with("_f64") ? 8 : 4;
    return set_update(instruction, std::string(name));
  }
  if (take_prefix(name, "store_")) {
    instruction.action = Action::store;
  } else if (take_prefix(name, "load_lds_") || (take_prefix(name, "load_") && decoder.flag("lds"))) {
    instruction.action = Action::copy_to_lds;
    use_m0(decoder);
    // The manual asks for a wait state after M0 is written only before the global and scratch forms.
    decoder.instruction.timing.uses_m0_early = instruction.family != Family::buffer;
  }
  return set_size(instruction, name);
}

// A compare-and-swap has both of its values in one operand.
void decode_data(Decoder& decoder, MemoryInstruction& instruction) {
  const int words = words_of(instruction);
  const bool compares = decoder.name.find("cmpswap") != std::string::npos;
  const Operand data = decoder.vector_source(compares ? 2 * words : words);
  instruction.parts[0].data = {data.first, words};
  if (compares) instruction.second_data = {data.first + words, words};
  if (data.count > 2) decoder.instruction.timing.late_data = data;
}

void decode_buffer_operands(Decoder& decoder, MemoryInstruction& instruction, bool returns) {
  MemoryInstruction::Part& part = instruction.parts[0];
  if (instruction.action == Action::load) part.result = decoder.vector_destination(words_of(instruction));
  if (instruction.action == Action::store || instruction.action == Action::atomic)
    decode_data(decoder, instruction);
  if (instruction.action == Action::atomic && returns)
    part.result = decoder.instruction.writes.emplace_back(part.data);
  const int indexes = decoder.flag("idxen") ? 1 : 0;
  const int offsets = decoder.flag("offen") ? 1 : 0;
  if (!decoder.off()) {
    const Operand address = decoder.vector_source(indexes + offsets);
    if (indexes != 0) instruction.index = {address.first, 1};
    if (offsets != 0) instruction.lane_address = {address.first + indexes, 1};
  }
  instruction.resource = decoder.source(4);
  instruction.scalar_address = decoder.source(1);
  // Reading that register takes as long as the data needs.
  if (instruction.scalar_address.count > 0) decoder.instruction.timing.late_data = {};
}

void decode_flat_operands(Decoder& decoder, MemoryInstruction& instruction, bool returns) {
  if (returns) instruction.parts[0].result = decoder.vector_destination(words_of(instruction));
  if (!decoder.off()) instruction.lane_address = decoder.vector_source(decoder.words_ahead(0));
  if (instruction.action == Action::store || instruction.action == Action::atomic)
    decode_data(decoder, instruction);
  if (instruction.family != Family::flat && !decoder.off())
    instruction.scalar_address = decoder.source(instruction.family == Family::global ? 2 : 1);
}

Execute decode_vector_memory(Decoder& decoder, Family family, std::string_view name) {
  decoder.instruction.unit = Unit::vector_memory;
  MemoryInstruction instruction{.family = family};
  if (!set_action(decoder, instruction, name)) return nullptr;
  bool sc0 = decoder.flag("sc0");
  bool sc1 = decoder.flag("sc1");
  decoder.flag("nt");
  // On CDNA2, glc makes a load miss L1. With slc it only says that the data will not be used again.
  const bool glc = decoder.flag("glc");
  const bool streams = decoder.flag("slc");
  decoder.flag("scc");
  if (glc && instruction.action == Action::atomic) sc0 = true;
  if (glc && instruction.action == Action::load && !streams) sc1 = true;
  // On an atomic, sc0 asks for the old value instead. They all take place in L2 or beyond.
  const bool is_atomic = instruction.action == Action::atomic;
  if (sc0 || sc1 || is_atomic) instruction.scope = sc1 || is_atomic ? Scope::device : Scope::block;
  instruction.parts[0].offset = decoder.number("offset").value_or(0);
  const bool returns = instruction.action == Action::load || (is_atomic && sc0);
  (family == Family::buffer ? decode_buffer_operands : decode_flat_operands)(decoder, instruction, returns);
  return executor(decoder, instruction);
}

// `name` is like "store_dwordx2" or "atomic_dec". On an atomic, glc asks for the old value.
Execute decode_scalar_write(Decoder& decoder, std::string_view name) {
  decoder.instruction.unit = Unit::scalar_memory;
  MemoryInstruction instruction;
  if (!set_action(decoder, instruction, name)) return nullptr;
  const bool is_atomic = instruction.action == Action::atomic;
  const bool glc = decoder.flag("glc");
  if (is_atomic || glc) instruction.scope = Scope::device;
  const int words = words_of(instruction);
  const bool compares = name.find("cmpswap") != std::string_view::npos;
  const Operand data = decoder.source(compares ? 2 * words : words);
  MemoryInstruction::Part& part = instruction.parts[0];
  part.data = {data.first, words};
  if (compares) instruction.second_data = {data.first + words, words};
  if (is_atomic && glc) part.result = decoder.instruction.writes.emplace_back(part.data);
  instruction.scalar_address = decoder.source(2);
  instruction.lane_address = decoder.source(1);
  part.offset = decoder.number("offset").value_or(0);
  return [instruction](EmulatedWave& wave) { store_scalars(instruction, wave); };
}

}  // namespace

Execute decode_memory(Decoder& decoder) {
  std::string_view name = decoder.name;
  if (name.starts_with("s_load_") || name.starts_with("s_buffer_load_")) return decode_scalar_load(decoder);
  if (name.starts_with("s_store_") || name.starts_with("s_atomic_"))
    return decode_scalar_write(decoder, name.substr(2));
  if (take_prefix(name, "ds_")) return decode_lds(decoder, name);
  if (take_prefix(name, "global_")) return decode_vector_memory(decoder, Family::global, name);
  if (take_prefix(name, "flat_")) return decode_vector_memory(decoder, Family::flat, name);
  if (take_prefix(name, "scratch_")) return decode_vector_memory(decoder, Family::scratch, name);
  return take_prefix(name, "buffer_") ? decode_vector_memory(decoder, Family::buffer, name) : nullptr;
}

}  // namespace wavesmith::sim::emu
