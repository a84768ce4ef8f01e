#include "operator/access.hpp"
#include "support/fail.hpp"

namespace wavesmith {

Specialization::Specialization(const Bindings& like, Settings fields, std::any held)
    : Bindings(like), fields_(std::move(fields)), held_(std::move(held)) {
  check_types();
  for (int index = 0; index < std::ssize(bindings_); ++index) {
    const Declaration& declaration = signature().declarations[index];
    Binding& binding = bindings_[index];
    if (declaration.is_run_time) binding.value = {};
    if (!declaration.is_tensor()) continue;
    if (declaration.presence != Declaration::Presence::optional)
      binding.is_given = declaration.companion.empty() || has(declaration.companion);
    if (binding.is_given) binding.element = like.dtype(index);
  }
}

void Specialization::require_held(const std::type_info& type) const {
  if (held_.type() != type) fail("this specialisation of \"{}\" was made with another struct.", op().name);
}

Settings Specialization::settings() const {
  Settings settings;
  for (int index = 0; index < std::ssize(bindings_); ++index) {
    const Declaration& declaration = signature().declarations[index];
    if (!bindings_[index].is_given) continue;
    if (declaration.is_tensor()) {
      settings.set(declaration.name, dtype(index));
    } else if (declaration.is_run_time) {
      if (declaration.default_value.index() == 0 && !declaration.computed_default)
        settings.set(declaration.name, "given");
    } else if (const std::string text = detail::attribute_text(attribute(index));
               text != detail::attribute_text(declaration.default_value)) {
      settings.set(declaration.name, text);
    }
  }
  for (const auto& [name, text] : fields_.entries()) {
    // A field may have the name of a tensor, as its format does, and must not hide that tensor's type.
    settings.set(settings.find(name) != nullptr ? name + "_field" : name, text);
  }
  return settings;
}

std::string Specialization::to_string() const { return op().name + " " + settings().to_string(); }

Specialization specialize(const Call& call) {
  Call whole = call;
  whole.declare_outputs().check();
  return call.op().specialize ? call.op().specialize(whole) : Specialization(whole);
}

}  // namespace wavesmith
