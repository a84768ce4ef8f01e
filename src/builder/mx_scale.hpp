#pragma once

#include "builder/recorder.hpp"

namespace wavesmith::detail {

// An MX scale in the exponent field of a u32. That field is all that gfx950's conversions read of their f32.
inline Value mx_scale_field(const Call& call, const Operand& scale) {
  const Value byte = call.get(scale, u32);
  if (!byte.type().is_number() || !is_integer(byte.type().element) || byte.type().length != 1)
    call.fail("an MX scale is one integer, not {}.", byte.type().to_string());
  return (cast(byte, u32) & 255) << 23;
}

// The f32 that a field stands for. That of 0 is subnormal.
inline Value mx_power(const Value& field) {
  return bitcast(select(field == 0 || field == 255 << 23, field | 1 << 22, field), f32);
}

}  // namespace wavesmith::detail
