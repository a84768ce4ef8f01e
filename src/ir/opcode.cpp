#include "ir/opcode.hpp"

namespace wavesmith::ir {

std::span<const OpcodeInfo> opcode_table() {
  using enum Rule;
  using enum Feature;
  constexpr std::optional<Feature> every_chip;
  static const std::vector<OpcodeInfo> table = {
#define RULES(...) {__VA_ARGS__}
#define OPERATION(name, effect, feature, rules, attributes) \
  {Opcode::name, #name, Effect::effect, feature, RULES rules, attributes},
#include "ir/operations.def"
#undef OPERATION
#undef RULES
  };
  return table;
}

}  // namespace wavesmith::ir
