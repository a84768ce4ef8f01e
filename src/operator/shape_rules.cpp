#include "operator/shape_rules.hpp"

#include <unordered_map>

#include "operator/access.hpp"
#include "operator/interface.hpp"
#include "runtime/per_thread.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {
namespace {

std::int64_t element_count(const Declaration& declaration, const Tensor& tensor) {
  std::int64_t count = 1;
  for (const std::int64_t extent : tensor.extents) {
    if (__builtin_mul_overflow(count, extent, &count))
      fail("\"{}\" has more than 2^63 elements: its extents are ({}).", declaration.name,
           joined(tensor.extents));
  }
  return count;
}

ArgumentView view_of(const Declaration& declaration, const Tensor& tensor) {
  if (tensor.strides.size() != tensor.extents.size()) {
    fail("\"{}\" has {} extents and {} strides.", declaration.name, tensor.extents.size(),
         tensor.strides.size());
  }
  if (std::ranges::any_of(tensor.extents, [](std::int64_t extent) { return extent < 0; }))
    fail("\"{}\" has a negative extent: ({}).", declaration.name, joined(tensor.extents));
  ArgumentView view(tensor);
  if (declaration.strides == Declaration::Strides::dense) {
    view.size = element_count(declaration, tensor);
    view.start = 1;  // Even without memory, it does not count as null.
    view.offset = 0;
  } else {
    view.fit_to_rank(declaration.axes.size());
  }
  return view;
}

// A bundle sees only the size of a dense tensor. One that comes with axes must also have the right ones.
void check_dense_axes(const Declaration& declaration, const Tensor& tensor,
                      std::span<const Formulas::Id> sizes, Formulas::Evaluation& value_of) {
  if (tensor.extents.size() == 1) return;
  if (tensor.extents.empty() || tensor.extents.size() > sizes.size()) {
    fail("\"{}\" must have {} {}, {}; it has {}.", declaration.name, sizes.size(),
         sizes.size() == 1 ? "axis" : "axes", declaration.axes_text(), tensor.extents.size());
  }
  const std::size_t missing = sizes.size() - tensor.extents.size();
  for (std::size_t axis = missing; axis < sizes.size(); ++axis) {
    if (tensor.extents[axis - missing] == value_of(sizes[axis])) continue;
    fail("axis \"{0}\" of \"{1}\" must be {2}, and it is {3}.\n  \"{1}\" is {4}.",
         declaration.axes[axis].name, declaration.name, value_of(sizes[axis]), tensor.extents[axis - missing],
         declaration.axes_text());
  }
}

}  // namespace

ShapeRules::ShapeRules(const Bindings& bindings) : ShapeRules(bindings, interface_of(bindings)) {}

ShapeRules::ShapeRules(const Bindings& bindings, const BundleSpec& interface)
    : formulas_(interface.parameters) {
  const Signature& signature = bindings.signature();
  for (const Parameter& parameter : interface.parameters)
    declarations_.push_back(signature.index_of(parameter.name));
  for (const auto& [name, formula] : interface.definitions) formulas_.define(name, formula, scope_);
  for (const Requirement& rule : interface.requirements)
    checks_.push_back(formulas_.parse_check(rule.holds, rule.message, scope_));
  for (const Declaration& declaration : signature.declarations) {
    std::vector<Formulas::Id>& extents = extents_.emplace_back();
    for (const NamedAxis& axis : declaration.axes)
      extents.push_back(formulas_.parse(size_of(axis, bindings), scope_));
  }
}

std::shared_ptr<const ShapeRules> ShapeRules::of(const Bindings& bindings) {
  constexpr std::size_t most_kept = 512;
  struct Recent {
    std::unordered_map<std::string, std::shared_ptr<const ShapeRules>> rules;
    std::string key;
  };
  auto& [rules, key] = per_thread<Recent>();
  const auto append = [&key = key](auto word) {
    key.append(reinterpret_cast<const char*>(&word), sizeof(word));
  };
  key.clear();
  append(reinterpret_cast<std::uintptr_t>(&bindings.op()));
  for (int index = 0; const Declaration& declaration : bindings.signature().declarations) {
    const bool is_given = OperatorAccess::is_given(bindings, index);
    const AttributeValue& value = bindings.attribute(index++);
    append(is_given);
    if (!is_given || declaration.is_run_time) continue;
    if (const auto* flag = std::get_if<bool>(&value)) append(*flag);
    if (const auto* integer = std::get_if<std::int64_t>(&value)) append(*integer);
    if (const auto* choice = std::get_if<std::string>(&value)) key.append(*choice).push_back(' ');
  }
  if (const auto found = rules.find(key); found != rules.end()) return found->second;
  if (rules.size() >= most_kept) rules.clear();
  return rules.emplace(key, std::make_shared<ShapeRules>(bindings)).first->second;
}

std::vector<std::int64_t> ShapeRules::evaluate(const Call& call, std::span<const Formulas::Id> wanted) const {
  const std::vector<Declaration>& declarations = call.signature().declarations;
  std::vector<ArgumentView> views;
  views.reserve(declarations_.size());
  for (const int index : declarations_) {
    const Declaration& declaration = declarations[index];
    if (declaration.is_tensor()) {
      views.push_back(view_of(declaration, *call.given_tensor(index)));
    } else if (call.attribute(index).index() != 0) {
      views.emplace_back().number = OperatorAccess::number(call, index);
    } else {
      // Its default may read the axes, so it cannot be computed before they are checked.
      views.emplace_back().number = declaration.range ? declaration.range->second : 0.0;
    }
  }
  Formulas::Evaluation value_of(formulas_, views);
  for (const Formulas::Check& check : checks_) check.require(value_of);
  for (const int index : declarations_) {
    if (declarations[index].is_tensor() && declarations[index].strides == Declaration::Strides::dense)
      check_dense_axes(declarations[index], *call.given_tensor(index), extents_[index], value_of);
  }
  std::vector<std::int64_t> values(wanted.size());
  std::ranges::transform(wanted, values.begin(), std::ref(value_of));
  return values;
}

Formulas::Id ShapeRules::named(std::string_view axis) const {
  if (const auto found = scope_.names.find(axis); found != scope_.names.end()) return found->second;
  fail("there is no axis \"{}\".\n  The axes are {}.", axis,
       joined(scope_.names, [](const auto& entry) { return entry.first; }));
}

SizeExpression ShapeRules::expression(Formulas::Id formula) const {
  const Formulas::Step step = formulas_.step(formula);
  SizeExpression result{std::string(step.operation), step.value, std::string(step.parameter)};
  for (const Formulas::Id operand : step.operands) result.operands.push_back(expression(operand));
  return result;
}

}  // namespace wavesmith::detail
