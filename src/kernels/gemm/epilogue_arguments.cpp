#include "kernels/gemm/definition.hpp"

namespace wavesmith::kernels {
namespace {

std::string trace_epilogue(const Bindings& bindings, const Target& target) {
  constexpr int length = 8;
  const Builder b("epilogue", target);
  int inputs = 0;
  while (inputs < max_epilogue_inputs && bindings.has(epilogue_input_name(inputs))) ++inputs;
  Scalar accumulator = f32;
  for (int index = 0; const Declaration& tensor : bindings.signature().declarations) {
    if (tensor.is_tensor() && bindings.has(index) && bindings.dtype(index) == f64) accumulator = f64;
    ++index;
  }
  const auto vector = [&](const std::string& name, Scalar element) {
    return b.load(b.param(name, pointer_to(element)), length);
  };
  EpilogueValues values{
      .b = b, .x = vector("x", accumulator), .row = vector("row", i32), .column = vector("column", i32)};
  if (bindings.flag("gated")) values.up = vector("up", accumulator);
  for (int i = 0; i < inputs; ++i) values.inputs.push_back(vector(epilogue_input_name(i), accumulator));
  const Value result = (*bindings.code<EpilogueFunction>("epilogue_function"))(values);
  // The real kernel refuses any other result.
  if (!result.empty() && result.type().is_number()) b.store(b.param("c", pointer_to(f64)), cast(result, f64));
  return b.finish().to_string(false);
}

}  // namespace

std::vector<std::string> epilogue_input_names() {
  std::vector<std::string> names(max_epilogue_inputs);
  for (int i = 0; i < max_epilogue_inputs; ++i) names[i] = epilogue_input_name(i);
  return names;
}

void declare_epilogue_inputs(Signature& s, const std::vector<NamedAxis>& result) {
  for (int i = 0; i < max_epilogue_inputs; ++i) {
    s.input(epilogue_input_name(i), result, "any",
            "An input of the epilogue, such as a residual. A stride of 0 broadcasts it.")
        .optional()
        .at_least(1)
        .only_with(i == 0 ? "" : epilogue_input_name(i - 1));
  }
}

void declare_epilogue(Signature& s) {
  s.choice("epilogue", {"none", "gelu", "gelu_tanh", "silu", "residual", "swiglu"},
           "A built-in epilogue, which is applied before the result is stored. residual adds input0, and "
           "swiglu is gated.");
  s.code("epilogue_function", trace_epilogue,
         "An epilogue of your own. In C++ it is an `Epilogue::function`.");
  s.flag("gated", false,
         "Your epilogue combines columns j and n/2 + j of the product into column j of the result.");
  s.define("is_gated", "gated || epilogue_is_swiglu");
  s.require("!has_epilogue_function || epilogue_is_none",
            "give \"epilogue\" or \"epilogue_function\", not both.");
  s.require("has_epilogue_function || !gated", "a gated epilogue needs a function, to join the halves.");
  s.require("has_epilogue_function || has_input0 + has_input1 == epilogue_is_residual",
            "the residual epilogue reads \"input0\" alone, and the library's other epilogues read no input.");
}

Epilogue epilogue_of(const Bindings& call) {
  int inputs = 0;
  while (inputs < max_epilogue_inputs && call.has(epilogue_input_name(inputs))) ++inputs;
  if (const auto* function = call.code<EpilogueFunction>("epilogue_function"))
    return {*function, inputs, call.flag("gated")};
  const std::array named = {Epilogue(),       Epilogue::gelu(),     Epilogue::gelu_tanh(),
                            Epilogue::silu(), Epilogue::residual(), Epilogue::swiglu()};
  return named.at(call.choice_index("epilogue"));
}

}  // namespace wavesmith::kernels
