// The few simplifications that happen while a kernel is built. They keep the IR readable and the simulator
// quick; the general optimising is LLVM's.
#include "builder/recorder.hpp"
#include "ir/evaluate.hpp"
#include "support/bits.hpp"

namespace wavesmith::detail {
namespace {

using ir::Opcode;

// The operand that an integer operation gives, where the other one is this constant.
std::optional<int> surviving_operand(Opcode opcode, int constant_side, std::uint64_t bits, Scalar type) {
  const int other = 1 - constant_side;
  const std::uint64_t all_ones = low_bits(bit_width(type));
  const auto unit_or_absorbing = [&](std::uint64_t unit,
                                     std::optional<std::uint64_t> absorbing) -> std::optional<int> {
    if (bits == unit) return other;
    return bits == absorbing ? std::optional(constant_side) : std::nullopt;
  };
  switch (opcode) {
    case Opcode::add:
    case Opcode::bit_xor: return unit_or_absorbing(0, {});
    case Opcode::mul: return unit_or_absorbing(1, 0);
    case Opcode::bit_and: return unit_or_absorbing(all_ones, 0);
    case Opcode::bit_or: return unit_or_absorbing(0, all_ones);
    case Opcode::sub:
    case Opcode::shl:
    case Opcode::shr: return constant_side == 1 ? unit_or_absorbing(0, {}) : std::nullopt;
    case Opcode::div: return constant_side == 1 ? unit_or_absorbing(1, {}) : std::nullopt;
    default: return std::nullopt;
  }
}

bool is_approximate(Opcode opcode) { return opcode >= Opcode::approx_exp2 && opcode <= Opcode::approx_rsqrt; }

}  // namespace

std::optional<Value> Recorder::fold_slice(const Value& vector, int first, Type result, SourceLocation where) {
  if (vector.type() == result) return vector;
  if (const auto bits = constant_bits(vector)) return constant(result, *bits, where);
  const int node = trace_.origins[vector.id_].node;
  if (node < 0) return std::nullopt;
  const auto slice_of = [&](ir::ValueId source, int start) {
    return emit({.opcode = Opcode::slice, .attributes = {start}, .where = where}, {handle(source, where)},
                {result})[0];
  };
  const ir::Operation& maker = trace_.nodes[node].operation;
  if (maker.opcode == Opcode::slice) return slice_of(maker.operands[0], first + maker.attribute(0));
  if (maker.opcode != Opcode::concat) return std::nullopt;
  for (const ir::ValueId part : maker.operands) {
    const int length = trace_.function.types[part].length;
    if (first < length)
      return first + result.length <= length ? std::optional(slice_of(part, first)) : std::nullopt;
    first -= length;
  }
  return std::nullopt;
}

std::optional<Value> Recorder::fold(const ir::Operation& operation, const Values& operands, Type result) {
  const Opcode opcode = operation.opcode;
  const bool may_do_nothing = opcode == Opcode::cast || opcode == Opcode::bitcast || opcode == Opcode::concat;
  if (may_do_nothing && operands[0].type() == result) return operands[0];
  if (opcode == Opcode::slice)
    return fold_slice(operands[0], operation.attribute(0), result, operation.where);
  if (opcode == Opcode::offset && constant_bits(operands[1]) == 0) return operands[0];
  // An approximation must give the chip's own answer, whether or not its input is a constant.
  if (!ir::is_elementwise(opcode) || is_approximate(opcode)) return std::nullopt;

  const Scalar type = operands[0].type().element;
  std::array<std::uint64_t, 3> inputs{};
  std::size_t constants = 0;
  for (std::size_t side = 0; side < operands.size(); ++side) {
    const auto bits = constant_bits(operands[side]);
    if (!bits) continue;
    inputs.at(side) = *bits;
    ++constants;
    if (opcode == Opcode::select && side == 2) return operands[*bits != 0 ? 0 : 1];
    if (is_float(type)) continue;
    if (const auto kept = surviving_operand(opcode, static_cast<int>(side), *bits, type))
      return operands[*kept];
    if ((opcode == Opcode::div || opcode == Opcode::rem) && side == 1 && *bits == 0) {
      fail(operation.where, "this divides an integer by the constant 0.");
    }
  }
  if (constants < operands.size()) return std::nullopt;
  if (opcode == Opcode::div && !is_float(type) &&
      !ir::integer_division_is_defined(type, inputs[0], inputs[1]))
    fail(operation.where, "this divides the lowest {} by -1, and the quotient does not fit.", name_of(type));
  std::uint64_t bits = 0;
  ir::evaluate(opcode, type, result.element, {inputs.data(), &inputs[1], &inputs[2]}, {&bits, 1});
  return constant(result, bits, operation.where);
}

}  // namespace wavesmith::detail
