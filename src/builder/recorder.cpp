#include "builder/recorder.hpp"

#include <algorithm>
#include <utility>

#include "builder/timeline.hpp"
#include "ir/verifier.hpp"
#include "support/bits.hpp"

namespace wavesmith::detail {
namespace {

// Far above real kernels (a GEMM has a few thousand operations), and low enough that a runaway C++ loop or
// recursion is refused within a second.
constexpr std::size_t max_operations = 200'000;
// LLVM gets an instruction for each element of a vector, so long vectors count for more.
constexpr std::size_t max_elements = 2'000'000;
constexpr std::size_t max_nesting = 64;

}  // namespace

Recorder::Recorder(ir::Function function) : open_regions_{0} {
  trace_.function = std::move(function);
  trace_.regions.emplace_back();
}

Value Recorder::handle(ir::ValueId id, SourceLocation where) {
  Value value;
  value.recorder_ = shared_from_this();
  value.id_ = id;
  value.type_ = trace_.function.types[id];
  value.where_ = where;
  value.history_.region = open_regions_.back();
  return value;
}

Value Recorder::new_value(Type type, Trace::Origin origin, SourceLocation where) {
  trace_.function.types.push_back(type);
  trace_.origins.push_back(origin);
  return handle(static_cast<ir::ValueId>(trace_.origins.size() - 1), where);
}

bool Recorder::always_runs(ir::Opcode opcode) const {
  return std::ranges::any_of(trace_.regions[open_regions_.back()].statements,
                             [&](int node) { return trace_.nodes[node].operation.opcode == opcode; });
}

void Recorder::check_recording(SourceLocation where) const {
  if (finished_)
    fail(where, "kernel \"{}\" is finished, and nothing can be added to it.", trace_.function.name);
}

void Recorder::check_usable(const Value& value, SourceLocation where) const {
  if (value.recorder_ == nullptr) fail(where, "this Value is empty: nothing was ever assigned to it.");
  if (value.recorder_.get() != this) {
    fail(where, "the value from {} belongs to kernel \"{}\", and is used in another, \"{}\".",
         value.where_.to_string(), value.recorder_->trace_.function.name, trace_.function.name);
  }
  if (!is_open(value.id_)) {
    fail(where,
         "the value from {} is used outside the loop or branch at {}, which made it.\n"
         "  Make a `var` before that, and assign the value to it inside.",
         value.where_.to_string(), trace_.regions[trace_.origins[value.id_].region].where.to_string());
  }
  crossings_.check_use(value, where);
}

Recorder::Values Recorder::emit(ir::Operation operation, const Values& operands,
                                const std::vector<Type>& results, std::vector<int> regions) {
  const SourceLocation where = operation.where;
  check_recording(where);
  for (const Value& operand : operands) {
    check_usable(operand, where);
    operation.operands.push_back(operand.id_);
  }
  ir::verify(trace_.function, operation, results);

  const bool pure = ir::info(operation.opcode).effect == ir::Effect::pure;
  PureKey key;
  if (pure) {
    const Type type = results[0];
    if (std::optional<Value> folded = fold(operation, operands, type)) return {*folded};
    key = {operation.opcode,
           operation.operands,
           operation.attributes,
           {static_cast<int>(type.element), static_cast<int>(type.kind), static_cast<int>(type.space),
            type.length}};
    if (const auto found = known_.find(key); found != known_.end() && is_open(found->second)) {
      return {handle(found->second, where)};
    }
  }
  if (trace_.nodes.size() >= max_operations) {
    fail(where,
         "kernel \"{}\" has passed the limit of {} operations.\n  A host loop unrolls; use `for_range`.",
         trace_.function.name, max_operations);
  }
  if (elements_ > max_elements) {
    fail(where,
         "kernel \"{}\" has passed the limit of {} computed elements.\n  A host loop unrolls; use "
         "`for_range`.",
         trace_.function.name, max_elements);
  }

  // What needs no operand is valid anywhere.
  const int home = pure && operands.empty() ? 0 : open_regions_.back();
  const int node = static_cast<int>(trace_.nodes.size());
  Values values;
  for (const Type type : results) {
    values.push_back(new_value(type, {.node = node, .region = home}, where));
    operation.results.push_back(values.back().id_);
    elements_ += type.length;
  }
  if (pure) {
    known_[std::move(key)] = values[0].id_;
  } else {
    trace_.regions[home].statements.push_back(node);
  }
  trace_.nodes.push_back({std::move(operation), std::move(regions), home});
  return values;
}

Value Recorder::constant(Type type, std::uint64_t bits, SourceLocation where) {
  return emit(
      {.opcode = ir::Opcode::constant, .attributes = {static_cast<std::int64_t>(bits)}, .where = where}, {},
      {type})[0];
}

std::optional<std::uint64_t> Recorder::constant_bits(const Value& value) const {
  const int node = trace_.origins[value.id_].node;
  if (node < 0 || trace_.nodes[node].operation.opcode != ir::Opcode::constant) return std::nullopt;
  return trace_.nodes[node].operation.attribute<std::uint64_t>(0);
}

Value Recorder::add_slot(ir::ArgumentSlot slot, SourceLocation where) {
  check_recording(where);
  slot.offset = round_up(trace_.function.argument_bytes(), std::max(1, slot.alignment()));
  ir::verify_slot(trace_.function, slot, where);
  trace_.function.slots.push_back(slot);
  Value value = new_value(slot.type, {}, where);
  trace_.regions[0].arguments.push_back(value.id_);
  return value;
}

void Recorder::drop_slots_from(std::size_t first) {
  trace_.function.slots.resize(first);
  trace_.regions[0].arguments.resize(first);
}

std::optional<int> Recorder::slot_of(const Value& value) const {
  const std::vector<ir::ValueId>& arguments = trace_.regions[0].arguments;
  const auto found = std::ranges::find(arguments, value.id_);
  if (value.recorder_.get() != this || found == arguments.end()) return std::nullopt;
  return static_cast<int>(found - arguments.begin());
}

std::string Recorder::parameter_name(const Value& slot) const {
  const std::optional<int> index = slot_of(slot);
  return index ? trace_.function.parameters[trace_.function.slots[*index].parameter].name : "tensor";
}

Value Recorder::slot_value(int slot, SourceLocation where) {
  return handle(trace_.regions[0].arguments[slot], where);
}

int Recorder::record_region(Repetition repetition, const std::vector<Type>& arguments, SourceLocation where,
                            const std::function<Values(const Values&)>& body) {
  check_recording(where);
  if (open_regions_.size() > max_nesting)
    fail(where, "loops and branches may nest {} deep at most.", max_nesting);
  const int region = static_cast<int>(trace_.regions.size());
  trace_.regions.push_back({.where = where});
  open_regions_.push_back(region);
  if (repetition == Repetition::loop) crossings_.enter_loop(region);
  const auto close = [&] {
    if (repetition == Repetition::loop) crossings_.leave_loop();
    trace_.regions[region].open = false;
    open_regions_.pop_back();
  };
  Values values;
  for (const Type type : arguments) {
    values.push_back(new_value(type, {.region = region}, where));
    trace_.regions[region].arguments.push_back(values.back().id_);
  }
  try {
    const Values yielded = body(values);
    if (timeline_) timeline_->end_region(true);
    emit({.opcode = ir::Opcode::yield, .where = where}, yielded, {});
    if (repetition == Repetition::loop) crossings_.check_next_pass();
  } catch (...) {
    if (timeline_) timeline_->end_region(false);
    close();  // The region is dropped, and the builder stays usable.
    throw;
  }
  close();
  return region;
}

Value Recorder::record_at_top_level(const std::function<Value()>& make) {
  // The open regions count as closed meanwhile, so that no pure value of theirs is shared.
  const std::vector<int> regions = std::exchange(open_regions_, {0});
  const auto set_open = [&](bool open) {
    for (const int region : std::span(regions).subspan(1)) trace_.regions[region].open = open;
  };
  const auto reopen = [&] {
    set_open(true);
    open_regions_ = regions;
  };
  set_open(false);
  try {
    const Value value = make();
    reopen();
    return handle(value.id_, value.where_);
  } catch (...) {
    reopen();
    throw;
  }
}

ir::Function Recorder::finish(SourceLocation where) {
  if (!is_at_top_level()) fail(where, "`finish` was called inside a loop or a branch.");
  check_recording(where);
  if (timeline_) timeline_->finish();
  emit({.opcode = ir::Opcode::yield, .where = where}, {}, {});
  finished_ = true;
  return arrange(trace_);
}

}  // namespace wavesmith::detail
