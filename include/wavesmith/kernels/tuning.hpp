// The typed interface for tuning a GEMM.
#pragma once

#include <vector>

#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/kernels/measure.hpp"
#include "wavesmith/operator/tuner.hpp"

namespace WAVESMITH_API wavesmith {

/// Like the other `gemm_bundle`, but it uses the file's winner for each M that was tuned on this model of
/// GPU.
BundleSpec gemm_bundle(const Device& device, const GemmSpec& spec, const TuningFile& file = TuningFile());

struct GemmTuneResult {
  GemmOptions winner;                    ///< On a simulator, it is the cost model's choice.
  bool is_stored = false;                ///< Always false on a simulator.
  std::vector<GemmCandidate> search;     ///< The cost model's choice is first, here and below.
  std::vector<GemmCandidate> finalists;  ///< The best of the search and their variations, timed again.
  bool is_estimate = false;              ///< The times are the timing model's, and nothing was measured.
};

/// Times the cost model's best candidates for `spec`, on scratch copies of A, B and C with the same strides.
/// It writes to none of the buffers in `like`, and reads only the bias, scales, inputs and group sizes.
GemmTuneResult tune_gemm(const Device& device, const GemmSpec& spec, const GemmArguments& like,
                         const TuneOptions& options = {});

}  // namespace wavesmith
