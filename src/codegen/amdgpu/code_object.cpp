// Reads a code object. It may be anybody's, so no number in it is used before it has been checked.
#include "codegen/amdgpu/code_object.hpp"

#include <algorithm>
#include <cstring>

#include <llvm/BinaryFormat/MsgPackReader.h>
#include <llvm/Object/ELF.h>

#include "support/fail.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

using Elf = llvm::object::ELF64LEFile;

constexpr std::uint64_t most_image_bytes = 1 << 28;
constexpr int most_argument_bytes = 1 << 16;
constexpr int most_metadata_values = 1 << 22;

[[noreturn]] void damaged(std::string_view why) { fail("the code object is damaged: {}.", why); }

template <typename T>
T checked(llvm::Expected<T> value) {
  if (!value) damaged(llvm::toString(value.takeError()));
  return std::move(*value);
}

// A small file could name the same bytes as thousands of tables, or as thousands of symbols' names. A sound
// one shares only the ends of names, and is never read several times over.
class Allowance {
 public:
  explicit Allowance(const Elf& elf) : bytes_(8 * elf.getBufSize()) {}

  void spend(std::uint64_t bytes) {
    if (bytes > bytes_) damaged("its tables overlap, or are larger than the file");
    bytes_ -= bytes;
  }

 private:
  std::uint64_t bytes_;
};

// Names go into messages, so they must be plain text.
std::string printable(llvm::StringRef name) {
  std::string text = name.take_front(4096).str();
  std::ranges::replace_if(text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return text;
}

// A value of the metadata. LLVM's own tree of them asserts on what it does not expect.
struct Node {
  std::int64_t number = -1;
  llvm::StringRef text;
  std::vector<Node> items;  // A map's keys and values alternate.

  [[nodiscard]] const Node& operator[](llvm::StringRef key) const {
    static const Node absent;
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return items[i + 1];
    }
    return absent;
  }

  [[nodiscard]] int within(std::int64_t most, std::string_view what) const {
    if (number < 0 || number > most) damaged(fmt::format("{} is missing, or not in 0 to {}", what, most));
    return static_cast<int>(number);
  }
};

Node read_node(llvm::msgpack::Reader& reader, int& values, int depth = 0) {
  using llvm::msgpack::Type;
  llvm::msgpack::Object object;
  if (depth > 16 || !checked(reader.read(object))) damaged("its metadata is cut short, or nests too deeply");
  if (++values > most_metadata_values)
    fail("the code object's metadata has more than {} values, which is the limit.", most_metadata_values);
  Node node;
  if (object.Kind == Type::Int) node.number = object.Int;
  if (object.Kind == Type::UInt) node.number = static_cast<std::int64_t>(object.UInt);
  if (object.Kind == Type::String) node.text = object.Raw;
  if (object.Kind == Type::Array || object.Kind == Type::Map) {
    for (std::size_t i = 0; i < object.Length * (object.Kind == Type::Map ? 2 : 1); ++i)
      node.items.push_back(read_node(reader, values, depth + 1));
  }
  return node;
}

// A linker joins the notes of its inputs, so there may be several.
std::vector<Node> read_kernels(const Elf& elf, llvm::StringRef file) {
  std::vector<Node> kernels;
  Allowance allowance(elf);
  int values = 0;
  for (const Elf::Elf_Phdr& segment : checked(elf.program_headers())) {
    if (segment.p_type != llvm::ELF::PT_NOTE) continue;
    allowance.spend(segment.p_filesz);
    for (llvm::StringRef notes = file.substr(segment.p_offset, segment.p_filesz); notes.size() >= 12;) {
      std::array<std::uint32_t, 3> header{};
      std::memcpy(header.data(), notes.data(), sizeof(header));
      const auto [name_bytes, content_bytes, type] = header;
      notes = notes.substr(sizeof(header) + llvm::alignTo(name_bytes, 4));
      if (type == llvm::ELF::NT_AMDGPU_METADATA) {
        llvm::msgpack::Reader reader(notes.take_front(content_bytes));
        const Node metadata = read_node(reader, values);
        llvm::append_range(kernels, metadata["amdhsa.kernels"].items);
      }
      notes = notes.substr(llvm::alignTo(content_bytes, 4));
    }
  }
  if (kernels.empty()) fail("the code object's metadata lists no kernel.");
  return kernels;
}

const Target& read_target(const Elf::Elf_Ehdr& header) {
  using namespace llvm::ELF;
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_ident[EI_DATA] != ELFDATA2LSB ||
      header.e_machine != EM_AMDGPU || header.e_ident[EI_OSABI] != ELFOSABI_AMDGPU_HSA) {
    fail("this ELF file is not a code object for AMD's GPUs (amdgcn-amd-amdhsa).");
  }
  if (header.e_type != ET_DYN) fail("the code object is not linked.\n  Link it with `ld.lld -shared`.");
  const unsigned chip = header.e_flags & EF_AMDGPU_MACH;
  if (chip == EF_AMDGPU_MACH_AMDGCN_GFX90A) return Target::named("gfx90a");
  if (chip == EF_AMDGPU_MACH_AMDGCN_GFX942) return Target::named("gfx942");
  if (chip == EF_AMDGPU_MACH_AMDGCN_GFX950) return Target::named("gfx950");
  fail("the code object is for none of gfx90a, gfx942 and gfx950: its ELF flags name chip {:#x}.", chip);
}

void load_segments(const Elf& elf, CodeObject& object) {
  for (const Elf::Elf_Phdr& segment : checked(elf.program_headers())) {
    if (segment.p_type != llvm::ELF::PT_LOAD) continue;
    if (segment.p_offset > object.file.size() || segment.p_filesz > object.file.size() - segment.p_offset ||
        segment.p_filesz > segment.p_memsz || segment.p_vaddr < object.image.size()) {
      damaged("a segment lies outside the file, or over another");
    }
    if (segment.p_vaddr > most_image_bytes || segment.p_memsz > most_image_bytes - segment.p_vaddr)
      fail("the code object asks for more than {} bytes of memory, which is the limit.", most_image_bytes);
    object.image.resize(segment.p_vaddr + segment.p_memsz);
    std::copy_n(object.file.data() + segment.p_offset, static_cast<std::uint64_t>(segment.p_filesz),
                object.image.data() + segment.p_vaddr);
    object.segments.push_back({segment.p_vaddr, segment.p_memsz, (segment.p_flags & llvm::ELF::PF_X) != 0,
                               (segment.p_flags & llvm::ELF::PF_W) != 0});
  }
}

bool holds(const CodeObject& object, std::uint64_t address, std::uint64_t bytes) {
  return address <= object.image.size() && bytes <= object.image.size() - address;
}

void read_relocations(const Elf& elf, CodeObject& object) {
  Allowance allowance(elf);
  for (const Elf::Elf_Shdr& section : checked(elf.sections())) {
    if (section.sh_type != llvm::ELF::SHT_RELA || (section.sh_flags & llvm::ELF::SHF_ALLOC) == 0) continue;
    allowance.spend(section.sh_size);
    for (const Elf::Elf_Rela& entry : checked(elf.relas(section))) {
      std::uint64_t target = entry.r_addend;
      if (entry.getType(false) == llvm::ELF::R_AMDGPU_ABS64) {
        const Elf::Elf_Sym* symbol =
            checked(elf.getRelocationSymbol(entry, checked(elf.getSection(section.sh_link))));
        if (symbol == nullptr || symbol->isUndefined())
          fail("the code object uses a symbol that it does not define.\n  Link its libraries into it.");
        target += symbol->st_value;
      } else if (entry.getType(false) != llvm::ELF::R_AMDGPU_RELATIVE64) {
        fail("the code object has a relocation of type {}, which is not supported.", entry.getType(false));
      }
      if (!holds(object, entry.r_offset, 8)) damaged("a relocation lies outside its segments");
      object.relocations.push_back({entry.r_offset, target});
    }
  }
}

llvm::StringRef bytes_of(const CodeObject& object) {
  return {reinterpret_cast<const char*>(object.file.data()), object.file.size()};
}

void read_signature(const Node& kernel, CodeObject& object) {
  object.argument_bytes = kernel[".kernarg_segment_size"].within(most_argument_bytes, "the arguments' size");
  object.max_threads = kernel[".max_flat_workgroup_size"].within(1024, "the largest block");
  const std::vector<Node>& required = kernel[".reqd_workgroup_size"].items;
  for (std::size_t axis = 0; axis < 3 && required.size() == 3; ++axis)
    object.required_threads.at(axis) = required[axis].within(1024, "the required block");
  for (const Node& argument : kernel[".args"].items) {
    const int offset = argument[".offset"].within(object.argument_bytes, "an argument's offset");
    object.arguments.push_back(
        {printable(argument[".name"].text), printable(argument[".value_kind"].text), offset,
         argument[".size"].within(object.argument_bytes - offset, "an argument's size")});
  }
}

// Reads what the kernels of `object.file` share, and gives their metadata.
std::vector<Node> read_file(CodeObject& object) {
  const llvm::StringRef bytes = bytes_of(object);
  if (bytes.starts_with("__CLANG_OFFLOAD_BUNDLE__") || bytes.starts_with("CCOB"))
    fail("this is a bundle of code objects.\n  Take one out with `clang-offload-bundler --unbundle`.");
  if (!bytes.starts_with(llvm::ELF::ElfMagic)) fail("this is not a code object: it is not an ELF file.");
  const Elf elf = checked(Elf::create(bytes));
  object.target = &read_target(elf.getHeader());
  object.may_have_ecc = (elf.getHeader().e_flags & llvm::ELF::EF_AMDGPU_FEATURE_SRAMECC_V4) !=
                        llvm::ELF::EF_AMDGPU_FEATURE_SRAMECC_OFF_V4;
  // LLVM checks that a table lies in the file, but not always that it is aligned.
  if ((elf.getHeader().e_phoff | elf.getHeader().e_shoff) % 8 != 0) damaged("a table is misaligned");
  load_segments(elf, object);
  read_relocations(elf, object);
  return read_kernels(elf, bytes);
}

void select_kernel(const Node& kernel, const std::map<std::string, std::uint64_t>& symbols,
                   CodeObject& object) {
  object.kernel_name = printable(kernel[".name"].text);
  object.arguments.clear();
  object.required_threads = {};
  read_signature(kernel, object);
  const auto descriptor = symbols.find(printable(kernel[".symbol"].text));
  if (descriptor == symbols.end() || descriptor->first.empty()) damaged("it lacks the kernel's descriptor");
  object.descriptor_address = descriptor->second;
  if (!holds(object, object.descriptor_address, sizeof(KernelDescriptor)))
    damaged("the kernel's descriptor lies outside its segments");
  std::memcpy(&object.descriptor, &object.image[object.descriptor_address], sizeof(KernelDescriptor));
  if (object.code_at(object.entry()).empty()) damaged("the kernel's entry is not in its code");
}

}  // namespace

std::span<const std::byte> CodeObject::code_at(std::uint64_t address) const {
  for (const Segment& segment : segments) {
    if (segment.is_code && address % 4 == 0 && address - segment.address < segment.bytes)
      return std::span(image).subspan(address, segment.address + segment.bytes - address);
  }
  return {};
}

int CodeObject::explicit_argument_bytes() const {
  int end = 0;
  for (const KernelArgument& argument : arguments) {
    if (!argument.is_hidden()) end = std::max(end, argument.offset + argument.bytes);
  }
  return end;
}

std::map<std::string, std::uint64_t> symbols_of(const CodeObject& object) {
  const Elf elf = checked(Elf::create(bytes_of(object)));
  std::map<std::string, std::uint64_t> symbols;
  Allowance allowance(elf);
  for (const Elf::Elf_Shdr& section : checked(elf.sections())) {
    if (section.sh_type != llvm::ELF::SHT_DYNSYM && section.sh_type != llvm::ELF::SHT_SYMTAB) continue;
    const llvm::StringRef names = checked(elf.getStringTableForSymtab(section));
    for (const Elf::Elf_Sym& symbol : checked(elf.symbols(&section))) {
      const llvm::StringRef name = checked(symbol.getName(names));
      allowance.spend(sizeof(symbol) + name.size());
      symbols.emplace(printable(name), symbol.st_value);
    }
  }
  return symbols;
}

CodeObject read_code_object(std::span<const std::byte> file, std::string_view kernel_name) {
  CodeObject object{.file = {file.begin(), file.end()}};
  const std::vector<Node> kernels = read_file(object);
  const auto kernel = std::ranges::find(kernels, llvm::StringRef(kernel_name),
                                        [](const Node& node) { return node[".name"].text; });
  if (kernel == kernels.end()) {
    fail("the code object has no kernel \"{}\".\n  It has: {:.2000}.", printable(kernel_name),
         joined(kernels, [](const Node& node) { return printable(node[".name"].text); }));
  }
  select_kernel(*kernel, symbols_of(object), object);
  return object;
}

void for_each_kernel(std::span<const std::byte> file, const std::function<void(const CodeObject&)>& visit) {
  CodeObject object{.file = {file.begin(), file.end()}};
  const std::vector<Node> kernels = read_file(object);
  const std::map<std::string, std::uint64_t> symbols = symbols_of(object);
  for (const Node& kernel : kernels) {
    select_kernel(kernel, symbols, object);
    visit(object);
  }
}

}  // namespace wavesmith::codegen::amdgpu
