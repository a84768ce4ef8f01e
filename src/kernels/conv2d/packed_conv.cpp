#include "kernels/conv2d/packed_conv.hpp"

#include <numeric>

#include "kernels/conv2d/image.hpp"
#include "kernels/division.hpp"

namespace wavesmith::kernels {
namespace {

int in_whole_vectors(const ConvProblem& problem, int channels) {
  return divided_up(channels, problem.full_vector()) * problem.full_vector();
}

// Three channels that are padded to a vector are mostly zeros. Folding avoids them, but makes the copy
// larger.
bool is_worth_folding(const ConvProblem& problem) {
  constexpr std::int64_t most_bytes_for_a_pixel = 64;
  if (problem.groups > 1 || problem.group_channels >= problem.full_vector() || problem.across.taps == 1)
    return false;
  const std::int64_t folded = in_whole_vectors(problem, problem.across.taps * problem.group_channels);
  return folded * byte_size(problem.element) <= most_bytes_for_a_pixel * problem.across.stride;
}

}  // namespace

PackedConv::PackedConv(const ConvProblem& given) : folds_width(is_worth_folding(given)), problem(given) {
  const int vector = given.full_vector();
  const ConvWindow fold = folds_width ? given.across : ConvWindow();
  problem.group_channels = in_whole_vectors(given, given.group_channels * fold.taps);
  problem.y.vector = std::gcd(given.y.vector, given.group_filters);
  if (folds_width) problem.across = {};
  const bool is_padded = problem.group_channels != given.group_channels;
  if (is_padded || given.x.vector < vector) {
    x = {given.element, given.x, given.groups, given.group_channels, problem.group_channels, fold};
    problem.x = {ImageLayout::dense, vector, given.has_narrow_copy};
  }
  if (is_padded || given.w.vector < vector || given.w.layout != ImageLayout::dense)
    w = {given.element, given.w, 1, given.group_channels, problem.group_channels, {fold.taps}};
  problem.w = {ImageLayout::dense, vector};
}

BundleView PackedConv::add_x(BundleVariant& variant, const Target& target, const std::string& name,
                             const BundleView& given, const BundleView& y) const {
  if (!x) {
    require_format(variant, given, problem.x, problem.element, given.of);
    return given;
  }
  BundleView copy = add_packed_image(variant, target, name, *x, given, (folds_width ? y : given).extents[3]);
  require_format(variant, copy, {.is_narrow = problem.x.is_narrow}, problem.element, "copy of " + given.of);
  return copy;
}

BundleView PackedConv::add_w(BundleVariant& variant, const Target& target, const std::string& name,
                             const BundleView& given) const {
  if (w) return add_packed_image(variant, target, name, *w, given, folds_width ? "1" : given.extents[3]);
  require_format(variant, given, problem.w, problem.element, given.of);
  return given;
}

std::variant<BundleView, ImplicitMatrix> PackedConv::patches(const BundleView& image,
                                                             const BundleView& y) const {
  if (is_plain_gemm()) return dense_pixel_matrix(image, problem.groups, problem.group_channels);
  return patch_matrix(problem, image, y);
}

double PackedConv::reuse() const {
  const auto along = [](const ConvWindow& window) {
    return std::max(1.0, 1.0 * window.taps / window.stride);
  };
  return along(problem.down) * along(problem.across);
}

bool has_narrow_copy(const ConvProblem& problem, const Tensor& x, std::int64_t out_width) {
  const PackedConv packed(problem);
  if (!packed.x) return false;
  const std::int64_t pixels = x.extents[0] * x.extents[2] * (packed.folds_width ? out_width : x.extents[3]);
  return pixels <= narrow_limit(problem.element) / packed.problem.channels();
}

}  // namespace wavesmith::kernels
