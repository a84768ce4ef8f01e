#include "tile/checks.hpp"

#include "tile/helpers.hpp"

namespace wavesmith::detail {

Value checked(const Value& value, const Value& holds, std::string_view message,
              const std::vector<Value>& integers) {
  const std::optional<std::int64_t> verdict = known_integer(holds);
  if (verdict == 1) return value;
  const Call call(builder_of(value), here());
  std::string text(message);
  if (verdict == 0) {
    for (const Value& integer : integers) {
      const std::optional<std::int64_t> known = known_integer(integer);
      text.replace(text.find("{}"), 2, known ? std::to_string(*known) : "a run-time value");
    }
    call.fail("{}", text);
  }
  std::vector<Value> operands = {value, holds};
  for (const Value& integer : integers) operands.push_back(cast(integer, i64));
  return call.recorder().emit(
      {.opcode = ir::Opcode::checked,
       .assembly = std::make_shared<const ir::AssemblyText>(ir::AssemblyText{std::move(text), {}}),
       .where = call.where()},
      operands, {value.type()})[0];
}

Value is_below(const Value& index, const Operand& count) {
  return cast(cast(index, i64), u64) < cast(integer(builder_of(index), count, i64), u64);
}

Value fits_i32(const Value& wide) { return cast(cast(wide, i32), i64) == wide; }

Value integer(const Builder& b, const Operand& number, Scalar type) {
  const Call call(b, number.where());
  const SourceScope scope = call.scope();
  const Value value = call.get(number, type);
  const Scalar own = value.type().element;
  if (value.type() != own || !is_integer(own))
    call.fail("an integer is needed here, not {}.", value.type().to_string());
  Value narrowed = cast(value, type);
  if (own == type || bit_width(own) < bit_width(type)) return narrowed;
  const Value fits =
      is_signed_integer(own) ? cast(narrowed, own) == value : value <= low_bits(bit_width(type) - 1);
  return checked(narrowed, fits, fmt::format("this takes an integer that fits {}, not {{}}.", name_of(type)),
                 {value});
}

Value member_of(const Builder& b, const Team& team) {
  const int threads = team.size(b) * team.copies;
  if (threads == b.options().threads) return team.thread(b);
  return checked(team.thread(b), is_below(b.thread_id() - team.first_thread, threads),
                 fmt::format("thread {{}} makes this call, and its team is threads {} to {}.\n  Put the call "
                             "in a branch that only the team takes.",
                             team.first_thread, team.first_thread + threads - 1),
                 {b.thread_id()});
}

}  // namespace wavesmith::detail
