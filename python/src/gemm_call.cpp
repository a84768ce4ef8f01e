// The front door of "gemm", which has the shapes of `numpy.matmul` and promotes wide types.

#include <algorithm>

#include <fmt/core.h>

#include "operator_call.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::python {
namespace {

// Places in the signature.
struct GemmPlaces {
  static const GemmPlaces& get() {
    static const GemmPlaces places{operator_named("gemm").signature};
    return places;
  }

  const Signature& signature;
  int a = signature.index_of("a"), b = signature.index_of("b"), c = signature.index_of("c");
  int bias = signature.index_of("bias"), beta = signature.index_of("beta");
  int a_scales = signature.index_of("a_scales"), b_scales = signature.index_of("b_scales");
  int first_input = signature.index_of("input0"), group_sizes = signature.index_of("group_sizes");
  int epilogue = signature.index_of("epilogue"), function = signature.index_of("epilogue_function");
  int gated = signature.index_of("gated");
};

bool is_narrow_float(Scalar type) { return is_float(type) && bit_width(type) < 32; }

// Gives the tensor the axes that it lacks, and repeats those of one element. False if it does not fit.
bool broadcast_to(Tensor& tensor, const Sizes& extents) {
  if (tensor.extents.size() > extents.size()) return false;
  const std::size_t missing = extents.size() - tensor.extents.size();
  for (std::size_t axis = 0; axis < tensor.extents.size(); ++axis) {
    if (tensor.extents[axis] != 1 && tensor.extents[axis] != extents[missing + axis]) return false;
  }
  for (std::size_t axis = 0; axis < tensor.extents.size(); ++axis) {
    if (tensor.extents[axis] != extents[missing + axis]) tensor.strides[axis] = 0;
  }
  tensor.strides.insert(tensor.strides.begin(), missing, 0);
  tensor.extents = extents;
  return true;
}

// So that the new axis has `later` axes after it.
void insert_unit_axis(Tensor& tensor, int later) {
  tensor.extents.insert(tensor.extents.end() - later, 1);
  tensor.strides.insert(tensor.strides.end() - later, 0);
}

// A vector is a row on the left and a column on the right, and batch axes are broadcast. Nothing if they
// cannot be.
std::optional<Sizes> product_extents(const Array& a, const Array& b, bool is_gated) {
  if (a.rank() == 0 || b.rank() == 0) return std::nullopt;
  Sizes extents(std::max({a.rank(), b.rank(), 2}) - 2, 1);
  for (const Array* operand : {&a, &b}) {
    for (int back = 0; back < operand->rank() - 2; ++back) {
      const std::int64_t given = operand->extents.rbegin()[back + 2];
      std::int64_t& extent = extents.rbegin()[back];
      if (given != 1 && extent != 1 && given != extent) return std::nullopt;
      if (given != 1) extent = given;
    }
  }
  if (a.rank() > 1) extents.push_back(a.extents.rbegin()[1]);
  if (b.rank() > 1) extents.push_back(b.extents.back() / (is_gated ? 2 : 1));
  return extents;
}

// Reading them to see whether f64 holds them would make every call wait for the GPU.
void refuse_integers_on_gpu(const ArrayCall& arrays, const Array& array, Scalar element) {
  if (is_float(array.element) || element != f64 || arrays.is_on_host()) return;
  throw Error(fmt::format(
      "{} holds {}, and integers on a GPU cannot be checked for an exact product.\n  Convert it to floating "
      "point, or move the arrays to the host.",
      array.name, name_of(array.element)));
}

// Integers multiply in f64, unless they are i8 and the result is asked for in a type that the i8 kernel
// writes.
bool multiplies_in_i8(const Request& request, Scalar a, Scalar b) {
  return a == i8 && b == i8 && !request.dtype && request.out_dtype.value_or(f64) != f64;
}

Precision product_precision(const Request& request, Scalar a, Scalar b, std::optional<Scalar> bias) {
  // An integer bias is exact only in f64.
  if (multiplies_in_i8(request, a, b) && (is_float(bias.value_or(f32)) || request.out_dtype == i32))
    return {i8, *request.out_dtype, *request.out_dtype};
  const Scalar common = common_result_type(a, b);
  const bool has_f64_bias = bias && (*bias == f64 || (!is_float(*bias) && common == f64));
  const Scalar result = has_f64_bias ? f64 : common;
  if (request.dtype && !is_float(*request.dtype))
    throw Error(
        fmt::format("dtype is {}.\n  It must be f64, f32, bf16, f16 or an fp8.", name_of(*request.dtype)));
  const Scalar operands = request.dtype.value_or(is_fp8(a) ? a : common);
  if (request.out_dtype) return {operands, *request.out_dtype, *request.out_dtype};
  if (!request.dtype) return {operands, result, result};
  const Scalar asked = asked_result_type(operands, result);
  // A kernel that writes f64 accumulates in it, and so loses the speed for which the operands were rounded.
  const bool accumulates_in_f32 = asked == f64 && operands != f64 && !has_f64_bias;
  return {operands, accumulates_in_f32 ? f32 : asked, asked};
}

class Product {
 public:
  explicit Product(OperatorCall& call) : call_(call), arrays_(call.arrays()), request_(call.request()) {}

  nb::object run() {
    if (call_.array(at_.a) == nullptr || call_.array(at_.b) == nullptr) return call_.run();
    if (is_given(at_.beta) && !is_given(at_.c))
      throw Error("\"beta\" multiplies the old content of `out`, so it needs one.");
    // Scales and groups are laid out for the signature's own axes.
    if (is_given(at_.a_scales) || is_given(at_.b_scales) || is_given(at_.group_sizes))
      return run_as_declared();
    const Array &a = *call_.array(at_.a), &b = *call_.array(at_.b);
    const Array* bias = call_.array(at_.bias);
    Precision precision = product_precision(request_, a.element, b.element,
                                            bias != nullptr ? std::optional(bias->element) : std::nullopt);
    const Array* given = call_.array(at_.c);
    if (given != nullptr && given->element == i32 && a.element == i8 && b.element == i8 && !request_.dtype)
      precision.operands = i8;
    set_operands(a, b, precision);
    const std::string& epilogue = std::get<std::string>(call_.call().attribute(at_.epilogue));
    const std::optional<Sizes> product =
        product_extents(a, b, epilogue == "swiglu" || std::get<bool>(call_.call().attribute(at_.gated)));
    if (!product) {
      if (std::max(a.rank(), b.rank()) <= 3 || std::min(a.rank(), b.rank()) == 0) bound().check();
      throw Error(fmt::format("the batch axes of \"a\" and \"b\" must be alike, or 1: {} and {}.",
                              a.describe(), b.describe()));
    }
    product_ = *product;

    if (given != nullptr) precision.written = precision.result = given->element;
    if (request_.out_dtype) require_dtype("c", precision.result, *request_.out_dtype);
    const Array out = given != nullptr ? *given : call_.new_output(at_.c, product_, precision);
    with_rows_.emplace_back(at_.c, arrays_.output(out, precision.written, Strides::any, is_given(at_.beta)));
    if (out.extents != product_) refuse_shape(out);
    for (int index = at_.first_input; index < at_.group_sizes; ++index) {
      if (const Array* input = call_.array(index)) add_input(index, *input, input->element);
    }
    if (bias != nullptr) set_bias(*bias, common_result_type(a.element, b.element) == f64, epilogue == "none");
    restore_axes();
    if (!request_.dtype && precision.operands != i8 && !is_float(a.element) && !is_float(b.element))
      require_exact_product(a, b, bias);
    multiply(with_rows_, b_);
    call_.finish();
    return call_.finished(out, precision.result);
  }

 private:
  using Tensors = std::vector<std::pair<int, Tensor>>;

  [[nodiscard]] bool is_given(int index) const { return request_.given[index].is_valid(); }

  nb::object run_as_declared() {
    if (request_.dtype)
      throw Error("with scales or groups, `dtype` converts nothing.\n  Convert the operands first.");
    return call_.run();
  }

  void set_operands(const Array& a, const Array& b, const Precision& precision) {
    // Widening one narrow operand would quietly make the product many times slower, so the operator refuses
    // it.
    const bool are_unlike = !request_.dtype && a.element != b.element &&
                            (is_narrow_float(a.element) || is_narrow_float(b.element));
    Scalar element = precision.operands;
    // bf16 holds every value of the fp8 family that the chip lacks.
    const Target& target = arrays_.device().target();
    if (!request_.dtype && is_fp8(element) && arrays_.is_on_host() && element != target.native_e4m3 &&
        element != target.native_e5m2)
      element = bf16;
    const auto operand = [&](const Array& array) {
      if (!request_.dtype && !are_unlike) refuse_integers_on_gpu(arrays_, array, element);
      return call_.operand(array, are_unlike ? array.element : element, Strides::any);
    };
    with_rows_.emplace_back(at_.a, operand(a));
    b_ = operand(b);
  }

  void add_input(int index, const Array& array, Scalar element) {
    if (!broadcast_to(with_rows_.emplace_back(index, arrays_.input(array, element)).second, product_))
      refuse_shape(array);
  }

  void set_bias(const Array& bias, bool is_product_f64, bool has_no_named_epilogue) {
    const bool is_widened = is_float(bias.element) || is_product_f64;
    const Scalar element = is_widened ? common_result_type(bias.element, bias.element) : bias.element;
    refuse_integers_on_gpu(arrays_, bias, element);
    const bool is_row = bias.rank() == 1 && call_.array(at_.b)->rank() > 1 &&
                        (bias.extents[0] != 1 || product_.back() == 1) &&
                        (bias.strides[0] == 1 || arrays_.is_on_host());
    // Any other is added by the residual epilogue, if the caller has not taken that place.
    if (is_row || !is_widened || !has_no_named_epilogue || is_given(at_.function) ||
        is_given(at_.first_input)) {
      call_.call().set(at_.bias, arrays_.input(bias, element, Strides::dense));
      return;
    }
    Tensor tensor = arrays_.input(bias, element);
    if (!broadcast_to(tensor, product_)) {
      throw Error(fmt::format("\"bias\" must be [n], or broadcast to the product: {} and {}.",
                              bias.describe(), Array{.name = "the product", .extents = product_}.describe()));
    }
    with_rows_.emplace_back(at_.first_input, std::move(tensor));
    call_.call().set(at_.epilogue, std::string("residual"));
  }

  // Where the signature can see the mistake, it has the message.
  [[noreturn]] void refuse_shape(const Array& array) {
    if (call_.array(at_.a)->rank() > 1 && b_.extents.size() > 1 && product_.size() <= 3) {
      broadcast_batches();
      bound().check();
    }
    throw Error(fmt::format("\"{}\" must have the product's shape: {}, and {}.", array.name, array.describe(),
                            Array{.name = "the product", .extents = product_}.describe()));
  }

  void broadcast_batches() {
    const std::size_t batch_rank = std::max(with_rows_.front().second.extents.size(), b_.extents.size()) - 2;
    if (batch_rank == 0) return;
    for (Tensor* operand : {&with_rows_.front().second, &b_}) {
      Sizes extents(product_.begin(), product_.begin() + static_cast<std::ptrdiff_t>(batch_rank));
      extents.insert(extents.end(), operand->extents.end() - 2, operand->extents.end());
      broadcast_to(*operand, extents);
    }
  }

  void restore_axes() {
    if (b_.extents.size() == 1) {
      insert_unit_axis(b_, 0);
      for (auto& [index, tensor] : std::span(with_rows_).subspan(1)) insert_unit_axis(tensor, 0);
    }
    if (with_rows_.front().second.extents.size() == 1) {
      for (auto& [index, tensor] : with_rows_) insert_unit_axis(tensor, 1);
    }
    broadcast_batches();
  }

  void require_exact_product(const Array& a, const Array& b, const Array* bias) {
    if (a.extents.back() != b_.extents.rbegin()[1]) return;  // The operator refuses that.
    const bool has_integer_bias = bias != nullptr && !is_float(bias->element) && !bias->is_empty();
    nb::module_::import_("wavesmith._host_values")
        .attr("require_exact_product")(a.object, b.object, has_integer_bias ? bias->object : nb::none());
  }

  const Call& bound() { return bound(with_rows_, b_); }
  const Call& bound(Tensors with_rows, Tensor b) {
    for (auto& [index, tensor] : with_rows) call_.call().set(index, std::move(tensor));
    return call_.call().set(at_.b, std::move(b));
  }

  // The tensors have the same batch axes. A launch takes one, so the others join M or each other where the
  // strides allow, and are otherwise looped over.
  void multiply(Tensors& with_rows, Tensor& b) {
    const auto all_merge = [&](std::size_t outer) {
      return std::ranges::all_of(with_rows, [&](const auto& one) { return can_merge(one.second, outer); });
    };
    for (std::size_t outer = b.extents.size() - 2; outer-- > 0;) {
      const bool joins_rows = outer + 3 == b.extents.size();
      // An epilogue of the caller's sees the number of each row.
      const bool suits_b = joins_rows
                               ? (b.extents[outer] == 1 || b.strides[outer] == 0) && !is_given(at_.function)
                               : can_merge(b, outer);
      if (!suits_b || !all_merge(outer)) continue;
      for (auto& [index, tensor] : with_rows) merge_axes(tensor, outer);
      (joins_rows ? erase_axis : merge_axes)(b, outer);
    }
    if (b.extents.size() <= 3) return call_.launch(bound(std::move(with_rows), std::move(b)));

    for (std::int64_t batch = 0; batch < b.extents[0]; ++batch) {
      const auto selected = [&](Tensor tensor) {
        tensor.offset += batch * tensor.strides[0];
        erase_axis(tensor, 0);
        return tensor;
      };
      Tensors part;
      for (const auto& [index, tensor] : with_rows) part.emplace_back(index, selected(tensor));
      Tensor part_of_b = selected(b);
      multiply(part, part_of_b);
    }
  }

  const GemmPlaces& at_ = GemmPlaces::get();
  OperatorCall& call_;
  ArrayCall& arrays_;
  const Request& request_;
  Sizes product_;
  Tensors with_rows_;  // A, then C, then the epilogue's inputs, each with its place.
  Tensor b_;
};

}  // namespace

std::optional<Precision> gemm_precision(const Request& request,
                                        std::span<const std::optional<Scalar>> elements) {
  const GemmPlaces& at = GemmPlaces::get();
  if (!elements[at.a] || !elements[at.b] || elements[at.a_scales] || elements[at.b_scales] ||
      elements[at.group_sizes])
    return std::nullopt;
  return product_precision(request, *elements[at.a], *elements[at.b], elements[at.bias]);
}

nb::object run_gemm(OperatorCall& call) { return Product(call).run(); }

}  // namespace wavesmith::python
