// An MFMA that reads what another wrote needs wait states after it. LLVM 22 inserts none where the two are of
// different kinds and share their sums, or where either is inline assembly. And for any hazard, where two
// paths lead from one instruction to the other, it may count the longer. This adds what is missing to the
// final assembly; and likewise two waits for memory that LLVM 22 gets wrong.
#include <algorithm>
#include <map>
#include <tuple>

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include "codegen/backend.hpp"
#include "target/hazards.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

// LLVM 22 looks back over this many wait states, and gfx950's longest MFMAs need one more.
constexpr int llvm_look_back = 19;

// An operand such as v4, a[0:7], s[2:3] or vcc. Anything else overlaps nothing.
struct Registers {
  explicit Registers(llvm::StringRef operand) {
    operand.consume_front("sext(");
    operand = operand.ltrim("-|");
    if (operand.starts_with("vcc")) operand = "s[106:107]";
    if (operand.find_first_of("vas") != 0) return;
    llvm::StringRef numbers = operand.drop_front().ltrim('[');
    if (numbers.consumeInteger(0, first)) return;
    if (!numbers.consume_front(":") || numbers.consumeInteger(0, last)) last = first;
    file = operand.front();
  }

  [[nodiscard]] bool overlaps(const Registers& other) const {
    return file != 0 && file == other.file && first <= other.last && other.first <= last;
  }
  bool operator==(const Registers&) const = default;

  char file = 0;
  int first = 0;
  int last = 0;
};

struct Line {
  llvm::StringRef text;
  llvm::StringRef mnemonic;  // Or a label, with its colon. Empty for a comment.
  llvm::SmallVector<llvm::StringRef, 4> operands;
  int added_wait_states = 0;  // In front of it.

  [[nodiscard]] bool is_instruction() const {
    return !mnemonic.empty() && !mnemonic.starts_with(".") && !mnemonic.ends_with(":");
  }
  [[nodiscard]] bool is_mfma() const { return mnemonic.starts_with("v_mfma") && operands.size() >= 4; }

  [[nodiscard]] bool is_vector_alu() const {
    return mnemonic.starts_with("v_") && !is_mfma() && !operands.empty();
  }
  // The builder writes these as inline assembly, whose hazards LLVM does not see.
  [[nodiscard]] bool is_scaled_conversion() const { return mnemonic.starts_with("v_cvt_scalef32_"); }
  [[nodiscard]] bool is_vector_memory() const {
    const llvm::StringRef family = mnemonic.split('_').first;
    return family == "global" || family == "buffer" || family == "flat" || family == "scratch";
  }
  [[nodiscard]] bool is_wide_store() const {
    return is_vector_memory() && operands.size() > 1 &&
           (mnemonic.contains("store_dwordx3") || mnemonic.contains("store_dwordx4") ||
            mnemonic.contains("cmpswap_x2"));
  }

  [[nodiscard]] bool uses(const Registers& registers, std::size_t first_operand = 0) const {
    return std::any_of(operands.begin() + std::min(first_operand, operands.size()), operands.end(),
                       [&](llvm::StringRef operand) { return Registers(operand).overlaps(registers); });
  }
  [[nodiscard]] bool overwrites(llvm::StringRef operand) const {
    return is_vector_alu() && Registers(operands[0]).overlaps(Registers(operand));
  }

  // "cbsz:" and "blgp:" are an f8f6f4 instruction's formats. A 0 may be left out.
  [[nodiscard]] int modifier(llvm::StringRef name) const {
    int value = 0;
    operands.back().split(name).second.consumeInteger(0, value);
    return value;
  }

  // The formats decide how long an instruction takes, so they are part of its kind.
  [[nodiscard]] auto kind() const { return std::tuple(mnemonic, modifier("cbsz:"), modifier("blgp:")); }

  [[nodiscard]] int passes(const Target& target) const {
    // gfx942's f64 instruction takes half as long, but a store of its result must wait as on gfx950.
    if (mnemonic.ends_with("f64")) return 16;
    const bool has_fp8 = mnemonic.contains("f8f6f4") && std::min(modifier("cbsz:"), modifier("blgp:")) < 2;
    return detail::description_of(target).shortest_mfma_passes * (mnemonic.contains("32x32") ? 2 : 1) *
           (has_fp8 || mnemonic.ends_with("_f32") ? 2 : 1);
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

constexpr std::size_t sums_operand = 3;

int between_mfmas(const Line& writer, const Line& reader, const MfmaHazards& hazards) {
  const Registers result(writer.operands[0]);
  int needed = 0;
  for (std::size_t i = 1; i < reader.operands.size(); ++i) {
    const Registers source(reader.operands[i]);
    if (!source.overlaps(result)) continue;
    if (i != sums_operand) return hazards.before_result_use;
    if (source != result || reader.kind() != writer.kind()) needed = hazards.before_other_mfma;
  }
  return needed;
}

int after_scalar_result(const Registers& result, const Line& reader) {
  if (result.file != 's') return 0;
  if (reader.is_vector_memory()) return reader.uses(result) ? 5 : 0;
  if (reader.mnemonic.starts_with("v_div_fmas") && result.overlaps(Registers("vcc"))) return 4;
  if (!reader.is_vector_alu() || !reader.uses(result, 1)) return 0;
  return reader.mnemonic.contains("lane_") ? 4 : 2;
}

// Hazards of one wait state are left out, since the branch between the two is one.
int after_vector_alu(const Line& writer, const Line& reader) {
  const Registers result(writer.operands[0]);
  int needed = after_scalar_result(result, reader);
  const bool has_carry = writer.mnemonic.contains("_co_") || writer.mnemonic.contains("64_") ||
                         writer.mnemonic.starts_with("v_div_scale");
  if (has_carry && writer.operands.size() > 3)
    needed = std::max(needed, after_scalar_result(Registers(writer.operands[1]), reader));
  const bool reads_result =
      reader.uses(result) || (writer.mnemonic.contains("_swap_") && writer.operands.size() > 1 &&
                              reader.uses(Registers(writer.operands[1])));
  if (result.file == 's' || !reader.mnemonic.starts_with("v_") || !reads_result) return needed;
  if (writer.mnemonic.starts_with("v_dot")) return std::max(needed, 3);
  const bool reads_early =
      reader.is_mfma() || reader.mnemonic.ends_with("_dpp") || reader.mnemonic.starts_with("v_permlane");
  return std::max(needed, reads_early ? 2 : 0);
}

class HazardWalk {
 public:
  HazardWalk(std::vector<Line>& lines, const Target& target) : lines_(lines), target_(target) {
    for (std::size_t i = 0; i < lines.size(); ++i) {
      if (lines[i].mnemonic.ends_with(":")) labels_[lines[i].mnemonic.drop_back()] = i;
    }
  }

  // Follows every path from line `next`, until enough wait states have passed for any instruction.
  void protect(const Line& first, std::size_t next, int passed, bool leaves_block) {
    const int longest = first.is_mfma() ? hazards_of(first).before_result_use : 5;
    for (; next < lines_.size() && passed < longest; ++next) {
      Line& line = lines_[next];
      if (line.is_instruction()) {
        const int needed = missed(first, line, leaves_block || passed >= llvm_look_back);
        line.added_wait_states = std::max(line.added_wait_states, needed - passed);
      }
      leaves_block = leaves_block || line.mnemonic.ends_with(":");
      passed += line.added_wait_states + line.wait_states();
      const bool jumps = line.mnemonic == "s_branch";
      if ((jumps || line.mnemonic.starts_with("s_cbranch")) && !line.operands.empty()) {
        leaves_block = true;
        if (const auto label = labels_.find(line.operands[0]); label != labels_.end())
          protect(first, label->second, passed, true);
      }
      if (jumps) return;
    }
  }

 private:
  [[nodiscard]] MfmaHazards hazards_of(const Line& mfma) const {
    return MfmaHazards::of(target_, mfma.passes(target_));
  }

  // The wait states between two instructions that LLVM cannot be trusted to have inserted.
  [[nodiscard]] int missed(const Line& first, const Line& second, bool is_far) const {
    if (first.is_mfma() && second.is_mfma()) return between_mfmas(first, second, hazards_of(first));
    if (!is_far && !first.is_scaled_conversion() && !second.is_scaled_conversion()) return 0;
    if (first.is_vector_alu()) return after_vector_alu(first, second);
    if (first.is_wide_store())
      return second.overwrites(first.operands[first.mnemonic.starts_with("buffer") ? 0 : 1]) ? 2 : 0;
    if (second.uses(Registers(first.operands[0]))) return hazards_of(first).before_result_use;
    return second.overwrites(first.operands[sums_operand]) ? first.passes(target_) - 1 : 0;
  }

  std::vector<Line>& lines_;
  const Target& target_;
  std::map<llvm::StringRef, std::size_t> labels_;
};

}  // namespace

std::string insert_missing_wait_states(const std::string& assembly, const Target& target) {
  llvm::SmallVector<llvm::StringRef, 0> texts;
  llvm::StringRef(assembly).rtrim('\n').split(texts, '\n');
  std::vector<Line> lines;
  for (const llvm::StringRef text : texts) lines.push_back(parse(text));

  HazardWalk walk(lines, target);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].is_mfma() || lines[i].is_vector_alu() || lines[i].is_wide_store())
      walk.protect(lines[i], i + 1, 0, false);
  }

  std::string result;
  bool writes_back = false;
  bool lds_may_be_busy = false;
  for (const Line& line : lines) {
    // LLVM 22 counts `global_load_lds` in lgkmcnt, and the chip does not, so its later waits for earlier LDS
    // accesses are too weak (llvm-project pull request 179305). With none in flight, they are right.
    const bool copies = line.mnemonic.starts_with("global_load_lds") ||
                        (line.mnemonic.starts_with("global_load") && !line.operands.empty() &&
                         line.operands.back().ends_with(" lds"));
    if (copies && lds_may_be_busy) result += "\ts_waitcnt lgkmcnt(0)\n";
    if (copies || (line.mnemonic == "s_waitcnt" && line.text.split(';').first.contains("lgkmcnt(0)")))
      lds_may_be_busy = false;
    if (line.mnemonic.starts_with("ds_") || line.mnemonic.ends_with(":")) lds_may_be_busy = true;
    if (line.is_instruction()) {
      // LLVM 22 drops this wait when nothing else is in flight, and a flag could then overtake the data that
      // it releases (llvm-project pull request 178316).
      if (writes_back && !line.text.contains("vmcnt(0)")) result += "\ts_waitcnt vmcnt(0)\n";
      writes_back = line.mnemonic == "buffer_wbl2";
    }
    result += nops(line.added_wait_states);
    result.append(line.text).push_back('\n');
  }
  return result;
}

}  // namespace wavesmith::codegen::amdgpu
