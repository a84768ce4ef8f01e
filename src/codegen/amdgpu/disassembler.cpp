#include "codegen/amdgpu/disassembler.hpp"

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

namespace wavesmith::codegen::amdgpu {

struct Disassembler::Parts {
  Parts(const llvm::Target& target, const llvm::Triple& triple, std::string_view chip_name)
      : registers(target.createMCRegInfo(triple)),
        syntax(target.createMCAsmInfo(*registers, triple, options)),
        chip(target.createMCSubtargetInfo(triple, chip_name, "")),
        instructions(target.createMCInstrInfo()),
        context(triple, syntax.get(), registers.get(), chip.get()),
        decoder(target.createMCDisassembler(*chip, context)),
        printer(target.createMCInstPrinter(triple, 0, *syntax, *instructions, *registers)) {}

  llvm::MCTargetOptions options;
  std::unique_ptr<llvm::MCRegisterInfo> registers;
  std::unique_ptr<llvm::MCAsmInfo> syntax;
  std::unique_ptr<llvm::MCSubtargetInfo> chip;
  std::unique_ptr<llvm::MCInstrInfo> instructions;
  llvm::MCContext context;
  std::unique_ptr<llvm::MCDisassembler> decoder;
  std::unique_ptr<llvm::MCInstPrinter> printer;
};

Disassembler::Disassembler(const Target& target) {
  initialize_llvm();
  const llvm::Triple triple("amdgcn-amd-amdhsa");
  std::string error;
  parts_ = std::make_unique<Parts>(*llvm::TargetRegistry::lookupTarget(triple, error), triple, target.name);
}

Disassembler::~Disassembler() = default;

std::optional<Disassembler::Line> Disassembler::first_of(std::span<const std::byte> code) const {
  llvm::MCInst instruction;
  std::uint64_t size = 0;
  std::string text;
  llvm::raw_string_ostream stream(text);
  const llvm::ArrayRef bytes(reinterpret_cast<const std::uint8_t*>(code.data()), code.size());
  if (parts_->decoder->getInstruction(instruction, size, bytes, 0, stream) != llvm::MCDisassembler::Success ||
      !text.empty()) {  // A comment is a complaint, such as of a misaligned register.
    return std::nullopt;
  }
  parts_->printer->printInst(&instruction, 0, "", *parts_->chip, stream);
  return Line{llvm::StringRef(text).trim().str(), static_cast<int>(size)};
}

}  // namespace wavesmith::codegen::amdgpu
