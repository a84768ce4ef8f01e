// C++'s values as the C interface takes them.
#pragma once

#include <algorithm>

#include "common/devices.hpp"
#include "wavesmith/wavesmith.h"

namespace wavesmith::test {

inline wavesmith_tensor c_tensor(const Tensor& tensor, const wavesmith_buffer* buffer) {
  wavesmith_tensor result = {buffer, static_cast<int>(tensor.extents.size()), {}, {}, tensor.offset};
  std::ranges::copy(tensor.extents, result.extents);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

// A call's tensors, and the attributes that have a value. Where `handle_of` gives null, a tensor has no
// memory. The list points into the call.
inline std::vector<wavesmith_named_argument> named_arguments(
    const Call& call, const std::function<const wavesmith_buffer*(const Buffer&)>& handle_of) {
  std::vector<wavesmith_named_argument> list;
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    const char* name = call.signature().declarations[index].name.c_str();
    const AttributeValue& value = call.attribute(index);
    if (const Tensor* tensor = call.given_tensor(index)) {
      list.push_back({.name = name,
                      .kind = WAVESMITH_TENSOR,
                      .tensor = c_tensor(*tensor, handle_of(tensor->buffer)),
                      .element = static_cast<int>(call.dtype(index))});
    } else if (const auto* flag = std::get_if<bool>(&value)) {
      list.push_back({.name = name, .kind = WAVESMITH_INTEGER, .integer = *flag ? 1 : 0});
    } else if (const auto* integer = std::get_if<std::int64_t>(&value)) {
      list.push_back({.name = name, .kind = WAVESMITH_INTEGER, .integer = *integer});
    } else if (const auto* real = std::get_if<double>(&value)) {
      list.push_back({.name = name, .kind = WAVESMITH_REAL, .real = *real});
    } else if (const auto* choice = std::get_if<std::string>(&value)) {
      list.push_back({.name = name, .kind = WAVESMITH_CHOICE, .choice = choice->c_str()});
    }
  }
  return list;
}

inline std::vector<wavesmith_named_argument> without_memory(const Call& call) {
  return named_arguments(call, [](const Buffer&) { return nullptr; });
}

// A call that has one fault in its first output, and some words that its refusal must have.
struct FaultyCall {
  Call call;
  std::string words;
};

// A wrong rank, dtype, shape and device, and an overlap.
inline std::vector<FaultyCall> faulty_calls(const Call& good, const Device& device, const Device& elsewhere) {
  const auto& declarations = good.signature().declarations;
  const Declaration& output = *std::ranges::find_if(declarations, &Declaration::is_output);
  const Tensor result = good.tensor(output.name);
  const Buffer& memory = result.buffer;
  std::vector<FaultyCall> calls;
  const auto add = [&](const std::string& words, const std::function<void(Tensor&)>& spoil) {
    Tensor tensor = result;
    spoil(tensor);
    calls.push_back({Call(good).set(output.name, tensor), words});
  };
  if (result.extents.size() < std::size(wavesmith_tensor().extents)) {
    add(output.axes_text(), [](Tensor& tensor) {
      tensor.extents.insert(tensor.extents.begin(), 1);
      tensor.strides.insert(tensor.strides.begin(), 0);
    });
  }
  add('"' + output.name + "\" must hold ",
      [&](Tensor& tensor) { tensor.buffer = device.allocate(i16, memory.size()); });
  add("axis \"" + output.axes.back().name + '"', [](Tensor& tensor) { --tensor.extents.back(); });
  add("on another device",
      [&](Tensor& tensor) { tensor.buffer = elsewhere.allocate(memory.element(), memory.size()); });

  constexpr int shift = 64;
  Tensor first = *good.given_tensor(0);
  const Buffer both = device.allocate(u8, memory.bytes() + first.buffer.bytes() + shift);
  first.buffer = both.slice(0, first.buffer.bytes()).as(first.buffer.element());
  add("overlaps \"" + declarations[0].name + '"',
      [&](Tensor& tensor) { tensor.buffer = both.slice(shift, memory.bytes()).as(memory.element()); });
  calls.back().call.set(0, first);
  return calls;
}

}  // namespace wavesmith::test
