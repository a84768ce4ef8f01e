#pragma once

#include "wavesmith/builder/hopper.hpp"

namespace WAVESMITH_API wavesmith {
namespace hopper {

/// Like `tma_store`, but adds the box to an f32 tensor (`cp.reduce.async.bulk.tensor`). Each element's
/// addition is a relaxed atomic of the device's scope, and may flush subnormals to zero. It belongs to the
/// same commit groups as the thread's TMA stores.
void tma_add(const Operand& shared_from, const TensorMap& map, const std::vector<Operand>& coordinates);

}  // namespace hopper
}  // namespace wavesmith
