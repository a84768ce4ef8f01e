// Applies an operation of the table to a wave, in any of the vector encodings.
#include <utility>

#include "sim/emulator/vector_table.hpp"
#include "sim/wide_vectors.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim::emu {
namespace {

// The bits of an operand that one pass takes, and what it does to their sign.
struct Selection {
  int shift = 0;
  int bits = 64;
  bool sign_extends = false;
  bool widens_half = false;  // An f16 that a mixed instruction reads as f32.
  U64 cleared = 0;
  U64 flipped = 0;
};

// A packed instruction makes two passes, and any other one.
struct Pass {
  std::array<Selection, 3> sources;
  int shift = 0;  // Of the result.
};

struct VectorInstruction {
  const VectorOperation* operation;
  Operand destination;
  std::array<Operand, 3> sources;
  Operand flags_in;
  Operand flags_out;
  bool writes_exec = false;
  std::vector<Pass> passes;
  int result_bits = 32;
  bool keeps_rest = false;
  bool extends_result = false;
  bool clamps = false;
  double factor = 1;
  U8 truth_table = 0;
  std::optional<Dpp> dpp;
};

void select(Selection selection, LaneValues& values) {
  if (selection.bits < 64) {
    const U64 mask = low_bits(selection.bits);
    for (U64& value : values) value = (value >> selection.shift) & mask;
    if (selection.sign_extends) {
      for (U64& value : values) value = sign_extend(value, selection.bits);
    }
    if (selection.widens_half) {
      for (U64& value : values) value = bits_of(static_cast<float>(Half::decode(value)));
    }
  }
  if ((selection.cleared | selection.flipped) == 0) return;
  for (U64& value : values) value = (value & ~selection.cleared) ^ selection.flipped;
}

void flush_denormals(const Format& format, LaneValues& values) {
  const U64 sign = 1ULL << (format.bits - 1);
  const U64 exponent = (sign - 1) & ~low_bits(format.bits == 16 ? 10 : format.bits == 32 ? 23 : 52);
  for (U64& value : values) value = (value & exponent) == 0 ? value & sign : value;
}

void modify_floats(const VectorInstruction& instruction, Mode mode, LaneValues& values) {
  const Format& format = instruction.operation->result;
  // The chip ignores the factor in IEEE mode, and while it keeps denormals.
  const bool keeps_denormals = has_bit(mode.denormals(format.scalar), 1);
  const double factor = mode.is_ieee() || keeps_denormals ? 1 : instruction.factor;
  if (instruction.clamps || factor != 1) {
    for (U64& bits : values) {
      double value = factor * decode(format.scalar, bits & low_bits(format.bits));
      if (instruction.clamps && (mode.clamps_nan() || !std::isnan(value)))
        value = value > 0 ? std::min(value, 1.0) : 0;
      bits = encode(format.scalar, value);
    }
  }
  if (!keeps_denormals) flush_denormals(format, values);
}

void execute(const VectorInstruction& instruction, EmulatedWave& wave) {
  const VectorOperation& operation = *instruction.operation;
  const Operand& destination = instruction.destination;
  const U64 flags_in = wave.read(instruction.flags_in);
  U64 flags_out = 0;
  WaveValues values;  // NOLINT(cppcoreguidelines-pro-type-member-init): clearing it would double the time.
  values.first = {.clamps = instruction.clamps,
                  .truth_table = instruction.truth_table,
                  .mode = wave.mode,
                  .chip = wave.dispatch.launch.target.chip};
  values.lanes = wave.active();
  const auto compute = [&](const Pass& pass) {
    for (std::size_t i = 0; i < operation.sources.size(); ++i) {
      LaneValues& source = values.sources[i];
      wave.read(instruction.sources[i], source);
      if (i == 0 && instruction.dpp) values.lanes = instruction.dpp->apply(source, wave.active());
      select(pass.sources[i], source);
      const Format& format = operation.sources[i];
      if (format.is_float && !has_bit(wave.mode.denormals(format.scalar), 0)) flush_denormals(format, source);
    }
    if (values.lanes != all_lanes) values.results.fill(0);
    values.flags = flags_in;
    operation.compute(values);
    flags_out |= values.flags;
    if (operation.result.is_float) modify_floats(instruction, wave.mode, values.results);
  };
  if (instruction.result_bits >= 32 * destination.count && instruction.passes.size() == 1) {
    compute(instruction.passes[0]);
    wave.write(destination, values.lanes, values.results);
  } else {
    LaneValues total{};
    if (instruction.keeps_rest) wave.read(destination, total);
    const U64 mask = low_bits(instruction.result_bits);
    const U64 taken = instruction.extends_result ? ~U64{0} : mask;
    for (const Pass& pass : instruction.passes) {
      compute(pass);
      if (instruction.extends_result)
        select({.bits = instruction.result_bits, .sign_extends = true}, values.results);
      for (int lane = 0, shift = pass.shift; lane < wave_size; ++lane)
        total[lane] = (total[lane] & ~(mask << shift)) | (values.results[lane] & taken) << shift;
    }
    wave.write(destination, values.lanes, total);
  }
  if (instruction.flags_out.count > 0) wave.write(instruction.flags_out, flags_out);
  if (instruction.writes_exec) wave.write({exec, 2}, flags_out);
}

int entry(const std::vector<int>& list, std::size_t index, int otherwise = 0) {
  return index < list.size() ? list[index] : otherwise;
}

// "BYTE_1", "WORD_0" or "DWORD".
Selection sdwa_selection(const std::optional<std::string>& name) {
  if (!name || *name == "DWORD") return {.bits = 32};
  if (!name->starts_with("BYTE_") && !name->starts_with("WORD_")) Decoder::refuse("this SDWA select");
  const int bits = name->starts_with("BYTE_") ? 8 : 16;
  return {.shift = bits * (name->back() - '0'), .bits = bits};
}

void decode_sdwa(Decoder& decoder, VectorInstruction& instruction) {
  Pass& pass = instruction.passes[0];
  for (const int i : {0, 1}) {
    pass.sources[i] = sdwa_selection(decoder.text(i == 0 ? "src0_sel" : "src1_sel"));
    pass.sources[i].sign_extends = instruction.sources[i].sign_extended;
  }
  const Selection result = sdwa_selection(decoder.text("dst_sel"));
  const std::string rest = decoder.text("dst_unused").value_or("");
  if (result.bits == 32) return;
  pass.shift = result.shift;
  instruction.result_bits = std::min(result.bits, instruction.result_bits);
  instruction.keeps_rest = rest == "UNUSED_PRESERVE";
  instruction.extends_result = rest == "UNUSED_SEXT";
  decoder.instruction.timing.writes_part = true;
}

// `op_sel` has a bit for each source, and then one for the result. A byte takes two of them.
void decode_selects(Decoder& decoder, VectorInstruction& instruction) {
  const VectorOperation& operation = *instruction.operation;
  std::vector<int> selects = decoder.list("op_sel");
  if (selects.empty()) return;
  const auto take = [&](std::size_t index) {
    return index < selects.size() ? std::exchange(selects[index], 0) : 0;
  };
  Pass& pass = instruction.passes[0];
  if (operation.result.bits == 8) pass.shift = 8 * take(2) + 16 * take(3);
  if (operation.result.bits == 16) pass.shift = 16 * take(selects.size() - 1);
  for (std::size_t i = 0; i < operation.sources.size(); ++i) {
    if (operation.sources[i].bits == 8) pass.sources[i] = {.shift = 8 * take(0) + 16 * take(1), .bits = 8};
    if (operation.sources[i].bits == 16) pass.sources[i] = {.shift = 16 * take(i), .bits = 16};
  }
  if (std::ranges::count(selects, 0) != std::ssize(selects)) Decoder::refuse("this `op_sel`");
  instruction.keeps_rest = instruction.keeps_rest || pass.shift != 0;
  decoder.instruction.timing.writes_part = pass.shift >= 16;
}

void decode_packed(Decoder& decoder, VectorInstruction& instruction) {
  const int bits = instruction.result_bits;
  instruction.keeps_rest = false;
  instruction.passes.resize(2);
  for (const int half : {0, 1}) {
    const std::vector<int> selects = decoder.list(half == 0 ? "op_sel" : "op_sel_hi");
    const std::vector<int> negations = decoder.list(half == 0 ? "neg_lo" : "neg_hi");
    instruction.passes[half].shift = bits * half;
    for (std::size_t i = 0; i < instruction.operation->sources.size(); ++i) {
      if (entry(negations, i) != 0 && !instruction.operation->result.is_float)
        Decoder::refuse("negated integers");
      instruction.passes[half].sources[i] = {.shift = bits * entry(selects, i, half),
                                             .bits = bits,
                                             .flipped = static_cast<U64>(entry(negations, i)) << (bits - 1)};
    }
  }
}

void decode_dot_signs(Decoder& decoder, VectorInstruction& instruction) {
  if (!instruction.operation->result.is_float) return;
  const std::vector<int> low = decoder.list("neg_lo");
  const std::vector<int> high = decoder.list("neg_hi");
  std::array<Selection, 3>& sources = instruction.passes[0].sources;
  for (const int i : {0, 1})
    sources[i].flipped = U64{1} * entry(low, i) << 15 | U64{1} * entry(high, i) << 31;
  if (entry(low, 2) != entry(high, 2)) Decoder::refuse("different signs for the halves of one f32");
  sources[2].flipped = U64{1} * entry(low, 2) << 31;
}

// `halves` says which sources of a mixed instruction are f16.
void decode_operands(Decoder& decoder, VectorInstruction& instruction, bool is_packed,
                     const std::vector<int>& halves) {
  const VectorOperation& operation = *instruction.operation;
  const auto words = [&](const Format& format) { return format.bits * (is_packed ? 2 : 1) > 32 ? 2 : 1; };
  const bool compares = operation.result.scalar == i1;
  if (!compares) instruction.destination = decoder.vector_destination(words(operation.result));
  if (compares || (operation.traits & writes_flag) != 0) instruction.flags_out = decoder.destination(2);
  decoder.takes_sign_modifiers = true;
  for (std::size_t i = 0; i < operation.sources.size(); ++i) {
    const Format& format = operation.sources[i];
    const bool is_destination = (operation.traits & accumulates) != 0 && i + 1 == operation.sources.size();
    instruction.sources[i] = is_destination
                                 ? decoder.implicit_source(instruction.destination)
                                 : decoder.source(words(format), entry(halves, i) != 0 ? f16 : format.scalar);
  }
  decoder.takes_sign_modifiers = false;
  if ((operation.traits & reads_flag) != 0) instruction.flags_in = decoder.source(2, u64);
  if ((operation.traits & reads_vcc) != 0)
    decoder.instruction.timing.early_scalar = instruction.flags_in = decoder.implicit_source({vcc, 2});
  if (instruction.writes_exec) decoder.instruction.writes.push_back({exec, 2});
}

void decode_modifiers(Decoder& decoder, VectorInstruction& instruction) {
  const VectorOperation& operation = *instruction.operation;
  for (std::size_t i = 0; i < operation.sources.size(); ++i) {
    const U64 sign = 1ULL << (operation.sources[i].bits - 1);
    if (instruction.sources[i].absolute) instruction.passes[0].sources[i].cleared = sign;
    if (instruction.sources[i].negated) instruction.passes[0].sources[i].flipped = sign;
    if (instruction.sources[i].sign_extended && !decoder.is_sdwa) Decoder::refuse("`sext` outside SDWA");
  }
  if (operation.result.is_float || operation.result.saturates) instruction.clamps = decoder.flag("clamp");
  if (operation.result.is_float)
    instruction.factor = 1.0 * decoder.number("mul").value_or(1) / decoder.number("div").value_or(1);
  if ((operation.traits & has_truth_table) != 0)
    instruction.truth_table = decoder.number("bitop3").value_or(0);
  if (decoder.is_dpp) instruction.dpp.emplace(decoder);
}

const VectorTable& table() {
  static const VectorTable built = [] {
    VectorTable operations;
    add_integer_operations(operations);
    add_float_operations(operations);
    add_conversions(operations);
    return operations;
  }();
  return built;
}

}  // namespace

double Half::decode(U64 bits) {
  static const float* const values = decode_table(f16);
  return values[bits & 0xFFFF];
}

U16 Half::encode(double number, Mode mode) {
  constexpr double largest = 65504;
  if (std::isnan(number)) return 0x7E00;
  const bool saturates = mode.saturates_narrow_floats() && std::isfinite(number);
  return SmallFloat::of(f16).encode(saturates ? std::clamp(number, -largest, largest) : number);
}

void VectorTable::insert(std::string_view name, std::string_view type, void (*function)(WaveValues&),
                         std::initializer_list<Format> sources, Format result, unsigned traits) {
  operations_.emplace(fmt::format("v_{}{}", name, type), VectorOperation{function, sources, result, traits});
}

const VectorOperation* VectorTable::find(const std::string& mnemonic) const {
  const auto found = operations_.find(mnemonic);
  return found == operations_.end() ? nullptr : &found->second;
}

Execute decode_vector(Decoder& decoder) {
  // Packed instructions and those that also write EXEC are ordinary ones under another name.
  std::string name = decoder.name;
  const bool is_packed = name.starts_with("v_pk_");
  const bool is_mixed = name.starts_with("v_fma_mix");
  const bool writes_exec = name.starts_with("v_cmpx_");
  if (is_packed) name.erase(2, 3);
  if (writes_exec) name.erase(5, 1);
  const VectorOperation* operation = table().find(name);
  if (operation == nullptr) return nullptr;

  VectorInstruction instruction{.operation = operation,
                                .writes_exec = writes_exec,
                                .passes = {Pass{}},
                                .result_bits = operation->result.bits,
                                .keeps_rest = (operation->traits & keeps_rest) != 0};
  const std::vector<int> halves = is_mixed ? decoder.list("op_sel_hi") : std::vector<int>();
  decode_operands(decoder, instruction, is_packed, halves);
  Timing& timing = decoder.instruction.timing;
  decoder.instruction.unit = Unit::vector;
  timing.is_transcendental = (operation->traits & transcendental) != 0;
  timing.is_dot = (operation->traits & dot) != 0;
  if (is_packed) {
    decode_packed(decoder, instruction);
  } else if (is_mixed) {
    const std::vector<int> selects = decoder.list("op_sel");
    for (std::size_t i = 0; i < halves.size(); ++i) {
      if (halves[i] != 0) instruction.passes[0].sources.at(i) = {16 * entry(selects, i), 16, false, true};
    }
    instruction.passes[0].shift = name == "v_fma_mixhi_f16" ? 16 : 0;
  } else if (timing.is_dot) {
    timing.sums = instruction.sources[2];
    decode_dot_signs(decoder, instruction);
  } else {
    decoder.is_sdwa ? decode_sdwa(decoder, instruction) : decode_selects(decoder, instruction);
  }
  decode_modifiers(decoder, instruction);
  return [instruction](EmulatedWave& wave) { with_wide_vectors([&] { execute(instruction, wave); }); };
}

}  // namespace wavesmith::sim::emu
