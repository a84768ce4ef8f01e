// `gemm`, `attention` and the kernels behind wavesmith.torch: from arrays of any shape to a kernel's
// arguments.

#include <algorithm>

#include <fmt/core.h>

#include "plans.hpp"
#include "precision.hpp"

namespace wavesmith::python {
namespace {

// The tensor with the axes that it lacks put in front, and those of one element repeated. False if it does
// not fit.
bool broadcast_to(Tensor& tensor, const Sizes& extents) {
  if (tensor.extents.size() > extents.size()) return false;
  const std::size_t missing = extents.size() - tensor.extents.size();
  tensor.extents.insert(tensor.extents.begin(), missing, 1);
  tensor.strides.insert(tensor.strides.begin(), missing, 0);
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (tensor.extents[axis] == extents[axis]) continue;
    if (tensor.extents[axis] != 1) return false;
    tensor.extents[axis] = extents[axis];
    tensor.strides[axis] = 0;
  }
  return true;
}

// So that the new axis has `later` axes after it.
void insert_unit_axis(Tensor& tensor, int later) {
  tensor.extents.insert(tensor.extents.end() - later, 1);
  tensor.strides.insert(tensor.strides.end() - later, 0);
}

void erase_axis(Tensor& tensor, std::size_t axis) {
  tensor.extents.erase(tensor.extents.begin() + static_cast<std::ptrdiff_t>(axis));
  tensor.strides.erase(tensor.strides.begin() + static_cast<std::ptrdiff_t>(axis));
}

bool can_merge(const Tensor& tensor, std::size_t outer) {
  return tensor.extents[outer] == 1 || tensor.extents[outer + 1] == 1 ||
         tensor.strides[outer] == tensor.strides[outer + 1] * tensor.extents[outer + 1];
}

// Makes one axis of `outer` and the next.
void merge_axes(Tensor& tensor, std::size_t outer) {
  if (tensor.extents[outer + 1] == 1) tensor.strides[outer + 1] = tensor.strides[outer];
  tensor.extents[outer + 1] *= tensor.extents[outer];
  erase_axis(tensor, outer);
}

// As NumPy's matmul: a vector is a row on the left and a column on the right, and batch axes are broadcast.
Sizes product_extents(const Array& a, const Array& b) {
  const auto refuse = [&](std::string_view rule) {
    throw Error(fmt::format("{} and {}.\n  {}", a.describe(), b.describe(), rule));
  };
  if (a.rank() == 0 || b.rank() == 0 || a.extents.back() != b.extents[std::max(b.rank() - 2, 0)])
    refuse("They must be (..., M, K) and (..., K, N).");
  Sizes extents(std::max({a.rank(), b.rank(), 2}) - 2, 1);
  for (const Array* operand : {&a, &b}) {
    for (int back = 0; back < operand->rank() - 2; ++back) {
      const std::int64_t given = operand->extents.rbegin()[back + 2];
      std::int64_t& extent = extents.rbegin()[back];
      if (given != 1 && extent != 1 && given != extent) refuse("Their batch axes must be alike, or 1.");
      if (given != 1) extent = given;
    }
  }
  if (a.rank() > 1) extents.push_back(a.extents.rbegin()[1]);
  if (b.rank() > 1) extents.push_back(b.extents.back());
  return extents;
}

// The tensors have the same batch axes. A launch takes one, so the others join M or each other where the
// strides allow, and are otherwise looped over.
void multiply_batches(ArrayCall& call, GemmArguments& arguments) {
  Tensor &b = arguments.b, &c = arguments.c;
  if (c.extents.size() == 2) return run_gemm(call, arguments);
  std::vector<Tensor*> with_rows = {&arguments.a, &c};
  for (Tensor& input : arguments.inputs) with_rows.push_back(&input);
  const auto all_merge = [&](std::size_t outer) {
    return std::ranges::all_of(with_rows, [&](const Tensor* tensor) { return can_merge(*tensor, outer); });
  };
  for (std::size_t outer = c.extents.size() - 2; outer-- > 0;) {
    const bool joins_rows = outer + 3 == c.extents.size();
    const bool suits_b = joins_rows ? b.extents[outer] == 1 || b.strides[outer] == 0 : can_merge(b, outer);
    if (!suits_b || !all_merge(outer)) continue;
    for (Tensor* tensor : with_rows) merge_axes(*tensor, outer);
    (joins_rows ? erase_axis : merge_axes)(b, outer);
  }
  if (c.extents.size() <= 3) return run_gemm(call, arguments);

  for (std::int64_t index = 0; index < c.extents[0]; ++index) {
    GemmArguments part = arguments;
    const auto select = [&](Tensor& tensor) {
      tensor.offset += index * tensor.strides[0];
      erase_axis(tensor, 0);
    };
    for (Tensor* tensor : {&part.a, &part.b, &part.c}) select(*tensor);
    std::ranges::for_each(part.inputs, select);
    multiply_batches(call, part);
  }
}

std::string shape_text(const Sizes& extents) {
  return Array{.name = "the product", .extents = extents}.describe();
}

// One that is not a contiguous row is added by the epilogue.
void add_bias(GemmArguments& arguments, Tensor bias, const Array& given, const Sizes& product,
              bool has_columns) {
  if (has_columns && given.rank() == 1 && given.extents[0] == product.back() && bias.strides[0] == 1) {
    arguments.bias = std::move(bias.buffer);
  } else if (broadcast_to(bias, product)) {
    arguments.inputs.push_back(std::move(bias));
  } else {
    throw Error(fmt::format("{} and {}.\n  The bias must be (N,), or broadcast to the product.",
                            given.describe(), shape_text(product)));
  }
}

// A result is converted by its copy to the host, or on a GPU by `finished_result`.
Array new_result(ArrayCall& call, const Sizes& extents, const Precision& precision) {
  return call.create(extents, call.is_on_host() ? precision.result : precision.written);
}

nb::object finished_result(ArrayCall& call, const Array& out, Scalar element) {
  call.finish();
  return out.element == element ? out.object : call.converted_on_gpu(out, element).object;
}

nb::object multiply_arrays(ArrayCall& call, const Array& a, const Array& b, nb::handle bias_object,
                           nb::handle out_object, std::optional<Scalar> dtype) {
  std::optional<Array> given_bias;
  const Array* bias = bias_object.is_none() ? nullptr : &given_bias.emplace(call.read(bias_object, "bias"));
  Precision precision = gemm_precision(call, a, b, bias, dtype);
  const Sizes product = product_extents(a, b);
  const Array out = out_object.is_none() ? new_result(call, product, precision)
                                         : call.read_output(out_object, "out", {&a, &b, bias});
  if (out.extents != product) throw Error(fmt::format("{}, and {}.", out.describe(), shape_text(product)));
  require_result_type(out);
  if (!out_object.is_none()) precision.written = precision.result = out.element;

  GemmArguments arguments{.a = gemm_operand(call, a, precision.operands, dtype.has_value()),
                          .b = gemm_operand(call, b, precision.operands, dtype.has_value()),
                          .c = call.output(out, precision.written)};
  if (bias != nullptr) add_bias(arguments, call.input(*bias, bias_type(*bias)), *bias, product, b.rank() > 1);
  if (!dtype) require_exact_product(a, b, bias);
  if (out.is_empty()) return finished_result(call, out, precision.result);

  const auto restore_axis = [&](Tensor& operand, int later) {
    insert_unit_axis(operand, later);
    insert_unit_axis(arguments.c, later);
    for (Tensor& input : arguments.inputs) insert_unit_axis(input, later);
  };
  if (b.rank() == 1) restore_axis(arguments.b, 0);
  if (a.rank() == 1) restore_axis(arguments.a, 1);
  if (arguments.c.extents.size() > 2) {
    for (Tensor* operand : {&arguments.a, &arguments.b}) {
      Sizes extents = arguments.c.extents;
      std::copy_n(operand->extents.rbegin(), 2, extents.rbegin());
      broadcast_to(*operand, extents);
    }
  }
  multiply_batches(call, arguments);
  return finished_result(call, out, precision.result);
}

nb::object gemm_of_arrays(nb::handle a_object, nb::handle b_object, nb::handle bias, nb::handle out,
                          nb::handle device, nb::handle dtype) {
  ArrayCall call(a_object, "a", device);
  const Array a = call.read(a_object, "a");
  return multiply_arrays(call, a, call.read(b_object, "b"), bias, out, to_element(dtype));
}

// For wavesmith.torch, which has checked that the tensors hold one floating-point type.
nb::object linear_of_arrays(nb::handle input_object, nb::handle weight_object, nb::handle bias,
                            nb::handle device) {
  ArrayCall call(input_object, "input", device);
  const Array input = call.read(input_object, "input");
  Array weight = call.read(weight_object, "weight");
  std::ranges::reverse(weight.extents);
  std::ranges::reverse(weight.strides);
  return multiply_arrays(call, input, weight, bias, nb::none(), std::nullopt);
}

// One query would leave most of the chip idle, so the decode kernel cuts the keys among it. To that kernel
// the batch is one sequence with many heads, and each key a page; its table and length are then counting
// numbers.
bool try_decode(ArrayCall& call, const AttentionArguments& given) {
  constexpr std::int64_t least_keys = 768;  // On an H100, fewer do not repay its second launch.
  constexpr std::int64_t most_heads = 65535;
  const std::int64_t keys = given.k.extents[2];
  const bool fills_chip = given.k.extents[0] * given.k.extents[1] * 2 > call.device().compute_units();
  if (fills_chip || keys < least_keys || keys >= counting_numbers ||
      given.q.extents[0] * given.q.extents[1] > most_heads)
    return false;
  PagedDecodeArguments arguments{
      .q = given.q, .k = given.k, .v = given.v, .o = given.o, .scale = given.scale};
  for (Tensor* tensor : {&arguments.q, &arguments.k, &arguments.v, &arguments.o}) {
    if (!can_merge(*tensor, 0)) return false;
    merge_axes(*tensor, 0);
    std::swap(tensor->extents[0], tensor->extents[1]);
    std::swap(tensor->strides[0], tensor->strides[1]);
  }
  insert_unit_axis(arguments.k, 1);
  insert_unit_axis(arguments.v, 1);
  const Buffer numbers = counting_buffer(call);
  arguments.page_table = Tensor::dense(numbers, {1, keys});
  arguments.lengths = numbers.slice(keys, 1);
  run_decode(call, arguments);
  return true;
}

void attend(ArrayCall& call, AttentionArguments& arguments, Causal causal) {
  const AttentionSpec spec = AttentionSpec::of(arguments);  // It checks the shapes.
  if (spec.queries != 1 || causal == Causal::first_key || arguments.q.is_empty())
    return run_attention(call, arguments, causal);
  // A lone query that is aligned with the last key sees them all.
  if (spec.alignment >= 16 && try_decode(call, arguments)) return;
  // The heads that share a key head become its queries, so that its keys are read once.
  const std::int64_t key_heads = arguments.k.extents[1];
  for (Tensor* tensor : {&arguments.q, &arguments.o}) {
    tensor->extents[2] = std::exchange(tensor->extents[1], key_heads) / key_heads;
    tensor->strides[2] = tensor->strides[1];
    tensor->strides[1] *= tensor->extents[2];
  }
  run_attention(call, arguments, Causal::none);
}

nb::object attention_of_arrays(nb::handle q_object, nb::handle k_object, nb::handle v_object,
                               nb::handle out_object, Causal causal, std::optional<float> scale,
                               nb::handle device, std::optional<Scalar> dtype) {
  ArrayCall call(q_object, "q", device);
  const Array q = call.read(q_object, "q");
  const Array k = call.read(k_object, "k");
  const Array v = call.read(v_object, "v");
  const Precision precision = attention_precision(q, k, v, dtype);
  const Scalar element = precision.operands;
  if (q.rank() < 2 || q.rank() > 4 || k.rank() != q.rank() || v.rank() != q.rank()) {
    throw Error(
        fmt::format("{}, {} and {}.\n  They must be (batch, heads, length, head size), or all lack the first "
                    "one or two axes.",
                    q.describe(), k.describe(), v.describe()));
  }
  const Array out =
      out_object.is_none() ? new_result(call, q.extents, precision) : call.read_fresh(out_object, "out");
  AttentionArguments arguments{.q = call.input(q, element, true),
                               .k = call.input(k, element, true),
                               .v = call.input(v, element, true),
                               .o = call.output(out, precision.written),
                               .scale = scale};
  for (Tensor* tensor : {&arguments.q, &arguments.k, &arguments.v, &arguments.o}) {
    for (int rank = q.rank(); rank < 4; ++rank) insert_unit_axis(*tensor, rank);
  }
  attend(call, arguments, causal);
  return finished_result(call, out, precision.result);
}

// For wavesmith.torch: `x` is a matrix, and `weight` and `out` are contiguous, whatever their shapes.
void rms_norm_of_arrays(nb::handle x_object, nb::handle weight_object, nb::handle out_object, float epsilon,
                        nb::handle device) {
  ArrayCall call(x_object, "input", device);
  const Array x = call.read(x_object, "input");
  const Array out = call.read_fresh(out_object, "out");
  NormArguments arguments{.x = call.input(x, x.element),
                          .y = Tensor::dense(call.output(out, out.element).buffer, x.extents),
                          .epsilon = epsilon};
  std::optional<Array> weight;
  if (!weight_object.is_none()) {
    weight = call.read(weight_object, "weight");
    arguments.weight = call.input(*weight, weight->element).buffer;
  }
  run_rms_norm(call, arguments);
  call.finish();
}

}  // namespace

void bind_operators(nb::module_& m) {
  m.def("gemm", &gemm_of_arrays, "a"_a, "b"_a, "bias"_a = nb::none(), "out"_a = nb::none(),
        "device"_a = nb::none(), nb::kw_only(), "dtype"_a = nb::none(), AwaitedAtExit(),
        nb::sig("def gemm(a: typing.Any, b: typing.Any, bias: typing.Any = None, out: typing.Any = None, "
                "device: str | Device | None = None, *, dtype: object = None) -> typing.Any"),
        R"(a @ b + bias, for any arrays with DLPack. The shapes are those of `numpy.matmul`.

Arrays on a GPU are used in place, on their framework's current stream. Arrays on the host go to `device`,
by default "auto". The operands keep their precision, and are summed in f32, or in f64 if any array holds
f64 or they hold integers. `dtype="bf16"` asks for them to be rounded; a value that overflows is an Error.
The result is `out`, or else a new array of `a`'s kind and the operands' type (bf16 for fp8, f64 for integers).)");
  m.def(
      "attention",
      [](nb::handle q, nb::handle k, nb::handle v, bool causal, nb::handle device, nb::handle dtype) {
        return attention_of_arrays(q, k, v, nb::none(), causal ? Causal::last_key : Causal::none, {}, device,
                                   to_element(dtype));
      },
      "q"_a, "k"_a, "v"_a, "causal"_a = false, "device"_a = nb::none(), nb::kw_only(), "dtype"_a = nb::none(),
      AwaitedAtExit(),
      nb::sig("def attention(q: typing.Any, k: typing.Any, v: typing.Any, causal: bool = False, "
              "device: str | Device | None = None, *, dtype: object = None) -> typing.Any"),
      R"(softmax(q @ k.T / sqrt(head size)) @ v, for arrays of (batch, heads, length, head size).

`k` and `v` may have fewer heads. `causal` aligns the last query with the last key, unlike PyTorch.
It computes in bf16 or f16, so wider arrays need `dtype="bf16"` or `dtype="f16"`, which rounds them.
Devices, and the result's kind and type, are as for `gemm`.)");
  m.def(
      "_torch_attention",
      [](nb::handle q, nb::handle k, nb::handle v, nb::handle out, bool is_causal, bool aligns_last_key,
         std::optional<float> scale, nb::handle device) {
        const Causal alignment = aligns_last_key ? Causal::last_key : Causal::first_key;
        attention_of_arrays(q, k, v, out, is_causal ? alignment : Causal::none, scale, device, std::nullopt);
      },
      "q"_a, "k"_a, "v"_a, "out"_a, "is_causal"_a, "aligns_last_key"_a, "scale"_a.none(), "device"_a.none(),
      AwaitedAtExit());
  m.def("_torch_linear", &linear_of_arrays, "input"_a, "weight"_a, "bias"_a.none(), "device"_a.none(),
        AwaitedAtExit());
  m.def("_torch_rms_norm", &rms_norm_of_arrays, "x"_a, "weight"_a.none(), "out"_a, "epsilon"_a,
        "device"_a.none(), AwaitedAtExit());
}

}  // namespace wavesmith::python
