#include "wavesmith/builder/wave.hpp"

#include "builder/recorder.hpp"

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
  return shuffle(value, call.builder().lane_id() ^ mask);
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
  for (int mask = call.builder().target().wave_size / 2; mask > 0; mask /= 2) {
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
  return call.value(Opcode::mma, operands, operands[2].type(), {instruction.m, instruction.n, instruction.k});
}

}  // namespace wavesmith
