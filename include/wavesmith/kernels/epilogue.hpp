#pragma once

#include <functional>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Some of one thread's elements of C, as vectors of equal length. Elements outside C are computed and then
/// discarded. `x`, `up` and the inputs have the type `GemmSpec::accumulator`, which is f32 or f64.
struct EpilogueValues {
  Builder b;
  Value x;                    ///< alpha · A·B + bias + beta · C.
  Value up;                   ///< If the epilogue is gated, the same for the second half of B's columns.
  std::vector<Value> inputs;  ///< The same elements of each of `GemmArguments::inputs`.
  Value row;                  ///< Each element's row and column in C, as i32.
  Value column;
};

/// Code that a GEMM applies to its accumulator before it stores C. It runs once for each element, after any
/// split-K or Stream-K reduction.
struct Epilogue {
  /// Records the code, and returns a vector as long as `x`, of any number type. If it is unset, C receives
  /// `x`.
  std::function<Value(const EpilogueValues&)> function = nullptr;
  int inputs = 0;  ///< How many of `GemmArguments::inputs` it reads.
  /// B has twice as many columns as C, and columns j and N/2 + j of the product are combined into column j of
  /// C.
  bool gated = false;

  static Epilogue gelu();       ///< The exact GELU, which uses `erf`.
  static Epilogue gelu_tanh();  ///< GPT-2's approximation.
  static Epilogue silu();
  static Epilogue residual();  ///< x + inputs[0]
  static Epilogue swiglu();    ///< silu(x) · up
};

}  // namespace wavesmith
