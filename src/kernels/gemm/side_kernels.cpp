// The kernels that may run before and after the one that multiplies.
#include "kernels/gemm/problem.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

// Runs `body` for this block's tiles of a batch of matrices.
void for_each_tile(const Builder& b, const TensorParam& tensor, Shape tile,
                   const std::function<void(const TileWork&)>& body) {
  const TileSchedule schedule(b,
                              {ceil_div(tensor.extents[1], tile.rows),
                               ceil_div(tensor.extents[2], tile.columns), 0, tensor.extents[0], i32},
                              {.band = 1});
  follow_previous_kernel(b);
  schedule.for_each(body);
}

}  // namespace

SideKernel build_packing(const Target& target, Side side, TensorFormat from) {
  const int size = byte_size(from.element);
  const Builder b("gemm_pack", target, {.threads = 256});
  const TensorParam source =
      b.tensor_param(side == Side::a ? "a" : "b_transposed", {from.element, 3, from.contiguous_axis});
  const TensorParam packed = b.tensor_param("to", {from.element, 3, 2, 16, 16 / size});
  // The loads are single elements, so the lanes run along the source's contiguous axis. Across it, a thread
  // gathers a whole sector before it stores.
  const Layout layout = from.contiguous_axis == 1 ? Layout()
                                                        .repeat_slots(32 / size, Axis::column)
                                                        .repeat_threads(64, Axis::row)
                                                        .repeat_threads(4, Axis::column)
                                                  : Layout()
                                                        .repeat_slots(4 / size, Axis::column)
                                                        .repeat_threads(64, Axis::column)
                                                        .repeat_slots(4, Axis::column)
                                                        .repeat_threads(4, Axis::row)
                                                        .repeat_slots(2, Axis::row);
  const RegisterTile like{layout, {}, b.constant(vector_of(u8, layout.slots()), 0)};
  for_each_tile(b, packed, layout.shape(), [&](const TileWork& work) {
    const TileIndex index{work.row, work.column, work.batch};
    store_tile(b, packed, index, load_tile(b, source, index, like));
  });
  return {b.finish(), layout.shape()};
}

SideKernel build_fix_up(const Target& target, const GemmSpec& spec, const Embedding& embedding) {
  const Builder b(embedding.name + "_fix_up", target, {.threads = 128});
  const TensorParam parts = b.tensor_param("parts", parts_format);
  const Value count = b.param("count", i32);
  const Output output(b, spec, true, count, embedding);
  // Where C's columns are contiguous, a warp takes 16 rows, so that it both reads and writes whole sectors.
  const Layout vector = Layout().repeat_slots(4, Axis::column);
  const Layout layout = spec.c.contiguous_axis == 1
                            ? vector.repeat_threads(2, Axis::column)
                                  .repeat_threads(16, Axis::row)
                                  .repeat_threads(4, Axis::column)
                            : vector.repeat_threads(32, Axis::column).repeat_threads(4, Axis::row);
  for_each_tile(b, output.c, layout.shape(), [&](const TileWork& work) {
    const Cell<Value> own = layout.element_at(b.thread_id(), b.constant(i32, 0));
    const Value row = cast(work.row * layout.shape().rows + own.row, i64);
    const Value column = cast(work.column * layout.shape().columns + own.column, i64);
    const Value inside = row < parts.extents[1] && column < parts.extents[2];
    const Value start = parts.data + (cast(work.batch, i64) * cast(count, i64) * parts.strides[0] +
                                      row * parts.strides[1] + column);
    // A load takes far longer than the additions, so many are in flight at once.
    constexpr int loads_at_once = 16;
    Var sums = b.var(b.constant(vector_of(f32, 4), 0));
    b.for_range(0, output.unless_alpha_is_zero(count), loads_at_once, [&](const Value& first) {
      std::vector<Value> loaded;
      for (int i = 0; i < loads_at_once; ++i)
        loaded.push_back(
            b.load_if(inside && first + i < count, start + cast(first + i, i64) * parts.strides[0], 4));
      for (const Value& part : loaded) sums += part;
    });
    const Piece piece{work.row,   work.column,        work.batch, work.batch,
                      work.batch, b.constant(i32, 0), {},         work.steps};
    store_tile(b, output.whole(), {work.row, work.column, work.batch},
               output.finish(piece, {layout, {}, sums}));
  });
  return {b.finish(), layout.shape()};
}

}  // namespace wavesmith::kernels
