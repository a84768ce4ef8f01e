// What must be copied before a convolution is an implicit GEMM, and how that GEMM then loads x.
#pragma once

#include "kernels/conv2d/packing.hpp"
#include "kernels/gemm/embedded.hpp"

namespace wavesmith::kernels {

struct PackedConv {
  explicit PackedConv(const ConvProblem& given);

  // Appends the copy of x if there is one, and the checks of its format. It gives what the GEMM reads.
  BundleView add_x(BundleVariant& variant, const Target& target, const std::string& name,
                   const BundleView& given, const BundleView& y) const;
  BundleView add_w(BundleVariant& variant, const Target& target, const std::string& name,
                   const BundleView& given) const;

  [[nodiscard]] std::int64_t depth() const { return std::int64_t{problem.taps()} * problem.group_channels; }
  // Whether the patches are x's own pixels, and so a tensor.
  [[nodiscard]] bool is_plain_gemm() const {
    return problem.is_pointwise() && problem.x.layout == ImageLayout::dense;
  }
  // The configurations of a GEMM whose A is the patches. They are the GEMM's own, with `im2col` where TMA can
  // load the patches.
  [[nodiscard]] std::vector<Candidate> rank(const RankRequest& request, const GemmSpec& spec) const;
  // [groups, pixels, depth], of what `add_x` gave.
  [[nodiscard]] std::variant<BundleView, ImplicitMatrix> patches(const Settings& configuration,
                                                                 const BundleView& image,
                                                                 const BundleView& y) const;
  // How many patches an element of x is in.
  [[nodiscard]] double reuse() const;

  // Whether the copy of x holds each window along the width as one pixel. Its channels are then in the order
  // (tap, channel), and the filter is one column wide.
  bool folds_width;
  ConvProblem problem;  // What is left after the copies. Its channels may end in zeros.
  std::optional<ImagePacking> x, w;
};

// What is left for `add_embedded_gemm` of a configuration that `PackedConv::rank` gave.
Settings gemm_options_in(const Settings& configuration);

}  // namespace wavesmith::kernels
