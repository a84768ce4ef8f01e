// Many tokens, on chips whose matrix instructions cannot overlap the unpacking: the weights are unpacked
// once, into the workspace, and the dense GEMM multiplies them.
#include <cmath>

#include "kernels/gemm/variant.hpp"
#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/codes.hpp"
#include "kernels/quantized_linear/definition.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// A thread takes one run of one row. A block's threads cover a row group for 8 steps.
BundleLaunch dequantize_launch(const Target& target, const PackedLayout& layout, Scalar type,
                               const BundleView& to) {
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
  wait_for_inputs(b);
  const Value is_tagged = has_tag(b, layout, packed.data);
  b.when(row < static_cast<int>(layout.n) && step < static_cast<int>(layout.steps()), [&] {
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
      for (int i = 0; i < PackedLayout::run; ++i)
        elements[i] = select(column + i < static_cast<int>(layout.k), values[i], 0.0F);
      values = concat(elements);
    }
    b.store(weights.data + row * weights.strides[0] + column, cast(values, type));
  });
  return {b.finish(), {std::to_string(divided_up(layout.n, 8) * along_k)}, {{"weights", to}}};
}

GemmSpec dense_spec(const Specialization& spec) {
  const auto& own = spec.as<QuantizedLinearSpec>();
  const StreamProblem problem = quantized_problem(spec);
  const auto like_y = [&](const std::string& name, bool has_vectors) {
    const Scalar element = spec.dtype(name);
    return has_vectors ? TensorFormat{element, 3, 2, own.y_vector * byte_size(element), own.y_vector}
                       : TensorFormat{element, 3, std::nullopt};
  };
  GemmSpec dense{.m = std::max<std::int64_t>(own.m, 1),
                 .n = problem.n,
                 .k = divided_up(problem.k, 8) * 8,
                 .a = {problem.activation, 3, 2, 16, 8, usual_pitch_limit},
                 .b = {problem.activation, 3, 1, 16, 8, usual_pitch_limit},
                 .c = like_y("y", true),
                 .bias = spec.has("bias") ? std::optional(spec.dtype("bias")) : std::nullopt};
  dense.epilogue = epilogue_of(spec);
  for (int i = 0; i < dense.epilogue.inputs; ++i)
    dense.inputs.push_back(like_y(epilogue_input_name(i), own.has_vector_inputs));
  return dense;
}

// With a block for each tile, the GEMM needs no workspace of its own.
GemmCandidate dense_choice(const Target& target, const GemmSpec& dense, int units) {
  return rank_gemm(target, dense, {.schedule = GemmSchedule::tiles}, units).candidates.front();
}

// A matrix with the GEMM's batch axis before it.
BundleView as_batch(BundleView matrix) {
  matrix.extents.insert(matrix.extents.begin(), "1");
  matrix.strides.insert(matrix.strides.begin(), "0");
  return matrix;
}

BundleView whole(const std::string& name) {
  return {
      name, "0", {name + ".extents[0]", name + ".extents[1]"}, {name + ".strides[0]", name + ".strides[1]"}};
}

}  // namespace

Candidate dequantized_candidate(const Target& target, const Specialization& spec, int units) {
  const GemmSpec dense = dense_spec(spec);
  const double bytes = static_cast<double>(dense.n * dense.k) * (2 + quantized_problem(spec).bits() / 8.0);
  const double unpacking = (4000 + memory_cycles(target, bytes)) * 1e-6 / target.rates.megahertz;
  return {Settings::parse("dequantize=1"),
          unpacking + dense_choice(target, dense, units).seconds,
          {"dequantize"}};
}

BundleVariant quantized_linear_by_gemm(const Target& target, const Specialization& spec) {
  const PackedLayout layout = quantized_problem(spec).layout(target).value();
  const GemmSpec dense = dense_spec(spec);
  BundleVariant variant = gemm_variant(
      target, dense,
      choose_config(target, {target.compute_units}, dense, dense_choice(target, dense, 0).options));
  const Formula n = std::to_string(layout.n), depth = std::to_string(dense.k),
                stride = std::to_string(layout.steps() * PackedLayout::step);
  variant.name = "dequantize, then GEMM";
  variant.definitions.insert(variant.definitions.begin(), {{"batches", "1"}, {"n", n}, {"depth", depth}});
  variant.workspace_bytes = fmt::format("2 * {} * {}", n, stride);

  auto& arguments = variant.launches.at(0).arguments;
  arguments["alpha"] = "1";
  arguments["a"] = as_batch(whole("x"));
  arguments["b"] = as_batch({.extents = {depth, n}, .strides = {"1", stride}});
  arguments["c"] = as_batch(whole("y"));
  for (int i = 0; i < dense.epilogue.inputs; ++i)
    arguments[epilogue_input_name(i)] = as_batch(whole(epilogue_input_name(i)));
  if (!quantized_problem(spec).can_copy_x) {
    const BundleView ordered{
        .offset_bytes = variant.workspace_bytes, .extents = {"m", depth}, .strides = {stride, "1"}};
    arguments["a"] = as_batch(ordered);
    variant.workspace_bytes += fmt::format(" + 2 * m * {}", stride);
    variant.launches.insert(variant.launches.begin(), order_x(target, spec, ordered));
  }
  variant.launches.insert(
      variant.launches.begin(),
      dequantize_launch(target, layout, dense.a.element, {.extents = {n, stride}, .strides = {stride, "1"}}));
  return variant;
}

}  // namespace wavesmith::kernels
