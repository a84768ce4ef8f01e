// An epilogue as an operator's arguments. `gemm` and `quantized_linear` take the same ones.
#pragma once

#include "wavesmith/kernels/epilogue.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

using EpilogueFunction = decltype(Epilogue::function);

inline std::string epilogue_input_name(std::size_t index) { return "input" + std::to_string(index); }
std::vector<std::string> epilogue_input_names();

/// Declares the inputs, each with the result's axes.
void declare_epilogue_inputs(Signature& s, const std::vector<NamedAxis>& result);
/// Declares the attributes and their rules, and defines `is_gated`.
void declare_epilogue(Signature& s);
Epilogue epilogue_of(const Bindings& call);

/// The exact result of a built-in epilogue. `other` is the residual, or the up projection.
Expected after_epilogue(const std::string& name, const Expected& x, const Expected& other,
                        Scalar accumulator);

}  // namespace wavesmith::kernels
