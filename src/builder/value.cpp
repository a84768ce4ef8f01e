#include "wavesmith/builder/value.hpp"

#include <utility>

#include "builder/recorder.hpp"
#include "builder/widening.hpp"
#include "support/bits.hpp"

namespace wavesmith {
namespace {

using detail::Call;
using ir::Opcode;

bool is_pointer(const Operand& operand) {
  return operand.value() != nullptr && operand.value()->type().is_pointer();
}

Value binary(Opcode opcode, const Operand& a, const Operand& b) {
  const Call call{a, b};
  const std::vector<Value> operands = call.unify({a, b});
  return call.value(opcode, operands, operands[0].type());
}

Value comparison(Opcode opcode, const Operand& a, const Operand& b) {
  const Call call{a, b};
  const std::vector<Value> operands = call.unify({a, b});
  return call.value(opcode, operands, vector_of(i1, operands[0].type().length));
}

Value logical(Opcode opcode, const Operand& a, const Operand& b) {
  Value result = binary(opcode, a, b);
  if (result.type().element != i1) {
    Call{a, b}.fail("`&&`, `||` and `!` take i1, not {}.\n  Compare it with 0.", result.type().to_string());
  }
  return result;
}

Value moved_pointer(const Operand& pointer, const Operand& count, bool backwards) {
  const Call call{pointer, count};
  const SourceScope scope = call.scope();
  const Value base = call.get(pointer);
  const Scalar width = base.type().space == AddressSpace::global ? i64 : i32;
  const Value elements = call.get(count, width);
  if (!elements.type().is_number() || !is_integer(elements.type().element)) {
    call.fail("a pointer moves by an integer, not by {}.", elements.type().to_string());
  }
  const Value distance = cast(elements, width);
  return call.value(Opcode::offset, {base, backwards ? -distance : distance}, base.type());
}

// The conversions that a chip does in one rounding.
bool converts_directly(Scalar from, Scalar to) {
  const auto is_narrow_float = [](Scalar scalar) { return is_float(scalar) && bit_width(scalar) < 32; };
  if (from == to || from == f32 || to == f32 || (from == f64 && (to == f16 || to == bf16))) return true;
  return !is_narrow_float(from) && !is_narrow_float(to);
}

}  // namespace

Value Value::operator[](int index) const {
  // This operator cannot learn its caller's line, so it names the vector's.
  return slice(Operand(*this, where_), index, 1);
}

Value Var::value() const {
  return current_ ? detail::Crossings::read_variable(*current_, initial_) : Value();
}

Var& Var::operator=(const Operand& value) {
  const Operand old(this->value(), value.where());
  const Call call{old};
  const Type type = call.get(old).type();
  const Value next = call.spread(detail::widened(call, call.get(value, type), type), type.length);
  if (next.type() != type) {
    call.fail("a variable of {} cannot take {}.\n  Convert the value with `cast`.", type.to_string(),
              next.type().to_string());
  }
  detail::Crossings::set_variable(*current_, next);
  return *this;
}

Var& Var::operator=(const Var& other) {
  const Value value = other.value();
  *this = Operand(value, detail::Recorder::line_of(value));
  return *this;
}

Var& Var::operator+=(const Operand& value) {
  return *this = {Operand(*this, value.where()) + value, value.where()};
}
Var& Var::operator-=(const Operand& value) {
  return *this = {Operand(*this, value.where()) - value, value.where()};
}
Var& Var::operator*=(const Operand& value) {
  return *this = {Operand(*this, value.where()) * value, value.where()};
}

Value operator+(const Operand& a, const Operand& b) {
  if (is_pointer(a)) return moved_pointer(a, b, false);
  return is_pointer(b) ? moved_pointer(b, a, false) : binary(Opcode::add, a, b);
}
Value operator-(const Operand& a, const Operand& b) {
  return is_pointer(a) ? moved_pointer(a, b, true) : binary(Opcode::sub, a, b);
}
Value operator*(const Operand& a, const Operand& b) { return binary(Opcode::mul, a, b); }
Value operator/(const Operand& a, const Operand& b) { return binary(Opcode::div, a, b); }
Value operator%(const Operand& a, const Operand& b) { return binary(Opcode::rem, a, b); }
Value operator&(const Operand& a, const Operand& b) { return binary(Opcode::bit_and, a, b); }
Value operator|(const Operand& a, const Operand& b) { return binary(Opcode::bit_or, a, b); }
Value operator^(const Operand& a, const Operand& b) { return binary(Opcode::bit_xor, a, b); }
Value operator<<(const Operand& a, const Operand& b) { return binary(Opcode::shl, a, b); }
Value operator>>(const Operand& a, const Operand& b) { return binary(Opcode::shr, a, b); }

Value operator-(const Operand& a) {
  const Call call{a};
  const Value value = call.get(a);
  return call.value(Opcode::neg, {value}, value.type());
}

Value operator~(const Operand& a) {
  const Call call{a};
  const Type type = call.get(a).type();
  return a ^ call.recorder().constant(type.element, low_bits(bit_width(type.element)), call.where());
}

Value operator==(const Operand& a, const Operand& b) { return comparison(Opcode::equal, a, b); }
Value operator!=(const Operand& a, const Operand& b) { return comparison(Opcode::not_equal, a, b); }
Value operator<(const Operand& a, const Operand& b) { return comparison(Opcode::less, a, b); }
Value operator<=(const Operand& a, const Operand& b) { return comparison(Opcode::less_equal, a, b); }
Value operator>(const Operand& a, const Operand& b) { return comparison(Opcode::less, b, a); }
Value operator>=(const Operand& a, const Operand& b) { return comparison(Opcode::less_equal, b, a); }
Value operator&&(const Operand& a, const Operand& b) { return logical(Opcode::bit_and, a, b); }
Value operator||(const Operand& a, const Operand& b) { return logical(Opcode::bit_or, a, b); }
Value operator!(const Operand& a) { return logical(Opcode::bit_xor, a, true); }

Value select(const Operand& condition, const Operand& if_true, const Operand& if_false) {
  const Call call{condition, if_true, if_false};
  std::vector<Value> operands = call.unify({if_true, if_false});
  operands.push_back(call.get(condition, i1));
  const int length = std::max(operands[0].type().length, operands[2].type().length);
  for (Value& operand : operands) operand = call.spread(operand, length);
  return call.value(Opcode::select, operands, operands[0].type());
}

Value cast(const Operand& value, Scalar to) {
  const Call call{value};
  Value source = call.get(value);
  const int length = source.type().length;
  if (source.type() == vector_of(to, length)) return source;
  if (!converts_directly(source.type().element, to))
    source = call.value(Opcode::cast, {source}, vector_of(f32, length));
  return call.value(Opcode::cast, {source}, vector_of(to, length));
}

Value bitcast(const Operand& value, Type to) {
  const Call call{value};
  return call.value(Opcode::bitcast, {call.get(value)}, to);
}

Value concat(std::span<const Value> parts, SourceLocation where) {
  if (parts.empty()) fail(where, "`concat` needs at least one part.");
  const Operand first(parts[0], where);
  int length = 0;
  for (const Value& part : parts) length += part.type().length;
  return Call{first}.value(Opcode::concat, {parts.begin(), parts.end()},
                           vector_of(parts[0].type().element, length));
}

Value concat(std::initializer_list<Value> parts, SourceLocation where) {
  return concat(std::span(parts.begin(), parts.size()), where);
}

Value slice(const Operand& vector, int first, int length) {
  const Call call{vector};
  const Value source = call.get(vector);
  return call.value(Opcode::slice, {source}, vector_of(source.type().element, length), {first});
}

Value address_of(const Operand& pointer) {
  const Call call{pointer};
  const Value source = call.get(pointer);
  return call.value(Opcode::address_of, {source}, source.type().space == AddressSpace::global ? u64 : u32);
}

std::optional<std::int64_t> known_integer(const Operand& value) {
  if (const Literal* literal = value.literal()) {
    const auto bits = literal->bits_as(i64);
    return bits ? std::optional(static_cast<std::int64_t>(*bits)) : std::nullopt;
  }
  const Value& known = *value.value();
  const Scalar element = known.type().element;
  const Call call{value};
  const auto bits = call.recorder().constant_bits(known);
  if (bits) call.recorder().check_usable(known, call.where());
  if (!bits || is_float(element)) return std::nullopt;
  if (is_signed_integer(element)) return sign_extend(*bits, bit_width(element));
  return std::in_range<std::int64_t>(*bits) ? std::optional(static_cast<std::int64_t>(*bits)) : std::nullopt;
}

}  // namespace wavesmith
