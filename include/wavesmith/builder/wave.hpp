#pragma once

#include <functional>

#include "wavesmith/builder/value.hpp"
#include "wavesmith/target/target.hpp"

// Operations across the lanes of a wave (a warp, on NVIDIA). Every lane of the wave must take part.
namespace WAVESMITH_API wavesmith {

/// Returns the `value` of lane `lane`, which is taken modulo the wave size. The value may be any number or
/// vector.
Value shuffle(const Operand& value, const Operand& lane);
Value shuffle_xor(const Operand& value, int mask);
/// The `value` of the lane `distance` below this one (up) or above it (down), within groups of `width` lanes.
/// A lane that has no such neighbour keeps its own. `width` is a power of two, or 0 for the whole wave.
Value shuffle_up(const Operand& value, int distance, int width = 0);
Value shuffle_down(const Operand& value, int distance, int width = 0);

/// A u64 with a bit set for each lane where `condition` holds.
Value ballot(const Operand& condition);

/// Tells the compiler that a number is the same in every lane, so that it may live in a scalar register. The
/// simulator checks that it is.
Value uniform(const Operand& value);

/// Combines the values of all lanes, in a fixed order, and gives each lane the result.
Value wave_reduce(const Operand& value, const std::function<Value(Value, Value)>& combine);

/// Adds A·B to the accumulator `sums` with one of `Target::matrix_instructions`. docs/hardware.md gives the
/// fragment layouts.
Value mma(const MatrixInstruction& instruction, const Operand& a, const Operand& b, const Operand& sums);

}  // namespace wavesmith
