#include "ir/opcode.hpp"

namespace wavesmith::ir {

std::span<const OpcodeInfo> opcode_table() {
  using enum Rule;
  constexpr unsigned gfx950 = 1U << static_cast<int>(Chip::gfx950);
  constexpr unsigned amd = gfx950 | 1U << static_cast<int>(Chip::gfx942);
  constexpr unsigned hopper = 1U << static_cast<int>(Chip::sm_90a);
  constexpr unsigned every_chip = amd | hopper;
  static const std::vector<OpcodeInfo> table = {
#define RULES(...) {__VA_ARGS__}
#define OPERATION(name, effect, chips, rules, attributes) \
  {Opcode::name, #name, Effect::effect, chips, RULES rules, attributes},
#include "ir/operations.def"
#undef OPERATION
#undef RULES
  };
  return table;
}

}  // namespace wavesmith::ir
