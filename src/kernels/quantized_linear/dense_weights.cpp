#include "kernels/quantized_linear/dense_weights.hpp"

#include <cmath>

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/codes.hpp"
#include "kernels/quantized_linear/definition.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {

// A thread takes one run of one row. A block's threads cover a row group for 8 steps.
BundleLaunch dequantize_launch(const Target& target, const PackedLayout& layout, Scalar type,
                               const BundleView& to, DenseFor use) {
  constexpr int steps_per_block = 8;
  const Builder b("quantized_linear_unpack", target,
                  {.threads = 4 * PackedLayout::group_rows * steps_per_block});
  const TensorParam packed = b.tensor_param("packed", packed_tensor_format);
  const TensorParam weights = b.tensor_param("weights", {.element = type, .alignment = 16});
  const int along_k = static_cast<int>(divided_up(layout.steps(), steps_per_block)),
            words = layout.chunks_per_step();
  const Value thread = b.thread_id(), run = thread & 3;
  const Value row = b.block_id() / along_k * 8 + (thread >> 2 & 7),
              step = b.block_id() % along_k * steps_per_block + (thread >> 5);
  follow_previous_kernel(b);
  const Value is_tagged = has_tag(b, layout, packed.data);
  const int n = static_cast<int>(layout.n), k = static_cast<int>(layout.k);
  const int rows = use == DenseFor::forward ? n : divided_up(n, 8) * 8;
  b.when(row < rows && step < static_cast<int>(layout.steps()), [&] {
    const Value bytes = bitcast(packed.data, pointer_to(u8)), word = run * words;
    const Value codes =
        bitcast(bytes + cast(row >> 3, i64) * layout.row_group_bytes() +
                    ((step * words + (word >> 2)) * PackedLayout::chunk_bytes +
                     (row & 7) * PackedLayout::row_bytes + (word & 3) * 4 + PackedLayout::codes_offset),
                pointer_to(u32));
    const Value entries = bytes + layout.scales_offset() +
                          (cast(step, i64) * layout.padded_rows() + row) * layout.step_scale_bytes();
    const StepScales scales(b, layout, StepScales::load(b, layout, entries));
    Value scale = scales.scale(0), zero_point = scales.zero_point(0);
    for (int group = 1; group < layout.groups_per_step(); ++group) {
      const Value is_reached = run * PackedLayout::run >= group * layout.format.group;
      scale = select(is_reached, scales.scale(group), scale);
      zero_point = select(is_reached, scales.zero_point(group), zero_point);
    }
    std::vector<Value> elements(PackedLayout::run);
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Value exact = unpack_run(b, layout, b.load(codes + 4 * quarter, words), zero_point, type);
      for (int i = 0; i < 8; ++i) elements[layout.position_in_run(quarter, i)] = exact[i];
    }
    const Value column = step * PackedLayout::step + run * PackedLayout::run;
    Value values = cast(concat(elements), f32) * select(is_tagged, scale, NAN);
    if (layout.k % 8 != 0) {
      // The GEMM reads whole vectors, and padding might overflow f16.
      for (int i = 0; i < PackedLayout::run; ++i) elements[i] = select(column + i < k, values[i], 0.0F);
      values = concat(elements);
    }
    if (rows > n) values = select(row < n, values, 0.0F);
    const Value start = weights.data + row * weights.strides[0], rounded = cast(values, type);
    if (use == DenseFor::forward || !layout.format.has_order) return b.store(start + column, rounded);
    const Value order = b.load(packed.data + layout.order_offset() / 4 + column, PackedLayout::run);
    for (int i = 0; i < PackedLayout::run; ++i) {
      // Words with another tag hold no order.
      const Value is_moved = is_tagged && column + i < k;
      b.store(start + select(is_moved, order[i], column + i), rounded[i]);
    }
  });
  return {b.finish(), {std::to_string(divided_up(layout.n, 8) * along_k)}, {{"weights", to}}};
}

GemmCandidate dense_choice(const Target& target, const GemmSpec& dense, int units) {
  return rank_gemm(target, dense, {.schedule = GemmSchedule::tiles}, units).candidates.front();
}

BundleView as_batch(BundleView matrix) {
  matrix.extents.insert(matrix.extents.begin(), "1");
  matrix.strides.insert(matrix.strides.begin(), "0");
  return matrix;
}

BundleView whole_matrix(const std::string& name) {
  return {
      name, "0", {name + ".extents[0]", name + ".extents[1]"}, {name + ".strides[0]", name + ".strides[1]"}};
}

}  // namespace wavesmith::kernels
