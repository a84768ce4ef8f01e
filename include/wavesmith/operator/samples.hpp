// Calls that are made from a few settings, for verification, benchmarks and compiling with no data.
#pragma once

#include "wavesmith/operator/operator.hpp"

namespace WAVESMITH_API wavesmith {

/// Makes a call whose tensors have no memory. The settings override the reference's `defaults`, and may name:
///
/// - each free axis, with its size;
/// - a dtype variable, with a type, where "fp8" is the chip's own e4m3;
/// - an attribute, with its value;
/// - an optional tensor, with 1 or a type to have it, or 0;
/// - `transposed`, with a list such as "a,b" of the tensors whose last two axes are stored the other way;
/// - `channels_last`, with a list of the images that are stored so, or "none";
/// - `broadcast`, with a list of axes, which then have a size of 1 in each tensor that allows it;
/// - `view`, with two inputs such as "v,k", of which the first is to be a view of the second's first columns.
Call sample_call(const Operator& op, const Target& target, const Settings& settings);

/// The reference's samples that this chip has the features for.
std::vector<Settings> samples_for(const Operator& op, const Target& target);

/// The axes that a shape such as 4096x4096x128 stands for.
std::vector<std::string> shape_axes(const Operator& op);

/// Allocates the tensors that have no memory. Inputs get the reference's data for this seed. Outputs are
/// filled with NaN, unless the operator keeps their content. An input that is laid out as an earlier one's
/// first columns shares its memory.
Call with_sample_data(const Device& device, Call call, int seed = 0);

/// The reference's counts, for reporting FLOP/s and bandwidth. An operator that counts no FLOPs has 0.
double flops_of(const Call& call);
double bytes_of(const Call& call);

}  // namespace wavesmith
