#pragma once

// The types in which the operators compute. None is narrower than the arrays' own, unless `dtype` asks for
// it.

#include "arrays.hpp"

namespace wavesmith::python {

struct Precision {
  Scalar operands;  ///< As the kernel gets them.
  Scalar written;   ///< As the kernel writes a result that the call makes.
  Scalar result;    ///< As the caller gets that.
};

/// `bias` may be null.
Precision gemm_precision(const ArrayCall& call, const Array& a, const Array& b, const Array* bias,
                         std::optional<Scalar> dtype);
/// As `ArrayCall::input`, which would refuse to round integers to f32 or f64 even where `dtype` asks for it.
Tensor gemm_operand(ArrayCall& call, const Array& array, Scalar element, bool has_dtype);
/// The type in which the kernel gets the bias.
Scalar bias_type(const Array& bias);
/// Refuses an `out` that no kernel can write.
void require_result_type(const Array& out);
/// Refuses integer operands whose product f64 might not hold exactly. Their shapes have been checked.
void require_exact_product(const Array& a, const Array& b, const Array* bias);

Precision attention_precision(const Array& q, const Array& k, const Array& v, std::optional<Scalar> dtype);

}  // namespace wavesmith::python
