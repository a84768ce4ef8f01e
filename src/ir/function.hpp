#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/opcode.hpp"
#include "wavesmith/ir/kernel.hpp"
#include "wavesmith/support/error.hpp"

namespace wavesmith::ir {

using ValueId = std::int32_t;
using Attributes = std::array<std::int64_t, 5>;

struct Operation;

struct Region {
  std::vector<ValueId> arguments;
  std::vector<Operation> operations;
};

struct AssemblyText {
  std::string text;
  std::vector<std::string> constraints;  // In LLVM's notation: the results', then the operands'.
};

struct Operation {
  Opcode opcode = Opcode::yield;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  Attributes attributes{};  // operations.def names them.
  std::vector<Region> regions;
  std::shared_ptr<const AssemblyText> assembly;
  SourceLocation where;

  template <typename T = int>
  [[nodiscard]] T attribute(int index) const {
    return static_cast<T>(attributes.at(index));
  }
};

struct SharedArray {
  std::string name;
  Scalar element;
  int offset;
  int bytes;
  // For an array of tiles: the row and column of a range of its elements, for reports.
  std::function<std::string(int first, int last)> locate = nullptr;
};

// As `hopper::Im2colAxis`.
struct WalkedAxis {
  int lower = 0;
  int upper = 0;
  int stride = 1;

  bool operator==(const WalkedAxis&) const = default;
};

// A corner or an offset of an im2col load has this many bits: the spatial axes share 16.
constexpr int im2col_bits(int spatial_axes) { return 16 / spatial_axes; }

// The part of a tensor that one TMA copy moves. Axes run innermost first, as the hardware has them.
struct TensorBox {
  std::vector<int> axes;     // Which of the tensor's axes each one is.
  std::vector<int> extents;  // In im2col mode there are two: the channels and the pixels.
  int swizzle_bytes = 0;
  std::vector<WalkedAxis> walk = {};  // In im2col mode, the axes between the first and the last.

  [[nodiscard]] bool is_im2col() const { return !walk.empty(); }
  bool operator==(const TensorBox&) const = default;
};

inline constexpr int max_argument_bytes = 4096;

// One value that a launch hands to the machine code. A tensor parameter has several.
struct ArgumentSlot {
  enum class Field : std::uint8_t { value, data, extent, stride, tensor_map, print_log };

  Field field = Field::value;
  int parameter = 0;
  int axis = 0;
  Type type;
  TensorBox box;
  int offset = 0;  // In the block of arguments.

  [[nodiscard]] int bytes() const;
  [[nodiscard]] int alignment() const { return field == Field::tensor_map ? 64 : bytes(); }
};

// A printf call, cut so that every piece but the last ends in one conversion.
struct PrintFormat {
  std::vector<std::string> pieces;
  std::vector<Scalar> types;
};

// How many 64-bit words a device's kernels may append to the printf log between two synchronisations.
// print_log.hpp has the layout.
inline constexpr std::int64_t print_log_words = 1 << 20;

// A line at which a tile changes its layout, for the profile.
struct LayoutConversion {
  SourceLocation where;
  std::string method;
};

struct Function {
  static const Function& of(const Kernel& kernel) { return *kernel.function_; }

  std::string name;
  const Target* target = nullptr;
  KernelOptions options;
  std::vector<Parameter> parameters;
  std::vector<ArgumentSlot> slots;  // One for each argument of `body`.
  std::vector<SharedArray> shared_arrays;
  std::vector<PrintFormat> print_formats;
  std::vector<LayoutConversion> conversions;
  std::vector<Type> types;  // By ValueId.
  Region body;

  [[nodiscard]] int shared_bytes() const;
  [[nodiscard]] int argument_bytes() const;
  [[nodiscard]] std::string slot_name(const ArgumentSlot& slot) const;
  [[nodiscard]] bool uses(Opcode opcode) const;
  // On Hopper: the registers that each thread starts with in a kernel that uses `set_registers`.
  [[nodiscard]] int entry_registers() const;
};

// Visits every operation in program order, each before those in its regions.
void walk(const Region& region, const std::function<void(const Operation&)>& visit);

std::string print(const Function& function, bool with_source_lines);

}  // namespace wavesmith::ir
