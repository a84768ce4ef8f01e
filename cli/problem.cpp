#include "problem.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "front_door.hpp"
#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {

std::string names_of(const std::vector<Scalar>& types, std::string_view separator) {
  std::string text;
  for (const Scalar type : types) text += fmt::format("{}{}", text.empty() ? "" : separator, name_of(type));
  return text;
}

bool gives_shape(const Operator& op, const Settings& settings) {
  return std::ranges::all_of(shape_axes(op),
                             [&](const std::string& axis) { return settings.find(axis) != nullptr; });
}

Problem Problem::of(const Operator& op, const Target& target, const Settings& settings) {
  const std::vector<Settings> samples = samples_for(op, target);
  const Settings whole =
      gives_shape(op, settings) || samples.empty() ? settings : samples.front().with(settings);
  return {sample_call(op, target, whole), whole};
}

Json Problem::json() const {
  const FrontDoor& door = front_door_of(call.op());
  const auto key = [&](const std::string& name) {
    return door.json_names.contains(name) ? door.json_names.at(name) : name;
  };
  Json json = {{"operator", call.op().name}, {"settings", settings.to_string()}};
  for (int index = 0; const Declaration& argument : call.signature().declarations) {
    if (!call.has(index++)) continue;
    for (const NamedAxis& axis : argument.axes) {
      if (axis.formula.empty()) json["shape"][key(axis.name)] = call.axis(axis.name);
    }
    if (call.signature().find_dtype(argument.dtype) != nullptr)
      json[argument.dtype] = name_of(call.dtype(argument.dtype));
    if (argument.kind == Declaration::Kind::flag) json[key(argument.name)] = call.flag(argument.name);
    if (argument.kind == Declaration::Kind::choice) json[key(argument.name)] = call.choice(argument.name);
  }
  if (!door.is_matmul) return json;
  // Where the other axis has one element, both strides are 1 only if it is the contiguous one.
  const auto runs_along_k = [](const Tensor& rows) {
    return rows.strides[1] != 1 || (rows.extents[2] == 1 && rows.strides[2] == 1);
  };
  json["layout"] = std::string{runs_along_k(call.tensor("a")) ? 'n' : 't',
                               runs_along_k(call.tensor("b").transposed()) ? 't' : 'n'};
  return json;
}

std::string Problem::text() const {
  const std::vector<std::string> axes = shape_axes(call.op());
  std::string text;
  for (const std::string& axis : axes) {
    const std::optional<int> index = call.signature().find(axis);
    const bool is_attribute = index && !call.signature().declarations[*index].is_tensor();
    text += fmt::format("{}{}", text.empty() ? "" : "x", is_attribute ? call.integer(axis) : call.axis(axis));
  }
  for (const auto& [name, value] : settings.entries()) {
    if (std::ranges::count(axes, name) == 0) text += fmt::format(" {}={}", name, value);
  }
  return text;
}

Json Problem::configuration_json(const Settings& configuration) const {
  Settings unset;
  for (const PinFlag& pin : front_door_of(call.op()).pins) unset.set(pin.name, pin.unset);
  const Settings all = unset.with(configuration);
  Json json = {{"text", configuration.to_string()}};
  for (const auto& [name, value] : all.entries())
    json[name] = parse_count(value) ? or_null(parse_count(value)) : Json(value);
  return json;
}

double Problem::bytes() const {
  double total = 0;
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    if (const Tensor* tensor = call.given_tensor(index))
      total += static_cast<double>(element_count(tensor->extents)) * byte_size(call.dtype(index));
  }
  return total;
}

void Problem::require_memory(const Device& device, double host_bytes) const {
  require_host_memory(host_bytes + (device.is_simulated() ? bytes() : 0), call.op().name + " " + text());
}

}  // namespace wavesmith::cli
