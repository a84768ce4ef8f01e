#include "operator/interface.hpp"

#include <cctype>

#include "support/fail.hpp"

namespace wavesmith::detail {
namespace {

using Kind = Declaration::Kind;
using Strides = Declaration::Strides;

std::optional<std::int64_t> constant_named(std::string_view name, const Bindings& bindings) {
  const Signature& signature = bindings.signature();
  if (name.starts_with("has_")) {
    if (const std::optional<int> index = signature.find(name.substr(4))) return bindings.has(*index);
  }
  for (int index = 0; index < std::ssize(signature.declarations); ++index) {
    const Declaration& declaration = signature.declarations[index];
    if (!name.starts_with(declaration.name)) continue;
    const std::string_view rest = name.substr(declaration.name.size());
    const AttributeValue& value = bindings.attribute(index);
    if (declaration.kind == Kind::choice && rest.starts_with("_is_") &&
        std::ranges::count(declaration.choices, rest.substr(4)) > 0)
      return std::get<std::string>(value) == rest.substr(4);
    if (!rest.empty()) continue;
    if (declaration.kind == Kind::flag) return std::get<bool>(value);
    if (declaration.kind == Kind::integer && !bindings.has(index)) return 0;
    if (declaration.kind == Kind::integer && !declaration.is_run_time) return std::get<std::int64_t>(value);
  }
  return std::nullopt;
}

std::string message_with_constants(std::string_view message, const Bindings& bindings) {
  std::string result;
  for (std::size_t open = 0; (open = message.find('{')) != std::string_view::npos;) {
    const std::size_t close = std::min(message.find('}', open), message.size());
    result += message.substr(0, open);
    result += with_constants(Formula(message.substr(open, close - open)), bindings);
    message.remove_prefix(close);
  }
  return result.append(message);
}

Formula extent_of(const Declaration& tensor, std::size_t axis) {
  if (tensor.strides == Strides::dense) return tensor.name + ".size";
  return fmt::format("{}.extents[{}]", tensor.name, axis);
}

Formula is_empty(const Declaration& tensor) {
  if (tensor.strides == Strides::dense) return tensor.name + ".size == 0";
  Formula any = "0";
  for (std::size_t axis = 0; axis < tensor.axes.size(); ++axis)
    any += " || " + extent_of(tensor, axis) + " == 0";
  return any;
}

Scalar number_type(const Declaration& number, const std::vector<BundleVariant>& variants) {
  for (const BundleVariant& variant : variants) {
    for (const BundleLaunch& launch : variant.launches) {
      for (const Parameter& parameter : launch.kernel.parameters()) {
        const auto* type = std::get_if<Type>(&parameter.type);
        if (type != nullptr && parameter.name == number.name && !launch.arguments.contains(number.name))
          return type->element;
      }
    }
  }
  return number.kind == Kind::real ? f64 : i64;
}

class InterfaceWriter {
 public:
  InterfaceWriter(const Bindings& bindings, const std::vector<BundleVariant>& variants)
      : bindings_(bindings), signature_(bindings.signature()), bundle_{bindings.op().name} {
    for (int index = 0; index < std::ssize(signature_.declarations); ++index) {
      const Declaration& declaration = signature_.declarations[index];
      if (!bindings.has(index)) continue;
      if (declaration.is_tensor()) {
        add_tensor(declaration, bindings.dtype(index));
      } else if (declaration.is_run_time) {
        add_number(declaration, number_type(declaration, variants));
      }
    }
  }

  // Ranks come first, since every other formula takes them for granted.
  BundleSpec write() {
    for (const std::string& axis : signature_.free_axes()) bind(axis);
    for (const auto& [name, formula] : signature_.definitions)
      bundle_.definitions.emplace_back(name, with_constants(formula, bindings_));
    for (const Declaration* tensor : tensors_) require_rank(*tensor);
    for (const Requirement& rule : signature_.rules)
      require(with_constants(rule.holds, bindings_), message_with_constants(rule.message, bindings_));
    bundle_.outputs.emplace();
    for (const Declaration* tensor : tensors_) {
      if (tensor->strides == Strides::dense) {
        require_size(*tensor);
      } else {
        require_extents(*tensor);
      }
      if (tensor->is_output()) add_output(*tensor);
    }
    std::ranges::copy(number_rules_, std::back_inserter(bundle_.requirements));
    return std::move(bundle_);
  }

 private:
  void require(Formula holds, std::string message) {
    bundle_.requirements.push_back({std::move(holds), std::move(message)});
  }

  void add_tensor(const Declaration& tensor, Scalar element) {
    tensors_.push_back(&tensor);
    if (tensor.strides == Strides::dense) {
      bundle_.parameters.push_back({tensor.name, pointer_to(element)});
    } else {
      bundle_.parameters.push_back(
          {tensor.name, TensorFormat{element, static_cast<int>(tensor.axes.size())}});
    }
  }

  void add_number(const Declaration& number, Scalar type) {
    bundle_.parameters.push_back({number.name, type});
    if (is_float(type)) {
      number_rules_.push_back(
          {fmt::format("!{}.underflows", number.name),
           fmt::format("\"{}\" is so small that it is 0 in {}.", number.name, name_of(type))});
    }
    if (!number.range) return;
    // With its sign bit made a sign, a float's bits are ordered as its values are, and NaN lies outside all.
    const std::uint64_t magnitude = (1ULL << (bit_width(type) - 1)) - 1;
    const auto ordered = [&](double bound) {
      if (!is_float(type)) return static_cast<std::int64_t>(encode(i64, bound));
      const auto size = static_cast<std::int64_t>(encode(type, bound) & magnitude);
      return bound < 0 ? -size : size;
    };
    Formula value = number.name;
    if (type == f64) {
      value = fmt::format("({0}.bits < 0 ? -1 - ({0}.bits + {1}) : {0}.bits)", number.name, magnitude);
    } else if (is_float(type)) {
      value =
          fmt::format("({0}.bits > {1} ? {2} - {0}.bits : {0}.bits)", number.name, magnitude, magnitude + 1);
    }
    number_rules_.push_back({fmt::format("{0} >= {1} && {0} <= {2}", value, ordered(number.range->first),
                                         ordered(number.range->second)),
                             range_message(number)});
  }

  // An input gives the size if any can, so that a wrong output is the one that is blamed.
  void bind(const std::string& name) {
    for (const Kind kind : {Kind::input, Kind::output}) {
      for (const Declaration* tensor : tensors_) {
        const bool shows_axes = tensor->strides != Strides::dense || tensor->axes.size() == 1;
        for (std::size_t axis = 0; tensor->kind == kind && shows_axes && axis < tensor->axes.size(); ++axis) {
          const NamedAxis& named = tensor->axes[axis];
          if (named.name != name || !named.formula.empty() || named.may_be_one) continue;
          bundle_.definitions.emplace_back(name, extent_of(*tensor, axis));
          return;
        }
      }
    }
    bundle_.definitions.emplace_back(name, "0");
  }

  void require_rank(const Declaration& tensor) {
    if (tensor.strides == Strides::dense) return;
    const auto rank = static_cast<int>(tensor.axes.size());
    const std::string wanted = tensor.least_rank == rank
                                   ? fmt::format("{} {}", rank, rank == 1 ? "axis" : "axes")
                                   : fmt::format("{} {} {} axes", tensor.least_rank,
                                                 tensor.least_rank + 1 == rank ? "or" : "to", rank);
    require(fmt::format("{0}.rank >= {1} && {0}.rank <= {2}", tensor.name, tensor.least_rank, rank),
            fmt::format("\"{0}\" must have {1}, {2}; it has {{{0}.rank}}.", tensor.name, wanted,
                        tensor.axes_text()));
  }

  void require_extents(const Declaration& tensor) {
    for (std::size_t axis = 0; axis < tensor.axes.size(); ++axis) {
      const NamedAxis& named = tensor.axes[axis];
      const Formula extent = extent_of(tensor, axis);
      if (std::ranges::count(bundle_.definitions, std::pair(named.name, extent)) > 0) continue;
      const Formula size = size_of(named, bindings_);
      require(fmt::format("{} == {}{}", extent, size, named.may_be_one ? " || " + extent + " == 1" : ""),
              fmt::format("axis \"{0}\" of \"{1}\" must be {{{2}}}{3}, and it is {{{4}}}.\n  \"{1}\" is {5}.",
                          named.name, tensor.name, size, named.may_be_one ? " or 1" : "", extent,
                          tensor.axes_text()));
    }
    if (tensor.strides != Strides::contiguous_rows) return;
    require(fmt::format("{0}.strides[-1] == 1 || {0}.extents[-1] == 1 || {1}", tensor.name, is_empty(tensor)),
            fmt::format("axis \"{0}\" of \"{1}\" must be contiguous, and its stride is {{{1}.strides[-1]}}.\n"
                        "  Copy the tensor.",
                        tensor.axes.back().name, tensor.name));
  }

  void require_size(const Declaration& tensor) {
    const Formula size =
        joined(tensor.axes, [&](const NamedAxis& axis) { return size_of(axis, bindings_); }, " * ");
    const bool may_be_null = tensor.presence == Declaration::Presence::nullable;
    require(fmt::format("{}.size == {}{}", tensor.name, size,
                        may_be_null ? " || " + tensor.name + ".address == 0" : ""),
            fmt::format("\"{0}\" must have {{{1}}} elements, {2}; it has {{{0}.size}}.", tensor.name, size,
                        tensor.axes_text()));
  }

  void add_output(const Declaration& tensor) {
    BundleOutput& output = bundle_.outputs->emplace_back(BundleOutput{tensor.name});
    for (const std::string& input : tensor.in_place_inputs) {
      if (bindings_.has(input)) output.in_place_with.push_back(input);
    }
  }

  const Bindings& bindings_;
  const Signature& signature_;
  BundleSpec bundle_;
  std::vector<const Declaration*> tensors_;
  std::vector<Requirement> number_rules_;
};

}  // namespace

Formula with_constants(const Formula& formula, const Bindings& bindings) {
  const auto is_part = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; };
  Formula result;
  for (auto next = formula.begin(); next != formula.end();) {
    const auto start = std::find_if(next, formula.end(), is_part);
    const auto end = std::find_if_not(start, formula.end(), is_part);
    const std::string_view word(start, end);
    const std::optional<std::int64_t> value = constant_named(word, bindings);
    result.append(next, start);
    result += value ? fmt::format(fmt::runtime(*value < 0 ? "({})" : "{}"), *value) : std::string(word);
    next = end;
  }
  return result;
}

Formula size_of(const NamedAxis& axis, const Bindings& bindings) {
  return axis.formula.empty() ? axis.name : "(" + with_constants(axis.formula, bindings) + ")";
}

std::string range_message(const Declaration& number) {
  return fmt::format("\"{}\" must lie from {} to {}.", number.name, number.range->first,
                     number.range->second);
}

BundleSpec interface_of(const Bindings& bindings, const std::vector<BundleVariant>& variants) {
  return InterfaceWriter(bindings, variants).write();
}

BundleSpec bundle_of(const Specialization& spec, std::vector<BundleVariant> variants) {
  const Operator& op = spec.op();
  if (variants.empty()) fail("the implementation of \"{}\" gave no variant.", op.name);
  BundleSpec bundle = interface_of(spec, variants);
  for (const auto& [name, size] : spec.fields().entries()) {
    const bool is_axis = std::ranges::count(bundle.definitions, name, &Definitions::value_type::first) > 0;
    if (!is_axis || std::ranges::count(op.guides, name) > 0) continue;
    bundle.requirements.push_back(
        {fmt::format("{} == {}", name, spec.fields().get<std::int64_t>(name)),
         fmt::format(
             "this plan was made for a \"{0}\" of {1}, and here it is {{{0}}}.\n  Make another for these "
             "arguments.",
             name, size)});
  }
  Formula has_no_work = "1";
  for (const BundleOutput& output : *bundle.outputs)
    has_no_work += " && (" + is_empty(op.signature.declarations[op.signature.index_of(output.name)]) + ")";
  bundle.variants = std::move(variants);
  bundle.variants.insert(bundle.variants.begin(), {.name = "nothing to do", .when = has_no_work});
  return bundle;
}

}  // namespace wavesmith::detail
