#pragma once

#include "wavesmith/operator/plan.hpp"

namespace wavesmith::detail {

// The machinery's own way into its public classes.
struct OperatorAccess {
  static bool is_given(const Bindings& bindings, int index) { return bindings.bindings_[index].is_given; }
  // A run-time number, or its default.
  static Literal number(const Call& call, int index);
  // Its `traced_code`, as it was just after the kernels were built.
  static const std::string& code_of(const Plan& plan);
  // For a call that has been checked, and whose specialisation the plan was made for.
  static void run_unchecked(const Plan& plan, const Call& call, const BundleRunOptions& options);
};

// The IR of each piece of code among the attributes.
std::string traced_code(const Bindings& bindings, const Target& target);

// As in a setting. Code is just "code".
std::string attribute_text(const AttributeValue& value);

// The memory of a tensor that is declared `dense`. One with gaps is an Error.
Buffer dense_buffer(const Declaration& declaration, const Tensor& tensor);

}  // namespace wavesmith::detail
