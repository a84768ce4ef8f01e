#include "kernels/gemm/operands.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw Error(message);
}

void check_mx_types(const Target& target, const GemmSpec& spec) {
  if (!target.has(Feature::mx_products)) {
    throw Error(fmt::format("{} has no MX instruction; it exists on {}.\n  Use fp8 with block scales.",
                            target.name, Target::names_with(Feature::mx_products)));
  }
  require(is_mx(spec.a_scaling) && is_mx(spec.b_scaling), "if A or B has an MX format, both need one.");
  require(spec.accumulator() == f32,
          "the MX instruction accumulates in f32, so C, the bias and the inputs cannot hold f64.");
  for (const auto& [type, scaling] :
       {std::pair(spec.a.element, spec.a_scaling), {spec.b.element, spec.b_scaling}}) {
    if (scaling == Scaling::mx_fp8 ? type == e4m3 || type == e5m2 : type == u8) continue;
    throw Error(
        fmt::format("an MX operand holds e4m3 or e5m2 for `mx_fp8`, and u8 for the packed formats; not {}.",
                    name_of(type)));
  }
}

void check_input_types(const Target& target, const GemmSpec& spec) {
  const Scalar input = spec.a.element;
  require_dtype("a", input, std::array{bf16, f16, f32, f64, e4m3, e5m2, e4m3fnuz, e5m2fnuz, i8});
  require_dtype("b", spec.b.element, input);
  if (const std::optional<std::string> problem = target.fp8_mismatch(input)) throw Error(*problem);
  if (is_fp8(input) && !target.has(Feature::fp8_products)) {
    throw Error(
        fmt::format("{} has no fp8 products; they exist on {}.\n  Use bf16 or f16, or `quantized_linear` "
                    "with int8 weights.",
                    target.name, Target::names_with(Feature::fp8_products)));
  }
}

int k_axis(Side side) { return side == Side::a ? 2 : 1; }

// Whether a tile's loader can take the operand as it lies.
bool has_aligned_rows(const TensorFormat& format) {
  return format.alignment >= 16 && contiguous_axis_of(format) != 0 &&
         format.extent_multiple * byte_size(format.element) % 16 == 0;
}

}  // namespace

// M has no say, since one bundle serves every M with configurations of one kernel. A contiguous M does
// decide the alignment, which is why a batch-invariant product cannot depend on that.
bool uses_general_kernel(const GemmSpec& spec) {
  const bool is_plain = spec.a.element == spec.accumulator() && !spec.epilogue.gated &&
                        !spec.batch_invariant && !varies_along_k(spec.a_scaling) &&
                        !varies_along_k(spec.b_scaling);
  const bool is_aligned = has_aligned_rows(spec.a) && has_aligned_rows(spec.b) &&
                          !(spec.grouped && contiguous_axis_of(spec.a) != k_axis(Side::a));
  return is_wide(spec) && !(is_plain && is_aligned && std::min(spec.n, spec.k) >= least_wide_side);
}

void check_spec(const Target& target, const GemmSpec& spec) {
  const auto has_three_axes = [](const TensorFormat& format) {
    return format.rank == 3 && format.contiguous_axis.value_or(0) >= -3 &&
           format.contiguous_axis.value_or(0) < 3;
  };
  require(std::ranges::all_of(std::array{spec.a, spec.b, spec.c}, has_three_axes) &&
              std::ranges::all_of(spec.inputs, has_three_axes),
          "the formats of a GemmSpec have three axes each.");
  (is_mx(spec.a_scaling) || is_mx(spec.b_scaling) ? check_mx_types : check_input_types)(target, spec);
  if (std::min({spec.batches, spec.m, spec.n, spec.k}) < 0)
    throw Error("the sizes of a GemmSpec cannot be negative.");
  if (std::ssize(spec.inputs) != spec.epilogue.inputs || spec.epilogue.inputs > max_epilogue_inputs) {
    throw Error(fmt::format("the epilogue reads {} inputs, and {} are given. The limit is {}.",
                            spec.epilogue.inputs, spec.inputs.size(), max_epilogue_inputs));
  }
  std::ignore = specialization_of(spec);  // It checks the types.
  require(spec.c.element != i32 ||
              (spec.a.element == i8 && !spec.bias && !spec.reads_c && !spec.epilogue.function &&
               spec.a_scaling == Scaling::none && spec.b_scaling == Scaling::none && !spec.grouped),
          "an i32 result is the exact product of i8 operands, with no beta, bias, scales, epilogue or "
          "groups.\n  For those, "
          "give the result a floating-point type.");
  require(!spec.epilogue.gated || !spec.reads_c,
          "a gated epilogue takes no beta.\n  Pass C as one of its inputs.");
  require(!spec.grouped || spec.a_scaling != Scaling::block,
          "groups start at any row, so A cannot have scales for blocks of rows.\n  Use `row_block`.");
  require(!spec.epilogue.gated || spec.epilogue.function,
          "a gated epilogue needs a function, to join the halves.");
  require(!spec.fast_fp8_sums || (!varies_along_k(spec.a_scaling) && !varies_along_k(spec.b_scaling)),
          "scales that vary along K are applied to an f32 accumulator, so they cannot be combined with fast "
          "fp8 accumulation (`fast_fp8_sums`).");
}

bool needs_packing(const Target& target, const GemmSpec& spec, Side side) {
  if (is_wide(spec)) return false;
  const TensorFormat& format = side == Side::a ? spec.a : spec.b;
  const int size = byte_size(format.element);
  if (format.alignment < 16 || contiguous_axis_of(format) == 0) return true;
  // TMA masks each element. The pipelined kernel's loads mask whole vectors.
  const bool specialized = is_warp_specialized(target, spec);
  if (!specialized && format.extent_multiple * size % 16 != 0) return true;
  if (contiguous_axis_of(format) == k_axis(side)) return false;
  // wgmma, ldmatrix and the MX reads cannot transpose bytes.
  if (size == 1 && (target.has(Feature::ldmatrix) || is_mx(spec.a_scaling))) return true;
  // Nor can it transpose tf32, but the threads can read one of the two operands for it.
  if (size == 4 && specialized && side == Side::b && contiguous_axis_of(spec.a) != k_axis(Side::a) &&
      !needs_packing(target, spec, Side::a)) {
    return true;
  }
  // A group starts at any row, and the second half of a gated B at N/2. Those must be aligned too.
  return side == Side::a ? spec.grouped : spec.epilogue.gated && format.extent_multiple * size % 32 != 0;
}

GemmSpec packed_spec(const Target& target, GemmSpec spec) {
  const auto count_from_the_front = [](TensorFormat& format) {
    if (format.contiguous_axis) format.contiguous_axis = contiguous_axis_of(format);
  };
  for (TensorFormat* format : {&spec.a, &spec.b, &spec.c}) count_from_the_front(*format);
  std::ranges::for_each(spec.inputs, count_from_the_front);
  if (uses_general_kernel(spec)) {
    const auto drop_promises = [](TensorFormat& format) {
      format = {format.element, 3, format.contiguous_axis};
    };
    for (TensorFormat* format : {&spec.a, &spec.b, &spec.c}) drop_promises(*format);
    std::ranges::for_each(spec.inputs, drop_promises);
    return spec;
  }
  for (const Side side : {Side::a, Side::b}) {
    TensorFormat& format = side == Side::a ? spec.a : spec.b;
    const int vector = 16 / byte_size(format.element);
    if (needs_packing(target, spec, side)) {
      format = {format.element, 3, k_axis(side), 16, vector};
      if (spec.k <= usual_pitch_limit / 2) format.max_pitch = usual_pitch_limit;
    }
    if (side == Side::a || !spec.epilogue.gated || format.contiguous_axis == k_axis(side))
      format.extent_multiple = is_warp_specialized(target, spec) ? 1 : vector;
  }
  spec.c.extent_multiple = std::min(spec.c.extent_multiple, 16 / byte_size(spec.c.element));
  for (TensorFormat& format : spec.inputs)
    format.extent_multiple = std::min(format.extent_multiple, 16 / byte_size(format.element));
  if (target.has(Feature::buffer_instructions)) return spec;
  for (TensorFormat* format : {&spec.a, &spec.b, &spec.c}) format->max_pitch.reset();
  for (TensorFormat& format : spec.inputs) format.max_pitch.reset();
  return spec;
}

}  // namespace wavesmith::kernels

wavesmith::Scalar wavesmith::GemmSpec::accumulator() const {
  const auto is_f64 = [](const TensorFormat& format) { return format.element == f64; };
  return is_f64(a) || is_f64(c) || bias == f64 || std::ranges::any_of(inputs, is_f64) ? f64 : f32;
}
