// Checks a launch against what the kernel declared and assumes, and packs its arguments.
#include "wavesmith/runtime/program.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/backend.hpp"
#include "sim/argument_bounds.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"
#include "target/description.hpp"

namespace wavesmith {
namespace {

using detail::ArgumentView;
using detail::RuntimeAccess;
using Field = ir::ArgumentSlot::Field;

// A stride that is never stepped along may be anything, and counts as 0. The tensor is not empty.
std::int64_t stride_of(const ArgumentView& tensor, int axis) {
  return tensor.extents[axis] > 1 ? tensor.strides[axis] : 0;
}

// An alignment is a power of two, and a launch has no time to divide.
bool is_aligned(std::uint64_t bytes, const TensorFormat& format) {
  return (bytes & (format.alignment - 1)) == 0;
}

// Of a slot of a buffer or a tensor.
bool holds_address(const ir::ArgumentSlot& slot) {
  return slot.field != Field::extent && slot.field != Field::stride;
}

// One argument of a launch, beside its parameter.
class Binding {
 public:
  Binding(const detail::LoadedProgram& program, int index, const ArgumentView& argument)
      : program_(program),
        index_(index),
        parameter_(program.kernel.parameters()[index]),
        argument_(argument) {}

  void pack(std::byte* block) const {
    const ArgumentView::Kind kind = ArgumentView::kind_of(parameter_);
    if (argument_.kind != kind)
      refuse("must be {}, not {}.", ArgumentView::describe(kind), ArgumentView::describe(argument_.kind));
    const bool empty = kind == ArgumentView::Kind::tensor && !check_tensor(argument_);
    for (const ir::ArgumentSlot& slot : program_.slots_by_parameter[index_]) {
      std::byte* to = block + slot.offset;
      switch (slot.field) {
        case Field::data: write_bits(to, 8, argument_.address()); break;
        case Field::extent: write_bits(to, 8, argument_.extents[slot.axis]); break;
        case Field::stride: write_bits(to, 8, empty ? 0 : stride_of(argument_, slot.axis)); break;
        // No map can describe an empty tensor. A kernel makes no copy from one, so zeros will do.
        case Field::tensor_map:
          if (!empty) pack_tensor_map(argument_, slot, to);
          break;
        default:
          write_bits(to, slot.bytes(), slot.type.is_pointer() ? pointer(slot.type) : number(slot.type));
      }
    }
  }

  void move(std::uint64_t from, std::byte* block) const {
    const bool is_tensor = argument_.kind == ArgumentView::Kind::tensor;
    const bool empty = is_tensor && argument_.is_empty();
    if (is_tensor && !empty) check_place(argument_);
    const std::uint64_t address = argument_.address();
    for (const ir::ArgumentSlot& slot : program_.slots_by_parameter[index_]) {
      if (!holds_address(slot)) break;  // Those come first.
      std::byte* to = block + slot.offset;
      if (slot.field != Field::tensor_map) {
        write_bits(to, 8, address);
      } else if (!empty && !program_.backend->rebase_tensor_map(to, from, address)) {
        pack_tensor_map(argument_, slot, to);
      }
    }
  }

 private:
  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    fail("argument {} of kernel \"{}\", \"{}\", {}", index_ + 1, program_.kernel.name(), parameter_.name,
         fmt::vformat(format, fmt::make_format_args(args...)));
  }

  [[nodiscard]] std::uint64_t number(Type type) const {
    const auto bits = argument_.number.bits_as(type.element);
    if (!bits) refuse("is {}, and {} does not fit that.", type.to_string(), argument_.number.to_string());
    return *bits;
  }

  void check_buffer(Scalar element) const {
    if (argument_.is_null()) return;
    if (argument_.context != program_.backend->context()) refuse("is on another device than the program.");
    if (argument_.element != element) {
      refuse("must hold {}, not {}.\n  Convert the data, or reinterpret it with `as`.", name_of(element),
             name_of(argument_.element));
    }
  }

  [[nodiscard]] std::uint64_t pointer(Type type) const {
    check_buffer(type.element);
    return argument_.address();
  }

  void check_place(const ArgumentView& tensor) const {
    std::int64_t lowest = tensor.offset;
    std::int64_t highest = tensor.offset;
    bool overflows = false;
    for (std::size_t axis = 0; axis < tensor.rank; ++axis) {
      std::int64_t reach = 0;
      overflows |= __builtin_mul_overflow(tensor.extents[axis] - 1, tensor.strides[axis], &reach);
      std::int64_t& end = reach < 0 ? lowest : highest;
      overflows |= __builtin_add_overflow(end, reach, &end);
    }
    if (overflows || lowest < 0 || highest >= tensor.size) {
      refuse("does not fit its buffer of {} elements: it has extents ({}), strides ({}) and offset {}.",
             tensor.size, joined(tensor.own_extents()), joined(tensor.own_strides()), tensor.offset);
    }
    if (const auto& format = std::get<TensorFormat>(parameter_.type); !is_aligned(tensor.address(), format)) {
      refuse("must start at a multiple of {} bytes, and starts {} past one.", format.alignment,
             tensor.address() % format.alignment);
    }
  }

  void check_axis(const ArgumentView& tensor, const TensorFormat& format, int axis) const {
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

  // Gives whether it has elements.
  [[nodiscard]] bool check_tensor(const ArgumentView& tensor) const {
    const auto& format = std::get<TensorFormat>(parameter_.type);
    check_buffer(format.element);
    if (std::cmp_not_equal(tensor.rank, format.rank) || tensor.stride_count != tensor.rank)
      refuse("must have {} axes; it has {} extents and {} strides.", format.rank, tensor.rank,
             tensor.stride_count);
    if (std::ranges::min(tensor.own_extents()) < 0)
      refuse("has a negative extent: ({}).", joined(tensor.own_extents()));
    if (tensor.is_empty()) return false;
    check_place(tensor);
    // The contiguous axis goes first: a tensor that is the wrong way round also has an unaligned stride.
    for (int i = 0, axis = format.contiguous_axis.value_or(0); i < format.rank; ++i) {
      check_axis(tensor, format, axis);
      if (++axis == format.rank) axis = 0;
    }
    return true;
  }

  void add_walk(const ir::TensorBox& box, sim::TensorMap& map) const {
    map.is_im2col = true;
    for (std::size_t i = 0; i < box.walk.size(); ++i) {
      const auto [lower, upper, stride] = box.walk[i];
      if (std::int64_t{map.extents.at(i + 1)} + upper <= lower) {
        refuse("has {} elements along axis {}, so the corners {} and {} of its im2col map enclose nothing.",
               map.extents.at(i + 1), box.axes[i + 1], lower, upper);
      }
      map.lower_corner.at(i) = static_cast<std::int16_t>(lower);
      map.upper_corner.at(i) = static_cast<std::int16_t>(upper);
      map.traversal_strides.at(i) = static_cast<std::uint8_t>(stride);
    }
    // The driver documents only strides that span the axes before them, so a single image gets such a one.
    for (int i = 1; i < map.rank; ++i) {
      const std::uint64_t inner = map.stride_bytes.at(i - 1);
      if (map.extents.at(i) == 1 && inner < (1ULL << 39) / map.extents.at(i - 1))
        map.stride_bytes.at(i) = (inner * map.extents.at(i - 1) + 15) / 16 * 16;
    }
  }

  void pack_tensor_map(const ArgumentView& tensor, const ir::ArgumentSlot& slot, std::byte* to) const {
    const int element_bytes = byte_size(slot.type.element);
    sim::TensorMap map{.base = tensor.address(),
                       .rank = static_cast<int>(slot.box.axes.size()),
                       .swizzle_bytes = slot.box.swizzle_bytes,
                       .is_f32 = slot.type.element == f32};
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
      map.box.at(i) = i < std::ssize(slot.box.extents) ? slot.box.extents[i] : 1;
    }
    if (slot.box.is_im2col()) add_walk(slot.box, map);
    program_.backend->encode_tensor_map(map, to);
  }

  const detail::LoadedProgram& program_;
  int index_;
  const Parameter& parameter_;
  const ArgumentView& argument_;
};

void pack_range(int parameter, const ArgumentView& argument, std::byte* ranges) {
  const sim::BufferRange range{argument.start,
                               static_cast<std::uint64_t>(argument.size) * byte_size(argument.element)};
  std::memcpy(ranges + parameter * sizeof(range), &range, sizeof(range));
}

detail::GridSize checked_grid(const Kernel& kernel, const Grid& grid) {
  std::int64_t most_x = INT32_MAX;
  if (const std::optional<std::int64_t> threads = detail::description_of(kernel.target()).max_grid_threads)
    most_x = std::min(most_x, *threads / kernel.options().threads);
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

ArgumentView::ArgumentView(const Buffer& buffer) : kind(Kind::buffer) { take(buffer); }

ArgumentView::ArgumentView(const Tensor& tensor) : kind(Kind::tensor) { take(tensor); }

ArgumentView::ArgumentView(const Argument& argument) : kind(static_cast<Kind>(argument.index())) {
  if (const auto* literal = std::get_if<Literal>(&argument)) {
    number = *literal;
  } else if (const auto* tensor = std::get_if<Tensor>(&argument)) {
    take(*tensor);
  } else {
    take(std::get<Buffer>(argument));
  }
}

void ArgumentView::take(const Buffer& buffer) {
  context = RuntimeAccess::context_of(buffer);
  element = buffer.element();
  start = buffer.address();
  size = buffer.size();
  alias_shift = RuntimeAccess::alias_shift(buffer);
}

void ArgumentView::take(const Tensor& tensor) {
  take(tensor.buffer);
  offset = tensor.offset;
  rank = given_rank = tensor.extents.size();
  stride_count = tensor.strides.size();
  for (std::size_t axis = 0; axis < std::min({rank, stride_count, extents.size()}); ++axis) {
    extents[axis] = tensor.extents[axis];
    strides[axis] = tensor.strides[axis];
  }
}

void ArgumentView::fit_to_rank(std::size_t wanted) {
  for (; rank < wanted; ++rank) {
    std::shift_right(extents.begin(), extents.end(), 1);
    std::shift_right(strides.begin(), strides.end(), 1);
    extents[0] = 1;
    strides[0] = 0;
  }
  rank = stride_count = wanted;
}

ArgumentView::Kind ArgumentView::kind_of(const Parameter& parameter) {
  const auto* type = std::get_if<Type>(&parameter.type);
  if (type == nullptr) return Kind::tensor;
  return type->is_pointer() ? Kind::buffer : Kind::number;
}

detail::LoadedProgram::LoadedProgram(std::shared_ptr<Backend> device, Kernel loaded,
                                     std::unique_ptr<Module> code)
    : backend(std::move(device)),
      kernel(std::move(loaded)),
      module(std::move(code)),
      slots_by_parameter(kernel.parameters().size()),
      argument_bytes(ir::Function::of(kernel).argument_bytes()) {
  for (const ir::ArgumentSlot& slot : ir::Function::of(kernel).slots) {
    if (slot.field == Field::print_log) {
      print_log_offset = slot.offset;
    } else {
      std::vector<ir::ArgumentSlot>& slots = slots_by_parameter[slot.parameter];
      slots.insert(holds_address(slot) ? std::ranges::find_if_not(slots, holds_address) : slots.end(), slot);
    }
  }
  if (!backend->checks_bounds()) return;
  ranges_offset = argument_bytes;
  argument_bytes += static_cast<int>(kernel.parameters().size() * sizeof(sim::BufferRange));
}

detail::KernelLaunch detail::LoadedProgram::begin(const Grid& grid, std::byte* block) const {
  std::fill_n(block, argument_bytes, std::byte{0});
  if (print_log) write_bits(block + print_log_offset, 8, print_log->address);
  return {module.get(), checked_grid(kernel, grid), std::span(block, argument_bytes)};
}

void detail::LoadedProgram::pack(int parameter, const ArgumentView& argument, std::byte* block) const {
  Binding(*this, parameter, argument).pack(block);
  if (ranges_offset) pack_range(parameter, argument, block + *ranges_offset);
}

void detail::LoadedProgram::move(int parameter, const ArgumentView& argument, std::uint64_t from,
                                 std::byte* block) const {
  Binding(*this, parameter, argument).move(from, block);
  if (ranges_offset) pack_range(parameter, argument, block + *ranges_offset);
}

const Kernel& Program::kernel() const { return loaded_->kernel; }
int Program::resident_blocks() const { return loaded_->module->resident_blocks; }

void Program::launch(const LaunchOptions& options, std::span<const Argument> arguments) const {
  const ir::Function& function = ir::Function::of(kernel());
  if (arguments.size() != function.parameters.size()) {
    fail("kernel \"{}\" takes {} arguments ({}), not {}.", function.name, function.parameters.size(),
         joined(function.parameters, std::mem_fn(&Parameter::name)), arguments.size());
  }
  void* stream = options.stream ? RuntimeAccess::handle_on(*loaded_->backend, *options.stream) : nullptr;
  alignas(detail::argument_alignment) std::array<std::byte, ir::max_argument_bytes> usual;
  // Only a simulator's ranges can make it longer, and a simulator needs no alignment.
  std::vector<std::byte> longer(loaded_->argument_bytes > std::ssize(usual) ? loaded_->argument_bytes : 0);
  std::byte* const block = longer.empty() ? usual.data() : longer.data();
  const detail::KernelLaunch launch = loaded_->begin(options.blocks, block);
  for (int index = 0; index < std::ssize(arguments); ++index)
    loaded_->pack(index, ArgumentView(arguments[index]), block);
  launch.queue(stream);
}

}  // namespace wavesmith
