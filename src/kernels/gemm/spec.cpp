// What a GEMM's arguments let a kernel assume.
#include <algorithm>
#include <bit>
#include <numeric>

#include <fmt/format.h>

#include "kernels/gemm/definition.hpp"

namespace wavesmith {
namespace {

using namespace kernels;

std::optional<int> longest_contiguous_axis(const Tensor& tensor) {
  std::optional<int> found;
  // Later choices win: an axis of one element is contiguous too, but gives no vectors.
  for (const bool needs_length : {false, true}) {
    for (const int axis : {1, 2}) {
      if (needs_length ? tensor.extents[axis] > 1 && tensor.strides[axis] == 1 : tensor.extents[axis] <= 1)
        found = axis;
    }
  }
  return found;
}

// The fields that the bindings lack. The kernels are built from the whole spec.
Settings fields_of(const GemmSpec& spec) {
  Settings fields;
  fields.set("m", spec.m);
  fields.set("n", spec.n);
  fields.set("k", spec.k);
  fields.set("batches", spec.batches);
  fields.set("a_format", spec.a);
  fields.set("b_format", spec.b);
  fields.set("c_format", spec.c);
  for (std::size_t i = 0; i < spec.inputs.size(); ++i)
    fields.set(epilogue_input_name(i) + "_format", spec.inputs[i]);
  return fields;
}

// Powers of two up to 128, and from there four sizes to each doubling.
std::int64_t rounded_size(std::int64_t size) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
  if (size <= 128) return power;
  return size > 1 << 30 ? size : ceil_div(size, power / 8) * (power / 8);
}

// Multiples of 8 up to 128, and from there eight sizes to each doubling. Tiles are cut to fill the chip, so a
// plan is about as slow at a smaller M as at its own; and a tile that is taller than M loads slowly.
std::int64_t finely_rounded_size(std::int64_t size) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
  const std::int64_t unit = std::max<std::int64_t>(power / 16, 8);
  return size > 1 << 30 ? size : ceil_div(size, unit) * unit;
}

// Rows that straddle cache lines want other configurations, so the result is as aligned as K.
std::int64_t rounded_depth(std::int64_t k) {
  constexpr std::int64_t line = 64;
  const std::int64_t multiple = std::gcd(k, line);
  if (multiple == line) return k;
  return k < 4 * line || multiple < 8 ? rounded_size(k) : rounded_size(k) - multiple;
}

}  // namespace

TensorFormat kernels::format_of(const Tensor& tensor, Scalar element, std::optional<int> contiguous_axis) {
  TensorFormat format{.element = element,
                      .rank = 3,
                      .contiguous_axis = contiguous_axis ? contiguous_axis : longest_contiguous_axis(tensor)};
  const int size = byte_size(element);
  std::uint64_t alignment =
      std::gcd<std::uint64_t>(16, tensor.buffer.address() + static_cast<std::uint64_t>(tensor.offset) * size);
  format.max_pitch = usual_pitch_limit;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == format.contiguous_axis) {
      // Two vectors, so that each half of a gated B is whole vectors too.
      format.extent_multiple = static_cast<int>(std::gcd<std::int64_t>(32 / size, tensor.extents[axis]));
    } else if (axis > 0 || tensor.extents[axis] > 1) {
      const std::int64_t stride = tensor.strides[axis];
      // TMA cannot step backwards, and must not be chosen for such a view.
      alignment = std::gcd(alignment, static_cast<std::uint64_t>(stride < 0 ? 1 : stride) * size);
      if (axis > 0 && (stride < 0 || stride > usual_pitch_limit)) format.max_pitch.reset();
    }
  }
  format.alignment = static_cast<int>(alignment);
  return format;
}

Specialization kernels::specialize_gemm(const Call& call) {
  const auto format = [&](const std::string& name) { return format_of(call.tensor(name), call.dtype(name)); };
  GemmSpec spec{.m = call.axis("m"),
                .n = call.axis("n"),
                .k = call.axis("depth"),
                .batches = call.axis("batches"),
                .a = format("a"),
                .b = format("b"),
                .c = format("c"),
                .bias = call.has("bias") ? std::optional(call.dtype("bias")) : std::nullopt,
                .reads_c = call.has("beta"),
                .a_scaling = static_cast<Scaling>(call.choice_index("a_scaling")),
                .b_scaling = static_cast<Scaling>(call.choice_index("b_scaling")),
                .grouped = call.has("group_sizes"),
                .fast_fp8_sums = call.flag("fast_fp8_accumulation"),
                .batch_invariant = call.flag("batch_invariant"),
                .tf32 = call.flag("tf32")};
  for (int i = 0; i < max_epilogue_inputs && call.has(epilogue_input_name(i)); ++i)
    spec.inputs.push_back(format(epilogue_input_name(i)));
  spec.epilogue = epilogue_of(call);
  return Specialization(call, fields_of(spec), spec);
}

Specialization kernels::shared_gemm(const Specialization& exact, std::int64_t m) {
  GemmSpec spec = exact.as<GemmSpec>();
  m = std::max<std::int64_t>(m, 8);
  // The sizes of groups are guessed anyway.
  spec.m = spec.grouped ? rounded_size(m) : finely_rounded_size(m);
  spec.batches = rounded_size(spec.batches);
  // Weights keep their sizes, which are nearly always such multiples.
  if (spec.n % 64 != 0 && !straddles_scale_blocks(spec))
    spec.n = spec.n <= 128 ? rounded_size(spec.n) : finely_rounded_size(spec.n);
  spec.k = rounded_depth(spec.k);
  return Specialization(exact, fields_of(spec), spec);
}

void kernels::set_gemm_attributes(Call& call, Scaling a, Scaling b, const Epilogue& epilogue) {
  for (const auto& [name, scaling] : {std::pair("a_scaling", a), {"b_scaling", b}}) {
    const auto index = static_cast<std::size_t>(scaling);
    call.set(name, index < scaling_names.size() ? scaling_names[index] : std::to_string(index));
  }
  if (epilogue.function) call.set("epilogue_function", Code{epilogue.function});
  call.set("gated", epilogue.gated);
}

Specialization specialization_of(const GemmSpec& spec) {
  Call like(gemm_operator());
  like.declare("a", spec.a.element).declare("b", spec.b.element).declare("c", spec.c.element);
  if (spec.reads_c) like.set("beta", 1.0);
  if (spec.bias) like.declare("bias", *spec.bias);
  for (const auto& [name, scaling] : {std::pair("a_scales", spec.a_scaling), {"b_scales", spec.b_scaling}}) {
    if (scaling != Scaling::none) like.declare(name, is_mx(spec.a_scaling) ? u8 : f32);
  }
  require_few_inputs(spec.inputs.size());
  for (std::size_t i = 0; i < spec.inputs.size(); ++i)
    like.declare(epilogue_input_name(i), spec.inputs[i].element);
  if (spec.grouped) like.declare("group_sizes", i32);
  set_gemm_attributes(like, spec.a_scaling, spec.b_scaling, spec.epilogue);
  like.set("fast_fp8_accumulation", spec.fast_fp8_sums)
      .set("batch_invariant", spec.batch_invariant)
      .set("tf32", spec.tf32);
  return Specialization(like, fields_of(spec), spec);
}

GemmSpec GemmSpec::dense(std::int64_t m, std::int64_t n, std::int64_t k, Scalar input, Scalar output,
                         std::string_view layout) {
  if (layout.size() != 2 || layout.find_first_not_of("nt") != std::string_view::npos) {
    throw Error(fmt::format("\"{}\" is not a layout.\n  The layouts are nn, nt, tn and tt.", layout));
  }
  if (std::min({m, n, k}) < 0 || std::max({m, n, k}) > max_gemm_extent)
    throw Error(
        fmt::format("M, N and K are each 0 to {}; these are {}, {} and {}.", max_gemm_extent, m, n, k));
  const auto format = [](std::int64_t rows, std::int64_t columns, char letter, Scalar element) {
    const Tensor tensor = letter == 'n' ? Tensor::dense({}, {1, rows, columns})
                                        : Tensor::dense({}, {1, columns, rows}).transposed();
    return format_of(tensor, element, letter == 'n' ? 2 : 1);
  };
  return {.m = m,
          .n = n,
          .k = k,
          .a = format(m, k, layout[0], input),
          .b = format(k, n, layout[1], input),
          .c = format(m, n, 'n', output)};
}

}  // namespace wavesmith
