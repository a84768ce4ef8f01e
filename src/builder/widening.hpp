#pragma once

#include "builder/recorder.hpp"

namespace wavesmith::detail {

// Whether both are integers, and `to` is wider and holds every value of `from`.
constexpr bool widens(Type from, Type to) {
  return from.is_number() && to.is_number() && is_integer(from.element) && is_integer(to.element) &&
         bit_width(from.element) < bit_width(to.element) &&
         (is_signed_integer(to.element) || !is_signed_integer(from.element));
}

// Any other value is left as it is, for the verifier to judge.
inline Value widened(const Call& call, const Value& value, Type to) {
  if (!widens(value.type(), to)) return value;
  return call.value(ir::Opcode::cast, {value}, vector_of(to.element, value.type().length));
}

}  // namespace wavesmith::detail
