// A GEMM among the launches of another operator, which may compute where the elements of its operands lie. A
// convolution is such an implicit GEMM.
#pragma once

#include "kernels/gemm/config.hpp"
#include "wavesmith/operator/operator.hpp"
#include "wavesmith/tile/matrix_view.hpp"

namespace wavesmith::kernels {

using LaunchArguments = decltype(BundleLaunch::arguments);
// Declares the kernel parameters that a matrix needs, and returns its view: M×K for A, K×N for B, and M×N for
// C.
using ViewMaker = std::function<MatrixView(const Builder&)>;

// A matrix that is no tensor. Its view masks what lies outside it, and is given the batch in a `TileIndex`.
// Its format in the `GemmSpec` says which of its axes has the view's runs.
struct ImplicitMatrix {
  ViewMaker view;
  LaunchArguments arguments;  // For the parameters that `view` declares.
};

struct EmbeddedGemm {
  std::string name;  // Of the main kernel. The variant's definitions start with it.
  Formula batches, m, n, k;
  std::variant<BundleView, ImplicitMatrix> a;  // [batches, m, k]. An implicit one has runs of 16 bytes.
  std::variant<BundleView, ImplicitMatrix> b;  // [batches, k, n]. An implicit one is loaded by TMA.
  std::variant<BundleView, ImplicitMatrix> c;  // [batches, m, n]
  std::string bias = "null";                   // [batches, n]
};

// How an embedded GEMM's A reaches shared memory.
enum class LoadOfA : std::uint8_t {
  as_a_tensor,  // By whatever the chip has for tensors, TMA too.
  gathered,     // By the threads.
};

// The configurations that an embedded GEMM can have, the fastest first. The request's own spec is not used.
// Each element of A's memory is `reuse` elements of the matrix. `spec` has no scales, groups, beta or inputs.
std::vector<Candidate> rank_embedded_gemm(const RankRequest& request, const GemmSpec& spec, LoadOfA load,
                                          double reuse = 1);
// Appends the launches, and extends the workspace, of which no part needs to start as zeros.
void add_embedded_gemm(BundleVariant& variant, const Target& target, const GemmSpec& spec,
                       const Settings& configuration, const EmbeddedGemm& gemm);

}  // namespace wavesmith::kernels
