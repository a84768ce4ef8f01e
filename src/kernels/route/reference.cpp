// The reference of "route". Without a bias the choice is exact. With one, scores that f32 cannot tell apart
// may come in either order, so among those the reference follows the device.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "kernels/route/definition.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {
namespace {

// The indices of the best, with NaN first and ties to the lowest. `found` is the device's order.
std::vector<std::int64_t> best_of(const std::vector<Expected>& scores, std::vector<std::int64_t> left,
                                  std::int64_t count, const std::vector<double>& found) {
  std::ranges::sort(left, {}, [&](std::int64_t i) {
    const bool is_number = !std::isnan(scores[i].value);
    return std::tuple(is_number, is_number ? -scores[i].value : 0, i);
  });
  for (std::int64_t place = 0; place < std::min(count, std::ssize(found)); ++place) {
    const auto first = left.begin() + place;
    const auto taken = std::find(first, left.end(), static_cast<std::int64_t>(found[place]));
    if (taken == left.end()) continue;
    const long double gap = scores[*first].value - scores[*taken].value;
    if (gap > 0 && gap <= scores[*first].error + scores[*taken].error) std::rotate(first, taken, taken + 1);
  }
  left.resize(count);
  return left;
}

std::vector<std::int64_t> indices_from(std::int64_t first, std::int64_t count) {
  std::vector<std::int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

std::vector<Expected> expert_scores(const Call& call, const std::vector<double>& logits) {
  const bool is_softmax = call.choice("scoring") == "softmax";
  const long double shift = is_softmax ? std::ranges::max(logits) : 0;
  long double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - shift);
  std::vector<Expected> scores;
  for (const double logit : logits) {
    const long double score = is_softmax ? std::exp(logit - shift) / sum : 1 / (1 + std::exp(shift - logit));
    const long double ulps = (is_softmax ? 64 : 8) + 3 * std::min(std::abs(logit - shift), 128.0L);
    scores.push_back({score, score * ulps * 0x1p-23L + 0x1p-126L});
  }
  return scores;
}

// The experts of the best groups.
std::vector<std::int64_t> candidate_experts(const Call& call, const std::vector<Expected>& ranks,
                                            const std::vector<double>& found) {
  const std::int64_t groups = call.integer("groups"), size = std::ssize(ranks) / groups;
  if (groups == 1) return indices_from(0, size);
  std::vector<Expected> of_groups(groups);
  for (std::int64_t group = 0; group < groups; ++group) {
    const std::int64_t count = call.has("bias") && size > 1 ? 2 : 1;
    for (const std::int64_t i : best_of(ranks, indices_from(group * size, size), count, {})) {
      of_groups[group].value += ranks[i].value;
      of_groups[group].error += 2 * ranks[i].error;
    }
  }
  // Which of two close groups the device kept shows only in the experts that it took.
  std::vector<Expected> favoured = of_groups;
  for (std::int64_t group = 0; group < groups; ++group) {
    const auto is_in_group = [&](double id) { return static_cast<std::int64_t>(id) / size == group; };
    const auto ties = [&](const Expected& other) { return other.value == of_groups[group].value; };
    if (std::ranges::count_if(of_groups, ties) == 1)
      favoured[group].value += of_groups[group].error * (std::ranges::any_of(found, is_in_group) ? 1 : -1);
  }
  std::vector<std::int64_t> experts;
  for (const std::int64_t group : best_of(favoured, indices_from(0, groups), call.integer("top_groups"), {}))
    std::ranges::copy(indices_from(group * size, size), std::back_inserter(experts));
  return experts;
}

void compare_route(const Call& call, Comparison& comparison) {
  const HostTensor found_ids = HostTensor::download(call.tensor("expert_ids"));
  const std::int64_t experts = call.axis("experts"), top_k = call.integer("top_k");
  const double scale = call.real("scale");
  const auto tokens = comparison.choose({call.axis("tokens")}, 400.0 * static_cast<double>(experts));
  for (const std::int64_t token : tokens[0]) {
    const std::vector<double> logits = comparison.input("logits").row({token}),
                              found = found_ids.row({token});
    const std::vector<Expected> scores = expert_scores(call, logits);
    std::vector<Expected> ranks(experts);
    for (std::int64_t i = 0; i < experts; ++i) {
      ranks[i] = {logits[i]};
      if (!call.has("bias")) continue;
      const long double biased = scores[i].value + comparison.input("bias")(i);
      ranks[i] = {biased, std::isfinite(biased) ? scores[i].error + 0x1p-23L * std::abs(biased) : 0};
    }
    const std::vector<std::int64_t> chosen =
        best_of(ranks, candidate_experts(call, ranks, found), top_k, found);
    Expected total{1};
    if (call.flag("renormalize")) {
      total = {route_epsilon};
      for (const std::int64_t i : chosen)
        total = {total.value + scores[i].value, total.error + scores[i].error};
    }
    for (std::int64_t place = 0; place < top_k; ++place) {
      const Expected& score = scores[chosen[place]];
      const long double error = score.error + score.value * (total.error / total.value + 0x1p-19L);
      comparison.expect("expert_ids", {token, place}, {static_cast<long double>(chosen[place])});
      comparison.expect("weights", {token, place},
                        {score.value / total.value * scale, error / total.value * std::abs(scale)});
    }
  }
}

}  // namespace

Reference route_reference() {
  return {
      .compute = compare_route,
      .samples =
          {"tokens=5 experts=128 top_k=8",
           "tokens=3 experts=256 top_k=8 dtype=f32 scoring=sigmoid bias=1 groups=8 top_groups=4 scale=2.5",
           "tokens=3 experts=60 top_k=4 dtype=f16 renormalize=0 groups=3 top_groups=2",
           "tokens=2 experts=7 top_k=3 bias=bf16"},
      .shape = {"tokens", "experts", "top_k"}};
}

}  // namespace wavesmith::kernels
