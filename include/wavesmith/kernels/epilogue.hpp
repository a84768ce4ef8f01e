#pragma once

#include <functional>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Some of one thread's elements of C, as vectors of one length. Those outside C are computed, and dropped.
/// `x`, `up` and the inputs have the type `GemmSpec::accumulator`: f32, or f64.
struct EpilogueValues {
  Builder b;
  Value x;                    ///< alpha · A·B + bias + beta · C.
  Value up;                   ///< If the epilogue is gated, the same for the second half of B's columns.
  std::vector<Value> inputs;  ///< The same elements of each of `GemmArguments::inputs`.
  Value row;                  ///< i32, like `column`.
  Value column;
};

/// What a GEMM does to its sums on their way to C. It runs once for each element, however K was cut.
struct Epilogue {
  /// Records the code, and gives a vector as long as `x`, of any number type. Unset, C gets `x`.
  std::function<Value(const EpilogueValues&)> function = nullptr;
  int inputs = 0;  ///< How many of `GemmArguments::inputs` it reads.
  /// B has twice as many columns as C. Columns j and N/2 + j of the product meet in column j of C.
  bool gated = false;

  static Epilogue gelu();       ///< By `erf`.
  static Epilogue gelu_tanh();  ///< GPT-2's approximation.
  static Epilogue silu();
  static Epilogue residual();  ///< x + inputs[0]
  static Epilogue swiglu();    ///< silu(x) · up
};

}  // namespace wavesmith
