// The parts of the operator "quantized_linear", which operator.cpp puts together.
#pragma once

#include "kernels/gemm/epilogue_arguments.hpp"
#include "kernels/quantized_linear/unpacking_pipeline.hpp"

namespace wavesmith::kernels {

struct QuantizedLinearSpec {
  std::int64_t m = 0;
  std::int64_t k = 0;
  int x_alignment = 16;           ///< Of its rows, in bytes.
  int y_vector = 8;               ///< The elements that one access to y may cover.
  bool has_vector_inputs = true;  ///< The epilogue's inputs allow the same accesses.

  void fields(auto visit) {
    visit("m", m);
    visit("k", k);
    visit("x_alignment", x_alignment);
    visit("y_vector", y_vector);
    visit("has_vector_inputs", has_vector_inputs);
  }
};

inline constexpr TensorFormat packed_tensor_format{.element = i32, .alignment = 16};

StreamProblem quantized_problem(const Specialization& spec);
/// Copies x to aligned rows of whole vectors, in the weights' order.
BundleLaunch order_x(const Target& target, const Specialization& spec, const BundleView& to);

Candidate dequantized_candidate(const Target& target, const Specialization& spec, int units);
BundleVariant quantized_linear_by_gemm(const Target& target, const Specialization& spec);
BundleVariant quantized_linear_by_stream(const Target& target, const Specialization& spec,
                                         const StreamConfig& config);
BundleVariant quantized_linear_by_unpacking(const Target& target, const Specialization& spec,
                                            const UnpackingConfig& config);
Reference quantized_linear_reference();

}  // namespace wavesmith::kernels
