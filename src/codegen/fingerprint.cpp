// The printed IR would not do as a key: it drops the types of constants and the payloads of NaNs. Structures
// are taken apart by structured bindings, so that a new member does not compile until it is dealt with here.
#include "codegen/fingerprint.hpp"

#include <ranges>

#include <link.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/xxhash.h>
#include <sys/stat.h>

#include "codegen/backend.hpp"
#include "codegen/nvptx/find_ptxas.hpp"
#include "ir/function.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::codegen {
namespace {

// The notes of the loaded file that holds this code. The linker puts a hash of the whole file among them.
std::string build_notes() {
  std::string notes;
  const auto visit = [](dl_phdr_info* file, std::size_t, void* found) {
    const std::span segments(file->dlpi_phdr, file->dlpi_phnum);
    const auto inside = reinterpret_cast<std::uintptr_t>(&build_notes) - file->dlpi_addr;
    if (std::ranges::none_of(segments,
                             [&](const auto& part) { return inside - part.p_vaddr < part.p_memsz; }))
      return 0;
    for (const auto& part : segments) {
      if (part.p_type != PT_NOTE) continue;
      static_cast<std::string*>(found)->append(std::bit_cast<const char*>(file->dlpi_addr + part.p_vaddr),
                                               part.p_memsz);
    }
    return 1;
  };
  dl_iterate_phdr(visit, &notes);
  return notes;
}

// Asking ptxas for its version would take longer than all the rest of a hit. Its file stands for it.
std::string ptxas_identity() {
  std::string identity;
  for (const std::string& path : nvptx::find_ptxas()) {
    struct stat file{};
    if (stat(path.c_str(), &file) == 0)
      identity += fmt::format("{} {} {}.{}\n", path, file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
  }
  return identity;
}

// Bytes from which the things added could be read back, so that no two lists of them look alike.
class Description {
 public:
  template <typename... Parts>
  void add(const Parts&... parts) {
    (add_one(parts), ...);
  }

  void add_function(const ir::Function& function) {
    // The formats of `printf` are the host's business.
    const auto& [name, target, options, parameters, slots, shared_arrays, print_formats, conversions, types,
                 body] = function;
    const auto& [threads, cluster, min_blocks_per_unit] = options;
    types_ = types;
    numbers_.assign(types.size(), 0);
    add(name, target->name, threads, cluster, min_blocks_per_unit, parameters, slots, shared_arrays, body);
  }

  [[nodiscard]] std::string digest() const {
    return llvm::toHex(llvm::BLAKE3::hash<16>(llvm::arrayRefFromStringRef(bytes_)), true);
  }

 private:
  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void add_one(T number) {
    auto rest = static_cast<std::uint64_t>(number);
    for (; rest >= 0x80; rest >>= 7) bytes_ += static_cast<char>(rest | 0x80);
    bytes_ += static_cast<char>(rest);
  }

  void add_one(char letter) { bytes_ += letter; }

  template <std::ranges::sized_range Range>
  void add_one(const Range& items) {
    add_one(std::ranges::size(items));
    for (const auto& item : items) add_one(item);
  }

  template <typename T>
  void add_one(const std::optional<T>& value) {
    add(value.has_value(), value.value_or(T()));
  }

  void add_one(Type type) {
    const auto& [element, kind, space, length] = type;
    add(element, kind, space, length);
  }

  void add_one(const TensorFormat& format) {
    const auto& [element, rank, contiguous_axis, alignment, extent_multiple, max_pitch] = format;
    add(element, rank, contiguous_axis, alignment, extent_multiple, max_pitch);
  }

  void add_one(const Parameter& parameter) {
    const auto& [name, type] = parameter;
    add(name, type.index());
    std::visit([this](const auto& held) { add_one(held); }, type);
  }

  void add_one(const ir::ArgumentSlot& slot) {
    const auto& [field, parameter, axis, type, box, offset] = slot;
    const auto& [axes, extents, swizzle_bytes, walk] = box;
    add(field, parameter, axis, type, axes, extents, swizzle_bytes, walk, offset);
  }

  void add_one(const ir::WalkedAxis& axis) {
    const auto& [lower, upper, stride] = axis;
    add(lower, upper, stride);
  }

  void add_one(const ir::SharedArray& array) {
    const auto& [name, element, offset, bytes, locate] = array;
    add(name, element, offset, bytes);
  }

  void add_one(const ir::Region& region) {
    const auto& [arguments, operations] = region;
    define(arguments);
    add(operations);
  }

  void add_one(const ir::Operation& operation) {
    const auto& [opcode, operands, results, attributes, regions, assembly, where] = operation;
    add(opcode, operands.size());
    for (const ir::ValueId operand : operands) add(numbers_[operand]);
    define(results);
    add(attributes, regions, assembly != nullptr);
    // Without a line table no other operation's line reaches the compiled kernel, so moving code costs no
    // hit.
    if (assembly) add(assembly->text, assembly->constraints, where.to_string());
  }

  // Ids follow the order in which C++ happened to evaluate arguments, so values are numbered afresh.
  void define(const std::vector<ir::ValueId>& values) {
    add(values.size());
    for (const ir::ValueId value : values) {
      numbers_[value] = ++defined_;
      add(types_[value]);
    }
  }

  std::string bytes_;
  std::span<const Type> types_;
  std::vector<int> numbers_;
  int defined_ = 0;
};

}  // namespace

std::string fingerprint(const Kernel& kernel, const CompileOptions& options) {
  const ForkDelay delay;
  static const std::string build = build_notes() + LLVM_VERSION_STRING;
  const auto& [keep_llvm_ir, allow_degraded, line_table] = options;
  Description description;
  description.add(build, keep_llvm_ir);
  if (!kernel.target().is_amd()) {
    const auto [capability, shared_bytes, threads, blocks] = kernel.target().limits();
    description.add(ptxas_identity(), allow_degraded, capability, shared_bytes, threads, blocks);
  }
  description.add_function(ir::Function::of(kernel));
  if (line_table || wants_line_table(options)) {
    ir::walk(ir::Function::of(kernel).body, [&](const ir::Operation& operation) {
      description.add(std::string_view(operation.where.file), operation.where.line);
    });
  }
  return description.digest();
}

std::uint64_t checksum(std::string_view bytes) { return llvm::xxh3_64bits(llvm::StringRef(bytes)); }

}  // namespace wavesmith::codegen
