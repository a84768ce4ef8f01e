#include <llvm/ADT/PostOrderIterator.h>
#include <llvm/IR/CFG.h>
#include <llvm/IR/Module.h>

#include "codegen/backend.hpp"
#include "support/fail.hpp"

namespace wavesmith::codegen {
namespace {

// With the blocks in a row, a value lives from its definition to its last use.
int most_live_values(const llvm::Function& function) {
  llvm::DenseMap<const llvm::Value*, std::size_t> places;
  std::vector<std::size_t> last_uses;
  for (const llvm::BasicBlock* block : llvm::ReversePostOrderTraversal(&function)) {
    for (const llvm::Instruction& instruction : *block) {
      const std::size_t here = last_uses.size();
      for (const llvm::Value* operand : instruction.operands()) {
        if (const auto found = places.find(operand); found != places.end()) last_uses[found->second] = here;
      }
      places[&instruction] = here;
      last_uses.push_back(here);
    }
  }
  std::vector<int> endings(last_uses.size());
  int live = 0;
  int most = 0;
  for (std::size_t place = 0; place < last_uses.size(); ++place) {
    ++endings[last_uses[place]];
    live += 1 - endings[place];
    most = std::max(most, live);
  }
  return most;
}

}  // namespace

void check_live_values(const llvm::Module& module, const Kernel& kernel) {
  constexpr int limit = 2048;
  for (const llvm::Function& function : module) {
    const int live = function.isDeclaration() ? 0 : most_live_values(function);
    if (live <= limit) continue;
    fail(
        "kernel \"{}\" keeps about {} values alive at once, and the limit is {}: far more than a thread has "
        "registers, and slow to compile.\n  Keep them in an array in memory, or finish with some before "
        "making "
        "the rest.",
        kernel.name(), live, limit);
  }
}

}  // namespace wavesmith::codegen
