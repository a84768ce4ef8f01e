#pragma once

#include <optional>
#include <vector>

#include "wavesmith/builder/amd.hpp"

namespace WAVESMITH_API wavesmith {
namespace amd {

/// One f8f6f4 instruction of a sequence. The scales are as for `scaled_mma`; give both or neither.
struct PinnedStep {
  Value a;
  Value b;
  int sums = 0;  ///< The index of the accumulator that it adds to.
  Value a_scale = {};
  Value b_scale = {};
};

struct PinnedOptions {
  ScaledMmaForm form = {};
  int gap = 0;  ///< Wait states between consecutive instructions, during which another wave may issue.
  /// The wait states before and after the block. By default they are what the chip needs. Fewer are an error,
  /// unless you set `unchecked` because other code provides them.
  std::optional<int> wait_before = {};
  std::optional<int> wait_after = {};
  bool unchecked = false;
};

/// `scaled_mma` as one block of inline assembly, which keeps A and B in AGPRs and each accumulator in place
/// in VGPRs, whatever the register allocator would prefer. Gives the new accumulators.
std::vector<Value> pinned_mma(const Builder& b, const std::vector<Value>& sums,
                              const std::vector<PinnedStep>& steps, const PinnedOptions& options = {},
                              SourceLocation where = here());
Value pinned_mma(const Builder& b, const Value& sums, const PinnedStep& step,
                 const PinnedOptions& options = {}, SourceLocation where = here());

}  // namespace amd
}  // namespace wavesmith
