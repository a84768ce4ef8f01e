#include "kernels/conv2d/packed_conv.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/tma_patches.hpp"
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

std::optional<bool> im2col_in(const Settings& settings) {
  return settings.find("im2col") != nullptr ? std::optional(settings.get<bool>("im2col")) : std::nullopt;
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

std::vector<Candidate> PackedConv::rank(const RankRequest& request, const GemmSpec& spec) const {
  RankRequest of_gemm = request;
  of_gemm.pinned = gemm_options_in(request.pinned);
  const std::optional<bool> asked = im2col_in(request.pinned);
  const std::optional<std::string> obstacle =
      is_plain_gemm() ? "x is a plain matrix" : tma_patch_obstacle(request.target, problem);
  if (obstacle && asked.value_or(false))
    throw Error(fmt::format("this convolution cannot have \"im2col=1\": {}.\n  Leave it unset.", *obstacle));
  const auto ranked = [&](bool im2col) {
    const LoadOfA load = im2col || is_plain_gemm() ? LoadOfA::as_a_tensor : LoadOfA::gathered;
    std::vector<Candidate> candidates = rank_embedded_gemm(of_gemm, spec, load, reuse());
    if (!obstacle || asked) {
      for (Candidate& candidate : candidates) candidate.configuration.set("im2col", im2col);
    }
    return candidates;
  };
  std::vector<Candidate> candidates = ranked(asked.value_or(!obstacle));
  if (obstacle || !request.wants_all || !request.pinned.empty()) return candidates;
  // The cost model cannot tell the two apart, so the tuner also gets the best gather.
  of_gemm.wants_all = false;
  Candidate gather = ranked(false).front();
  gather.families = {"gather"};
  candidates.insert(std::ranges::upper_bound(candidates, gather.seconds, {}, &Candidate::seconds), gather);
  return candidates;
}

std::variant<BundleView, ImplicitMatrix> PackedConv::patches(const Settings& configuration,
                                                             const BundleView& image,
                                                             const BundleView& y) const {
  if (is_plain_gemm()) return dense_pixel_matrix(image, problem.groups, problem.group_channels);
  if (im2col_in(configuration).value_or(false)) return tma_patch_matrix(problem, image, y);
  return patch_matrix(problem, image, y);
}

double PackedConv::reuse() const {
  const auto along = [](const ConvWindow& window) {
    return std::max(1.0, 1.0 * window.taps / window.stride);
  };
  return along(problem.down) * along(problem.across);
}

Settings gemm_options_in(const Settings& configuration) { return without_option(configuration, "im2col"); }

bool has_narrow_copy(const ConvProblem& problem, const Tensor& x, std::int64_t out_width) {
  const PackedConv packed(problem);
  if (!packed.x) return false;
  const std::int64_t pixels = x.extents[0] * x.extents[2] * (packed.folds_width ? out_width : x.extents[3]);
  return pixels <= narrow_limit(problem.element) / packed.problem.channels();
}

}  // namespace wavesmith::kernels
