#include "wavesmith/builder/builder.hpp"

#include <algorithm>

#include "builder/recorder.hpp"
#include "ir/verifier.hpp"
#include "support/bits.hpp"
#include "target/gpus.hpp"
#include "wavesmith/builder/checked.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {
namespace {

using detail::Call;
using detail::code;
using detail::Recorder;
using ir::Opcode;
using Field = ir::ArgumentSlot::Field;

// Declares a parameter, once `add_slots` has had its slots accepted.
template <typename AddSlots>
auto declare(const Call& call, Parameter parameter, AddSlots add_slots) {
  ir::verify_name("parameter", parameter.name, call.where());
  std::vector<Parameter>& parameters = call.recorder().function().parameters;
  if (std::ranges::count(parameters, parameter.name, &Parameter::name) > 0) {
    call.fail("there is already a parameter named \"{}\".", parameter.name);
  }
  const std::size_t slots = call.recorder().function().slots.size();
  try {
    auto result = add_slots(static_cast<int>(parameters.size()));
    parameters.push_back(std::move(parameter));
    return result;
  } catch (const Error&) {
    call.recorder().drop_slots_from(slots);  // A tensor has several, and a later one may be refused.
    throw;
  }
}

// A loop whose step may be negative. The IR's loops count upward, so a downward one runs over the complements
// of its indices: `~` reverses their order, and unlike `-` it cannot overflow.
void record_either_way(const Call& call, const std::vector<Value>& bounds,
                       const std::function<void(Value)>& body) {
  const auto located = [&](const Value& value) { return Operand(value, call.where()); };
  const Value& begin = bounds[0];
  const Value& end = bounds[1];
  const Value& step = bounds[2];
  const Value flip = located(step) >> (bit_width(step.type().element) - 1);
  std::vector<Value> upward;
  {
    const SourceScope scope = call.scope();
    // Where `begin` is below `end`, the loop itself reports it.
    call.builder().expect(step != 0 || begin <= end, "a loop from {} to {} has a step of 0.", {begin, end});
    upward = {begin ^ flip, end ^ flip, abs(step)};
  }
  call.recorder().record_for(upward, [&](const Value& index) { body(located(index) ^ flip); }, call.where());
}

}  // namespace

Builder::Builder(std::string_view name, const Target& target, KernelOptions options, SourceLocation where) {
  ir::verify_name("kernel", name, where);
  ir::Function function{
      .name = std::string(name), .target = &detail::original_of(target), .options = options};
  ir::verify_options(function, where);
  recorder_ = std::make_shared<Recorder>(std::move(function));
}

const Target& Builder::target() const { return *recorder_->function().target; }
const KernelOptions& Builder::options() const { return recorder_->function().options; }

Value Builder::param(std::string_view name, Type type, SourceLocation where) const {
  const Call call(*this, where);
  return declare(call, {std::string(name), type}, [&](int index) {
    return recorder_->add_slot({.parameter = index, .type = type}, call.where());
  });
}

TensorParam Builder::tensor_param(std::string_view name, TensorFormat format, SourceLocation where) const {
  const Call call(*this, where);
  ir::verify_format(format, call.where());
  if (format.contiguous_axis) format.contiguous_axis = (*format.contiguous_axis + format.rank) % format.rank;
  format.alignment = std::max(format.alignment, byte_size(format.element));
  return declare(call, {std::string(name), format}, [&](int index) {
    const auto add = [&](Field field, int axis, Type type) {
      return recorder_->add_slot({.field = field, .parameter = index, .axis = axis, .type = type},
                                 call.where());
    };
    TensorParam tensor{.data = add(Field::data, 0, pointer_to(format.element)), .format = format};
    for (int axis = 0; axis < format.rank; ++axis) {
      tensor.extents.push_back(add(Field::extent, axis, i64));
      tensor.strides.push_back(axis == format.contiguous_axis ? call.get(1, i64)
                                                              : add(Field::stride, axis, i64));
    }
    return tensor;
  });
}

Value Builder::shared(std::string_view name, Scalar element, std::int64_t count, int alignment,
                      SourceLocation where) const {
  const Call call(*this, where);
  const Type type = pointer_to(element, AddressSpace::shared);
  ir::verify_name("shared array", name, call.where());
  ir::verify_type(type, call.where());
  if (count < 1 || count > 1LL << 40) call.fail("shared array \"{}\" cannot have {} elements.", name, count);
  if (!is_power_of_two(alignment) || alignment > 1024) {
    call.fail("an alignment is a power of two up to 1024, not {}.", alignment);
  }
  ir::Function& function = recorder_->function();
  const int offset = round_up(function.shared_bytes(), std::max(alignment, byte_size(element)));
  const std::int64_t bytes = count * byte_size(element);
  if (offset + bytes > target().shared_bytes) {
    call.fail(
        "\"{}\" brings the block's shared memory to {} bytes, and {} has {}.\n  Use a smaller tile or fewer "
        "stages.",
        name, offset + bytes, target().name, target().shared_bytes);
  }
  function.shared_arrays.push_back({std::string(name), element, offset, static_cast<int>(bytes)});
  return call.value(Opcode::shared_array, {}, type, {std::ssize(function.shared_arrays) - 1});
}

Value Builder::constant(Type type, const Operand& value) const {
  const Call call(*this, value.where());
  Value result = call.spread(call.get(value, type), type.length);
  if (result.type() != type) {
    call.fail("{} is needed here, not {}.\n  Convert it with `cast`.", type.to_string(),
              result.type().to_string());
  }
  return result;
}

Var Builder::var(const Operand& initial) const {
  const Call call(*this, initial.where());
  return recorder_->make_var(call.get(initial), call.where());
}

Value Builder::thread_id(SourceLocation where) const {
  return Call(*this, where).value(Opcode::thread_id, {}, i32);
}

Value Builder::lane_id(SourceLocation where) const {
  const SourceScope scope(*this, where);
  return thread_id() & (target().wave_size - 1);
}

Value Builder::wave_id(SourceLocation where) const {
  const SourceScope scope(*this, where);
  const auto quotient = [&] { return thread_id() / target().wave_size; };
  // `uniform` needs every lane of a wave, which a branch or a block's last wave may lack.
  if (options().threads % target().wave_size != 0) return quotient();
  return recorder_->record_at_top_level([&] { return uniform(quotient()); });
}

Value Builder::block_id(int axis, SourceLocation where) const {
  return Call(*this, where).value(Opcode::block_id, {}, i32, {axis});
}

Value Builder::grid_size(int axis, SourceLocation where) const {
  return Call(*this, where).value(Opcode::grid_size, {}, i32, {axis});
}

Value Builder::global_thread_id(SourceLocation where) const {
  const SourceScope scope(*this, where);
  return cast(block_id(), i64) * options().threads + cast(thread_id(), i64);
}

void Builder::when(const Operand& condition, const Body& then, const Body& otherwise) const {
  const Call call(*this, condition.where());
  recorder_->record_if(call.get(condition, i1), then, otherwise, call.where());
}

void Builder::for_range(const Operand& begin, const Operand& end, const Operand& step,
                        const std::function<void(Value)>& body) const {
  const Call call(*this, end.where());
  const std::vector<Value> bounds = call.unify({begin, end, step});
  if (const std::int64_t size = known_integer(step).value_or(1); size < 1) {
    call.fail(
        "a loop's constant step must be positive, not {}.\n  Count upward, and subtract the index from the "
        "end.",
        size);
  }
  const Type type = bounds[0].type();
  const bool is_index = (type == i32 || type == i64) && bounds[1].type() == type && bounds[2].type() == type;
  if (is_index && !recorder_->is_never_negative(bounds[2])) {
    record_either_way(call, bounds, body);
  } else {
    recorder_->record_for(bounds, body, call.where());
  }
}

void Builder::for_range(const Operand& begin, const Operand& end,
                        const std::function<void(Value)>& body) const {
  for_range(begin, end, 1, body);
}

void Builder::while_loop(const std::function<Value()>& condition, const Body& body,
                         SourceLocation where) const {
  recorder_->record_while(condition, body, Call(*this, where).where());
}

Value Builder::load(const Operand& pointer, int length) const { return load_if(true, pointer, length); }

Value Builder::load_if(const Operand& condition, const Operand& pointer, int length) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  return call.value(Opcode::load, {address, call.get(condition, i1)},
                    vector_of(address.type().element, length));
}

void Builder::store(const Operand& pointer, const Operand& value) const { store_if(true, pointer, value); }

void Builder::store_if(const Operand& condition, const Operand& pointer, const Operand& value) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  call.effect(Opcode::store, {address, call.get(value, address.type().element), call.get(condition, i1)});
}

Value Builder::atomic_load(const Operand& pointer, AtomicOptions options) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  return call.value(Opcode::atomic_load, {address}, address.type().element,
                    {code(options.order), code(options.scope)});
}

void Builder::atomic_store(const Operand& pointer, const Operand& value, AtomicOptions options) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  call.effect(Opcode::atomic_store, {address, call.get(value, address.type().element)},
              {code(options.order), code(options.scope)});
}

Value Builder::atomic(AtomicOp op, const Operand& pointer, const Operand& value,
                      AtomicOptions options) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  const Value change = call.get(value, address.type().element);
  return call.value(Opcode::atomic_update, {address, change}, change.type(),
                    {code(options.order), code(options.scope), code(op)});
}

Value Builder::compare_exchange(const Operand& pointer, const Operand& expected, const Operand& desired,
                                AtomicOptions options) const {
  const Call call(*this, pointer.where());
  const Value address = call.get(pointer);
  const Scalar element = address.type().element;
  return call.value(Opcode::compare_exchange,
                    {address, call.get(expected, element), call.get(desired, element)}, element,
                    {code(options.order), code(options.scope)});
}

void Builder::fence(Order order, Scope scope, SourceLocation where) const {
  Call(*this, where).effect(Opcode::fence, {}, {code(order), code(scope)});
}

void Builder::barrier(SourceLocation where) const { Call(*this, where).effect(Opcode::barrier, {}, {0}); }

void Builder::barrier_keeping_copies(SourceLocation where) const {
  Call(*this, where).effect(Opcode::barrier, {}, {1});
}

namespace {

void record_expectation(const Builder& b, const Operand& condition, std::string_view message,
                        const std::vector<Operand>& integers, bool needs_checker) {
  const Call call(b, condition.where());
  std::vector<Value> operands = {call.get(condition, i1)};
  for (const Operand& integer : integers) {
    const Value value = call.get(integer, i64);
    if (value.type() != value.type().element || !is_integer(value.type().element))
      call.fail("`expect` prints integers, not {}.", value.type().to_string());
    operands.push_back(cast({value, call.where()}, i64));
  }
  std::size_t places = 0;
  for (auto at = message.find("{}"); at != std::string_view::npos; at = message.find("{}", at + 2)) ++places;
  if (places != integers.size())
    call.fail("the message has {} places for integers, and {} are given.", places, integers.size());
  auto text = std::make_shared<const ir::AssemblyText>(ir::AssemblyText{std::string(message), {}});
  call.recorder().emit({.opcode = Opcode::expect,
                        .attributes = {0, needs_checker},
                        .assembly = std::move(text),
                        .where = call.where()},
                       operands, {});
}

}  // namespace

void Builder::expect(const Operand& condition, std::string_view message,
                     const std::vector<Operand>& integers) const {
  record_expectation(*this, condition, message, integers, false);
}

void expect_when_checked(const Builder& b, const Operand& condition, std::string_view message,
                         const std::vector<Operand>& integers) {
  record_expectation(b, condition, message, integers, true);
}

void Builder::wave_barrier(SourceLocation where) const { Call(*this, where).effect(Opcode::wave_barrier); }

Kernel Builder::finish(SourceLocation where) const {
  return Kernel(std::make_shared<const ir::Function>(recorder_->finish(Call(*this, where).where())));
}

SourceScope::SourceScope(const Builder& builder, std::optional<SourceLocation> caller)
    : builder_(builder), outer_(Recorder::of(builder).caller) {
  if (!caller || !outer_) Recorder::of(builder_).caller = caller;
}

SourceScope::~SourceScope() { Recorder::of(builder_).caller = outer_; }

void SourceScope::fail(const std::string& message) const { throw Error(Call(builder_, {}).where(), message); }

}  // namespace wavesmith
