#include "kernels/conv2d/tma_patches.hpp"

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "wavesmith/tile/im2col.hpp"

namespace wavesmith::kernels {
namespace {

hopper::Im2colGeometry im2col_geometry(const ConvProblem& problem) {
  const auto axis = [](const ConvWindow& window) {
    return hopper::FilterAxis{window.taps, window.stride, window.dilation, window.pad_before,
                              window.pad_after};
  };
  return {problem.group_channels, {axis(problem.down), axis(problem.across)}};
}

}  // namespace

std::optional<std::string> tma_patch_obstacle(const Target& target, const ConvProblem& problem) {
  if (!target.has(Feature::tma) || !target.has(Feature::wgmma))
    return fmt::format("{} has no TMA or no wgmma", target.name);
  if (problem.element == f32 && !problem.tf32) return "f32 needs `tf32`";
  // TMA takes about a cycle for a row of any width, so rows of 32 bytes would starve the tensor cores.
  constexpr int least_row_bytes = 64;
  if (const int bytes = problem.group_channels * byte_size(problem.element); bytes % least_row_bytes != 0)
    return fmt::format("a group's channels must be a multiple of {} bytes, and they are {}", least_row_bytes,
                       bytes);
  return hopper::im2col_obstacle(im2col_geometry(problem), problem.element);
}

ImplicitMatrix tma_patch_matrix(const ConvProblem& problem, BundleView x, const BundleView& y) {
  // A phase of a data gradient may have no pixels. No map describes that, so it gets no images either.
  x.extents[0] = fmt::format("{} == 0 ? 0 : ({})", pixels_in(y), x.extents[0]);
  const auto view = [problem](const Builder& b) {
    return hopper::im2col_view(ImageParam(b, "x", problem.element, problem.x).tensor,
                               im2col_geometry(problem));
  };
  return {view, {{"x", x}}};
}

}  // namespace wavesmith::kernels
