#include <cmath>
#include <numeric>

#include "operator/access.hpp"
#include "operator/interface.hpp"
#include "operator/shape_rules.hpp"
#include "support/fail.hpp"
#include "wavesmith/operator/output_layout.hpp"

namespace wavesmith {
namespace {

using detail::ShapeRules;
using Kind = Declaration::Kind;

const char* kind_text(Kind kind) {
  constexpr std::array texts = {"a tensor",      "a tensor",           "true or false", "a whole number",
                                "a real number", "one of its choices", "code"};
  return texts.at(static_cast<int>(kind));
}

// Makes the value of this kind, if that loses nothing, and gives whether it then is.
bool convert(AttributeValue& value, Kind kind) {
  if (const auto* held = std::get_if<std::int64_t>(&value)) {
    const std::int64_t integer = *held;
    if (kind == Kind::flag && (integer == 0 || integer == 1)) value = integer == 1;
    if (kind == Kind::real && Literal(integer).bits_as(f64)) value = static_cast<double>(integer);
  }
  switch (kind) {
    case Kind::flag: return std::holds_alternative<bool>(value);
    case Kind::integer: return std::holds_alternative<std::int64_t>(value);
    case Kind::real: return std::holds_alternative<double>(value);
    case Kind::choice: return std::holds_alternative<std::string>(value);
    case Kind::code: return std::holds_alternative<Code>(value);
    default: return false;
  }
}

void check_value(const Declaration& declaration, const AttributeValue& value) {
  if (const auto* choice = std::get_if<std::string>(&value);
      choice != nullptr && std::ranges::count(declaration.choices, *choice) == 0)
    fail("\"{}\" must be one of {}, not \"{}\".", declaration.name, joined(declaration.choices), *choice);
  if (!declaration.range) return;
  const auto* integer = std::get_if<std::int64_t>(&value);
  const double number = integer != nullptr ? static_cast<double>(*integer) : std::get<double>(value);
  // A bound such as 1e30 may itself have been rounded to f32 on its way here.
  const auto [lowest, highest] = *declaration.range;
  const bool is_bound = integer == nullptr && std::isfinite(number) &&
                        (number == static_cast<float>(lowest) || number == static_cast<float>(highest));
  if (!(number >= lowest && number <= highest) && !is_bound) throw Error(detail::range_message(declaration));
}

std::size_t axes_left_out(const Call& call, const Declaration& output) {
  for (int index = 0; const Declaration& declaration : call.signature().declarations) {
    const Tensor* tensor = declaration.kind == Kind::input ? call.given_tensor(index) : nullptr;
    ++index;
    if (tensor == nullptr) continue;
    const std::size_t missing =
        declaration.axes.size() - std::min(declaration.axes.size(), tensor->extents.size());
    return std::min(missing, output.axes.size() - output.least_rank);
  }
  return 0;
}

// An axis that no given tensor has counts as 0, which must not pass for an output's size.
void require_known_axes(const Call& call, const Declaration& output) {
  for (const NamedAxis& axis : output.axes) {
    const auto gives_it = [&](const Declaration& tensor) {
      return std::ranges::count(tensor.axes, axis.name, &NamedAxis::name) > 0 && call.has(tensor.name);
    };
    if (axis.formula.empty() && std::ranges::none_of(call.signature().declarations, gives_it))
      fail("no input has the axis \"{}\", so \"{}\" must be given.", axis.name, output.name);
  }
}

}  // namespace

Call::Call(const Operator& op, std::span<const ArgumentRef> leading)
    : Bindings(op), tensors_(bindings_.size()) {
  for (int index = 0; index < std::ssize(leading); ++index) {
    const ArgumentRef& argument = leading[index];
    if (argument.tensor != nullptr) set(index, *argument.tensor);
    if (argument.buffer != nullptr) set(index, *argument.buffer);
    if (argument.number) set(index, decode(f64, argument.number->bits_as(f64).value()));
  }
}

Call& Call::set(int index, Tensor tensor) {
  const Declaration& declaration = signature().declarations.at(index);
  if (!declaration.is_tensor())
    fail("\"{}\" must be {}, not a tensor.", declaration.name, kind_text(declaration.kind));
  bindings_[index] = {true, tensor.buffer.is_null() ? std::nullopt : std::optional(tensor.buffer.element())};
  tensors_[index] = std::move(tensor);
  return *this;
}

Call& Call::set(int index, const Buffer& buffer) {
  return buffer.is_null() ? set(index, AttributeValue()) : set(index, Tensor::dense(buffer, {buffer.size()}));
}

Call& Call::set(int index, AttributeValue value) {
  const Declaration& declaration = signature().declarations.at(index);
  if (value.index() == 0) {
    bindings_[index] = {};
    tensors_[index] = {};
    return *this;
  }
  if (!convert(value, declaration.kind))
    fail("\"{}\" must be {}, not {}.", declaration.name, kind_text(declaration.kind),
         detail::attribute_text(value));
  check_value(declaration, value);
  bindings_[index] = {.is_given = true, .value = std::move(value)};
  return *this;
}

Call& Call::set(const Settings& attributes) {
  for (const auto& [name, text] : attributes.entries()) {
    const int index = signature().index_of(name);
    switch (signature().declarations[index].kind) {
      case Kind::flag: set(index, attributes.get<bool>(name)); break;
      case Kind::integer: set(index, attributes.get<std::int64_t>(name)); break;
      case Kind::real: set(index, attributes.get<double>(name)); break;
      default: set(index, text);
    }
  }
  return *this;
}

Call& Call::declare(std::string_view name, Scalar element, std::vector<std::int64_t> extents,
                    std::vector<std::int64_t> strides) {
  const int index = signature().index_of(name);
  set(index, strides.empty() ? Tensor::dense({}, std::move(extents))
                             : Tensor{{}, std::move(extents), std::move(strides)});
  bindings_[index].element = element;
  return *this;
}

Call& Call::declare_outputs() {
  for (int index = 0; const Declaration& declaration : signature().declarations) {
    if (declaration.is_output() && declaration.presence == Declaration::Presence::required && !has(index))
      declare(declaration.name, dtype(index), output_extents(index), output_strides(*this, index));
    ++index;
  }
  return *this;
}

Call& Call::allocate_outputs(const Device& device) {
  declare_outputs().check();
  for (int index = 0; index < std::ssize(tensors_); ++index) {
    if (!signature().declarations[index].is_output() || !has(index) || !tensors_[index].buffer.is_null())
      continue;
    const std::vector<std::int64_t>& extents = tensors_[index].extents;
    std::int64_t count = 1;
    for (const std::int64_t extent : extents) {
      if (__builtin_mul_overflow(count, extent, &count)) count = INT64_MAX;  // The device refuses it.
    }
    const Buffer memory = device.allocate(dtype(index), count);
    if (keeps_content_of(index)) memory.write(std::vector<std::byte>(memory.bytes()));
    const bool keeps_order =
        is_image(signature().declarations[index]) && is_channels_last(extents, tensors_[index].strides);
    set(index, keeps_order ? Tensor{memory, extents, channels_last_strides(extents)}
                           : Tensor::dense(memory, extents));
  }
  return *this;
}

void Call::check() const {
  check_types();
  std::ignore = ShapeRules::of(*this)->evaluate(*this, {});
}

std::int64_t Call::axis(std::string_view name) const {
  check_types();
  const auto rules = ShapeRules::of(*this);
  return rules->evaluate(*this, std::array{rules->named(name)}).front();
}

std::vector<std::int64_t> Call::output_extents(int output) const {
  check_types();
  const auto rules = ShapeRules::of(*this);
  const std::size_t left_out = axes_left_out(*this, signature().declarations.at(output));
  std::vector<std::int64_t> extents = rules->evaluate(*this, rules->extents_of(output));
  if (std::ranges::count(extents, 0) > 0) require_known_axes(*this, signature().declarations[output]);
  const auto kept = std::find_if(extents.begin(), extents.begin() + static_cast<std::ptrdiff_t>(left_out),
                                 [](std::int64_t extent) { return extent != 1; });
  extents.erase(extents.begin(), kept);
  return extents;
}

std::vector<SizeExpression> Call::output_expressions(int output) const {
  check_types();
  const auto rules = ShapeRules::of(*this);
  std::vector<SizeExpression> extents;
  for (const detail::Formulas::Id extent :
       std::span(rules->extents_of(output))
           .subspan(axes_left_out(*this, signature().declarations.at(output))))
    extents.push_back(rules->expression(extent));
  return extents;
}

const Tensor* Call::given_tensor(int index) const {
  return signature().declarations.at(index).is_tensor() && bindings_[index].is_given ? &tensors_[index]
                                                                                     : nullptr;
}

Tensor Call::tensor(std::string_view name) const {
  const int index = signature().index_of(name);
  if (given_tensor(index) == nullptr) fail("\"{}\" is not among the call's tensors.", name);
  const Declaration& declaration = signature().declarations[index];
  Tensor whole = tensors_[index];
  if (declaration.strides == Declaration::Strides::dense && declaration.axes.size() > 1) {
    const auto rules = ShapeRules::of(*this);
    whole.extents = rules->evaluate(*this, rules->extents_of(index));
    whole.strides = Tensor::dense({}, whole.extents).strides;
  }
  const std::size_t missing =
      declaration.axes.size() - std::min(declaration.axes.size(), whole.extents.size());
  whole.extents.insert(whole.extents.begin(), missing, 1);
  whole.strides.insert(whole.strides.begin(), missing, 0);
  return whole;
}

int Call::row_alignment(std::string_view name) const {
  const Tensor rows = tensor(name);
  if (rows.is_empty()) return 16;
  const std::uint64_t size = byte_size(dtype(name));
  std::uint64_t alignment = std::gcd<std::uint64_t>(16, rows.buffer.address() + rows.offset * size);
  for (std::size_t axis = 0; axis + 1 < std::min(rows.extents.size(), rows.strides.size()); ++axis) {
    if (rows.extents[axis] == 1) continue;
    alignment = std::gcd(alignment, rows.strides[axis] * size);
    if (rows.strides[axis] < 0) alignment = std::min<std::uint64_t>(alignment, 8);
  }
  return static_cast<int>(alignment);
}

double Call::number(std::string_view name) const {
  const int index = signature().index_of(name);
  if (const auto* integer = std::get_if<std::int64_t>(&attribute(index)))
    return static_cast<double>(*integer);
  return decode(f64, detail::OperatorAccess::number(*this, index).bits_as(f64).value());
}

Literal detail::OperatorAccess::number(const Call& call, int index) {
  const Declaration& declaration = call.signature().declarations[index];
  const AttributeValue& value = call.attribute(index);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return *integer;
  if (!declaration.computed_default) fail("\"{}\" is not among the call's numbers.", declaration.name);
  return declaration.computed_default(call);
}

Buffer detail::dense_buffer(const Declaration& declaration, const Tensor& tensor) {
  if (tensor.is_empty()) return tensor.buffer.slice(0, 0);
  std::int64_t count = 1;
  for (std::size_t axis = tensor.extents.size(); axis-- > 0;) {
    const bool has_gaps =
        axis >= tensor.strides.size() || (tensor.extents[axis] > 1 && tensor.strides[axis] != count);
    if (has_gaps || __builtin_mul_overflow(count, tensor.extents[axis], &count)) {
      fail("\"{}\" must be contiguous, and it has extents ({}) and strides ({}).\n  Copy the tensor.",
           declaration.name, joined(tensor.extents), joined(tensor.strides));
    }
  }
  if (tensor.offset < 0 || count < 0 || count > tensor.buffer.size() - tensor.offset) {
    fail("\"{}\" does not fit its buffer of {} elements: it has extents ({}) and offset {}.",
         declaration.name, tensor.buffer.size(), joined(tensor.extents), tensor.offset);
  }
  return tensor.buffer.slice(tensor.offset, count);
}

}  // namespace wavesmith
