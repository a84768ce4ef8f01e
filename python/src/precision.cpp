#include "precision.hpp"

#include <fmt/core.h>

namespace wavesmith::python {
namespace {

bool is_narrow_float(Scalar type) { return is_float(type) && bit_width(type) < 32; }

// The narrowest type of a result that holds this type's values. Only f64 comes near to holding the integers.
Scalar result_type_for(Scalar type) {
  if (!is_float(type)) return f64;
  return is_fp8(type) ? bf16 : type;
}

Scalar common_result_type(Scalar first, Scalar second) {
  first = result_type_for(first);
  second = result_type_for(second);
  if (first == second) return first;
  return first == f64 || second == f64 ? f64 : f32;
}

// A `dtype` that is wider than the arrays widens the result too.
Scalar asked_result_type(Scalar dtype, Scalar result) {
  return bit_width(dtype) > bit_width(result) ? dtype : result;
}

// Widening a narrow operand would quietly make the product many times slower.
void require_alike(const Array& first, const Array& second) {
  if (first.element == second.element) return;
  if (!is_narrow_float(first.element) && !is_narrow_float(second.element)) return;
  throw Error(fmt::format("{} holds {} and {} holds {}.\n  Convert one of them, or pass `dtype`.", first.name,
                          name_of(first.element), second.name, name_of(second.element)));
}

// Reading them to see whether f64 holds them would make every call wait for the GPU.
void refuse_integers_on_gpu(const ArrayCall& call, const Array& array) {
  if (is_float(array.element) || call.is_on_host()) return;
  throw Error(fmt::format(
      "{} holds {}, and integers on a GPU cannot be checked for an exact product.\n  Convert it to floating "
      "point, or move the arrays to the host.",
      array.name, name_of(array.element)));
}

}  // namespace

Precision gemm_precision(const ArrayCall& call, const Array& a, const Array& b, const Array* bias,
                         std::optional<Scalar> dtype) {
  const Scalar common = common_result_type(a.element, b.element);
  const bool has_f64_bias = bias != nullptr && result_type_for(bias->element) == f64;
  const Scalar result = has_f64_bias ? f64 : common;
  if (bias != nullptr && !is_float(bias->element)) {
    if (common != f64) require_result_type(*bias);
    refuse_integers_on_gpu(call, *bias);
  }
  if (dtype) {
    if (!is_float(*dtype))
      throw Error(fmt::format("dtype is {}.\n  It must be f64, f32, bf16, f16 or an fp8.", name_of(*dtype)));
    const Scalar asked = asked_result_type(*dtype, result);
    // A kernel that writes f64 sums in it, and so loses the speed for which the operands were rounded.
    const bool sums_in_f32 = asked == f64 && *dtype != f64 && !has_f64_bias;
    return {*dtype, sums_in_f32 ? f32 : asked, asked};
  }
  require_alike(a, b);
  refuse_integers_on_gpu(call, a);
  refuse_integers_on_gpu(call, b);
  if (!is_fp8(a.element)) return {common, result, result};
  // bf16 holds every value of the fp8 family that the chip lacks.
  const Target& target = call.device().target();
  const bool is_native = a.element == target.native_e4m3 || a.element == target.native_e5m2;
  return {is_native || !call.is_on_host() ? a.element : bf16, result, result};
}

Tensor gemm_operand(ArrayCall& call, const Array& array, Scalar element, bool has_dtype) {
  if (!has_dtype || is_float(array.element) || is_narrow_float(element) || !call.is_on_host())
    return call.input(array, element);
  const nb::object rounding = nb::module_::import_("wavesmith._host_values").attr("rounded_integers");
  const Array rounded = call.read_fresh(rounding(array.object, byte_size(element)), array.name);
  const GilReleased released;
  return upload_converted(call.device(), rounded, element);
}

Scalar bias_type(const Array& bias) { return result_type_for(bias.element); }

void require_result_type(const Array& out) {
  if (result_type_for(out.element) == out.element) return;
  throw Error(fmt::format("{} must hold f32, bf16 or f16, not {}.\n  It may also hold f64, for sums in f64.",
                          out.name, name_of(out.element)));
}

void require_exact_product(const Array& a, const Array& b, const Array* bias) {
  if (is_float(a.element) || is_float(b.element)) return;
  const bool has_integer_bias = bias != nullptr && !is_float(bias->element);
  nb::module_::import_("wavesmith._host_values")
      .attr("require_exact_product")(a.object, b.object, has_integer_bias ? bias->object : nb::none());
}

Precision attention_precision(const Array& q, const Array& k, const Array& v, std::optional<Scalar> dtype) {
  const Scalar result = common_result_type(q.element, common_result_type(k.element, v.element));
  if (dtype) {
    if (*dtype != bf16 && *dtype != f16)
      throw Error(fmt::format("dtype is {}, and attention computes in bf16 or f16.", name_of(*dtype)));
    return {*dtype, *dtype, asked_result_type(*dtype, result)};
  }
  require_alike(q, k);
  require_alike(q, v);
  if (!is_narrow_float(q.element)) {
    throw Error(
        fmt::format("q holds {}, and attention computes in bf16 or f16.\n  To have the inputs rounded, pass "
                    "`dtype=\"bf16\"` or `dtype=\"f16\"`.",
                    name_of(q.element)));
  }
  return {result, result, result};
}

}  // namespace wavesmith::python
