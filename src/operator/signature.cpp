#include "wavesmith/operator/signature.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace wavesmith {
namespace {

using Kind = Declaration::Kind;

Declaration tensor_declaration(std::string name, Kind kind, std::vector<NamedAxis> axes, std::string dtype,
                               std::string description) {
  const auto rank = static_cast<int>(axes.size());
  return {.name = std::move(name),
          .kind = kind,
          .description = std::move(description),
          .axes = std::move(axes),
          .dtype = std::move(dtype),
          .least_rank = rank};
}

template <typename Value>
Declaration attribute_declaration(std::string name, Kind kind, std::optional<Value> usual,
                                  std::string description) {
  Declaration attribute{std::move(name), kind, std::move(description), Declaration::Presence::optional};
  if (usual) attribute.default_value = *std::move(usual);
  return attribute;
}

}  // namespace

std::string Declaration::axes_text() const { return "[" + joined(axes, std::mem_fn(&NamedAxis::name)) + "]"; }

Declaration& Declaration::optional() {
  presence = Presence::optional;
  return *this;
}

Declaration& Declaration::nullable() {
  presence = Presence::nullable;
  return dense();
}

Declaration& Declaration::only_with(std::string other) {
  companion = std::move(other);
  return *this;
}

Declaration& Declaration::contiguous_rows() {
  strides = Strides::contiguous_rows;
  return *this;
}

Declaration& Declaration::dense() {
  strides = Strides::dense;
  return *this;
}

Declaration& Declaration::at_least(int rank) {
  least_rank = rank;
  return *this;
}

Declaration& Declaration::merging_leading_axes() {
  merges_leading_axes = true;
  return *this;
}

Declaration& Declaration::in_place_with(std::vector<std::string> inputs) {
  in_place_inputs = std::move(inputs);
  return *this;
}

Declaration& Declaration::kept_with(std::vector<std::string> arguments) {
  keeping_arguments = std::move(arguments);
  return *this;
}

Declaration& Declaration::at_run_time() {
  is_run_time = true;
  return *this;
}

Declaration& Declaration::at_run_time(std::function<double(const Call&)> usual) {
  computed_default = std::move(usual);
  return at_run_time();
}

Declaration& Declaration::within(double lowest, double highest) {
  range = {lowest, highest};
  return *this;
}

void Signature::dtype(std::string name, std::vector<Scalar> choices, std::string follows) {
  dtypes.push_back({std::move(name), std::move(choices), std::move(follows)});
}

Declaration& Signature::input(std::string name, std::vector<NamedAxis> axes, std::string dtype,
                              std::string description) {
  return declarations.emplace_back(tensor_declaration(std::move(name), Kind::input, std::move(axes),
                                                      std::move(dtype), std::move(description)));
}

Declaration& Signature::output(std::string name, std::vector<NamedAxis> axes, std::string dtype,
                               std::string description) {
  return declarations.emplace_back(tensor_declaration(std::move(name), Kind::output, std::move(axes),
                                                      std::move(dtype), std::move(description)));
}

Declaration& Signature::flag(std::string name, bool usual, std::string description) {
  return declarations.emplace_back(
      attribute_declaration<bool>(std::move(name), Kind::flag, usual, std::move(description)));
}

Declaration& Signature::integer(std::string name, std::optional<std::int64_t> usual,
                                std::string description) {
  return declarations.emplace_back(
      attribute_declaration(std::move(name), Kind::integer, usual, std::move(description)));
}

Declaration& Signature::real(std::string name, std::optional<double> usual, std::string description) {
  return declarations.emplace_back(
      attribute_declaration(std::move(name), Kind::real, usual, std::move(description)));
}

Declaration& Signature::choice(std::string name, std::vector<std::string> choices, std::string description) {
  if (choices.empty()) fail("the attribute \"{}\" needs at least one choice.", name);
  Declaration& attribute = declarations.emplace_back(attribute_declaration<std::string>(
      std::move(name), Kind::choice, choices.front(), std::move(description)));
  attribute.choices = std::move(choices);
  return attribute;
}

Declaration& Signature::code(std::string name, decltype(Declaration::trace) trace, std::string description) {
  Declaration& attribute = declarations.emplace_back(
      attribute_declaration<Code>(std::move(name), Kind::code, std::nullopt, std::move(description)));
  attribute.trace = std::move(trace);
  return attribute;
}

void Signature::define(std::string name, Formula value) {
  definitions.emplace_back(std::move(name), std::move(value));
}

void Signature::require(Formula holds, std::string message) {
  rules.push_back({std::move(holds), std::move(message)});
}

std::optional<int> Signature::find(std::string_view name) const {
  const auto found = std::ranges::find(declarations, name, &Declaration::name);
  if (found == declarations.end()) return std::nullopt;
  return static_cast<int>(found - declarations.begin());
}

int Signature::index_of(std::string_view name) const {
  if (const std::optional<int> index = find(name)) return *index;
  fail("there is no argument \"{}\".\n  The arguments are {}.", name,
       joined(declarations, std::mem_fn(&Declaration::name)));
}

const DTypeVariable* Signature::find_dtype(std::string_view name) const {
  const auto found = std::ranges::find(dtypes, name, &DTypeVariable::name);
  return found != dtypes.end() ? &*found : nullptr;
}

std::vector<std::string> Signature::free_axes() const {
  std::vector<std::string> names;
  for (const Declaration& declaration : declarations) {
    for (const NamedAxis& axis : declaration.axes) {
      const bool is_defined = std::ranges::count(definitions, axis.name, &Definitions::value_type::first) > 0;
      if (axis.formula.empty() && !is_defined && std::ranges::count(names, axis.name) == 0)
        names.push_back(axis.name);
    }
  }
  return names;
}

}  // namespace wavesmith
