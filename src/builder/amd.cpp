#include "wavesmith/builder/amd.hpp"

#include "builder/recorder.hpp"

namespace wavesmith::amd {
namespace {

using detail::Call;
using detail::code;
using ir::Opcode;

// As the instructions encode them.
std::int64_t cache_bits(CachePolicy cache) {
  return code(cache.sc0) | code(cache.non_temporal) << 1 | code(cache.sc1) << 4;
}

std::vector<Value> access(const Call& call, const BufferResource& buffer, const Operand& byte_offset) {
  return {buffer.base, call.get(buffer.bytes, u32), call.get(byte_offset, u32)};
}

}  // namespace

Value buffer_load(const BufferResource& buffer, const Operand& byte_offset, int length, CachePolicy cache) {
  const Operand base(buffer.base, byte_offset.where());
  const Call call{base};
  return call.value(Opcode::buffer_load, access(call, buffer, byte_offset),
                    vector_of(buffer.base.type().element, length), {cache_bits(cache)});
}

void buffer_store(const BufferResource& buffer, const Operand& byte_offset, const Operand& value,
                  CachePolicy cache) {
  const Operand base(buffer.base, byte_offset.where());
  const Call call{base};
  std::vector<Value> operands = access(call, buffer, byte_offset);
  operands.push_back(call.get(value, buffer.base.type().element));
  call.effect(Opcode::buffer_store, operands, {cache_bits(cache)});
}

void buffer_load_to_lds(const Operand& wave_base, const BufferResource& buffer, const Operand& byte_offset,
                        int bytes, CachePolicy cache) {
  const Call call{wave_base};
  std::vector<Value> operands = access(call, buffer, byte_offset);
  operands.push_back(call.get(wave_base));
  call.effect(Opcode::buffer_load_to_lds, operands, {cache_bits(cache), bytes});
}

void global_load_to_lds(const Operand& wave_base, const Operand& global_from, int bytes, CachePolicy cache) {
  const Call call{wave_base};
  call.effect(Opcode::global_load_to_lds, {call.get(global_from), call.get(wave_base)},
              {cache_bits(cache), bytes});
}

Value zero_bytes(const Builder& b, Scalar element, SourceLocation where) {
  return Call(b, where).value(Opcode::zero_bytes, {}, pointer_to(element));
}

void wait_lds_copies(const Builder& b, int in_flight, SourceLocation where) {
  Call(b, where).effect(Opcode::wait_lds_copies, {}, {in_flight});
}

Value read_transposed(const Operand& shared_pointer) {
  const Call call{shared_pointer};
  const Value pointer = call.get(shared_pointer);
  const Scalar element = pointer.type().element;
  return call.value(Opcode::read_transposed, {pointer}, vector_of(element, 8 / byte_size(element)));
}

Value scaled_mma(const ScaledMmaForm& form, const Operand& a, const Operand& b, const Operand& sums,
                 const Operand& a_scale, const Operand& b_scale) {
  const Call call{a, b, sums};
  const SourceScope scope = call.scope();
  const Type fragment = vector_of(u32, 8);
  const Value accumulator = call.get(sums);
  return call.value(Opcode::scaled_mma,
                    {bitcast(a, fragment), bitcast(b, fragment), accumulator, call.get(a_scale, u32),
                     call.get(b_scale, u32)},
                    accumulator.type(),
                    {form.size, code(form.a), code(form.b), form.a_scale_byte, form.b_scale_byte});
}

void schedule_barrier(const Builder& b, Instructions may_cross, SourceLocation where) {
  Call(b, where).effect(Opcode::schedule_barrier, {}, {code(may_cross)});
}

void schedule_group(const Builder& b, Instructions kinds, int count, SourceLocation where) {
  Call(b, where).effect(Opcode::schedule_group, {}, {code(kinds), count});
}

void set_priority(const Builder& b, int priority, SourceLocation where) {
  Call(b, where).effect(Opcode::set_priority, {}, {priority});
}

}  // namespace wavesmith::amd
