// Rounds a projection's input to fp8, with a scale for each row and block of K. Rows of the workspace that no
// slot has are left alone.
#include <fmt/core.h>

#include "kernels/moe/routing.hpp"
#include "kernels/quantize/quantizer.hpp"

namespace wavesmith::kernels::moe {

BundleLaunch quantize_launch(const Experts& experts, const Projection& projection) {
  constexpr int threads = 256, vector = 8, block_lanes = weight_block / vector;
  const int blocks_in_row = divided_up(projection.k, weight_block);
  const int alignment = projection.is_gated ? experts.x_alignment : 16;
  const Builder b("moe_quantize_for_" + projection.name, experts.target, {.threads = threads});
  const TensorParam input = b.tensor_param("input", {.element = experts.dtype, .alignment = alignment});
  const TensorParam output = b.tensor_param("output", {.element = experts.operand, .alignment = 16});
  const TensorParam scales = b.tensor_param("output_scales", {f32});
  follow_previous_kernel(b);

  const Value block = b.global_thread_id() / block_lanes;
  const Value index = cast(block / blocks_in_row, i32), k_block = cast(block % blocks_in_row, i32);
  Value row = index, exists = block < input.extents[0] * blocks_in_row;
  if (!projection.is_gated) {
    exists = ExpertIds(b, experts).expert_of(index) >= 0;
    row = b.load_if(exists, list_param(b, "row_of_slot") + index);
  }
  const Value column = k_block * weight_block + remainder_of(b.thread_id(), block_lanes) * vector;
  const Value is_inside = exists && column < projection.k;
  std::vector<Value> parts;
  const int width = std::max(alignment / 2, 1);
  for (int first = 0; first < vector; first += width)
    parts.push_back(b.load_if(is_inside, input.data + row * input.strides[0] + column + first, width));
  const Value values = cast(concat(parts), f32);

  const Quantizer quantizer{experts.operand, Scaling::row_block};
  Value largest = Quantizer::magnitude(values);
  for (int mask = 1; mask < block_lanes; mask *= 2) largest = max(largest, shuffle_xor(largest, mask));
  const Value scale = quantizer.scale(largest);
  b.store_if(is_inside, output.data + row * output.strides[0] + column, quantizer.encode(values, scale));
  b.store_if(exists && remainder_of(b.thread_id(), block_lanes) == 0,
             scales.data + row * scales.strides[0] + k_block, scale);
  return {b.finish(),
          {fmt::format("ceil_div({} * {}, {})", projection.is_gated ? "tokens" : "slots", blocks_in_row,
                       threads / block_lanes)}};
}

}  // namespace wavesmith::kernels::moe
