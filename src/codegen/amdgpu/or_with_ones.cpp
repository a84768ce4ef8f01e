// LLVM 22's operand folding turns `x | -1` into x (llvm-project pull request 189655). It meets that where
// 64-bit logic has been split into halves, as in `x | ~u64(y)`, so no rewrite of the IR would reach every
// case. This pass runs just before it, and makes such an `or` into `-1 | -1`.
#include <llvm/CodeGen/MachineFunctionPass.h>
#include <llvm/CodeGen/MachineRegisterInfo.h>
#include <llvm/CodeGen/TargetInstrInfo.h>
#include <llvm/CodeGen/TargetSubtargetInfo.h>

#include "codegen/backend.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

using KnownWord = std::optional<std::uint32_t>;
constexpr std::uint32_t all_ones = ~0U;

// `name` is what stands between "S_" or "V_" and the type.
KnownWord fold_words(llvm::StringRef name, KnownWord x, KnownWord y) {
  if (name == "AND" && (x == 0U || y == 0U)) return 0;
  if (name == "OR" && (x == all_ones || y == all_ones)) return all_ones;
  if (!x || !y) return std::nullopt;
  if (name.consume_back("REV")) std::swap(x, y);
  if (name.consume_back("N2")) y = ~*y;
  if (name == "AND") return *x & *y;
  if (name == "OR") return *x | *y;
  if (name == "XOR") return *x ^ *y;
  if (name == "NAND") return ~(*x & *y);
  if (name == "NOR") return ~(*x | *y);
  if (name == "XNOR") return ~(*x ^ *y);
  if (name == "LSHL") return *x << (*y & 31);
  if (name == "LSHR") return *x >> (*y & 31);
  if (name == "ASHR") return static_cast<std::int32_t>(*x) >> (*y & 31);
  return std::nullopt;
}

// Finds the constants that the folding can. LLVM does not install its list of AMD's opcodes, so this goes by
// their names.
class ConstantWords {
 public:
  explicit ConstantWords(const llvm::MachineFunction& function)
      : registers_(function.getRegInfo()),
        layout_(*function.getSubtarget().getRegisterInfo()),
        opcodes_(*function.getSubtarget().getInstrInfo()) {}

  // The 32 bits from bit `first` on.
  KnownWord of(const llvm::MachineOperand& operand, unsigned first = 0) {
    if (operand.isImm() && first < 64) return static_cast<std::uint32_t>(operand.getImm() >> first);
    if (!operand.isReg() || !operand.getReg().isVirtual()) return std::nullopt;
    if (operand.getSubReg() != 0) first += layout_.getSubRegIdxOffset(operand.getSubReg());
    const std::pair key(operand.getReg(), first);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const llvm::MachineInstr* definition = registers_.getVRegDef(operand.getReg());
    const KnownWord word = definition != nullptr ? result_of(*definition, first) : std::nullopt;
    return known_[key] = word;
  }

 private:
  KnownWord result_of(const llvm::MachineInstr& instruction, unsigned first) {
    if (instruction.isCopy()) return of(instruction.getOperand(1), first);
    for (unsigned i = 1; instruction.isRegSequence() && i < instruction.getNumOperands(); i += 2) {
      const auto part = static_cast<unsigned>(instruction.getOperand(i + 1).getImm());
      const unsigned start = layout_.getSubRegIdxOffset(part);
      if (first >= start && first + 32 <= start + layout_.getSubRegIdxSize(part))
        return of(instruction.getOperand(i), first - start);
    }
    const auto [name, type] = opcodes_.getName(instruction.getOpcode()).split('_').second.split('_');
    const unsigned count = instruction.getNumExplicitOperands();
    if (name == "MOV" && count == 2) return of(instruction.getOperand(1), first);
    if (!type.starts_with("B32") && !type.starts_with("I32")) return std::nullopt;
    if (name == "NOT" && count == 2) return fold_words("XOR", of(instruction.getOperand(1)), all_ones);
    if (name == "CNDMASK" && count == 6) {  // Each source follows its modifiers.
      const bool is_plain =
          instruction.getOperand(1).getImm() == 0 && instruction.getOperand(3).getImm() == 0;
      const KnownWord word = of(instruction.getOperand(2));
      return is_plain && word == of(instruction.getOperand(4)) ? word : std::nullopt;
    }
    if (count != 3) return std::nullopt;
    return fold_words(name, of(instruction.getOperand(1)), of(instruction.getOperand(2)));
  }

  const llvm::MachineRegisterInfo& registers_;
  const llvm::TargetRegisterInfo& layout_;
  const llvm::TargetInstrInfo& opcodes_;
  llvm::DenseMap<std::pair<llvm::Register, unsigned>, KnownWord> known_;
};

class OrWithOnes : public llvm::MachineFunctionPass {
 public:
  OrWithOnes() : MachineFunctionPass(identity) {}

  void getAnalysisUsage(llvm::AnalysisUsage& usage) const override {
    usage.setPreservesAll();
    MachineFunctionPass::getAnalysisUsage(usage);
  }

  bool runOnMachineFunction(llvm::MachineFunction& function) override {
    const llvm::TargetInstrInfo& opcodes = *function.getSubtarget().getInstrInfo();
    ConstantWords constants(function);
    bool changed = false;
    for (llvm::MachineBasicBlock& block : function) {
      for (llvm::MachineInstr& instruction : block) {
        const llvm::StringRef name = opcodes.getName(instruction.getOpcode());
        const bool is_short = name == "V_OR_B32_e32";
        if (!is_short && name != "V_OR_B32_e64" && name != "S_OR_B32") continue;
        if (constants.of(instruction.getOperand(0)) != all_ones) continue;
        // Only the long encoding takes two constants.
        for (unsigned opcode = 0; is_short && opcode < opcodes.getNumOpcodes(); ++opcode) {
          if (opcodes.getName(opcode) == "V_OR_B32_e64") instruction.setDesc(opcodes.get(opcode));
        }
        for (const unsigned source : {1U, 2U}) instruction.getOperand(source).ChangeToImmediate(-1);
        changed = true;
      }
    }
    return changed;
  }

 private:
  static inline char identity = 0;
};

}  // namespace

llvm::Pass* guard_before(const llvm::Pass& next) {
  return next.getPassName() == "SI Fold Operands" ? new OrWithOnes : nullptr;
}

}  // namespace wavesmith::codegen::amdgpu
