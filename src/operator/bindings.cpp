#include "operator/access.hpp"
#include "operator/interface.hpp"
#include "runtime/bundle/formula.hpp"
#include "support/fail.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith {

Bindings::Bindings(const Operator& op) : op_(&op), bindings_(op.signature.declarations.size()) {}

const Signature& Bindings::signature() const { return op_->signature; }

bool Bindings::has(int index) const {
  const Declaration& declaration = signature().declarations.at(index);
  return bindings_[index].is_given || declaration.default_value.index() != 0 || declaration.computed_default;
}

Scalar Bindings::resolved(const DTypeVariable& variable) const {
  for (std::size_t index = 0; index < bindings_.size(); ++index) {
    if (bindings_[index].element && signature().declarations[index].dtype == variable.name)
      return *bindings_[index].element;
  }
  if (const DTypeVariable* leader = signature().find_dtype(variable.follows)) {
    if (const Scalar led = resolved(*leader); std::ranges::count(variable.choices, led) > 0) return led;
  }
  return variable.choices.front();
}

Scalar Bindings::dtype(std::string_view name) const {
  const DTypeVariable* variable = signature().find_dtype(name);
  return variable != nullptr ? resolved(*variable) : dtype(signature().index_of(name));
}

Scalar Bindings::dtype(int index) const {
  const Declaration& declaration = signature().declarations.at(index);
  if (!declaration.is_tensor()) fail("\"{}\" is not a tensor, so it has no dtype.", declaration.name);
  if (bindings_[index].element) return *bindings_[index].element;
  if (const DTypeVariable* variable = signature().find_dtype(declaration.dtype)) return resolved(*variable);
  return declaration.dtype == "any" ? f32 : scalar_named(declaration.dtype);
}

const AttributeValue& Bindings::attribute(int index) const {
  const AttributeValue& given = bindings_.at(index).value;
  return given.index() != 0 ? given : signature().declarations[index].default_value;
}

template <typename T>
const T& Bindings::fixed(std::string_view name, const char* wanted) const {
  const int index = signature().index_of(name);
  if (signature().declarations[index].is_run_time)
    fail("\"{}\" is known only at run time.\n  Give the kernel a parameter of that name.", name);
  if (const T* value = std::get_if<T>(&attribute(index))) return *value;
  if (!has(index)) fail("\"{}\" is not given.", name);
  fail("\"{}\" is not {}.", name, wanted);
}

bool Bindings::flag(std::string_view name) const { return fixed<bool>(name, "a flag"); }
std::int64_t Bindings::integer(std::string_view name) const {
  return fixed<std::int64_t>(name, "an integer");
}
double Bindings::real(std::string_view name) const { return fixed<double>(name, "a real number"); }
const std::string& Bindings::choice(std::string_view name) const {
  return fixed<std::string>(name, "a choice");
}

int Bindings::choice_index(std::string_view name) const {
  const std::vector<std::string>& choices = signature().declarations[signature().index_of(name)].choices;
  return static_cast<int>(std::ranges::find(choices, choice(name)) - choices.begin());
}

const std::any* Bindings::code_of(std::string_view name, const std::type_info& type) const {
  if (!has(name)) return nullptr;
  const std::any& function = fixed<Code>(name, "code").function;
  if (function.type() != type)
    fail("\"{}\" holds code of the wrong C++ type.\n  Its description names the right one.", name);
  return &function;
}

bool Bindings::keeps_content_of(int output) const {
  return std::ranges::any_of(signature().declarations.at(output).keeping_arguments,
                             [&](const std::string& name) { return has(name); });
}

std::vector<Sharding> Bindings::shardings() const {
  detail::Formulas formulas({});
  std::vector<Sharding> allowed;
  for (const Sharding& sharding : signature().shardings) {
    const detail::Formulas::Id when = formulas.parse(detail::with_constants(sharding.when, *this), {});
    if (detail::Formulas::Evaluation(formulas, {})(when) != 0) allowed.push_back(sharding);
  }
  return allowed;
}

void Bindings::check_types() const {
  for (int index = 0; index < std::ssize(bindings_); ++index) {
    const Declaration& declaration = signature().declarations[index];
    const Binding& binding = bindings_[index];
    if (!binding.is_given) {
      if (declaration.kind == Declaration::Kind::input &&
          declaration.presence == Declaration::Presence::required)
        fail("\"{}\" is missing.\n  It is {}.", declaration.name, declaration.axes_text());
      continue;
    }
    if (!declaration.companion.empty() && !has(declaration.companion))
      fail("\"{}\" can be given only with \"{}\".", declaration.name, declaration.companion);
    if (!binding.element || declaration.dtype == "any") continue;
    if (const DTypeVariable* variable = signature().find_dtype(declaration.dtype)) {
      const Scalar first = resolved(*variable);
      require_dtype(declaration.name, first, variable->choices);
      require_dtype(declaration.name, *binding.element, first);
    } else {
      require_dtype(declaration.name, *binding.element, scalar_named(declaration.dtype));
    }
  }
}

std::string detail::traced_code(const Bindings& bindings, const Target& target) {
  std::string text;
  for (int index = 0; const Declaration& declaration : bindings.signature().declarations) {
    if (declaration.kind == Declaration::Kind::code && bindings.has(index))
      text += "\n" + declaration.trace(bindings, target);
    ++index;
  }
  return text;
}

std::string detail::attribute_text(const AttributeValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "1" : "0";
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value)) return fmt::format("{}", *real);
  if (const auto* choice = std::get_if<std::string>(&value)) return *choice;
  return std::holds_alternative<Code>(value) ? "code" : "unset";
}

}  // namespace wavesmith
