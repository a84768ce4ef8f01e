#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "codegen/amdgpu/code_object.hpp"
#include "sim/fault.hpp"

// The executor of AMD machine code. Each family of instructions has a file, which turns the disassembler's
// text into a function that executes it.
namespace wavesmith::sim::emu {

using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;
using I8 = std::int8_t;
using I16 = std::int16_t;
using I32 = std::int32_t;
using I64 = std::int64_t;

inline constexpr int wave_size = 64;
inline constexpr U64 all_lanes = ~0ULL;

template <typename Visit>
void for_each_lane(U64 lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}
constexpr bool has_bit(U64 bits, int index) { return ((bits >> index) & 1) != 0; }

// Registers are numbered in one sequence: the scalar ones as instructions encode them, then the vector ones,
// among which the AGPRs follow the VGPRs.
inline constexpr int vcc = 106;
inline constexpr int m0 = 124;
inline constexpr int exec = 126;
inline constexpr int scc = 128;
inline constexpr int first_vector = 130;

// Where LDS and a lane's scratch memory appear among flat addresses. Global memory lies below both.
inline constexpr U64 shared_aperture = 1ULL << 48;
inline constexpr U64 private_aperture = 2ULL << 48;
// CDNA2 reaches scratch memory through a buffer with this base, whose words alternate among the lanes.
inline constexpr U64 scratch_buffer_base = 1ULL << 47;

struct Operand {
  int first = 0;
  int count = 0;  // Of registers. 0 for a constant, and for `off`.
  U64 constant = 0;
  bool negated = false;
  bool absolute = false;
  bool sign_extended = false;

  [[nodiscard]] bool is_vector() const { return first >= first_vector; }
  [[nodiscard]] bool same_registers(const Operand& other) const {
    return first == other.first && count == other.count;
  }
};

enum class Unit : U8 { scalar, vector, matrix, scalar_memory, lds, vector_memory };

// What the rules for wait states need to know of an instruction, beyond its registers.
struct Timing {
  enum class MatrixPipe : U8 { narrow, f32_inputs, f64_inputs };

  int wait_states = 1;  // That it provides.
  int passes = 0;
  MatrixPipe pipe = MatrixPipe::narrow;
  bool is_transcendental = false;
  bool is_dot = false;
  bool writes_part = false;  // Of a register, other than its low half.
  bool uses_m0_early = false;
  int after_vector_write = 0;  // Wait states from a vector instruction that writes one of its VGPRs,
  int after_exec_write = 0;    // and from one that writes EXEC.
  Operand early_scalar;        // A lane select, or the VCC of `v_div_fmas`.
  Operand sums;                // What an MFMA or a dot product adds to.
  Operand late_data;           // What a wide store is still reading after it has been issued.
};

// Under `s_set_gpr_idx_on`, an index is added to some of the vector registers of each vector or matrix
// instruction.
struct Indexing {
  static constexpr int destination = 3;

  U8 index = 0;
  U8 operands = 0;  // A bit for each of three sources, and one for the destination.

  auto operator<=>(const Indexing&) const = default;
};

class EmulatedWave;
struct MemoryInstruction;
using Execute = std::function<void(EmulatedWave&)>;

struct Instruction {
  U64 address = 0;  // In the code object.
  int bytes = 0;
  int number = 0;  // In the order of decoding.
  std::string text;
  std::string name;  // Without the encoding's suffix.
  Unit unit = Unit::scalar;
  std::vector<Operand> reads;
  std::vector<Operand> writes;
  std::shared_ptr<const MemoryInstruction> memory;  // For the timing model, if it loads, stores or updates.
  Timing timing;
  Execute execute;

  [[nodiscard]] bool is_scalar() const { return unit == Unit::scalar || unit == Unit::scalar_memory; }
  [[nodiscard]] std::string to_string() const { return fmt::format("{:#x}: {}", address, text); }
};

// Hands out the words of one instruction's text. Any that its family leaves is an error, so that no modifier
// is ignored.
class Decoder {
 public:
  Decoder(const codegen::amdgpu::CodeObject& code, Instruction& decoded, Indexing indexing = {});

  // The next operand, which must be that many registers wide. `format` gives a constant its bits.
  Operand source(int words, Scalar format = u32);
  Operand destination(int words);
  Operand vector_source(int words);
  Operand vector_destination(int words);
  // Takes the next operand if it is `off`.
  bool off();
  // How many registers the operand at this distance has.
  [[nodiscard]] int words_ahead(std::size_t distance) const;
  Operand implicit_source(Operand operand) { return instruction.reads.emplace_back(operand); }

  bool flag(std::string_view modifier);
  // What follows "modifier:".
  std::optional<std::string> text(std::string_view modifier);
  std::optional<int> number(std::string_view modifier);
  std::vector<int> list(std::string_view modifier);
  // The low 16 bits of the encoding, for operands that the disassembler spells out. Takes words with
  // `prefix`.
  U16 immediate(std::string_view prefix = "");

  [[noreturn]] static void refuse(std::string_view what);
  void finish() const;

  const codegen::amdgpu::CodeObject& object;
  Instruction& instruction;
  const std::string& name;
  bool is_sdwa = false;
  bool is_dpp = false;
  bool takes_sign_modifiers = false;

 private:
  [[nodiscard]] Operand parse(std::string_view word, Scalar format) const;
  [[nodiscard]] std::optional<Operand> parse_registers(std::string_view word) const;
  Operand next(int words, Scalar format);
  [[nodiscard]] Operand indexed(Operand operand, int bit) const;

  std::vector<std::string> words_;
  Indexing indexing_;
  int sources_taken_ = 0;
};

// Fills in everything that follows from the text. Faults if the emulator does not know some part of that.
void decode_instruction(const codegen::amdgpu::CodeObject& code, Instruction& instruction,
                        Indexing indexing = {});

// Each gives nothing if the instruction is not of its family.
Execute decode_scalar(Decoder& decoder);
Execute decode_control(Decoder& decoder);
Execute decode_vector(Decoder& decoder);
Execute decode_wide_conversion(Decoder& decoder);
Execute decode_cross_lane(Decoder& decoder);
Execute decode_matrix(Decoder& decoder);
Execute decode_memory(Decoder& decoder);

// These remove what they find.
bool take_prefix(std::string_view& text, std::string_view prefix);
bool take_suffix(std::string_view& text, std::string_view suffix);
std::optional<I64> take_integer(std::string_view& text);

int vector_register_count(const codegen::amdgpu::KernelDescriptor& descriptor);

}  // namespace wavesmith::sim::emu
