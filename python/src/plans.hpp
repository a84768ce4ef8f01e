#pragma once

// Runs the library's kernels through plans that are kept from call to call.

#include "arrays.hpp"
#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/kernels/norm.hpp"
#include "wavesmith/kernels/paged_decode.hpp"

namespace wavesmith::python {

/// An input, if there is one, is added to the product.
void run_gemm(ArrayCall& call, GemmArguments& arguments);
void run_attention(ArrayCall& call, AttentionArguments& arguments, Causal causal);
void run_decode(ArrayCall& call, PagedDecodeArguments& arguments);
void run_rms_norm(ArrayCall& call, const NormArguments& arguments);

/// The i32s from 0 up to `counting_numbers`, on the call's device.
constexpr std::int64_t counting_numbers = 1 << 20;
Buffer counting_buffer(ArrayCall& call);

}  // namespace wavesmith::python
