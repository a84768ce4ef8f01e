#include <algorithm>

#include "builder/recorder.hpp"
#include "builder/widening.hpp"

namespace wavesmith::detail {

Call::Call(const Builder& builder, SourceLocation where)
    : recorder_(&Recorder::of(builder)), where_(recorder_->caller.value_or(where)) {}

Call::Call(std::initializer_list<std::reference_wrapper<const Operand>> operands)
    : where_(operands.begin()->get().where()) {
  for (const Operand& operand : operands) {
    if (operand.value() == nullptr) continue;
    recorder_ = Recorder::of(*operand.value());
    if (recorder_ == nullptr) fail("this Value is empty: nothing was ever assigned to it.");
    where_ = recorder_->caller.value_or(where_);
    return;
  }
  fail("every operand is a number, so none names a kernel.\n  Make one a Value with `Builder::constant`.");
}

Value Call::get(const Operand& operand, Type literal_type) const {
  if (const Value* value = operand.value()) {
    recorder_->check_usable(*value, where_);
    return *value;
  }
  const Literal& literal = *operand.literal();
  const auto bits = literal_type.is_number() ? literal.bits_as(literal_type.element) : std::nullopt;
  if (!bits) {
    fail(
        "{} does not fit {}.\n  A number takes the type of the operand beside it; `cast` that to a type that "
        "holds it.",
        literal.to_string(), literal_type.to_string());
  }
  return recorder_->constant(literal_type, *bits, where_);
}

Value Call::get(const Operand& operand) const {
  return get(operand, operand.literal() != nullptr ? operand.literal()->natural_type() : i32);
}

Value Call::spread(const Value& value, int length) const {
  if (length == 1 || value.type().length != 1 || !value.type().is_number()) return value;
  const Type type = vector_of(value.type().element, length);
  if (const auto bits = recorder_->constant_bits(value)) return recorder_->constant(type, *bits, where_);
  return this->value(ir::Opcode::concat, std::vector(std::clamp(length, 1, Type::max_length), value), type);
}

std::vector<Value> Call::unify(std::initializer_list<std::reference_wrapper<const Operand>> operands) const {
  std::optional<Type> common;
  for (const Operand& operand : operands) {
    const Value* value = operand.value();
    if (value == nullptr) continue;
    const Type type = value->type();
    if (!common) common = type;
    if (widens(*common, type)) common->element = type.element;
    if (type.length > common->length)
      common = vector_of(widens(type, *common) ? common->element : type.element, type.length);
  }
  if (!common) {
    const bool any_float = std::ranges::any_of(
        operands, [](const Operand& operand) { return is_float(operand.literal()->natural_type()); });
    common = any_float ? f32 : operands.begin()->get().literal()->natural_type();
  }
  std::vector<Value> values;
  for (const Operand& operand : operands)
    values.push_back(spread(widened(*this, get(operand, *common), *common), common->length));
  return values;
}

std::vector<Value> Call::values(ir::Opcode opcode, const std::vector<Value>& operands,
                                const std::vector<Type>& results, ir::Attributes attributes) const {
  return recorder_->emit({.opcode = opcode, .attributes = attributes, .where = where_}, operands, results);
}

Value Call::value(ir::Opcode opcode, const std::vector<Value>& operands, Type result,
                  ir::Attributes attributes) const {
  return values(opcode, operands, {result}, attributes)[0];
}

void Call::effect(ir::Opcode opcode, const std::vector<Value>& operands, ir::Attributes attributes) const {
  values(opcode, operands, {}, attributes);
}

std::vector<Type> types_of(const std::vector<Value>& values) {
  std::vector<Type> types(values.size());
  std::ranges::transform(values, types.begin(), &Value::type);
  return types;
}

}  // namespace wavesmith::detail
