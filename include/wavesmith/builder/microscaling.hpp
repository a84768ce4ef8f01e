#pragma once

#include "wavesmith/builder/amd.hpp"

// Conversions of the packed microscaling (MX) formats, with a block's scale. They work on every chip, and
// take gfx950's own instructions there. A scale is an integer from 0 to 255 that stands for 2^(scale − 127).
namespace WAVESMITH_API wavesmith {

/// Divides f32 values by the scale, rounds them to nearest even with saturation, and packs their codes into
/// u8, from the lowest bit. It takes a multiple of 8 values for e2m1, and of 32 for e2m3 and e3m2. These
/// formats have no NaN, so the code is unspecified for a NaN, and for the scale 255.
Value pack_mx(const Operand& values, amd::MxFormat format, const Operand& scale);

/// `unpack4` of e2m1, times the scale, rounded once. The scale 255 gives NaN.
Value unpack_mxfp4(const Operand& packed, const Operand& scale, Scalar to);

}  // namespace wavesmith
