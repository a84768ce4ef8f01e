#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "wavesmith/target/target.hpp"

namespace wavesmith::ir {

enum class Opcode : std::uint8_t {
#define OPERATION(name, effect, feature, rules, attributes) name,
#include "ir/operations.def"
#undef OPERATION
};

enum class Effect : std::uint8_t {
  pure,    // Shared, folded, and placed by its first use.
  reads,   // Depends on memory or on other lanes, but changes nothing. Neighbours of this kind commute.
  writes,  // Stays where the author put it.
};

// What an operand may be. Rules for numbers admit vectors unless they name a width.
enum class Rule : std::uint8_t {
  same,      // As the first operand.
  more,      // Any further operands.
  storable,  // A number or a pointer.
  number,
  arithmetic,  // An integer, or a float of 16 bits or more.
  comparable,  // That, or i1.
  integer,
  bitwise,     // An integer or i1.
  wide_float,  // f32 or f64.
  single_float,
  flags,  // i1, or a vector of it.
  flag,
  index,  // One integer of 32 or 64 bits.
  word,   // One number of 32 bits.
  int32,
  uint32,
  uint64,
  pointer,
  global_pointer,
  shared_pointer,
  mbarrier,
  tensor_map,
};

struct OpcodeInfo {
  Opcode opcode;
  std::string_view name;
  Effect effect;
  std::optional<Feature> feature;  // What a target needs for this operation. Unset if every chip has it.
  std::vector<Rule> rules;
  std::string_view attribute_names;  // Separated by spaces.
};

std::span<const OpcodeInfo> opcode_table();
inline const OpcodeInfo& info(Opcode opcode) { return opcode_table()[static_cast<int>(opcode)]; }

constexpr bool is_elementwise(Opcode opcode) { return opcode >= Opcode::add && opcode <= Opcode::cast; }

}  // namespace wavesmith::ir
