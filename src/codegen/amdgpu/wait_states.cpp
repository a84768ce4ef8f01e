// When one kind of MFMA takes as its sums exactly what another kind wrote, the chip needs wait states between
// them, and LLVM 22 inserts none. This adds them to the final assembly, across branches too.
#include <map>

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/ADT/Twine.h>

#include "codegen/backend.hpp"
#include "target/hazards.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

struct Line {
  llvm::StringRef text;
  llvm::StringRef mnemonic;  // Or a label, with its colon. Empty for a comment.
  llvm::SmallVector<llvm::StringRef, 4> operands;
  int added_wait_states = 0;  // In front of it.

  [[nodiscard]] bool is_instruction() const {
    return !mnemonic.empty() && !mnemonic.starts_with(".") && !mnemonic.ends_with(":");
  }
  [[nodiscard]] bool is_mfma() const { return mnemonic.starts_with("v_mfma") && operands.size() >= 4; }
  [[nodiscard]] llvm::StringRef sums() const { return operands[3].split(' ').first; }

  // An f8f6f4 instruction's formats decide how long it takes, so they are part of its kind.
  [[nodiscard]] std::string kind() const {
    return (mnemonic + operands.back().substr(operands.back().find("cbsz"))).str();
  }

  // At most: f8f6f4 takes half as long when both its formats are narrow.
  [[nodiscard]] int passes() const {
    return (mnemonic.contains("32x32") ? 8 : 4) * (mnemonic.contains("f8f6f4") ? 2 : 1);
  }

  [[nodiscard]] int wait_states() const {
    int count = 0;
    if (mnemonic == "s_nop" && !operands.empty()) operands[0].getAsInteger(0, count);
    return is_instruction() ? (count & 15) + 1 : 0;  // The chip reads four bits.
  }
};

Line parse(llvm::StringRef text) {
  const llvm::StringRef code = text.split(';').first.trim();
  Line line{.text = text, .mnemonic = code.substr(0, code.find_first_of(" \t"))};
  code.substr(line.mnemonic.size()).split(line.operands, ',', -1, false);
  for (llvm::StringRef& operand : line.operands) operand = operand.trim();
  return line;
}

class HazardWalk {
 public:
  explicit HazardWalk(std::vector<Line>& lines) : lines_(lines) {
    for (std::size_t i = 0; i < lines.size(); ++i) {
      if (lines[i].mnemonic.ends_with(":")) labels_[lines[i].mnemonic.drop_back()] = i;
    }
  }

  // Follows every path from line `next` until `missing` wait states have passed.
  void protect(const Line& writer, std::size_t next, int missing) {
    for (; next < lines_.size() && missing > 0; ++next) {
      Line& line = lines_[next];
      if (line.is_mfma() && line.sums() == writer.operands[0] && line.kind() != writer.kind()) {
        line.added_wait_states = std::max(line.added_wait_states, missing);
      }
      missing -= line.added_wait_states + line.wait_states();
      const bool jumps = line.mnemonic == "s_branch";
      if ((jumps || line.mnemonic.starts_with("s_cbranch")) && !line.operands.empty()) {
        if (const auto label = labels_.find(line.operands[0]); label != labels_.end())
          protect(writer, label->second, missing);
      }
      if (jumps) return;
    }
  }

 private:
  std::vector<Line>& lines_;
  std::map<llvm::StringRef, std::size_t> labels_;
};

}  // namespace

std::string insert_missing_wait_states(const std::string& assembly, const Target& target) {
  llvm::SmallVector<llvm::StringRef, 0> texts;
  llvm::StringRef(assembly).rtrim('\n').split(texts, '\n');
  std::vector<Line> lines;
  for (const llvm::StringRef text : texts) lines.push_back(parse(text));

  HazardWalk walk(lines);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].is_mfma())
      walk.protect(lines[i], i + 1, MfmaHazards::of(target.chip, lines[i].passes()).before_other_mfma);
  }

  std::string result;
  for (const Line& line : lines) {
    result += nops(line.added_wait_states);
    result.append(line.text).push_back('\n');
  }
  return result;
}

}  // namespace wavesmith::codegen::amdgpu
