// A signature's rules as a bundle's formulas. Calls, plans and saved bundles are all checked by these, so
// they refuse the same arguments in the same words.
#pragma once

#include "wavesmith/operator/operator.hpp"

namespace wavesmith::detail {

// The formula, with the value of each name that the bindings fix in that name's place.
Formula with_constants(const Formula& formula, const Bindings& bindings);

// The size that an axis must have.
Formula size_of(const NamedAxis& axis, const Bindings& bindings);

// A bundle with no variants. Its parameters are the tensors and the run-time numbers that the bindings have.
// A number's type is that of the launches' parameter of its name, or else 64 bits wide.
BundleSpec interface_of(const Bindings& bindings, const std::vector<BundleVariant>& variants = {});

// The whole bundle: the interface, the axes that the specialisation fixes, and the variants.
BundleSpec bundle_of(const Specialization& spec, std::vector<BundleVariant> variants);

std::string range_message(const Declaration& number);

}  // namespace wavesmith::detail
