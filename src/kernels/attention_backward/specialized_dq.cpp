#include "kernels/attention_backward/specialized_dq.hpp"

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "wavesmith/builder/tma_add.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// A warp has 16 rows by 64 columns of a tile of dQ, and stages them as two slabs whose rows are 128 bytes.
constexpr int dq_warp_rows = 16;
constexpr int dq_warp_columns = 64;
constexpr int dq_slab_columns = 32;
constexpr int dq_group_rows = 8;

}  // namespace

// Half a warp stores 32 bytes in each of four rows, and TMA's swizzle gives two neighbouring rows the same
// banks for those. So a group's rows are staged in the order 0, 4, 1, 5, 2, 6, 3, 7, which the view undoes.
BundleView dq_box_view(const Formula& offset_bytes, const Formula& rows, int columns) {
  const auto number = [](int value) { return std::to_string(value); };
  return {.offset_bytes = offset_bytes,
          .extents = {number(columns / dq_slab_columns), fmt::format("({}) / {}", rows, dq_group_rows), "4",
                      "2", number(dq_slab_columns)},
          .strides = {number(dq_slab_columns), number(dq_group_rows * columns), number(columns),
                      number(4 * columns), "1"}};
}

DqMemory::DqMemory(const BackwardInputs& inputs, const BackwardPass& pass)
    : ds(inputs.b, "ds_tiles", {inputs.problem.element, {pass_kept_rows, pass.step_rows}}, 2) {
  if (!pass.adds_by_tma) return;
  const Builder& b = inputs.b;
  staged = b.shared("staged_dq", f32, std::int64_t{pass.step_rows} * pass.head_columns, 1024);
  map = hopper::tensor_map(
      b.tensor_param("dq_boxes", {.element = f32, .rank = 5, .alignment = 16}),
      {dq_warp_columns / dq_slab_columns, dq_warp_rows / dq_group_rows, 4, 2, dq_slab_columns}, 128);
}

DqSums::DqSums(const BackwardInputs& inputs, const BackwardPass& pass, const DqMemory& memory)
    : in_(inputs),
      pass_(pass),
      memory_(memory),
      product_(in_.b, in_.problem.element, {pass.step_rows, pass.head_columns, pass_kept_rows},
               {.team = pass_consumers,
                .waves = Shape{pass.step_rows / (4 * dq_warp_rows), pass.head_columns / dq_warp_columns}}),
      buffer_(in_.b.var(0)),
      ended_group_(in_.b.var(0)) {}

void DqSums::write(const RegisterTile& ds) const {
  const Builder& b = in_.b;
  const SharedTile tile = memory_.ds.stage(buffer_);
  // stmatrix takes 8×8 matrices, down and then across. Lane 8i + r points at row r of matrix i.
  const Value row = (pass_consumers.thread(b) >> 5) * 16 + (b.lane_id() & 15);
  const Value column = (b.lane_id() >> 4) * 8;
  for (int slot = 0; slot < ds.slots(); slot += 8)
    hopper::store_matrices(tile.at(row, column, {0, 2 * slot}), slice(ds.values, slot, 8));
}

void DqSums::advance(const Value& workspace_row) {
  ended_group_ = cast(cast(workspace_row, u64) / dq_group_rows, i32);
  buffer_ = buffer_ ^ 1;
}

Accumulator DqSums::multiply(const SharedTile& keys) const {
  return product_.multiply(memory_.ds.stage(buffer_ ^ 1).transposed(), keys.transposed());
}

RegisterTile DqSums::finish(Accumulator& started, int later) const { return product_.finish(started, later); }

void DqSums::add(const RegisterTile& dq) const {
  if (pass_.adds_by_tma) return add_by_tma(dq);
  add_by_atomics(dq);
}

// Each warp has a buffer and TMA operations of its own, so that it waits for no other.
void DqSums::add_by_tma(const RegisterTile& dq) const {
  const Builder& b = in_.b;
  const Value lane = b.lane_id();
  const Value warp = b.wave_id() - pass_consumers.first_thread / 32;
  const Value buffer = memory_.staged + warp * (dq_warp_rows * dq_warp_columns);
  hopper::tma_store_wait(b, 0);
  b.wave_barrier();

  const Value row = ((lane >> 1) & 6) | (lane >> 4);
  const Value own = row * dq_slab_columns + (((lane & 3) * 2) ^ (row * 4));
  for (int slot = 0; slot < dq.slots(); slot += 2) {
    const Cell<int> cell = dq.layout.element_at(0, slot);
    const int further = (cell.column / dq_slab_columns * dq_warp_rows + cell.row) * dq_slab_columns;
    b.store(buffer + (own ^ (cell.column % dq_slab_columns)) + further, slice(dq.values, slot, 2));
  }
  hopper::fence_async_proxy(b);
  b.wave_barrier();

  const Cell<Value> corner = dq.layout.element_at(warp * 32, b.constant(i32, 0));
  b.when(lane == 0, [&] {
    hopper::tma_add(buffer, memory_.map,
                    {quotient_of(corner.column, dq_slab_columns),
                     ended_group_ + quotient_of(corner.row, dq_group_rows), 0, 0, 0});
    hopper::tma_store_commit(b);
  });
}

void DqSums::add_by_atomics(const RegisterTile& dq) const {
  const Builder& b = in_.b;
  const int columns = in_.problem.head_columns();
  const Cell<Value> own = dq.layout.element_at(pass_consumers.thread(b), b.constant(i32, 0));
  const Value first =
      in_.dq_sums + cast(ended_group_, i64) * (dq_group_rows * columns) + (own.row * columns + own.column);
  // The pass's tiles may be wider than the sums, by whole warps.
  b.when(columns == pass_.head_columns ? b.constant(i1, true) : own.column < columns, [&] {
    for (int slot = 0; slot < dq.slots(); slot += 2) {
      const Cell<int> cell = dq.layout.element_at(0, slot);
      b.atomic(AtomicOp::add, first + (cell.row * columns + cell.column), slice(dq.values, slot, 2));
    }
  });
}

void DqSums::drain() const {
  if (pass_.adds_by_tma) hopper::tma_store_wait(in_.b, 0);
}

}  // namespace wavesmith::kernels
