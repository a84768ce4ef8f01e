#include <llvm/MC/MCAsmBackend.h>
#include <llvm/MC/MCCodeEmitter.h>
#include <llvm/MC/MCContext.h>
#include <llvm/MC/MCObjectFileInfo.h>
#include <llvm/MC/MCObjectWriter.h>
#include <llvm/MC/MCParser/MCAsmParser.h>
#include <llvm/MC/MCParser/MCTargetAsmParser.h>
#include <llvm/MC/MCStreamer.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Target/TargetMachine.h>

#include "codegen/assembly_marks.hpp"
#include "codegen/backend.hpp"
#include "codegen/report.hpp"
#include "support/bits.hpp"
#include "target/description.hpp"

namespace wavesmith::codegen::amdgpu {

// The object is made from the text, so the assembly that users and tests read is exactly what runs.
std::string assemble(const ir::Function& function, const std::string& assembly,
                     const llvm::TargetMachine& machine) {
  const llvm::Target& target = machine.getTarget();
  const llvm::MCSubtargetInfo& chip = *machine.getMCSubtargetInfo();
  const llvm::MCTargetOptions& options = machine.Options.MCOptions;
  using FirstError = std::optional<std::pair<int, std::string>>;
  FirstError first_error;
  const auto keep_first = [](const llvm::SMDiagnostic& diagnostic, void* kept) {
    auto& error = *static_cast<FirstError*>(kept);
    if (!error && diagnostic.getKind() == llvm::SourceMgr::DK_Error)
      error.emplace(diagnostic.getLineNo(), diagnostic.getMessage());
  };
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBuffer(assembly), {});
  sources.setDiagHandler(keep_first, &first_error);
  llvm::MCContext context(machine.getTargetTriple(), machine.getMCAsmInfo(), machine.getMCRegisterInfo(),
                          &chip, &sources, &options);
  context.setDiagnosticHandler([&](const llvm::SMDiagnostic& diagnostic, bool, const auto&, auto&) {
    keep_first(diagnostic, &first_error);
  });
  const std::unique_ptr<llvm::MCObjectFileInfo> sections(target.createMCObjectFileInfo(context, true));
  context.setObjectFileInfo(sections.get());

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  std::unique_ptr<llvm::MCAsmBackend> backend(
      target.createMCAsmBackend(chip, *machine.getMCRegisterInfo(), options));
  std::unique_ptr<llvm::MCObjectWriter> writer = backend->createObjectWriter(stream);
  std::unique_ptr<llvm::MCCodeEmitter> emitter(
      target.createMCCodeEmitter(*machine.getMCInstrInfo(), context));
  const std::unique_ptr<llvm::MCStreamer> streamer(target.createMCObjectStreamer(
      machine.getTargetTriple(), context, std::move(backend), std::move(writer), std::move(emitter), chip));
  const std::unique_ptr<llvm::MCAsmParser> parser(
      llvm::createMCAsmParser(sources, context, *streamer, *machine.getMCAsmInfo()));
  const std::unique_ptr<llvm::MCTargetAsmParser> instructions(
      target.createMCAsmParser(chip, *parser, *machine.getMCInstrInfo(), options));
  parser->setTargetParser(*instructions);
  if (parser->Run(false) || first_error) {
    const auto [line, complaint] = first_error.value_or(std::pair(1, std::string("it gave no reason")));
    fail_at_assembly_line(function, assembly, line, complaint);
  }
  return std::string(object);
}

Resources read_resources(const ir::Function& function, const std::string& assembly) {
  const auto metadata = [&](std::string_view key) { return number_after(assembly, key).value_or(0); };
  // LLVM may keep the stack slot of scalar registers that it spilled to lanes or reloaded, and never use it.
  // CDNA2 reaches its stack through a buffer, so there only the count of spills tells.
  const bool uses_stack = function.target->chip == Chip::gfx90a
                              ? metadata(".vgpr_spill_count:") > 0
                              : assembly.find("\tscratch_store") != std::string::npos;
  Resources resources{.registers = metadata(".vgpr_count:"),
                      .scalar_registers = metadata(".sgpr_count:"),
                      .spilled_bytes = uses_stack ? metadata(".private_segment_fixed_size:") : 0};
  // Each of a CU's four SIMDs holds up to eight waves, with 512 vector and 800 scalar registers among them.
  const int waves_per_simd = std::min({8, 512 / round_up(std::max(resources.registers, 1), 8),
                                       800 / round_up(std::max(resources.scalar_registers, 1), 16)});
  const int waves_per_block = static_cast<int>(ceil_div(function.options.threads, 64));
  const int lds_granule = detail::description_of(*function.target).shared_granule_bytes;
  resources.blocks_per_unit =
      std::min(4 * waves_per_simd / waves_per_block,
               function.target->shared_bytes / round_up(std::max(function.shared_bytes(), 1), lds_granule));
  return resources;
}

}  // namespace wavesmith::codegen::amdgpu
