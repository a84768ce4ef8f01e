// LLVM's register allocator lets a value take the register of any that is cheaper to spill, which then does
// the same. With more live values than registers, each new value starts such a chain, and the time grows with
// the cube of their number. So once there have been many evictions, values are split or spilled instead.
#include <llvm/CodeGen/LiveInterval.h>
#include <llvm/CodeGen/RegAllocEvictionAdvisor.h>
#include <llvm/IR/LegacyPassManager.h>

#include "codegen/backend.hpp"

namespace wavesmith::codegen::amdgpu {
namespace {

class LimitedAdvisor : public llvm::RegAllocEvictionAdvisor {
 public:
  LimitedAdvisor(const llvm::MachineFunction& function, const llvm::RAGreedy& allocator)
      : RegAllocEvictionAdvisor(function, allocator),
        usual_(std::make_unique<llvm::DefaultEvictionAdvisor>(function, allocator)) {}

  llvm::MCRegister tryFindEvictionCandidate(const llvm::LiveInterval& value,
                                            const llvm::AllocationOrder& order, std::uint8_t cost_limit,
                                            const llvm::SmallVirtRegSet& fixed) const override {
    // An attempt may try every pair of registers. The library's largest kernels make about 150.
    constexpr int most_attempts = 512;
    if (value.isSpillable() && ++attempts_ > most_attempts) return {};
    return usual_->tryFindEvictionCandidate(value, order, cost_limit, fixed);
  }

  [[nodiscard]] bool canEvictHintInterference(const llvm::LiveInterval& value, llvm::MCRegister hint,
                                              const llvm::SmallVirtRegSet& fixed) const override {
    return usual_->canEvictHintInterference(value, hint, fixed);
  }

 private:
  std::unique_ptr<llvm::RegAllocEvictionAdvisor> usual_;
  mutable int attempts_ = 0;
};

struct LimitedProvider : llvm::RegAllocEvictionAdvisorProvider {
  explicit LimitedProvider(llvm::LLVMContext& context)
      : RegAllocEvictionAdvisorProvider(AdvisorMode::Default, context) {}

  std::unique_ptr<llvm::RegAllocEvictionAdvisor> getAdvisor(const llvm::MachineFunction& function,
                                                            const llvm::RAGreedy& allocator,
                                                            llvm::MachineBlockFrequencyInfo* /*frequencies*/,
                                                            llvm::MachineLoopInfo* /*loops*/) override {
    return std::make_unique<LimitedAdvisor>(function, allocator);
  }
};

struct LimitedAnalysis : llvm::RegAllocEvictionAdvisorAnalysisLegacy {
  explicit LimitedAnalysis(llvm::LLVMContext& context)
      : RegAllocEvictionAdvisorAnalysisLegacy(AdvisorMode::Default) {
    Provider = std::make_unique<LimitedProvider>(context);
  }
};

}  // namespace

void limit_evictions(llvm::legacy::PassManager& passes, llvm::LLVMContext& context) {
  passes.add(new LimitedAnalysis(context));
}

}  // namespace wavesmith::codegen::amdgpu
