// What a GEMM's arguments are, and what they let a kernel assume.
#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "kernels/gemm_config.hpp"

namespace wavesmith {
namespace {

// With pitches up to this, a tile of 256 rows of f32 spans less than 2 GiB, so AMD can use buffer
// instructions.
constexpr std::int64_t usual_pitch_limit = 1 << 21;

std::string shape_of(const Tensor& tensor) { return fmt::format("{}", fmt::join(tensor.extents, "×")); }

Tensor with_batch_axis(Tensor tensor) {
  if (tensor.extents.size() == 2) {
    tensor.extents.insert(tensor.extents.begin(), 1);
    tensor.strides.insert(tensor.strides.begin(), 0);
  }
  return tensor;
}

std::uint64_t magnitude(std::int64_t value) { return value < 0 ? -static_cast<std::uint64_t>(value) : value; }

// Passes every view whose axes nest, which is all that slicing and transposing can make.
void check_no_overlap(const Tensor& c) {
  std::array<int, 3> axes = {0, 1, 2};
  std::ranges::sort(axes, {}, [&](int axis) { return magnitude(c.strides[axis]); });
  std::uint64_t span = 1;
  for (const int axis : axes) {
    if (c.extents[axis] == 1) continue;
    if (magnitude(c.strides[axis]) < span) {
      throw Error(fmt::format("C's elements overlap: it is {} with strides ({}).", shape_of(c),
                              fmt::join(c.strides, ", ")));
    }
    span += magnitude(c.strides[axis]) * (c.extents[axis] - 1);
  }
}

std::uint64_t start_of(const Tensor& tensor, Scalar element) {
  return tensor.buffer.address() + static_cast<std::uint64_t>(tensor.offset) * byte_size(element);
}

TensorFormat format_of(const Tensor& tensor, Scalar element) {
  TensorFormat format{.element = element, .rank = 3, .contiguous_axis = std::nullopt};
  // Later choices win: an axis of one element is contiguous too, but gives no vectors.
  for (const bool needs_length : {false, true}) {
    for (const int axis : {1, 2}) {
      if (needs_length ? tensor.extents[axis] > 1 && tensor.strides[axis] == 1 : tensor.extents[axis] <= 1)
        format.contiguous_axis = axis;
    }
  }
  const int size = byte_size(element);
  std::uint64_t alignment = std::gcd<std::uint64_t>(16, start_of(tensor, element));
  format.max_pitch = usual_pitch_limit;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis == format.contiguous_axis) {
      format.extent_multiple = static_cast<int>(std::gcd<std::int64_t>(16 / size, tensor.extents[axis]));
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

}  // namespace

kernels::GemmTensors::GemmTensors(const GemmArguments& arguments)
    : a(with_batch_axis(arguments.a)), b(with_batch_axis(arguments.b)), c(with_batch_axis(arguments.c)) {
  const auto describe = [&] {
    return fmt::format("A is {}, B is {} and C is {}", shape_of(arguments.a), shape_of(arguments.b),
                       shape_of(arguments.c));
  };
  const std::size_t rank = arguments.a.extents.size();
  for (const Tensor* tensor : {&arguments.a, &arguments.b, &arguments.c}) {
    if ((rank != 2 && rank != 3) || tensor->extents.size() != rank || tensor->strides.size() != rank) {
      throw Error(describe() +
                  ".\n  All three need two axes, or all three need three, with a stride for each.");
    }
  }
  batches = a.extents[0];
  m = a.extents[1];
  k = a.extents[2];
  n = b.extents[2];
  check_extents(batches, m, n, k);
  if (b.extents != std::vector{batches, k, n} || c.extents != std::vector{batches, m, n}) {
    throw Error(describe() + ".\n  They must be M×K, K×N and M×N, with the same number of batches.");
  }
  if (!arguments.bias.is_null() && arguments.bias.size() != n) {
    throw Error(fmt::format("the bias has {} elements, and N is {}.", arguments.bias.size(), n));
  }
  if (batches == 0 || m == 0 || n == 0) return;
  check_no_overlap(c);
  const auto start = [](const Tensor& tensor) { return start_of(tensor, tensor.buffer.element()); };
  if (k > 0 && !c.buffer.is_null() && (start(c) == start(a) || start(c) == start(b))) {
    throw Error(
        "C is the same memory as A or B, which are still read while C is written.\n  Give C a buffer of its "
        "own.");
  }
}

GemmSpec GemmSpec::of(const GemmArguments& arguments) {
  const kernels::GemmTensors tensors(arguments);
  // A null buffer has no type, and its tensor no elements.
  const auto type_of = [](const Buffer& buffer, Scalar otherwise) {
    return buffer.is_null() ? otherwise : buffer.element();
  };
  const Scalar a_type = type_of(tensors.a.buffer, type_of(tensors.b.buffer, bf16));
  return {.m = tensors.m,
          .n = tensors.n,
          .k = tensors.k,
          .batches = tensors.batches,
          .a = format_of(tensors.a, a_type),
          .b = format_of(tensors.b, type_of(tensors.b.buffer, a_type)),
          .c = format_of(tensors.c, type_of(tensors.c.buffer, f32)),
          .bias = arguments.bias.is_null() ? std::nullopt : std::optional(arguments.bias.element()),
          .reads_c = arguments.beta != 0};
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
    return format_of(with_batch_axis(tensor), element);
  };
  return {.m = m,
          .n = n,
          .k = k,
          .a = format(m, k, layout[0], input),
          .b = format(k, n, layout[1], input),
          .c = format(m, n, 'n', output)};
}

}  // namespace wavesmith
