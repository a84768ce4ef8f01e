#include "wavesmith/builder/hopper.hpp"

#include <algorithm>

#include "builder/recorder.hpp"
#include "wavesmith/builder/tma_add.hpp"
#include "wavesmith/builder/tma_im2col.hpp"

namespace wavesmith::hopper {
namespace {

using detail::Call;
using detail::code;
using ir::Opcode;

void arrive_at_named_barrier(const Builder& b, const Operand& id, int threads, bool waits) {
  const Call call(b, id.where());
  if (const std::int64_t known = known_integer(id).value_or(1); known < 1 || known > 15) {
    call.fail("named barriers are 1 to 15, not {}; `barrier` uses 0.", known);
  }
  call.effect(Opcode::named_barrier, {call.get(id, i32)}, {threads, code(waits)});
}

void append_coordinates(const Call& call, const TensorMap& map, const std::vector<Operand>& coordinates,
                        std::vector<Value>& operands) {
  if (coordinates.size() != map.axes.size()) {
    call.fail("this tensor has {} axes, and {} coordinates are given.", map.axes.size(), coordinates.size());
  }
  for (const int axis : map.axes) operands.push_back(call.get(coordinates.at(axis), i32));
}

// Its box has the axes, and no extents yet.
ir::ArgumentSlot map_slot(const Call& call, const TensorParam& tensor, int swizzle_bytes) {
  using Field = ir::ArgumentSlot::Field;
  const ir::Function& function = call.recorder().function();
  const std::optional<int> data_slot = call.recorder().slot_of(tensor.data);
  if (!data_slot || function.slots[*data_slot].field != Field::data) {
    call.fail("a tensor map is made from a tensor just as `tensor_param` gave it.");
  }
  const int parameter = function.slots[*data_slot].parameter;
  const auto& format = std::get<TensorFormat>(function.parameters[parameter].type);
  if (!format.contiguous_axis) call.fail("TMA needs a tensor with a contiguous axis.");

  ir::ArgumentSlot slot{.field = Field::tensor_map, .parameter = parameter, .type = format.element};
  slot.type.kind = Type::Kind::tensor_map;
  slot.box = {.axes = {*format.contiguous_axis}, .swizzle_bytes = swizzle_bytes};
  for (int axis = format.rank - 1; axis >= 0; --axis) {
    if (axis != format.contiguous_axis) slot.box.axes.push_back(axis);
  }
  return slot;
}

// The verifier refuses a handle that is no map of this kernel.
void require_mode(const Call& call, const TensorMap& map, bool is_im2col) {
  const std::optional<int> slot = call.recorder().slot_of(map.handle);
  if (!slot || call.recorder().function().slots[*slot].box.is_im2col() == is_im2col) return;
  if (is_im2col) call.fail("`tma_load_im2col` needs a map from `im2col_map`.");
  call.fail("this is an im2col map, which only `tma_load_im2col` takes.\n  Make another with `tensor_map`.");
}

void load_box(const Call& call, const Operand& shared_to, const TensorMap& map,
              const std::vector<Operand>& coordinates, const std::vector<Operand>& offsets,
              const Operand& barrier, const Operand& multicast, bool evict_first) {
  const std::optional<std::int64_t> mask = known_integer(multicast);
  const int all_ranks = (1 << call.builder().options().cluster) - 1;
  if (mask && (*mask < 0 || *mask > all_ranks))
    call.fail("the mask of ranks is 0 to {}, not {}.", all_ranks, *mask);
  std::vector<Value> operands = {map.handle, call.get(shared_to), call.get(barrier),
                                 call.get(multicast, i32)};
  append_coordinates(call, map, coordinates, operands);
  for (auto offset = offsets.rbegin(); offset != offsets.rend(); ++offset)
    operands.push_back(call.get(*offset, i32));
  call.effect(Opcode::tma_load, operands, {code(mask != 0), code(evict_first), std::ssize(offsets)});
}

}  // namespace

Value cluster_rank(const Builder& b, SourceLocation where) {
  return Call(b, where).value(Opcode::cluster_rank, {}, i32);
}

Value map_to_rank(const Operand& shared_pointer, const Operand& rank) {
  const Call call{shared_pointer};
  const Value pointer = call.get(shared_pointer);
  return call.value(Opcode::map_to_rank, {pointer, call.get(rank, i32)},
                    pointer_to(pointer.type().element, AddressSpace::cluster));
}

void cluster_barrier(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::cluster_barrier);
}

void named_barrier(const Builder& b, const Operand& id, int threads) {
  arrive_at_named_barrier(b, id, threads, true);
}

void named_barrier_arrive(const Builder& b, const Operand& id, int threads) {
  arrive_at_named_barrier(b, id, threads, false);
}

void set_registers(const Builder& b, int count, SourceLocation where) {
  Call(b, where).effect(Opcode::set_registers, {}, {count});
}

void wait_for_previous_kernel(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::wait_for_previous_kernel);
}

void let_next_kernel_start(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::let_next_kernel_start);
}

void mbarrier_init(const Operand& barrier, int arrivals) {
  const Call call{barrier};
  call.effect(Opcode::mbarrier_init, {call.get(barrier)}, {arrivals});
}

void fence_mbarrier_init(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::fence_mbarrier_init);
}

void mbarrier_arrive(const Operand& barrier, int expected_bytes) {
  const Call call{barrier};
  call.effect(Opcode::mbarrier_arrive, {call.get(barrier)}, {expected_bytes});
}

void mbarrier_wait(const Operand& barrier, const Operand& parity) {
  const Call call{barrier};
  call.effect(Opcode::mbarrier_wait, {call.get(barrier), call.get(parity, i32)});
}

void copy_async(const Operand& shared_to, const Operand& global_from, int bytes, const Operand& valid,
                bool evict_first) {
  const Call call{shared_to};
  call.effect(Opcode::copy_async, {call.get(shared_to), call.get(global_from), call.get(valid, i1)},
              {bytes, code(evict_first)});
}

void mbarrier_await_copies(const Operand& barrier) {
  const Call call{barrier};
  call.effect(Opcode::mbarrier_await_copies, {call.get(barrier)});
}

void copy_commit(const Builder& b, SourceLocation where) { Call(b, where).effect(Opcode::copy_commit); }

void copy_wait(const Builder& b, int groups_in_flight, SourceLocation where) {
  Call(b, where).effect(Opcode::copy_wait, {}, {groups_in_flight});
}

TensorMap tensor_map(const TensorParam& tensor, const std::vector<int>& box, int swizzle_bytes,
                     SourceLocation where) {
  const Operand data(tensor.data, where);
  const Call call{data};
  ir::ArgumentSlot slot = map_slot(call, tensor, swizzle_bytes);
  if (box.size() != slot.box.axes.size())
    call.fail("this tensor has {} axes, and the box {} sides.", slot.box.axes.size(), box.size());
  for (const int axis : slot.box.axes) slot.box.extents.push_back(box[axis]);
  return {call.recorder().add_slot(slot, call.where()), slot.box.axes};
}

TensorMap im2col_map(const TensorParam& tensor, int pixels, int channels,
                     const std::vector<Im2colAxis>& spatial, int swizzle_bytes, SourceLocation where) {
  const Operand data(tensor.data, where);
  const Call call{data};
  ir::ArgumentSlot slot = map_slot(call, tensor, swizzle_bytes);
  if (spatial.empty()) call.fail("an im2col map has 1 to 3 spatial axes, and none is given.");
  slot.box.extents = {channels, pixels};
  for (auto axis = spatial.rbegin(); axis != spatial.rend(); ++axis)
    slot.box.walk.push_back({axis->lower, axis->upper, axis->stride});
  return {call.recorder().add_slot(slot, call.where()), slot.box.axes};
}

void tma_prefetch_map(const TensorMap& map, SourceLocation where) {
  const Operand handle(map.handle, where);
  Call{handle}.effect(Opcode::tma_prefetch, {map.handle});
}

void tma_load(const Operand& shared_to, const TensorMap& map, const std::vector<Operand>& coordinates,
              const Operand& barrier, const Operand& multicast, bool evict_first) {
  const Call call{shared_to};
  require_mode(call, map, false);
  load_box(call, shared_to, map, coordinates, {}, barrier, multicast, evict_first);
}

void tma_load_im2col(const Operand& shared_to, const TensorMap& map, const std::vector<Operand>& coordinates,
                     const std::vector<Operand>& offsets, const Operand& barrier, const Operand& multicast,
                     bool evict_first) {
  const Call call{shared_to};
  require_mode(call, map, true);
  if (offsets.empty() || offsets.size() + 2 != map.axes.size())
    call.fail("this map has {} spatial axes, and {} offsets are given.", map.axes.size() - 2, offsets.size());
  const int most = (1 << ir::im2col_bits(static_cast<int>(offsets.size()))) - 1;
  for (const Operand& offset : offsets) {
    if (const std::int64_t known = known_integer(offset).value_or(0); known < 0 || known > most)
      call.fail("in an im2col map of {} axes, an offset must be 0 to {}, not {}.", map.axes.size(), most,
                known);
  }
  load_box(call, shared_to, map, coordinates, offsets, barrier, multicast, evict_first);
}

void tma_store(const Operand& shared_from, const TensorMap& map, const std::vector<Operand>& coordinates) {
  const Call call{shared_from};
  require_mode(call, map, false);
  std::vector<Value> operands = {map.handle, call.get(shared_from)};
  append_coordinates(call, map, coordinates, operands);
  call.effect(Opcode::tma_store, operands);
}

void tma_add(const Operand& shared_from, const TensorMap& map, const std::vector<Operand>& coordinates) {
  const Call call{shared_from};
  require_mode(call, map, false);
  std::vector<Value> operands = {map.handle, call.get(shared_from)};
  append_coordinates(call, map, coordinates, operands);
  call.effect(Opcode::tma_store, operands, {code(true)});
}

void tma_store_commit(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::tma_store_commit);
}

void tma_store_wait(const Builder& b, int groups_in_flight, SourceLocation where) {
  Call(b, where).effect(Opcode::tma_store_wait, {}, {groups_in_flight});
}

void fence_async_proxy(const Builder& b, SourceLocation where) {
  Call(b, where).effect(Opcode::fence_async_proxy);
}

Value load_matrices(const Operand& row, int count, bool transposed) {
  const Call call{row};
  const Value pointer = call.get(row);
  return call.value(Opcode::load_matrices, {pointer}, vector_of(pointer.type().element, 2 * count),
                    {code(transposed)});
}

void store_matrices(const Operand& row, const Operand& fragments, bool transposed) {
  const Call call{row};
  call.effect(Opcode::store_matrices, {call.get(row), call.get(fragments)}, {code(transposed)});
}

Value matrix_descriptor(const Operand& shared_start, MatrixDescriptor fields) {
  const Call call{shared_start};
  const SourceScope scope = call.scope();
  if (const Type type = call.get(shared_start).type(); !type.is_pointer(AddressSpace::shared)) {
    call.fail("a matrix descriptor starts at a shared pointer, not at {}.", type.to_string());
  }
  constexpr std::array swizzles = {0, 128, 64, 32};  // In the order of their codes.
  const auto* swizzle = std::ranges::find(swizzles, fields.swizzle_bytes);
  if (swizzle == swizzles.end())
    call.fail("a swizzle is 0, 32, 64 or 128 bytes wide, not {}.", fields.swizzle_bytes);
  const auto field = [&](int bytes) {
    if (bytes < 0 || bytes >= 1 << 18 || bytes % 16 != 0) {
      call.fail("a descriptor's offsets are multiples of 16 below 2^18; {} is not.", bytes);
    }
    return static_cast<std::uint64_t>(bytes >> 4);
  };
  const std::uint64_t high =
      field(fields.stride_bytes) << 32 | static_cast<std::uint64_t>(swizzle - swizzles.begin()) << 62;
  return cast((address_of(shared_start) & 0x3ffff) >> 4 | field(fields.leading_bytes) << 16, u64) | high;
}

std::vector<Value> wgmma_fence(const Builder& b, const std::vector<Value>& registers, SourceLocation where) {
  return Call(b, where).values(Opcode::wgmma_fence, registers, detail::types_of(registers));
}

Value wgmma(const Operand& sums, const Operand& a, const Operand& b_descriptor, WgmmaForm form) {
  const Call call{sums};
  const Value accumulator = call.get(sums);
  if (form.tf32 != (form.input == f32)) {
    call.fail(
        "wgmma reads f32 as tf32, so `tf32` is set for f32 and for no other type.\n  For exact f32 products, "
        "use an `Mma`.");
  }
  return call.value(
      Opcode::wgmma, {accumulator, call.get(a), call.get(b_descriptor)}, accumulator.type(),
      {code(form.input), code(form.a_transposed), code(form.b_transposed), code(form.overwrites)});
}

void wgmma_commit(const Builder& b, SourceLocation where) { Call(b, where).effect(Opcode::wgmma_commit); }

std::vector<Value> wgmma_wait(const Builder& b, int groups_in_flight, const std::vector<Value>& sums,
                              SourceLocation where) {
  return Call(b, where).values(Opcode::wgmma_wait, sums, detail::types_of(sums), {groups_in_flight});
}

}  // namespace wavesmith::hopper
