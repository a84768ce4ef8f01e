// The GEMM's typed front door to the tuner.
#pragma once

#include <vector>

#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/kernels/measure.hpp"
#include "wavesmith/operator/tuner.hpp"

namespace WAVESMITH_API wavesmith {

/// As the other `gemm_bundle`, but with the file's winner on this kind of device for each M that has one.
BundleSpec gemm_bundle(const Device& device, const GemmSpec& spec, const TuningFile& file = TuningFile());

struct GemmTuneResult {
  GemmOptions winner;                 ///< On a simulator, whose times mean nothing, it is the model's choice.
  bool is_stored = false;             ///< Never on a simulator.
  std::vector<GemmCandidate> search;  ///< The model's choice comes first, here and below.
  std::vector<GemmCandidate> finalists;  ///< The best of the search and their variants, timed afresh.
};

/// Times the cost model's best candidates for `spec`, on scratch copies of A, B and C that have the same
/// strides. It writes nothing that `like` points at, and reads only the bias, scales, inputs and group sizes.
GemmTuneResult tune_gemm(const Device& device, const GemmSpec& spec, const GemmArguments& like,
                         const TuneOptions& options = {});

}  // namespace wavesmith
