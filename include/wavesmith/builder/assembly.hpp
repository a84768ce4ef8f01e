#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

enum class Register {
  vector,       ///< A VGPR on AMD; on Hopper, the PTX register of the value's size.
  scalar,       ///< An SGPR, for a value that is uniform across the wave. AMD only.
  accumulator,  ///< An AGPR. AMD only.
};

struct AssemblyResult {
  Type type;
  Register place = Register::vector;
  /// The index of an input that shares this result's register. Other results share with no input.
  std::optional<int> tied_to = {};
};

struct AssemblyInput {
  Value value;
  Register place = Register::vector;
};

/// Inline assembly. In the text, `$0`, `$1`, ... name the results and then the inputs, and `$$` is a dollar
/// sign. The compiler does not analyse the text, so it must contain any waits and wait states that it needs.
/// On AMD, the only directives allowed are `.byte`, `.short`, `.long` and `.quad`.
struct Assembly {
  std::string text;
  std::vector<AssemblyResult> results = {};
  std::vector<AssemblyInput> inputs = {};
  /// If this is false, the compiler may move, merge or drop the block, and assumes that it accesses no
  /// memory.
  bool side_effects = true;
  /// Whether it matters which lanes run it together.
  bool convergent = true;
  /// An equivalent of the text, written with the builder, that returns the results. The simulator runs it
  /// instead of the text, and refuses a block that has none.
  std::function<std::vector<Value>()> meaning = nullptr;
};

std::vector<Value> inline_assembly(const Builder& b, const Assembly& assembly, SourceLocation where = here());

}  // namespace wavesmith
