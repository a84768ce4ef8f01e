// Checks a launch against what the kernel declared and assumes, and packs its arguments.
#include "wavesmith/runtime/program.hpp"

#include <algorithm>

#include "runtime/backend.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith {
namespace {

using detail::RuntimeAccess;
using Field = ir::ArgumentSlot::Field;

bool is_empty(const Tensor& tensor) { return std::ranges::count(tensor.extents, 0) > 0; }

std::uint64_t address_of(const Tensor& tensor) {
  return tensor.buffer.address() +
         static_cast<std::uint64_t>(tensor.offset) * byte_size(tensor.buffer.element());
}

// A stride that is never stepped along may be anything, and counts as 0. The tensor is not empty.
std::int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.extents[axis] > 1 ? tensor.strides[axis] : 0;
}

// An alignment is a power of two, and a launch has no time to divide.
bool is_aligned(std::uint64_t bytes, const TensorFormat& format) {
  return (bytes & (format.alignment - 1)) == 0;
}

// One argument of a launch, beside its parameter.
class Binding {
 public:
  Binding(const detail::LoadedProgram& program, int index, const Argument& argument)
      : program_(program),
        index_(index),
        parameter_(program.kernel.parameters()[index]),
        argument_(argument) {}

  // Packs this parameter's slots from the front of `slots`, and gives how many those are.
  std::size_t pack(std::span<const ir::ArgumentSlot> slots, std::byte* block) const {
    const ir::ArgumentSlot& first = slots.front();
    if (first.field == Field::value) {
      write_bits(block + first.offset, first.bytes(),
                 first.type.is_pointer() ? pointer(first.type) : number(first.type));
      return 1;
    }
    const Tensor& tensor = as<Tensor>("a Tensor");
    const bool empty = is_empty(tensor);
    if (first.field == Field::data) check_tensor(tensor, empty);  // Its maps may come after other parameters.
    std::size_t count = 0;
    for (; count < slots.size() && slots[count].parameter == index_; ++count) {
      const ir::ArgumentSlot& slot = slots[count];
      std::byte* to = block + slot.offset;
      switch (slot.field) {
        case Field::data: write_bits(to, 8, address_of(tensor)); break;
        case Field::extent: write_bits(to, 8, tensor.extents[slot.axis]); break;
        case Field::stride: write_bits(to, 8, empty ? 0 : stride_of(tensor, slot.axis)); break;
        // No map can describe an empty tensor. A kernel makes no copy from one, so zeros will do.
        case Field::tensor_map:
          if (!empty) pack_tensor_map(tensor, slot, to);
          break;
        default: return count;
      }
    }
    return count;
  }

 private:
  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    fail("argument {} of kernel \"{}\", \"{}\", {}", index_ + 1, program_.kernel.name(), parameter_.name,
         fmt::vformat(format, fmt::make_format_args(args...)));
  }

  template <typename T>
  const T& as(std::string_view wanted) const {
    if (!std::holds_alternative<T>(argument_)) {
      refuse("must be {}, not {}.", wanted,
             std::array{"a number", "a Buffer", "a Tensor"}.at(argument_.index()));
    }
    return std::get<T>(argument_);
  }

  [[nodiscard]] std::uint64_t number(Type type) const {
    const auto& literal = as<Literal>("a number");
    const auto bits = literal.bits_as(type.element);
    if (!bits) refuse("is {}, and {} does not fit that.", type.to_string(), literal.to_string());
    return *bits;
  }

  void check_buffer(const Buffer& buffer, Scalar element) const {
    if (!RuntimeAccess::is_on(*program_.backend, buffer)) refuse("is on another device than the program.");
    if (!buffer.is_null() && buffer.element() != element) {
      refuse("must hold {}, not {}.\n  Convert the data, or reinterpret it with `as`.", name_of(element),
             name_of(buffer.element()));
    }
  }

  [[nodiscard]] std::uint64_t pointer(Type type) const {
    const auto& buffer = as<Buffer>("a Buffer");
    check_buffer(buffer, type.element);
    return buffer.address();
  }

  void check_bounds(const Tensor& tensor) const {
    std::int64_t lowest = tensor.offset;
    std::int64_t highest = tensor.offset;
    bool overflows = false;
    for (std::size_t axis = 0; axis < tensor.extents.size(); ++axis) {
      std::int64_t reach = 0;
      overflows |= __builtin_mul_overflow(tensor.extents[axis] - 1, tensor.strides[axis], &reach);
      std::int64_t& end = reach < 0 ? lowest : highest;
      overflows |= __builtin_add_overflow(end, reach, &end);
    }
    if (overflows || lowest < 0 || highest >= tensor.buffer.size()) {
      refuse("does not fit its buffer of {} elements: it has extents ({}), strides ({}) and offset {}.",
             tensor.buffer.size(), joined(tensor.extents), joined(tensor.strides), tensor.offset);
    }
  }

  void check_axis(const Tensor& tensor, const TensorFormat& format, int axis) const {
    const std::int64_t stride = stride_of(tensor, axis);
    if (axis == format.contiguous_axis) {
      if (tensor.extents[axis] > 1 && stride != 1)
        refuse("must be contiguous along axis {}, where its stride is {}.", axis, stride);
      if (format.extent_multiple > 1 && tensor.extents[axis] % format.extent_multiple != 0) {
        refuse("must have a multiple of {} elements along axis {}, not {}.", format.extent_multiple, axis,
               tensor.extents[axis]);
      }
    } else if (!is_aligned(stride * byte_size(format.element), format)) {
      refuse("must have strides that are multiples of {} bytes, and that of axis {} is {} elements.",
             format.alignment, axis, stride);
    }
    if (format.max_pitch && axis >= format.rank - 2 && (stride < 0 || stride > *format.max_pitch)) {
      refuse("must have a stride of 0 to {} along axis {}, not {}.", *format.max_pitch, axis, stride);
    }
  }

  void check_tensor(const Tensor& tensor, bool empty) const {
    const auto& format = std::get<TensorFormat>(parameter_.type);
    check_buffer(tensor.buffer, format.element);
    if (std::ssize(tensor.extents) != format.rank || std::ssize(tensor.strides) != format.rank) {
      refuse("must have {} axes; it has {} extents and {} strides.", format.rank, tensor.extents.size(),
             tensor.strides.size());
    }
    if (std::ranges::min(tensor.extents) < 0) refuse("has a negative extent: ({}).", joined(tensor.extents));
    if (empty) return;
    check_bounds(tensor);
    if (!is_aligned(address_of(tensor), format)) {
      refuse("must start at a multiple of {} bytes, and starts {} past one.", format.alignment,
             address_of(tensor) % format.alignment);
    }
    for (int axis = 0; axis < format.rank; ++axis) check_axis(tensor, format, axis);
  }

  void pack_tensor_map(const Tensor& tensor, const ir::ArgumentSlot& slot, std::byte* to) const {
    const int element_bytes = byte_size(slot.type.element);
    sim::TensorMap map{.base = address_of(tensor),
                       .rank = static_cast<int>(slot.box.axes.size()),
                       .swizzle_bytes = slot.box.swizzle_bytes};
    for (int i = 0; i < map.rank; ++i) {
      const int axis = slot.box.axes[i];
      const std::int64_t stride_bytes = (i == 0 ? 1 : stride_of(tensor, axis)) * element_bytes;
      if (stride_bytes < 0 || stride_bytes >= 1LL << 40 || tensor.extents[axis] >= 1LL << 31) {
        refuse(
            "is copied by TMA, which needs extents below 2^31 and strides of 0 to 2^40 bytes; axis {} has {} "
            "and {}.",
            axis, tensor.extents[axis], stride_bytes);
      }
      map.stride_bytes.at(i) = stride_bytes;
      map.extents.at(i) = tensor.extents[axis];
      map.box.at(i) = slot.box.extents[i];
    }
    program_.backend->encode_tensor_map(map, to);
  }

  const detail::LoadedProgram& program_;
  int index_;
  const Parameter& parameter_;
  const Argument& argument_;
};

detail::GridSize checked_grid(const Kernel& kernel, const Grid& grid) {
  // AMD counts a grid in threads, in 32 bits.
  const std::int64_t most_x = std::min<std::int64_t>(
      INT32_MAX, kernel.target().is_amd() ? UINT32_MAX / kernel.options().threads : INT32_MAX);
  constexpr std::int64_t most_yz = 65535;
  if (std::min({grid.x, grid.y, grid.z}) < 0 || grid.x > most_x || std::max(grid.y, grid.z) > most_yz) {
    fail("kernel \"{}\" cannot run a grid of {} × {} × {} blocks; the most is {} × {} × {}.", kernel.name(),
         grid.x, grid.y, grid.z, most_x, most_yz, most_yz);
  }
  if (grid.x % kernel.options().cluster != 0) {
    fail("kernel \"{}\" runs in clusters of {}, which do not divide {} blocks.", kernel.name(),
         kernel.options().cluster, grid.x);
  }
  return {static_cast<int>(grid.x), static_cast<int>(grid.y), static_cast<int>(grid.z)};
}

}  // namespace

const Kernel& Program::kernel() const { return loaded_->kernel; }
int Program::resident_blocks() const { return loaded_->module->resident_blocks; }

void Program::launch(const LaunchOptions& options, std::span<const Argument> arguments) const {
  const ir::Function& function = kernel().function();
  if (arguments.size() != function.parameters.size()) {
    fail("kernel \"{}\" takes {} arguments ({}), not {}.", function.name, function.parameters.size(),
         joined(function.parameters, std::mem_fn(&Parameter::name)), arguments.size());
  }
  const detail::GridSize grid = checked_grid(kernel(), options.blocks);
  detail::Backend& backend = *loaded_->backend;
  void* stream = options.stream ? RuntimeAccess::handle_on(backend, *options.stream) : nullptr;

  alignas(64) std::array<std::byte, ir::max_argument_bytes> block;
  std::fill_n(block.begin(), function.argument_bytes(), std::byte{0});
  for (std::span rest(function.slots); !rest.empty();) {
    const ir::ArgumentSlot& slot = rest.front();
    if (slot.field == Field::print_log) {
      write_bits(&block.at(slot.offset), 8, loaded_->print_log->address);
      rest = rest.subspan(1);
    } else {
      rest =
          rest.subspan(Binding(*loaded_, slot.parameter, arguments[slot.parameter]).pack(rest, block.data()));
    }
  }
  if (std::ranges::count(grid, 0) == 0)
    loaded_->module->launch(grid, std::span(block).first(function.argument_bytes()), stream);
}

}  // namespace wavesmith
