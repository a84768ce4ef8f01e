// printf appends a record to a log in global memory, which the runtime formats. The vendors' own need calls
// into their device libraries, and on Hopper a call serialises wgmma and drops setmaxnreg.
#include <algorithm>

#include "builder/recorder.hpp"
#include "ir/print_log.hpp"

namespace wavesmith {
namespace {

using detail::Call;

// Where the conversion that starts at `percent` has its letter.
std::size_t conversion_letter(const Call& call, std::string_view format, std::size_t percent) {
  const auto skip = [&](std::size_t from, std::string_view letters, std::size_t most) {
    return std::min({format.find_first_not_of(letters, from), from + most, format.size()});
  };
  constexpr std::string_view digits = "0123456789";
  std::size_t end = skip(skip(percent + 1, "-+ #0", 5), digits, 2);
  if (format.substr(end).starts_with('.')) end = skip(end + 1, digits, 2);
  if (end == format.size() || std::string_view("diuxefg").find(format[end]) == std::string_view::npos) {
    call.fail("printf does not know \"{}\".\n  Use %d, %i, %u, %x, %e, %f or %g, for numbers of any width.",
              format.substr(percent, end + 1 - percent));
  }
  return end;
}

ir::PrintFormat parse(const Call& call, std::string_view format, const std::vector<Value>& values) {
  ir::PrintFormat parsed;
  std::string letters;
  std::size_t start = 0;
  for (std::size_t at = format.find('%'); at != std::string_view::npos; at = format.find('%', at + 1)) {
    if (format.substr(at).starts_with("%%")) {
      ++at;
      continue;
    }
    at = conversion_letter(call, format, at);
    letters += format[at];
    parsed.pieces.emplace_back(format.substr(start, at + 1 - start));
    start = at + 1;
  }
  parsed.pieces.emplace_back(format.substr(start));
  if (letters.size() != values.size()) {
    call.fail("this printf has {} conversions and {} values.", letters.size(), values.size());
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Type type = values[i].type();
    const bool wants_float = letters[i] >= 'e' && letters[i] <= 'g';
    if (type != type.element || is_float(type.element) != wants_float) {
      call.fail(
          "%{} cannot print value {}, which is {}.\n  Print a vector by its elements, and a pointer by "
          "`address_of`.",
          letters[i], i + 1, type.to_string());
    }
    parsed.types.push_back(type.element);
  }
  return parsed;
}

Value print_log(const Call& call) {
  using Field = ir::ArgumentSlot::Field;
  const std::vector<ir::ArgumentSlot>& slots = call.recorder().function().slots;
  const auto found = std::ranges::find(slots, Field::print_log, &ir::ArgumentSlot::field);
  if (found != slots.end())
    return call.recorder().slot_value(static_cast<int>(found - slots.begin()), call.where());
  return call.recorder().add_slot({.field = Field::print_log, .type = pointer_to(u64)}, call.where());
}

Value as_word(const Value& value) {
  const int bytes = value.type().bytes();
  const Scalar same_size = std::array{u8, u16, u32, u64}.at(std::countr_zero(static_cast<unsigned>(bytes)));
  return cast(value.type() == i1 ? value : bitcast(value, same_size), u64);
}

}  // namespace

void Builder::printf(std::string_view format, const std::vector<Operand>& values,
                     SourceLocation where) const {
  const Call call(*this, where);
  const SourceScope scope = call.scope();
  std::vector<Value> printed(values.size());
  std::ranges::transform(values, printed.begin(), [&](const Operand& value) { return call.get(value); });
  std::vector<ir::PrintFormat>& formats = recorder_->function().print_formats;
  formats.push_back(parse(call, format, printed));

  const Value log = print_log(call);
  const std::int64_t words = std::ssize(printed) + 1;
  const std::uint64_t tag = ir::print_tag(recorder_->function().name, formats.back());
  const Value cursor = atomic(AtomicOp::add, log, words);
  const Value half = log + (1 + (cursor >> ir::print_half_bit) * ir::print_log_words);
  const Value start = (cursor & ir::print_count_mask) + 1;
  when(
      start + words <= ir::print_log_words,
      [&] {
        store(half + start, tag);
        for (std::size_t i = 0; i < printed.size(); ++i) store(half + start + (i + 1), as_word(printed[i]));
      },
      [&] { atomic_store(half, tag); });
}

}  // namespace wavesmith
