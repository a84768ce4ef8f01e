// The numbers here are stated apart from the compiler's (target/hazards.hpp), so that a wrong one there
// shows.
#include "sim/emulator/hazards.hpp"

namespace wavesmith::sim::emu {
namespace {

using Gap = Hazards::Gap;
using Pipe = Timing::MatrixPipe;

constexpr int longest_hazard = 20;
constexpr std::array<Rule, queue_count> load_rules = {Rule::global_load, Rule::lds_load, Rule::scalar_load};

bool is_alu(const Instruction& instruction) {
  return instruction.unit == Unit::vector || instruction.unit == Unit::matrix;
}

bool holds(const Operand& operand, int number) {
  return number >= operand.first && number < operand.first + operand.count;
}

template <typename Visit>
void for_each_register(const Operand& operand, Visit visit) {
  for (int number = operand.first; number < operand.first + operand.count; ++number) visit(number);
}

// From an MFMA to any use of its result but as another's sums.
int until_result(const Timing& mfma, Chip chip, bool by_memory) {
  if (mfma.pipe == Pipe::f32_inputs && chip != Chip::gfx90a) return mfma.passes + 2;
  if (mfma.pipe == Pipe::f64_inputs) return mfma.passes == 4 ? (by_memory ? 9 : 6) : (by_memory ? 18 : 11);
  return mfma.passes + 3 + (chip == Chip::gfx950 && mfma.passes > 2 ? 1 : 0);
}

int until_sums(const Instruction& writer, const Instruction& reader, Chip chip) {
  const Timing& first = writer.timing;
  const bool exact = reader.timing.sums.same_registers(writer.writes[0]);
  if (chip == Chip::gfx90a) {
    const bool reads_f64 = reader.timing.pipe == Pipe::f64_inputs;
    if (exact) return first.pipe == Pipe::f64_inputs && first.passes == 4 && reads_f64 ? 4 : 0;
    if (first.pipe == Pipe::f64_inputs) return reads_f64 ? (first.passes == 4 ? 4 : 9) : 0;
    return first.passes + (reads_f64 ? 1 : 0);
  }
  if (exact && writer.name == reader.name && first.passes == reader.timing.passes)
    return first.passes == 2 ? 2 : first.pipe == Pipe::f64_inputs && first.passes == 4 ? 4 : 0;
  if (first.pipe != Pipe::narrow)
    return exact || reader.timing.pipe == Pipe::narrow ? 0 : std::min(first.passes, 9);
  return first.passes + 1 + (chip == Chip::gfx950 && !exact && first.passes > 2 ? 1 : 0);
}

Gap after_vector_write(const Instruction& writer, const Instruction& reader, const Operand& operand,
                       Chip chip) {
  if (!is_alu(reader)) return {};
  if (writer.timing.is_dot) {
    const bool chains = reader.name == writer.name && operand.same_registers(reader.timing.sums);
    return {chains || reader.unit == Unit::matrix ? 0 : 3, Rule::dot_result};
  }
  if (const int needed = reader.timing.after_vector_write; needed > 0)
    return {needed, reader.unit == Unit::matrix ? Rule::mfma_operand : Rule::cross_lane};
  if (chip == Chip::gfx90a) return {};
  if (writer.timing.writes_part) return {1, Rule::partial_write};
  return {writer.timing.is_transcendental && !reader.timing.is_transcendental ? 1 : 0, Rule::transcendental};
}

// A carry-in or a condition, which is the last source.
bool takes_lane_mask(const Instruction& instruction) {
  const std::string& name = instruction.name;
  return name.starts_with("v_cndmask") || name.starts_with("v_addc") || name.starts_with("v_subb");
}

Gap after_scalar_write(const Instruction& writer, const Instruction& reader, int number, Chip chip) {
  if (writer.unit == Unit::scalar)
    return {number == m0 && reader.timing.uses_m0_early ? 1 : 0, Rule::m0_write};
  if (writer.unit != Unit::vector) return {};
  if (reader.unit == Unit::vector_memory) return {5, Rule::sgpr_to_memory};
  if (holds(reader.timing.early_scalar, number)) return {4, Rule::lane_select};
  if (chip == Chip::gfx90a) return {};
  if (takes_lane_mask(reader) && holds(reader.reads.back(), number)) return {2, Rule::lane_mask};
  return {is_alu(reader) ? 2 : 0, Rule::sgpr_to_vector};
}

}  // namespace

Hazards::Hazards(Dispatch& dispatch, const Block& block, int wave)
    : dispatch_(dispatch),
      block_(block),
      wave_(wave),
      registers_(first_vector + vector_register_count(dispatch.emulator.object().descriptor)) {}

std::string Hazards::register_name(int number) const {
  const int vgprs = 4 * (static_cast<int>(dispatch_.emulator.object().descriptor.resources3 & 63) + 1);
  if (number >= first_vector + vgprs) return fmt::format("a{}", number - first_vector - vgprs);
  if (number >= first_vector) return fmt::format("v{}", number - first_vector);
  if (number / 2 == vcc / 2) return "vcc";
  return number == m0 ? "m0" : number >= exec ? "exec" : fmt::format("s{}", number);
}

Finding::Event Hazards::event(const Instruction& instruction, std::string_view verb) const {
  return dispatch_.checker->event(dispatch_.site_of(instruction), fmt::format("wave {} {}", wave_, verb));
}

void Hazards::issue(const Instruction& instruction, Queue queue) {
  const U64 ticket = ++issued_[static_cast<int>(queue)];
  for (const Operand& operand : instruction.writes) {
    for_each_register(operand, [&](int number) {
      registers_[number].queue = queue;
      registers_[number].ticket = ticket;
    });
  }
}

void Hazards::check_load(const Instruction& instruction, int number, bool writes) {
  RegisterState& state = registers_[number];
  const int queue = static_cast<int>(state.queue);
  if (state.ticket <= completed_[queue]) return;
  const Instruction& load = *state.write.instruction;
  if (writes && instruction.unit == load.unit && load.unit != Unit::scalar_memory)
    return;  // They land in order.
  const U64 later = issued_[queue] - state.ticket;
  state.ticket = 0;
  dispatch_.checker->find(load_rules[queue], dispatch_.site_of(load), dispatch_.site_of(instruction), [&] {
    return Finding{
        .summary = fmt::format("{} is used before its load has finished, in {}", register_name(number),
                               block_.name()),
        .events = {event(load, "loads it"), event(instruction, writes ? "overwrites it" : "reads it")},
        .missing = state.queue == Queue::scalar_memory
                       ? "`s_waitcnt lgkmcnt(0)` must come between them: scalar loads finish in any order."
                       : fmt::format("`s_waitcnt {}({})` must come between them.",
                                     state.queue == Queue::lds ? "lgkmcnt" : "vmcnt", later)};
  });
}

void Hazards::require(Gap gap, const Use& first, std::string_view first_verb, const Instruction& second,
                      std::string_view second_verb, int number) {
  const I64 passed = now_ - first.end;
  if (passed >= gap.wait_states) return;
  const Site first_site = dispatch_.site_of(*first.instruction);
  dispatch_.checker->find(gap.rule, first_site, dispatch_.site_of(second), [&] {
    return Finding{
        .summary = fmt::format("too few wait states before a use of {}, in {}", register_name(number),
                               block_.name()),
        .events = {event(*first.instruction, first_verb), event(second, second_verb)},
        .missing = fmt::format("The chip needs {} between them, and there are {}. `s_nop {}` adds the rest.",
                               gap.wait_states, passed, gap.wait_states - passed - 1)};
  });
}

void Hazards::check_read(const Instruction& instruction, const Operand& operand, int number) {
  const Use& write = registers_[number].write;
  if (write.instruction == nullptr || now_ - write.end >= longest_hazard) return;
  const Instruction& writer = *write.instruction;
  const Chip chip = dispatch_.launch.target.chip;
  Gap needed;
  if (!operand.is_vector()) {
    needed = after_scalar_write(writer, instruction, number, chip);
  } else if (writer.unit == Unit::vector) {
    needed = after_vector_write(writer, instruction, operand, chip);
  } else if (writer.unit == Unit::matrix) {
    // An MFMA's third source is its sums. The same registers may be a factor too.
    const bool as_sums = instruction.unit == Unit::matrix && instruction.timing.sums.count > 0 &&
                         &operand == &instruction.reads[2];
    needed = as_sums ? Gap{until_sums(writer, instruction, chip), Rule::mfma_accumulator}
                     : Gap{until_result(writer.timing, chip, !is_alu(instruction)), Rule::mfma_result};
    // gfx950's f64 instruction takes twice as long as gfx942's.
    if (writer.timing.pipe == Pipe::f64_inputs && writer.timing.passes == 16 && is_alu(instruction) &&
        needed.wait_states > 0)
      needed.wait_states += 8;
  }
  require(needed, write, "writes it", instruction, "reads it", number);
}

void Hazards::check_write(const Instruction& instruction, int number) {
  const RegisterState& state = registers_[number];
  const auto after = [&](const Use& use, std::string_view verb, Gap needed) {
    require(needed, use, verb, instruction, "overwrites it", number);
  };
  if (state.read_by_store.instruction != nullptr)
    after(state.read_by_store, "stores it",
          {dispatch_.launch.target.chip == Chip::gfx90a ? 1 : 2, Rule::store_data});
  if (instruction.unit == Unit::matrix) return;
  if (const Instruction* writer = state.write.instruction; writer != nullptr && writer->unit == Unit::matrix)
    after(state.write, "writes it",
          {until_result(writer->timing, dispatch_.launch.target.chip, false), Rule::mfma_result});
  if (const Instruction* reader = state.read_as_sums.instruction)
    after(state.read_as_sums, "reads it as an accumulator",
          {reader->timing.passes - 1, Rule::mfma_accumulator});
}

void Hazards::check(const Instruction& instruction) {
  const Timing& timing = instruction.timing;
  for (const Operand& operand : instruction.reads) {
    for_each_register(operand, [&](int number) {
      check_load(instruction, number, false);
      check_read(instruction, operand, number);
    });
  }
  if (const Use& write = registers_[exec].write; write.instruction != nullptr && is_alu(*write.instruction))
    require({timing.after_exec_write, Rule::exec_write}, write, "writes it", instruction, "depends on it",
            exec);
  for (const Operand& operand : instruction.writes) {
    for_each_register(operand, [&](int number) {
      check_load(instruction, number, true);
      if (is_alu(instruction)) check_write(instruction, number);
    });
  }

  now_ += timing.wait_states;
  const Use use{&instruction, now_};
  for (const Operand& operand : instruction.writes)
    for_each_register(operand, [&](int number) { registers_[number].write = use; });
  for_each_register(timing.late_data, [&](int number) { registers_[number].read_by_store = use; });
  const bool reads_sums_late = timing.pipe == Pipe::narrow || (timing.pipe == Pipe::f32_inputs &&
                                                               dispatch_.launch.target.chip == Chip::gfx90a);
  if (instruction.unit == Unit::matrix && reads_sums_late)
    for_each_register(timing.sums, [&](int number) { registers_[number].read_as_sums = use; });
}

}  // namespace wavesmith::sim::emu
