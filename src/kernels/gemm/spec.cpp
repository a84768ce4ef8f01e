// What a GEMM's arguments are, and what they let a kernel assume.
#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "kernels/gemm/operands.hpp"
#include "kernels/tensors.hpp"

namespace wavesmith {
namespace {

using kernels::element_or;
using kernels::magnitude;
using kernels::shape_text;
using kernels::usual_pitch_limit;

Tensor with_batch_axis(const Tensor& tensor) {
  if (tensor.extents.size() != 2 || tensor.strides.size() != 2) return tensor;
  return {tensor.buffer,
          {1, tensor.extents[0], tensor.extents[1]},
          {0, tensor.strides[0], tensor.strides[1]},
          tensor.offset};
}

// Of a tensor with two axes or three.
struct Extents {
  explicit Extents(const Tensor& tensor)
      : batches(tensor.extents.size() == 3 ? tensor.extents[0] : 1),
        rows(tensor.extents.rbegin()[1]),
        columns(tensor.extents.back()) {}

  std::int64_t batches, rows, columns;
};

std::uint64_t start_of(const Tensor& tensor, Scalar element) {
  return tensor.buffer.address() + static_cast<std::uint64_t>(tensor.offset) * byte_size(element);
}

std::optional<int> contiguous_axis_of(const Tensor& tensor) {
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

TensorFormat format_of(const Tensor& given, Scalar element, std::optional<int> contiguous_axis = {}) {
  const Tensor tensor = with_batch_axis(given);
  TensorFormat format{.element = element,
                      .rank = 3,
                      .contiguous_axis = contiguous_axis ? contiguous_axis : contiguous_axis_of(tensor)};
  const int size = byte_size(element);
  std::uint64_t alignment = std::gcd<std::uint64_t>(16, start_of(tensor, element));
  format.max_pitch = usual_pitch_limit;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == format.contiguous_axis) {
      // Two vectors, so that each half of a gated B is whole vectors too.
      format.extent_multiple = static_cast<int>(std::gcd<std::int64_t>(32 / size, tensor.extents[axis]));
    } else if (axis > 0 || tensor.extents[axis] > 1) {
      const std::int64_t stride = tensor.strides[axis];
      // TMA cannot step backwards, and must not be chosen for such a view.
      alignment = std::gcd(alignment, (stride < 0 ? 1 : magnitude(stride)) * size);
      if (axis > 0 && (stride < 0 || stride > usual_pitch_limit)) format.max_pitch.reset();
    }
  }
  format.alignment = static_cast<int>(alignment);
  return format;
}

void check_extents(std::int64_t batches, std::int64_t m, std::int64_t n, std::int64_t k) {
  if (std::min({batches, m, n, k}) >= 0 && std::max({batches, m, n, k}) <= kernels::max_gemm_extent) return;
  throw Error(fmt::format("M, N, K and the batch count are each 0 to {}; these are {}, {}, {} and {}.",
                          kernels::max_gemm_extent, m, n, k, batches));
}

// The elements along K of an operand whose tensor has `stored` of its own there.
std::int64_t depth_of(std::int64_t stored, Scaling scaling, char name) {
  if (!kernels::is_mx(scaling)) return stored;
  const int block_bytes = kernels::mx_block * kernels::element_bits(u8, scaling) / 8;
  if (stored % block_bytes != 0) {
    throw Error(
        fmt::format("{} has {} bytes along K, which is not whole MX blocks of {} elements in {} bytes.", name,
                    stored, kernels::mx_block, block_bytes));
  }
  return std::min(stored / block_bytes, kernels::max_gemm_extent) * kernels::mx_block;
}

// `rows` is M or N. The result is shaped like the operand.
Tensor checked_scales(const GemmScales& scales, char name, std::int64_t batches, std::int64_t rows,
                      std::int64_t k) {
  const Scaling scaling = scales.scaling;
  if (scaling == Scaling::none) {
    if (scales.values.buffer.is_null()) return {};
    throw Error(
        fmt::format("{} has scales, and their `scaling` is `none`.\n  Say which elements share one.", name));
  }
  const int k_block = kernels::is_mx(scaling) ? kernels::mx_block : kernels::scale_block;
  std::vector<std::int64_t> wanted = {batches,
                                      scaling == Scaling::block ? ceil_div(rows, kernels::scale_block) : rows,
                                      kernels::varies_along_k(scaling) ? ceil_div(k, k_block) : 1};
  if (scaling == Scaling::tensor) wanted[1] = 1;
  if (name == 'B') std::swap(wanted[1], wanted[2]);
  Tensor values = with_batch_axis(scales.values);
  if (scales.values.extents.size() == 2) values.extents[0] = batches;
  if (values.extents != wanted || values.strides.size() != 3) {
    throw Error(fmt::format("{}'s scales must be {}×{}, or {} with a batch axis; they are {}.", name,
                            wanted[1], wanted[2], fmt::join(wanted, "×"), shape_text(scales.values)));
  }
  return values;
}

void check_ranks(const GemmArguments& arguments, const std::function<std::string()>& describe) {
  const auto has_rank = [](const Tensor& tensor, std::size_t rank) {
    return tensor.extents.size() == rank && tensor.strides.size() == rank;
  };
  if (!arguments.group_sizes.is_null()) {
    if (has_rank(arguments.a, 2) && has_rank(arguments.b, 3) && has_rank(arguments.c, 2)) return;
    throw Error(describe() + ".\n  With groups, A and C have two axes, and B has three.");
  }
  const std::size_t rank = arguments.a.extents.size() == 2 ? 2 : 3;
  if (has_rank(arguments.a, rank) && has_rank(arguments.b, rank) && has_rank(arguments.c, rank)) return;
  throw Error(describe() + ".\n  All three need two axes, or all three need three, with a stride for each.");
}

void check_inputs(const GemmArguments& arguments) {
  for (int index = 0; const Tensor& input : arguments.inputs) {
    if (input.extents != arguments.c.extents || input.strides.size() != input.extents.size()) {
      throw Error(fmt::format(
          "input {} is {}, and C is {}.\n  Give it C's extents, and a stride of 0 where it repeats.", index,
          shape_text(input), shape_text(arguments.c)));
    }
    ++index;
  }
}

}  // namespace

kernels::GemmSizes::GemmSizes(const GemmArguments& arguments, bool gated) {
  const auto describe = [&] {
    return fmt::format("A is {}, B is {} and C is {}", shape_text(arguments.a), shape_text(arguments.b),
                       shape_text(arguments.c));
  };
  check_ranks(arguments, describe);
  const bool grouped = !arguments.group_sizes.is_null();
  const Extents a(arguments.a);
  const Extents b(arguments.b);
  const Extents c(arguments.c);
  batches = b.batches;
  m = a.rows;
  k = depth_of(a.columns, arguments.a_scales.scaling, 'A');
  n = b.columns;
  check_extents(batches, m, n, k);
  if (depth_of(b.rows, arguments.b_scales.scaling, 'B') != k || (!grouped && a.batches != batches) ||
      c.batches != a.batches || c.rows != m || (gated ? n - c.columns : n) != c.columns) {
    throw Error(fmt::format("{}.\n  They must be M×K, K×N and M×{}, with the same number of batches.",
                            describe(), gated ? "N/2" : "N"));
  }
  if (grouped && arguments.group_sizes.size() != batches)
    throw Error(
        fmt::format("there are {} group sizes, and B has {} groups.", arguments.group_sizes.size(), batches));
  if (!arguments.bias.is_null() && arguments.bias.size() != (grouped ? batches * n : n)) {
    throw Error(fmt::format("the bias has {} elements, and N is {}{}.", arguments.bias.size(), n,
                            grouped ? fmt::format(" in each of {} groups", batches) : ""));
  }
  a_scales = checked_scales(arguments.a_scales, 'A', a.batches, m, k);
  b_scales = checked_scales(arguments.b_scales, 'B', batches, n, k);
  check_inputs(arguments);
}

GemmSpec GemmSpec::of(const GemmArguments& arguments, Epilogue epilogue) {
  const kernels::GemmSizes sizes(arguments, epilogue.gated);
  const Scalar a_type = element_or(arguments.a, element_or(arguments.b, bf16));
  GemmSpec spec{.m = sizes.m,
                .n = sizes.n,
                .k = sizes.k,
                .batches = sizes.batches,
                .a = format_of(arguments.a, a_type),
                .b = format_of(arguments.b, element_or(arguments.b, a_type)),
                .c = format_of(arguments.c, element_or(arguments.c, f32)),
                .bias = arguments.bias.is_null() ? std::nullopt : std::optional(arguments.bias.element()),
                .reads_c = arguments.beta != 0,
                .a_scaling = arguments.a_scales.scaling,
                .b_scaling = arguments.b_scales.scaling,
                .grouped = !arguments.group_sizes.is_null(),
                .epilogue = std::move(epilogue)};
  for (const Tensor& input : arguments.inputs)
    spec.inputs.push_back(format_of(input, element_or(input, f32)));
  return spec;
}

GemmSpec GemmSpec::dense(std::int64_t m, std::int64_t n, std::int64_t k, Scalar input, Scalar output,
                         std::string_view layout) {
  if (layout.size() != 2 || layout.find_first_not_of("nt") != std::string_view::npos) {
    throw Error(fmt::format("\"{}\" is not a layout.\n  The layouts are nn, nt, tn and tt.", layout));
  }
  check_extents(1, m, n, k);
  const auto format = [](std::int64_t rows, std::int64_t columns, char letter, Scalar element) {
    const Tensor tensor =
        letter == 'n' ? Tensor::dense({}, {rows, columns}) : Tensor::dense({}, {columns, rows}).transposed();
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
