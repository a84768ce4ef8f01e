// The entry points of attention's kernels.
#include "kernels/attention/items.hpp"
#include "kernels/attention/starts.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {

Kernel build_attention(const Target& target, const AttentionConfig& config) {
  const Builder b(config.problem.is_paged() ? "paged_attention" : "attention", target,
                  {.threads = config.threads, .min_blocks_per_unit = config.min_blocks_per_unit});
  const Inputs inputs(b, config);
  switch (config.style) {
    case AttentionStyle::pipelined: pipelined_attention(inputs); break;
    case AttentionStyle::warp_specialized: specialized_attention(inputs); break;
    case AttentionStyle::latent: latent_attention(inputs); break;
  }
  return b.finish();
}

Kernel build_mask_summary(const Target& target, const AttentionConfig& config) {
  const Builder b("attention_mask_summary", target, {.threads = summary_block_waves * target.wave_size});
  const Mask mask(b, config);
  const Value queries = b.param("queries", i32);
  const Value keys = b.param("key_rows", i32);
  const Value pack = config.problem.packs_heads ? b.param("pack", i32) : b.constant(i32, 1);
  follow_previous_kernel(b);
  clear_item_counter(b, config);
  mask.summarize([&](const Value& sequence, const Value& pack_index, const Value& tile) {
    const int tile_rows = config.options.tile_queries;
    const Value zero = b.constant(i32, 0);
    return TileQueries{sequence,
                       pack_index * pack,
                       tile * tile_rows,
                       min(queries * pack - tile * tile_rows, tile_rows),
                       pack,
                       zero,
                       zero,
                       keys};
  });
  return b.finish();
}

// A wave copies a row. The copy's extents are 1 along the axes where the bias repeats.
Kernel build_bias_copy(const Target& target, const AttentionConfig& config) {
  constexpr int loads_in_flight = 8;
  const Builder b("attention_copy_bias", target, {.threads = summary_block_waves * target.wave_size});
  const Scalar element = config.problem.mask.value().element;
  const TensorParam from =
      b.tensor_param("given_mask", {.element = element, .rank = 4, .contiguous_axis = std::nullopt});
  const TensorParam to = b.tensor_param("copied_mask", {.element = element, .rank = 4});
  follow_previous_kernel(b);
  const Value row = b.block_id() * summary_block_waves + b.wave_id();
  const Value queries = cast(to.extents[2], i32);
  const Value heads = cast(to.extents[1], i32);
  const Value source =
      from.data + (row / queries / heads * from.strides[0] + row / queries % heads * from.strides[1] +
                   row % queries * from.strides[2]);
  const Value columns = select(row / queries / heads < to.extents[0], cast(to.extents[3], i32), 0);
  b.for_range(b.lane_id(), columns, loads_in_flight * target.wave_size, [&](const Value& first) {
    std::array<Value, loads_in_flight> elements;
    const auto key = [&](int i) { return first + i * target.wave_size; };
    for (int i = 0; i < loads_in_flight; ++i)
      elements.at(i) = b.load_if(key(i) < from.extents[3], source + key(i) * from.strides[3]);
    for (int i = 0; i < loads_in_flight; ++i)
      b.store_if(key(i) < columns, to.data + row * to.extents[3] + key(i), elements.at(i));
  });
  return b.finish();
}

Kernel build_starts_check(const Target& target, const AttentionConfig& config) {
  const Builder b("attention_check_starts", target, {.threads = 256});
  follow_previous_kernel(b);
  check_starts_on_device(
      b,
      {b.param("query_starts", pointer_to(i32)), b.param("key_starts", pointer_to(i32)),
       b.param("sequences", i32), b.param("key_rows", i32),
       b.tensor_param("o", output_format(target, config.problem)), b.param("log_sum_exp", pointer_to(f32))},
      b.options().threads);
  return b.finish();
}

}  // namespace wavesmith::kernels
