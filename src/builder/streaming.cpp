#include "wavesmith/builder/streaming.hpp"

#include "builder/recorder.hpp"
#include "wavesmith/builder/assembly.hpp"

namespace wavesmith {
namespace {

Value global_pointer_for(const detail::Call& call, const Operand& pointer, std::string_view function) {
  Value address = call.get(pointer);
  if (!address.type().is_pointer(AddressSpace::global))
    call.fail("`{}` takes a pointer to global memory, not {}.", function, address.type().to_string());
  return address;
}

void record_prefetch(const detail::Call& call, std::string text, std::vector<AssemblyInput> inputs) {
  inline_assembly(call.builder(),
                  {.text = std::move(text),
                   .inputs = std::move(inputs),
                   .convergent = false,
                   .meaning = [] { return std::vector<Value>(); }},
                  call.where());
}

}  // namespace

// It is an `expect`, since only the simulator acts on it. Its attribute is the parameter's index plus one.
void declare_constant(const Value& pointer_parameter, SourceLocation where) {
  const Operand pointer(pointer_parameter, where);
  const detail::Call call{pointer};
  const std::optional<int> slot = call.recorder().slot_of(pointer_parameter);
  if (!slot || !pointer_parameter.type().is_pointer())
    call.fail("`declare_constant` takes a pointer just as `param` gave it, or a tensor parameter's `data`.");
  const int parameter = call.recorder().function().slots[*slot].parameter;
  call.recorder().emit({.opcode = ir::Opcode::expect,
                        .attributes = {parameter + 1},
                        .assembly = std::make_shared<const ir::AssemblyText>(),
                        .where = call.where()},
                       {call.get(true, i1)}, {});
}

// It is a `load` whose attribute is 1.
Value load_once(const Operand& pointer, int length, const Operand& valid) {
  const detail::Call call{pointer};
  const Value address = global_pointer_for(call, pointer, "load_once");
  const Type type = vector_of(address.type().element, length);
  if (type.bytes() % 4 != 0)
    call.fail("`load_once` loads whole 32-bit words, and {} has {} bytes.", type.to_string(), type.bytes());
  return call.value(ir::Opcode::load, {address, call.get(valid, i1)}, type, {1});
}

void prefetch_to_l2(const Operand& pointer) {
  const detail::Call call{pointer};
  const Value address = global_pointer_for(call, pointer, "prefetch_to_l2");
  if (call.builder().target().has(Feature::l2_prefetch))
    record_prefetch(call, "prefetch.global.L2 [$0];", {{address}});
}

void prefetch_to_l2(const Operand& pointer, const Operand& bytes) {
  const detail::Call call{pointer};
  const Value address = global_pointer_for(call, pointer, "prefetch_to_l2");
  const Value count = call.get(bytes, i32);
  if (count.type() != i32) call.fail("a count of bytes is an i32, not {}.", count.type().to_string());
  if (call.builder().target().has(Feature::tma))
    record_prefetch(call, "cp.async.bulk.prefetch.L2.global [$0], $1;", {{address}, {count}});
}

}  // namespace wavesmith
