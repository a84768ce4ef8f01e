#include "wavesmith/builder/wave.hpp"

#include "builder/recorder.hpp"
#include "support/bits.hpp"

namespace wavesmith {
namespace {

using detail::Call;
using ir::Opcode;

// The chips move 32 bits between lanes, so other values go in words.
Value by_words(const Call& call, const Value& value, const std::function<Value(const Value&)>& move) {
  const Type type = value.type();
  if (!type.is_number())
    call.fail("only numbers cross lanes, not {}.\n  Pass an offset instead.", type.to_string());
  if (type.element == i1) return cast(by_words(call, cast(value, u8), move), i1);
  if (type.bytes() % 4 != 0) return slice(by_words(call, concat({value, value[0]}), move), 0, type.length);
  const Value words = bitcast(value, vector_of(u32, type.bytes() / 4));
  std::vector<Value> moved(words.type().length);
  for (int i = 0; i < words.type().length; ++i) moved[i] = move(words[i]);
  return bitcast(concat(moved), type);
}

Value shift_lanes(const Operand& value, int direction, int distance, int width) {
  const Call call{value};
  const SourceScope scope = call.scope();
  const int lanes = call.builder().target().wave_size;
  if (width == 0) width = lanes;
  if (!is_power_of_two(width) || width > lanes)
    call.fail("the width of a shuffle is a power of two up to {}, or 0 for the whole wave, not {}.", lanes,
              width);
  if (distance < 0)
    call.fail("the distance of a shuffle cannot be {}.\n  `shuffle_up` and `shuffle_down` go opposite ways.",
              distance);
  return by_words(call, call.get(value), [&](const Value& word) {
    if (distance == 0 || distance >= width) return word;
    return call.value(Opcode::shuffle_shift, {word}, u32, {std::int64_t{direction} * distance, width});
  });
}

}  // namespace

Value shuffle(const Operand& value, const Operand& lane) {
  const Call call{value, lane};
  const SourceScope scope = call.scope();
  const Value source = call.get(lane, i32);
  return by_words(call, call.get(value),
                  [&](const Value& word) { return call.value(Opcode::shuffle, {word, source}, u32); });
}

Value shuffle_xor(const Operand& value, int mask) {
  const Call call{value};
  const SourceScope scope = call.scope();
  const int in_wave = mask & (call.builder().target().wave_size - 1);
  return by_words(call, call.get(value),
                  [&](const Value& word) { return call.value(Opcode::shuffle_xor, {word}, u32, {in_wave}); });
}

Value shuffle_up(const Operand& value, int distance, int width) {
  return shift_lanes(value, -1, distance, width);
}
Value shuffle_down(const Operand& value, int distance, int width) {
  return shift_lanes(value, 1, distance, width);
}

Value ballot(const Operand& condition) {
  const Call call{condition};
  return call.value(Opcode::ballot, {call.get(condition)}, u64);
}

Value uniform(const Operand& value) {
  const Call call{value};
  const SourceScope scope = call.scope();
  return by_words(call, call.get(value),
                  [&](const Value& word) { return call.value(Opcode::uniform, {word}, u32); });
}

Value wave_reduce(const Operand& value, const std::function<Value(Value, Value)>& combine) {
  const Call call{value};
  Value result = call.get(value);
  // Nearest lanes first, which is the order that AMD can do wholly in DPP.
  for (int mask = 1; mask < call.builder().target().wave_size; mask *= 2) {
    result = combine(result, shuffle_xor({result, call.where()}, mask));
  }
  return result;
}

Value mma(const MatrixInstruction& instruction, const Operand& a, const Operand& b, const Operand& sums) {
  const Call call{a, b, sums};
  const std::vector<Value> operands = {call.get(a), call.get(b), call.get(sums)};
  if (operands[0].type().element != instruction.input) {
    call.fail("this instruction multiplies {}, not {}.", name_of(instruction.input),
              operands[0].type().to_string());
  }
  return call.value(Opcode::mma, operands, operands[2].type(),
                    {instruction.m, instruction.n, instruction.k, detail::code(instruction.tf32)});
}

}  // namespace wavesmith
