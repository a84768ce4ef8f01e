// The command `ops`: a list of the operators, and their reference page, all made from the registry.
#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "commands.hpp"

namespace wavesmith::cli {
namespace {

constexpr std::string_view page_introduction = R"(# Operators

`wavesmith ops --markdown > docs/operators.md` makes this page from the registry, so do not edit it by hand.

Tensors that name the same axis have the same size along it, and those that name the same dtype variable hold the same type.
Definitions and rules are [formulas](bundles.md), in which `has_NAME` says that an argument is given, and `NAME_is_CHOICE` that it
has that value. A sharding is a way to split a call among devices. [`wavesmith verify`](cli.md#verify) runs the samples.

## Chips

Each cell names the implementations that the chip takes for the operator's samples, and the samples that it lacks a feature for.

)";

std::string markdown_row(const std::vector<std::string>& cells) {
  std::string row = "|";
  for (const std::string& cell : cells) {
    row += ' ';
    for (const char letter : cell) row += letter == '|' ? "\\|" : std::string(1, letter);
    row += " |";
  }
  return row + '\n';
}

std::string markdown_heading(const std::vector<std::string>& cells) {
  return markdown_row(cells) + markdown_row(std::vector<std::string>(cells.size(), "---"));
}

Json default_json(const Declaration& argument) {
  const auto convert = []<typename T>(const T& value) {
    if constexpr (std::same_as<T, std::monostate> || std::same_as<T, Code>) {
      return Json();
    } else {
      return Json(value);
    }
  };
  return std::visit(convert, argument.default_value);
}

std::string type_text(const Declaration& argument) {
  constexpr std::array kinds = {"input", "output", "flag", "integer", "real", "one of", "code"};
  std::vector<std::string> parts;
  for (const NamedAxis& axis : argument.axes)
    parts.push_back(axis.name + (axis.formula.empty() ? "" : " = " + axis.formula) +
                    (axis.may_be_one ? " or 1" : ""));
  const char* kind = kinds.at(static_cast<int>(argument.kind));
  if (argument.is_tensor()) return fmt::format("{} `{}[{}]`", kind, argument.dtype, fmt::join(parts, ", "));
  if (argument.range)
    return fmt::format("{} from {:g} to {:g}", kind, argument.range->first, argument.range->second);
  return argument.choices.empty() ? kind : fmt::format("{} `{}`", kind, fmt::join(argument.choices, "`, `"));
}

// The description, and a sentence for each thing that the declaration adds to it.
std::string meaning_text(const Declaration& argument) {
  std::string text = argument.description;
  const auto add_names = [&](const char* sentence, const std::vector<std::string>& names) {
    if (!names.empty() && !names.front().empty())
      text += fmt::format(" {} `{}`.", sentence, fmt::join(names, "` or `"));
  };
  if (argument.strides == Declaration::Strides::contiguous_rows) text += " The last axis must be contiguous.";
  if (argument.strides == Declaration::Strides::dense) text += " The tensor must be contiguous.";
  if (argument.least_rank < std::ssize(argument.axes))
    text += fmt::format(" Leading axes may be left out, down to rank {}.", argument.least_rank);
  if (argument.is_run_time) text += " One plan serves all its values.";
  add_names("It needs", {argument.companion});
  add_names("It may be the same view as", argument.in_place_inputs);
  add_names("Its old content matters with", argument.keeping_arguments);
  return text;
}

Report describe_operator(const Operator& op) {
  const Signature& signature = op.signature;
  Report page = {{{"name", op.name},
                  {"description", op.description},
                  {"shape", shape_axes(op)},
                  {"samples", Json::array()}},
                 fmt::format("## {}\n\n{}\n\n{}", op.name, op.description,
                             markdown_heading({"Argument", "Type", "Default", "Meaning"}))};
  for (const Declaration& argument : signature.declarations) {
    const Json usual = default_json(argument);
    const bool is_required = argument.presence == Declaration::Presence::required;
    std::string absent = is_required ? "required" : "none";
    if (argument.computed_default) absent = "computed";
    Json json = {{"name", argument.name},
                 {"type", type_text(argument)},
                 {"required", is_required},
                 {"default", usual},
                 {"description", argument.description}};
    for (const NamedAxis& axis : argument.axes) json["axes"].push_back(axis.name);
    page.append("arguments",
                {json, markdown_row({'`' + argument.name + '`', type_text(argument),
                                     usual.is_null() ? absent : usual.dump(), meaning_text(argument)})});
  }
  page.text += '\n';
  for (const DTypeVariable& variable : signature.dtypes) {
    for (const Scalar choice : variable.choices)
      page.json["dtypes"][variable.name].push_back(name_of(choice));
    page.text +=
        fmt::format("- `{}` is one of {}.{}\n", variable.name, names_of(variable.choices),
                    variable.follows.empty() ? "" : " By default it follows `" + variable.follows + "`.");
  }
  for (const auto& [name, formula] : signature.definitions)
    page.text += fmt::format("- `{}` is `{}`.\n", name, formula);
  for (const Requirement& rule : signature.rules)
    page.text += fmt::format("- A call must satisfy `{}`.\n", rule.holds);
  for (const Sharding& sharding : signature.shardings) {
    page.text += fmt::format("- It can be sharded along `{}`{}{}.\n", fmt::join(sharding.axes, "` with `"),
                             sharding.gives_partial_sums ? ", into partial sums" : "",
                             sharding.when == "1" ? "" : ", if `" + sharding.when + '`');
  }
  page.text += fmt::format("\n`--shape` gives `{}`.", fmt::join(shape_axes(op), "`, `"));
  if (!op.reference.defaults.empty())
    page.text += fmt::format(" Shapes and samples start from `{}`.", op.reference.defaults.to_string());
  page.text += " The samples are:\n\n";
  for (int number = 0; const Sample& sample : op.reference.samples)
    page.append("samples", {sample.settings.to_string(),
                            fmt::format("{}. `{}`\n", ++number, sample.settings.to_string())});
  return page;
}

std::string support_text(const Operator& op, const Target& target) {
  std::set<std::string> implementations;
  for (const Settings& sample : samples_for(op, target))
    implementations.insert(choose_implementation(target, specialize(sample_call(op, target, sample))).name);
  std::string text = implementations.empty() ? "none" : fmt::format("{}", fmt::join(implementations, ", "));
  for (int number = 0; const Sample& sample : op.reference.samples) {
    ++number;
    for (const Feature feature : sample.needs) {
      if (!target.has(feature)) text += fmt::format("; sample {} needs `{}`", number, name_of(feature));
    }
  }
  return text;
}

// The required tensors with their axes, and the names of the other arguments.
std::string summary_text(const Operator& op) {
  std::string text = fmt::format("{}: {}\n", op.name, op.description);
  std::vector<std::string> others;
  for (const Declaration& argument : op.signature.declarations) {
    if (argument.presence == Declaration::Presence::required) {
      text += fmt::format("  {} {}{}\n", argument.is_output() ? "writes" : "reads ", argument.name,
                          argument.axes_text());
    } else {
      others.push_back(argument.name);
    }
  }
  return text + (others.empty() ? "\n" : fmt::format("  takes  {}\n\n", fmt::join(others, ", ")));
}

}  // namespace

Report run(const OpsRequest& request) {
  std::vector<std::string> heading = {"Operator"};
  for (const Target& target : Target::all()) heading.emplace_back(target.name);
  std::string matrix = markdown_heading(heading);
  Report report;
  for (const std::string& name : request.name ? std::vector{*request.name} : operator_names()) {
    const Operator& op = operator_named(name);
    Report entry = describe_operator(op);
    std::vector<std::string> cells = {fmt::format("[{0}](#{0})", name)};
    for (const Target& target : Target::all())
      entry.json["chips"][std::string(target.name)] = cells.emplace_back(support_text(op, target));
    matrix += markdown_row(cells);
    if (request.markdown) entry.text.insert(0, "\n");
    if (!request.markdown && !request.name) entry.text = summary_text(op);
    report.append("operators", entry);
  }
  if (request.markdown) report.text = fmt::format("{}{}{}", page_introduction, matrix, report.text);
  return report;
}

}  // namespace wavesmith::cli
