#include "codegen/nvptx/tma_destinations.hpp"

#include <algorithm>
#include <set>

namespace wavesmith::codegen::nvptx {

bool threads_read_tma_destinations(const ir::Function& function) {
  constexpr int any_array = -1;  // For a pointer that comes from a variable or a `select`.
  std::vector<int> array_of(function.types.size(), any_array);
  std::set<int> loaded;
  std::set<int> read;
  ir::walk(function.body, [&](const ir::Operation& operation) {
    switch (operation.opcode) {
      case ir::Opcode::shared_array: array_of[operation.results[0]] = operation.attribute(0); break;
      case ir::Opcode::offset:
      case ir::Opcode::bitcast:
      case ir::Opcode::checked:
      case ir::Opcode::map_to_rank: array_of[operation.results[0]] = array_of[operation.operands[0]]; break;
      case ir::Opcode::tma_load: loaded.insert(array_of[operation.operands[1]]); break;
      case ir::Opcode::load:
      case ir::Opcode::load_matrices:
      case ir::Opcode::atomic_load:
      case ir::Opcode::assembly:
        for (const ir::ValueId operand : operation.operands) {
          const Type type = function.types[operand];
          if (type.is_pointer() && type.space != AddressSpace::global) read.insert(array_of[operand]);
        }
        break;
      default: break;
    }
  });
  if (loaded.empty() || read.empty()) return false;
  return loaded.contains(any_array) || read.contains(any_array) ||
         std::ranges::any_of(read, [&](int array) { return loaded.contains(array); });
}

}  // namespace wavesmith::codegen::nvptx
