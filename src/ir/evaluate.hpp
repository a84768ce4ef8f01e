#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ir/opcode.hpp"

namespace wavesmith::ir {

// The meaning of the elementwise operations, for the simulator and for folding constants. Every element is
// its bits, zero-extended to 64. `operand` is the first operand's type.
void evaluate(Opcode opcode, Scalar operand, Scalar result, std::array<const std::uint64_t*, 3> inputs,
              std::span<std::uint64_t> output);

// False for a zero divisor and for a quotient that overflows; `evaluate` gives 0 for those.
bool integer_division_is_defined(Scalar type, std::uint64_t dividend, std::uint64_t divisor);

}  // namespace wavesmith::ir
