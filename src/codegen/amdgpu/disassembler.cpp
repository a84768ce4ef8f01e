#include "codegen/amdgpu/disassembler.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <llvm/MC/MCAsmInfo.h>
#include <llvm/MC/MCContext.h>
#include <llvm/MC/MCDisassembler/MCDisassembler.h>
#include <llvm/MC/MCInst.h>
#include <llvm/MC/MCInstPrinter.h>
#include <llvm/MC/MCInstrInfo.h>
#include <llvm/MC/MCRegisterInfo.h>
#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/MCTargetOptions.h>
#include <llvm/MC/TargetRegistry.h>

#include "codegen/backend.hpp"
#include "support/bits.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

// LLVM 22 crashes on three kinds of invalid instruction. The first has a reserved value in a selector of
// SDWA.
bool has_reserved_selector(std::uint64_t bits) {
  const auto is_all_ones = [&](int first, int count) { return (~bits >> first & low_bits(count)) == 0; };
  const bool is_sdwa = (bits & 0x800001FF) == 0xF9;
  // A comparison has its scalar destination where the others have `dst_sel` and `dst_unused`.
  const bool compares = (bits >> 25 & 0x3F) == 0x3E;
  return is_sdwa && (is_all_ones(48, 3) || is_all_ones(56, 3) ||
                     (!compares && (is_all_ones(40, 3) || is_all_ones(43, 2))));
}

// The second is an f8f6f4 MFMA whose A or B has no format, or is not a tuple of vector registers.
bool has_bad_f8f6f4_operand(std::uint64_t bits) {
  const auto is_bad = [&](int source_bit, int format_bit) {
    constexpr std::array registers = {8, 8, 6, 6, 4};
    const std::uint64_t source = bits >> source_bit & 0x1FF;
    const std::uint64_t format = bits >> format_bit & 7;
    return format >= registers.size() || source < 256 || source % 2 != 0 ||
           source + registers.at(format) > 512;
  };
  const std::uint64_t opcode = bits >> 16 & 0xFFFF;
  return (opcode == 0xD3AD || opcode == 0xD3AE) && (is_bad(32, 8) || is_bad(41, 61));
}

// The third has a literal beyond the bytes that LLVM was given, or beyond the chip's longest instruction. So
// it gets more than any instruction can ask for.
constexpr int padded_bytes = 24;

struct AnyLength : llvm::MCAsmInfo {
  AnyLength() { MaxInstLength = padded_bytes; }
};

// LLVM 22 takes a constant of 128 to 255 in v_fmamk_f32, v_fmaak_f32, v_madmk_f16 and v_madak_f16 for an
// operand's code. It then prints another number, or crashes. So it is shown this one instead.
constexpr std::uint32_t stand_in_constant = 0x1234;

bool has_misread_constant(std::uint64_t bits) {
  const std::uint64_t opcode = bits >> 25 & 0x7F;
  return (opcode == 0x17 || opcode == 0x18 || opcode == 0x24 || opcode == 0x25) && bits >> 39 == 1;
}

}  // namespace

struct Disassembler::Parts {
  Parts(const llvm::Target& target, const llvm::Triple& triple, std::string_view chip_name)
      : registers(target.createMCRegInfo(triple)),
        syntax(target.createMCAsmInfo(*registers, triple, options)),
        chip(target.createMCSubtargetInfo(triple, chip_name, "")),
        instructions(target.createMCInstrInfo()),
        context(triple, &any_length, registers.get(), chip.get()),
        decoder(target.createMCDisassembler(*chip, context)),
        printer(target.createMCInstPrinter(triple, 0, *syntax, *instructions, *registers)) {}

  llvm::MCTargetOptions options;
  AnyLength any_length;
  std::unique_ptr<llvm::MCRegisterInfo> registers;
  std::unique_ptr<llvm::MCAsmInfo> syntax;
  std::unique_ptr<llvm::MCSubtargetInfo> chip;
  std::unique_ptr<llvm::MCInstrInfo> instructions;
  llvm::MCContext context;
  std::unique_ptr<llvm::MCDisassembler> decoder;
  std::unique_ptr<llvm::MCInstPrinter> printer;
};

Disassembler::Disassembler(const Target& target) {
  const ForkDelay delay;
  initialize_llvm();
  const llvm::Triple triple("amdgcn-amd-amdhsa");
  std::string error;
  parts_ = std::make_unique<Parts>(*llvm::TargetRegistry::lookupTarget(triple, error), triple, target.name);
}

Disassembler::~Disassembler() = default;

std::optional<Disassembler::Line> Disassembler::first_of(std::span<const std::byte> code) const {
  const ForkDelay delay;  // LLVM makes some of its tables on first use.
  std::array<std::byte, padded_bytes> padded{};
  std::ranges::copy(code.first(std::min(code.size(), padded.size())), padded.begin());
  const std::uint64_t first = read_bits(padded.data(), 8);
  const bool has_scales = (first >> 16 & 0xFFFF) == 0xD3AC;  // They come as a prefix to the MFMA.
  if (has_reserved_selector(first) || has_bad_f8f6f4_operand(has_scales ? read_bits(&padded[8], 8) : first))
    return std::nullopt;
  if (has_misread_constant(first)) write_bits(&padded[4], 4, stand_in_constant);

  llvm::MCInst instruction;
  std::uint64_t size = 0;
  std::string text;
  llvm::raw_string_ostream stream(text);
  const llvm::ArrayRef bytes(reinterpret_cast<const std::uint8_t*>(padded.data()), padded.size());
  if (parts_->decoder->getInstruction(instruction, size, bytes, 0, stream) != llvm::MCDisassembler::Success ||
      !text.empty()) {  // A comment is a complaint, such as of a misaligned register.
    return std::nullopt;
  }
  // These chips allow a literal only after an instruction of one word.
  if (size > code.size() || (size > 8 && !(has_scales && size == 16))) return std::nullopt;
  parts_->printer->printInst(&instruction, 0, "", *parts_->chip, stream);
  if (has_misread_constant(first)) {
    const std::string stand_in = fmt::format("{:#x}", stand_in_constant);
    for (std::size_t at = text.find(stand_in); at != std::string::npos; at = text.find(stand_in))
      text.replace(at, stand_in.size(), fmt::format("{:#x}", first >> 32));
  }
  return Line{llvm::StringRef(text).trim().str(), static_cast<int>(size)};
}

}  // namespace wavesmith::codegen::amdgpu
