#pragma once

#include "wavesmith/tile/layout.hpp"

namespace wavesmith::detail {

// An MFMA's A, as size × depth. Its B, seen as N×K, is the same.
Layout mfma_operand_layout(int size, int depth, Scalar input);

// AMD is given the operands swapped, which transposes the result: a lane then holds runs of four columns, and
// can store them as one vector. These are the first `columns` of such sums, or of several side by side.
Layout mfma_sums_layout(int size, int columns);

// One warp's part of any 16-bit operand, or of the sums, of mma.sync and wgmma: matrices of 8×8, down and
// then across.
Layout hopper_fragment_layout(int rows, int columns);

}  // namespace wavesmith::detail
