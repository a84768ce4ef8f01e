// Inputs that once got past a parser, or cost it far more than their size.
#include <algorithm>
#include <cstring>

#include <elf.h>
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "codegen/amdgpu/disassembler.hpp"
#include "parsers.hpp"
#include "wavesmith/support/error.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

std::string refusal(std::string_view parser, std::string_view input) try {
  enter_scratch_folder();
  const std::vector<Parser> parsers = all_parsers();
  std::ranges::find(parsers, parser, &Parser::name)->feed(input);
  return "accepted";
} catch (const Error& error) {
  return error.what();
}

std::string repeated(std::string_view text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(HostileAssembly, CannotHideADirective) {
  EXPECT_THAT(refusal("inline_assembly", "; a comment\r.fill 9"), HasSubstr("directive `.fill`"));
  EXPECT_THAT(refusal("inline_assembly", ".LCOMM x, 9"), HasSubstr("directive `.LCOMM`"));
  EXPECT_THAT(refusal("inline_assembly", ".La: .LCOMM x, 9"), HasSubstr("directive `.LCOMM`"));
  EXPECT_THAT(refusal("inline_assembly", "/* ; */ .fill 9"), HasSubstr("cannot have `/*`"));
  EXPECT_THAT(refusal("inline_assembly", "\";\": .fill 9"), HasSubstr("cannot have `\"`"));
  EXPECT_THAT(refusal("inline_assembly", ". = . + 8"), HasSubstr("cannot have `=`"));
  EXPECT_EQ(refusal("inline_assembly", ".La : s_branch .Lb ; x = \"it's\" .fill\r\n.Lb: // /* .fill"),
            "accepted");
}

TEST(HostileAssembly, CannotExhaustTheStack) {
  EXPECT_THAT(refusal("inline_assembly", ".long " + repeated("(", 1'000'000)),
              HasSubstr("the limit is 1024"));
  EXPECT_EQ(refusal("inline_assembly", ".long " + repeated("~", 1000) + "1"), "accepted");
}

TEST(HostileShapesFile, HasFewColumns) {
  EXPECT_THAT(refusal("shapes_file", "m,n,k" + repeated(",", 500'000) + repeated("\n1,2,3", 9999)),
              HasSubstr("the limit of 1000 columns"));
}

TEST(HostileInstructions, CannotUseReservedSelectors) {
  const auto adding = [](std::uint64_t selectors) {
    const std::uint64_t bits = selectors << 32 | 0x4C0C10F9;  // v_add_u16_sdwa v6, v0, v8
    return refusal("instructions", {reinterpret_cast<const char*>(&bits), sizeof(bits)});
  };
  EXPECT_EQ(adding(0x06061600), "accepted");
  for (const std::uint64_t reserved : {0x07061600, 0x06071600, 0x06061700, 0x06061E00})
    EXPECT_THAT(adding(reserved), HasSubstr("starts no instruction"));
}

TEST(HostileInstructions, CannotCrashTheDisassembler) {
  const std::vector<std::vector<std::uint32_t>> instructions = {
      {0xD3AE8401, 0x03218818},                          // An f8f6f4 MFMA of scalar registers.
      {0xD3AC0000, 0x00020100, 0xD3AE020C, 0x18110E6C},  // Likewise, with scales.
      {0xE972A152, 0xFF7ED790, 0},                       // A literal after two words.
      {0xD2033894, 0x6E4DFE68},
      {0x7E0002FF}};  // A literal past the end.
  for (const std::vector<std::uint32_t>& words : instructions) {
    EXPECT_EQ(refusal("disassembler", {reinterpret_cast<const char*>(words.data()), 4 * words.size()}),
              "it starts no instruction.");
  }
}

TEST(HostileInstructions, KeepTheirSmallConstants) {
  const codegen::amdgpu::Disassembler disassembler(Target::named("gfx950"));
  for (const std::uint32_t opcode : {0x17, 0x18, 0x24, 0x25}) {
    for (std::uint32_t constant = 0; constant < 300; ++constant) {
      const std::array<std::uint32_t, 2> words = {opcode << 25 | 0x100, constant};
      EXPECT_THAT(disassembler.first_of(std::as_bytes(std::span(words))).value().text,
                  testing::ContainsRegex(fmt::format(" {:#x}(,|$)", constant)));
    }
  }
}

TEST(HostileLog, CannotClaimRegistersThatNoThreadHas) {
  for (const char* count : {"256", "921", "2147483647", "-8"}) {
    EXPECT_THAT(refusal("ptxas_log", fmt::format("ptxas info : Used {} registers", count)),
                HasSubstr("did not assemble"));
  }
}

TEST(HostileCacheEntry, IsCompiledAgainThoughItsChecksumIsRight) {
  for (const std::string& entry :
       {std::string(), std::string(20, '\0'), std::string(99, '\xFF'), std::string(99, '\0')})
    EXPECT_EQ(refusal("cache_entry", entry), "it was compiled again.");
}

// The sample, with another table of segments or of sections at its end.
class HostileCodeObject : public testing::Test {
 protected:
  template <typename T>
  [[nodiscard]] std::vector<T> table(std::uint64_t offset, std::size_t count) const {
    std::vector<T> entries(count);
    std::memcpy(entries.data(), &file_.at(offset), count * sizeof(T));
    return entries;
  }

  template <typename T>
  std::uint64_t append(const std::vector<T>& entries) {
    const std::uint64_t offset = (file_.size() + 7) / 8 * 8;
    file_.resize(offset);
    file_.append(reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(T));
    return offset;
  }

  std::string refusal_with(const std::vector<Elf64_Phdr>& more_segments,
                           const std::vector<Elf64_Shdr>& more_sections) {
    Elf64_Ehdr header = table<Elf64_Ehdr>(0, 1).front();
    const auto extend = [&]<typename T>(Elf64_Off& offset, Elf64_Half& count, const std::vector<T>& more) {
      std::vector<T> entries = table<T>(offset, count);
      entries.insert(entries.end(), more.begin(), more.end());
      offset = append(entries);
      count = entries.size();
    };
    extend(header.e_phoff, header.e_phnum, more_segments);
    extend(header.e_shoff, header.e_shnum, more_sections);
    std::memcpy(file_.data(), &header, sizeof(header));
    return refusal("code_object", file_);
  }

  std::string file_ = sample_code_object();
};

TEST_F(HostileCodeObject, IsSoundUntilItIsChanged) { EXPECT_EQ(refusal_with({}, {}), "accepted"); }

TEST_F(HostileCodeObject, CannotHaveItsNotesReadOverAndOver) {
  const Elf64_Phdr notes{
      .p_type = PT_NOTE, .p_offset = append(std::vector<char>(1 << 20)), .p_filesz = 1 << 20};
  EXPECT_THAT(refusal_with(std::vector(60000, notes), {}), HasSubstr("its tables overlap"));
}

TEST_F(HostileCodeObject, CannotHaveItsRelocationsReadOverAndOver) {
  constexpr int relative = 13;
  const std::vector entries(10000, Elf64_Rela{.r_info = relative});
  const Elf64_Shdr section{.sh_type = SHT_RELA,
                           .sh_flags = SHF_ALLOC,
                           .sh_offset = append(entries),
                           .sh_size = entries.size() * sizeof(Elf64_Rela),
                           .sh_entsize = sizeof(Elf64_Rela)};
  EXPECT_THAT(refusal_with({}, std::vector(1000, section)), HasSubstr("its tables overlap"));
}

TEST_F(HostileCodeObject, CannotGiveEverySymbolOneLongName) {
  std::vector<char> name(1 << 20, 'a');
  name.back() = '\0';
  const std::vector<Elf64_Sym> symbols(10000);
  const Elf64_Shdr names{.sh_type = SHT_STRTAB, .sh_offset = append(name), .sh_size = name.size()};
  const Elf64_Shdr section{.sh_type = SHT_SYMTAB,
                           .sh_offset = append(symbols),
                           .sh_size = symbols.size() * sizeof(Elf64_Sym),
                           .sh_link = table<Elf64_Ehdr>(0, 1).front().e_shnum,
                           .sh_entsize = sizeof(Elf64_Sym)};
  EXPECT_THAT(refusal_with({}, {names, section}), HasSubstr("its tables overlap"));
}

TEST_F(HostileCodeObject, CannotFillMemoryWithMetadata) {
  constexpr Elf64_Word metadata = 32;
  constexpr Elf64_Word bytes = 5 << 20;
  // An array of 2^22 + 1 zeros, in MessagePack.
  const std::uint64_t offset = append(std::vector<Elf64_Nhdr>{{0, bytes, metadata}});
  file_ += std::string("\xDD\x00\x40\x00\x01", 5) + std::string(bytes, '\0');
  EXPECT_THAT(refusal_with({{.p_type = PT_NOTE, .p_offset = offset, .p_filesz = bytes + 12}}, {}),
              HasSubstr("more than 4194304 values"));
}

}  // namespace
}  // namespace wavesmith::test
