// Which integers cannot be negative, so that loops and divisions can leave out the code for that case.
#include <algorithm>

#include "builder/recorder.hpp"
#include "support/bits.hpp"

namespace wavesmith::detail {
namespace {

// The most that an integer can be, if it is never negative. `depth` bounds the search.
std::optional<std::uint64_t> upper_bound_of(const Trace& trace, ir::ValueId id, int depth) {
  using enum ir::Opcode;
  const Scalar type = trace.function.types[id].element;
  if (is_float(type)) return std::nullopt;
  const std::uint64_t highest = low_bits(bit_width(type) - (is_signed_integer(type) ? 1 : 0));
  const auto unknown = is_signed_integer(type) ? std::nullopt : std::optional(highest);
  const auto unless_wrapped = [&](bool overflows, std::uint64_t bound) {
    return overflows || bound > highest ? unknown : bound;
  };

  const int node = trace.origins[id].node;
  if (node < 0 || depth == 0) return unknown;
  const ir::Operation& maker = trace.nodes[node].operation;
  const auto operand = [&](int index) { return upper_bound_of(trace, maker.operands[index], depth - 1); };
  switch (maker.opcode) {
    case constant: return unless_wrapped(false, maker.attribute<std::uint64_t>(0));
    case thread_id: return trace.function.options.threads - 1;
    case block_id:
    case grid_size: return highest;
    case cast:
    case bitcast:
    case uniform:
    case shr: {
      const auto source = operand(0);
      const bool is_regrouped = trace.function.types[maker.operands[0]].length != 1;
      return source && !is_regrouped ? unless_wrapped(false, *source) : unknown;
    }
    case add:
    case mul:
    case div:
    case min:
    case max: break;
    default: return unknown;
  }

  const auto a = operand(0);
  const auto b = operand(1);
  if (maker.opcode == max && (a || b)) return std::max(a.value_or(highest), b.value_or(highest));
  if (!a || !b) return unknown;
  if (maker.opcode == div) return a;
  if (maker.opcode == min) return std::min(*a, *b);
  std::uint64_t bound = 0;
  const bool overflows =
      maker.opcode == add ? __builtin_add_overflow(*a, *b, &bound) : __builtin_mul_overflow(*a, *b, &bound);
  return unless_wrapped(overflows, bound);
}

}  // namespace

bool Recorder::is_never_negative(const Value& integer) const {
  return upper_bound_of(trace_, integer.id_, 8).has_value();
}

}  // namespace wavesmith::detail
