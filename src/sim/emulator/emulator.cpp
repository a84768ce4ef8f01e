// Does what the driver and the command processor do: lays out the arguments, and starts the waves.
#include "sim/emulator/emulator.hpp"

#include "codegen/amdgpu/origins.hpp"
#include "sim/emulator/wave.hpp"
#include "sim/interpreter/interpreter.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::sim::emu {
namespace {

using codegen::amdgpu::CodeObject;
using codegen::amdgpu::KernelArgument;

constexpr U32 most_private_bytes = 1 << 17;
constexpr int most_instructions = 1 << 20;

int grid_dimensions(const LaunchShape& shape) {
  const auto is_used = [&](int axis) { return shape.blocks[axis] > 1 || shape.threads[axis] > 1; };
  return is_used(2) ? 3 : is_used(1) ? 2 : 1;
}

// The rest are 0: offsets and remainders, and pointers to services that only a real runtime has.
U64 hidden_argument(std::string_view kind, const LaunchShape& shape, U64 packet_address) {
  for (int axis = 0; axis < 3; ++axis) {
    if (kind == fmt::format("hidden_block_count_{}", "xyz"[axis])) return shape.blocks[axis];
    if (kind == fmt::format("hidden_group_size_{}", "xyz"[axis])) return shape.threads[axis];
  }
  if (kind == "hidden_grid_dims") return grid_dimensions(shape);
  if (kind == "hidden_dynamic_lds_size") return shape.shared_bytes;
  if (kind == "hidden_shared_base") return shared_aperture >> 32;
  if (kind == "hidden_private_base") return private_aperture >> 32;
  return kind == "hidden_queue_ptr" ? packet_address + Dispatch::queue_offset : 0;
}

// With a table of addresses, a kernel may rightly write beside its arguments.
bool may_take_addresses(const Kernel& kernel) {
  return std::ranges::any_of(ir::Function::of(kernel).slots, [](const ir::ArgumentSlot& slot) {
    return slot.type.is_pointer() && (slot.type.element == i64 || slot.type.element == u64);
  });
}

// An allocation with HSA's dispatch packet, the part of a queue that kernels read, and the arguments.
class Packet {
 public:
  Packet(GlobalMemory& memory, const Emulator& emulator, const LaunchShape& shape,
         std::span<const std::byte> arguments)
      : memory_(memory) {
    const CodeObject& object = emulator.object();
    // Compilers round their loads of arguments up.
    const U64 bytes =
        Dispatch::arguments_offset + std::max<U64>(object.argument_bytes, arguments.size()) + 64;
    address_ = memory.allocate(bytes);
    memory.written.add(address_, address_ + bytes);
    std::byte* start = memory.access(address_, bytes);
    std::memset(start, 0, bytes);
    write_bits(start + 2, 2, grid_dimensions(shape));
    for (int axis = 0; axis < 3; ++axis) {
      write_bits(start + 4 + 2 * axis, 2, shape.threads[axis]);
      write_bits(start + 12 + 4 * axis, 4, U64{1} * shape.threads[axis] * shape.blocks[axis]);
    }
    write_bits(start + 24, 4, object.descriptor.private_bytes);
    write_bits(start + 28, 4, object.descriptor.shared_bytes + shape.shared_bytes);
    write_bits(start + 32, 8, emulator.image_address() + object.descriptor_address);
    write_bits(start + 40, 8, address_ + Dispatch::arguments_offset);
    write_bits(start + Dispatch::queue_offset + 64, 4, shared_aperture >> 32);
    write_bits(start + Dispatch::queue_offset + 68, 4, private_aperture >> 32);
    std::ranges::copy(arguments, start + Dispatch::arguments_offset);
    for (const KernelArgument& argument : object.arguments) {
      if (!argument.is_hidden()) continue;
      const U64 value = hidden_argument(argument.kind, shape, address_);
      std::memcpy(start + Dispatch::arguments_offset + argument.offset, &value, std::min(argument.bytes, 8));
    }
  }
  Packet(const Packet&) = delete;
  Packet& operator=(const Packet&) = delete;
  ~Packet() { memory_.release(address_); }

  [[nodiscard]] U64 address() const { return address_; }

 private:
  GlobalMemory& memory_;
  U64 address_ = 0;
};

}  // namespace

Emulator::Emulator(std::shared_ptr<const CodeObject> object, std::optional<Kernel> source,
                   std::optional<Kernel> signature)
    : object_(std::move(object)),
      source_(std::move(source)),
      signature_(std::move(signature)),
      disassembler_(*object_->target),
      by_word_(object_->image.size() / 4) {
  if (object_->descriptor.private_bytes > most_private_bytes) {
    fail("kernel \"{}\" asks for {} bytes of scratch memory for each thread, and the limit is {}.",
         object_->kernel_name, object_->descriptor.private_bytes, most_private_bytes);
  }
}

std::vector<std::byte> Emulator::place_at(U64 address) {
  image_address_ = address;
  std::vector<std::byte> image = object_->image;
  for (const CodeObject::Relocation& relocation : object_->relocations)
    write_bits(&image[relocation.address], 8, address + relocation.target);
  return image;
}

const Instruction& Emulator::find_or_decode(U64 address, Indexing indexing) {
  const ForkDelay delay;
  const std::scoped_lock lock(mutex_);
  auto& known = instructions_[indexing];
  if (const auto found = known.find(address); found != known.end()) return found->second;
  const std::span<const std::byte> code = object_->code_at(address);
  if (code.size() < 4) fault("the kernel runs on to {:#x}, which is outside its code.", address);
  if (decoded_ == most_instructions)
    fault("the kernel has more than {} instructions, which is the limit.", most_instructions);
  auto line = disassembler_.first_of(code);
  if (!line) {
    fault("the word {:#010x} at {:#x} starts no instruction of {}.", read_bits(code.data(), 4), address,
          object_->target->name);
  }
  Instruction instruction{address, line->bytes, decoded_, std::move(line->text)};
  try {
    decode_instruction(*object_, instruction, indexing);
  } catch (const Fault& error) {
    fault("{}\n      {}", error.what(), instruction.to_string());
  }
  ++decoded_;
  const Instruction& kept = known.emplace(address, std::move(instruction)).first->second;
  if (indexing == Indexing{}) by_word_[address / 4] = &kept;
  return kept;
}

bool Emulator::has_global_atomics() {
  const ForkDelay delay;
  const auto scan = [&](const CodeObject::Segment& segment) {
    for (std::span<const std::byte> code = object_->code_at(segment.address); code.size() >= 4;) {
      const auto line = disassembler_.first_of(code);
      const auto has = [&](std::string_view word) { return line->text.find(word) != std::string::npos; };
      if (line && (has("atomic") || has(" sc0") || has(" sc1") || has(" glc"))) return true;
      code = code.subspan(line ? line->bytes : 4);
    }
    return false;
  };
  if (!has_global_atomics_) has_global_atomics_ = std::ranges::any_of(object_->segments, scan);
  return *has_global_atomics_;
}

const ir::Operation* Emulator::origin_of(U64 address) {
  if (!source_) return nullptr;
  if (!has_origins_) {
    const ForkDelay delay;
    const std::scoped_lock lock(mutex_);
    if (!has_origins_) origins_ = codegen::amdgpu::find_origins(*source_, *object_);
    has_origins_ = true;
  }
  const auto after = origins_.upper_bound(address);
  return after == origins_.begin() ? nullptr : std::prev(after)->second;
}

std::string Emulator::line_prefix(U64 address) {
  const ir::Operation* origin = origin_of(address);
  return origin == nullptr ? "" : origin->where.to_string() + ": ";
}

Site Dispatch::site_of(const Instruction& instruction) {
  if (instruction.number >= std::ssize(sites)) sites.resize(instruction.number + 1);
  Site& site = sites[instruction.number];
  if (site == 0) {
    const ir::Operation* origin = emulator.origin_of(instruction.address);
    site = checker->add_instruction(origin != nullptr ? origin->where : SourceLocation{},
                                    instruction.to_string());
  }
  return site;
}

Place Emulator::name_address(std::span<const std::byte> arguments, GlobalMemory& memory, U64 address,
                             int bytes) const {
  if (source_) return name_global_address(ir::Function::of(*source_), arguments, memory, address, bytes);
  int position = 0;
  for (const KernelArgument& argument : object_->arguments) {
    if (argument.is_hidden()) continue;
    ++position;
    const U64 start = argument.bytes == 8 ? read_bits(&arguments[argument.offset], 8) : 0;
    if (start > address || !memory.in_one_allocation(start, address)) continue;
    const std::string name = argument.name.empty() ? fmt::format("argument {}", position) : argument.name;
    const auto first = static_cast<I64>(address - start);
    return {name, fmt::format("global \"{}\" [{}]", name, counted("byte", first, first + bytes - 1))};
  }
  return {"", fmt::format("global address {:#x}", address)};
}

void Emulator::launch(GlobalMemory& memory, const SimOptions& options, const LaunchShape& shape,
                      std::span<const std::byte> arguments, CheckReport& report,
                      const std::function<void(Dispatch&)>& driver) {
  // Machine code has no expectations, and must be checked as it ships. So the IR has a trial run first, and
  // takes the launch over if it has one to report.
  if (options.check && source_) {
    const Interpreter interpreter(*source_);
    if (interpreter.breaks_expectation(memory, options, shape.blocks, arguments))
      return interpreter.launch(memory, options, shape.blocks, arguments, report);
  }
  const codegen::amdgpu::KernelDescriptor& descriptor = object_->descriptor;
  const int shared_bytes = static_cast<int>(descriptor.shared_bytes) + shape.shared_bytes;
  const std::vector<ir::SharedArray> whole_lds = {
      {"LDS", u8, 0, shared_bytes, [](int first, int last) { return counted("byte", first, last); }}};
  const bool has_names = source_ && !ir::Function::of(*source_).shared_arrays.empty();
  Launch launch{.kernel_name = object_->kernel_name,
                .target = *object_->target,
                .options = options,
                .grid = shape.blocks,
                .shape = {.threads = shape.threads[0] * shape.threads[1] * shape.threads[2]},
                .shared_arrays = has_names ? ir::Function::of(*source_).shared_arrays : whole_lds,
                .shared_bytes = shared_bytes,
                .arguments = arguments,
                .memory = memory};
  if (source_) launch.conversions = ir::Function::of(*source_).conversions;
  if (options.check && signature_ && !may_take_addresses(*signature_))
    launch.bounds = bounds_to_check(ir::Function::of(*signature_), arguments, memory);
  const Packet packet(memory, *this, shape, arguments);
  // A kernel that recurses cannot say how much stack it needs.
  const int stack_bytes = has_bit(descriptor.properties, 11) ? 16384 : 0;
  run_checked(
      launch, report, [&](U64 address, int bytes) { return name_address(arguments, memory, address, bytes); },
      [&](Checker* checker) {
        const int private_bytes = static_cast<int>(descriptor.private_bytes) + stack_bytes;
        const auto dispatch_of = [&](Launch& own) {
          return std::make_shared<Dispatch>(
              Dispatch{*this, own, shape.threads, packet.address(), private_bytes, checker});
        };
        if (driver) return driver(*dispatch_of(launch));
        const auto prepare_waves = [&](Launch& own) {
          return [dispatch = dispatch_of(own)](Block& block, int index) {
            return std::make_unique<EmulatedWave>(*dispatch, block, index);
          };
        };
        run(launch, {prepare_waves, [&] { return checker == nullptr && !has_global_atomics(); }});
      });
}

}  // namespace wavesmith::sim::emu
