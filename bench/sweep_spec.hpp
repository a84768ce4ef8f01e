#pragma once

#include <string>

#include "wavesmith/kernels/gemm.hpp"

// The product that a row of gemm_sweep's input or output stands for.
inline wavesmith::GemmSpec sweep_spec(std::int64_t m, std::int64_t n, std::int64_t k,
                                      const std::string& kind) {
  namespace ws = wavesmith;
  const bool is_fp8 = kind == "e4m3" || kind == "e4m3-fast";
  if (!is_fp8 && kind != "bf16" && kind != "swiglu")
    throw ws::Error("a kind is bf16, e4m3, e4m3-fast or swiglu, not: " + kind);
  ws::GemmSpec spec = ws::GemmSpec::dense(m, n, k, is_fp8 ? ws::e4m3 : ws::bf16, ws::bf16);
  spec.fast_fp8_sums = kind == "e4m3-fast";
  if (kind == "swiglu") spec.epilogue = ws::Epilogue::swiglu();
  return spec;
}
