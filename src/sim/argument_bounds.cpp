#include "sim/argument_bounds.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sim/global_memory.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::sim {
namespace {

// Follows pointers from the parameters through offsets, selections, branches and loops, until nothing
// changes.
class OriginFinder {
 public:
  explicit OriginFinder(const ir::Function& function) : origins_(function.types.size()) {
    for (std::size_t i = 0; i < function.slots.size(); ++i) {
      const ir::ArgumentSlot& slot = function.slots[i];
      const bool is_named = slot.field != ir::ArgumentSlot::Field::print_log && slot.parameter < 62 &&
                            (slot.type.is_pointer() || slot.field == ir::ArgumentSlot::Field::tensor_map);
      origins_[function.body.arguments[i]] = is_named ? 1ULL << slot.parameter : unknown;
    }
    while (std::exchange(has_changed_, false))
      ir::walk(function.body, [&](const ir::Operation& operation) { visit(operation); });
  }

  [[nodiscard]] std::vector<std::uint64_t> origins() && {
    std::ranges::replace_if(origins_, [](std::uint64_t bits) { return (bits & unknown) != 0; }, 0);
    return std::move(origins_);
  }

 private:
  using Values = std::span<const ir::ValueId>;
  static constexpr std::uint64_t unknown = 1ULL << 63;
  // An index that is a difference of addresses may lead anywhere, as when a table holds pointers.
  static constexpr std::uint64_t from_address = 1ULL << 62;

  void add(ir::ValueId value, std::uint64_t bits) {
    has_changed_ = has_changed_ || (bits & ~origins_[value]) != 0;
    origins_[value] |= bits;
  }

  void flow(Values from, Values to) {
    for (std::size_t i = 0; i < std::min(from.size(), to.size()); ++i) add(to[i], origins_[from[i]]);
  }

  void visit(const ir::Operation& operation) {
    using ir::Opcode;
    const Values operands = operation.operands, results = operation.results;
    const auto yielded = [](const ir::Region& region) -> Values { return region.operations.back().operands; };
    switch (operation.opcode) {
      case Opcode::zero_bytes: return;  // It stands in for a masked lane's source.
      case Opcode::address_of: return add(results[0], unknown | from_address);
      case Opcode::offset:
        if ((origins_[operands[1]] & from_address) != 0) add(results[0], unknown);
        return flow(operands, results);
      case Opcode::bitcast:
      case Opcode::uniform: return flow(operands, results);
      case Opcode::select: return add(results[0], origins_[operands[0]] | origins_[operands[1]]);
      case Opcode::if_else:
        for (const ir::Region& side : operation.regions) flow(yielded(side), results);
        return;
      case Opcode::for_range: {
        const ir::Region& body = operation.regions[0];
        const Values carried = Values(body.arguments).subspan(1);
        add(body.arguments[0], unknown);
        flow(operands.subspan(3), carried);
        flow(yielded(body), carried);
        return flow(carried, results);
      }
      case Opcode::while_loop: {
        const ir::Region& body = operation.regions[0];
        flow(operands, body.arguments);
        flow(yielded(body), body.arguments);
        const auto exit = std::ranges::find(body.operations, Opcode::exit_unless, &ir::Operation::opcode);
        return flow(Values(exit->operands).subspan(1), results);
      }
      default:
        std::uint64_t bits = unknown;
        for (const ir::ValueId operand : operands) bits |= origins_[operand] & from_address;
        for (const ir::ValueId result : results) add(result, bits);
        for (const ir::Region& region : operation.regions) {
          for (const ir::ValueId argument : region.arguments) add(argument, unknown);
        }
    }
  }

  std::vector<std::uint64_t> origins_;
  bool has_changed_ = true;
};

}  // namespace

std::vector<std::uint64_t> find_pointer_origins(const ir::Function& function) {
  return OriginFinder(function).origins();
}

std::vector<ArgumentBounds> bounds_to_check(const ir::Function& function,
                                            std::span<const std::byte> arguments,
                                            const GlobalMemory& memory) {
  std::vector<ArgumentBounds> bounds;
  for (int parameter = 0; parameter < std::ssize(function.parameters); ++parameter)
    bounds.emplace_back(function, arguments, parameter);
  const auto is_narrow = [&](const ArgumentBounds& one) {
    return one.has_gaps() || memory.is_part_of_allocation(one.range().start, one.range().bytes);
  };
  if (std::ranges::none_of(bounds, is_narrow)) bounds.clear();
  return bounds;
}

ArgumentBounds::ArgumentBounds(const ir::Function& function, std::span<const std::byte> arguments,
                               int parameter)
    : name_(function.parameters[parameter].name), element_bytes_(1) {
  using Field = ir::ArgumentSlot::Field;
  const auto* format = std::get_if<TensorFormat>(&function.parameters[parameter].type);
  extents_.resize(format != nullptr ? format->rank : 0);
  strides_.resize(extents_.size(), 1);
  for (const ir::ArgumentSlot& slot : function.slots) {
    if (slot.parameter != parameter || slot.field == Field::print_log || slot.field == Field::tensor_map)
      continue;
    const std::uint64_t bits = read_bits(&arguments[slot.offset], slot.bytes());
    if (slot.field == Field::extent) extents_[slot.axis] = static_cast<std::int64_t>(bits);
    if (slot.field == Field::stride) strides_[slot.axis] = static_cast<std::int64_t>(bits);
    if (!slot.type.is_pointer()) continue;
    origin_ = bits;
    element_bytes_ = byte_size(slot.type.element);
  }
  if (format != nullptr) {
    take_view();
  } else {
    const auto ranges = arguments.last(function.parameters.size() * sizeof(BufferRange));
    std::memcpy(static_cast<void*>(&range_), &ranges[parameter * sizeof(BufferRange)], sizeof(BufferRange));
  }
}

void ArgumentBounds::take_view() {
  range_.start = origin_;
  if (std::ranges::count(extents_, 0) > 0) return;
  std::vector<Axis> axes;
  for (std::size_t axis = 0; axis < extents_.size(); ++axis) {
    if (extents_[axis] == 1 || strides_[axis] == 0) continue;
    const Axis& added =
        axes.emplace_back(Axis{static_cast<std::uint64_t>(extents_[axis]),
                               static_cast<std::uint64_t>(std::abs(strides_[axis])) * element_bytes_});
    if (strides_[axis] < 0) range_.start -= (added.extent - 1) * added.stride_bytes;
  }
  std::ranges::sort(axes, {}, &Axis::stride_bytes);
  range_.bytes = run_bytes_ = element_bytes_;
  for (const Axis& axis : axes) {
    // Where axes overlap, as in a sliding window, all that they span counts as one piece.
    const bool joins =
        axis.stride_bytes < range_.bytes || (axes_.empty() && axis.stride_bytes == range_.bytes);
    range_.bytes += (axis.extent - 1) * axis.stride_bytes;
    if (joins) {
      axes_.clear();
      run_bytes_ = range_.bytes;
    } else {
      axes_.insert(axes_.begin(), axis);
    }
  }
}

bool ArgumentBounds::covers(std::uint64_t address, std::uint64_t bytes) const {
  if (!spans(address, bytes)) return false;
  if (!has_gaps()) return true;
  for (std::uint64_t done = 0; done < bytes;) {
    std::uint64_t offset = address + done - range_.start;
    for (const Axis& axis : axes_) {
      if (offset / axis.stride_bytes >= axis.extent) return false;
      offset %= axis.stride_bytes;
    }
    if (offset >= run_bytes_) return false;
    done += run_bytes_ - offset;
  }
  return true;
}

std::string ArgumentBounds::describe(std::uint64_t address) const {
  const std::int64_t element = static_cast<std::int64_t>(address - origin_) / element_bytes_;
  if (extents_.empty()) {
    return fmt::format("element {} of \"{}\", which has {}", element, name_,
                       (range_.start + range_.bytes - origin_) / element_bytes_);
  }
  return fmt::format("offset {} of \"{}\", whose view has extents ({}) and strides ({})", element, name_,
                     joined(extents_), joined(strides_));
}

}  // namespace wavesmith::sim
