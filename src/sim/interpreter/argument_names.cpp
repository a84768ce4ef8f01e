// Finds the parameter, and the element of it, that a global address belongs to.
#include <algorithm>
#include <numeric>

#include "sim/interpreter/interpreter.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::sim {
namespace {

using Field = ir::ArgumentSlot::Field;

// The indices of an element of a tensor, if its axes nest.
std::optional<std::string> indices_of(const ir::Function& function, std::span<const std::byte> arguments,
                                      int parameter, std::int64_t element) {
  const auto* format = std::get_if<TensorFormat>(&function.parameters[parameter].type);
  if (format == nullptr || element < 0) return std::nullopt;
  std::vector<std::int64_t> strides(format->rank, 1);
  for (const ir::ArgumentSlot& slot : function.slots) {
    if (slot.parameter == parameter && slot.field == Field::stride)
      strides[slot.axis] = static_cast<std::int64_t>(read_bits(&arguments[slot.offset], 8));
  }
  std::vector<int> axes(format->rank);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](int axis) { return strides[axis]; });
  std::vector<std::int64_t> indices(format->rank);
  for (const int axis : axes) {
    if (strides[axis] < 0) return std::nullopt;
    if (strides[axis] == 0) continue;
    indices[axis] = element / strides[axis];
    element %= strides[axis];
  }
  return element == 0 ? std::optional(joined(indices)) : std::nullopt;
}

}  // namespace

Place name_global_address(const ir::Function& function, std::span<const std::byte> arguments,
                          GlobalMemory& memory, std::uint64_t address, int bytes) {
  // Several parameters may point into one buffer. The nearest one below the address is the likeliest.
  const ir::ArgumentSlot* nearest = nullptr;
  std::uint64_t distance = 0;
  for (const ir::ArgumentSlot& slot : function.slots) {
    if (!slot.type.is_pointer() || slot.field == Field::print_log) continue;
    const std::uint64_t start = read_bits(&arguments[slot.offset], 8);
    if (!memory.in_one_allocation(start, address) || (nearest != nullptr && address - start >= distance))
      continue;
    nearest = &slot;
    distance = address - start;
  }
  if (nearest == nullptr) return {"", fmt::format("global address {:#x}", address)};
  const std::int64_t first = static_cast<std::int64_t>(distance) / byte_size(nearest->type.element);
  const std::int64_t last =
      static_cast<std::int64_t>(distance + bytes - 1) / byte_size(nearest->type.element);
  const std::string& name = function.parameters[nearest->parameter].name;
  return {name, fmt::format("global \"{}\" [{}]", name,
                            indices_of(function, arguments, nearest->parameter, first)
                                .value_or(counted("element", first, last)))};
}

}  // namespace wavesmith::sim
