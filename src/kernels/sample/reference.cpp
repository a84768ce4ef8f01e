// The plain way to sample: sort the row, apply the filters in turn, and add the noise, all in f64.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/host_philox.hpp"
#include "kernels/sample/definition.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {
namespace {

// What f32 may change: a share of the mass, and a score or a logarithm of a weight.
constexpr double mass_tolerance = 1e-5;
constexpr double score_tolerance = 1e-4;

double gumbel_noise(std::uint64_t seed, std::uint64_t position, std::int64_t token) {
  using Word = std::uint32_t;
  const std::array x = host_philox(
      {static_cast<Word>(token / 4), static_cast<Word>(position), static_cast<Word>(position >> 32), 0},
      seed);
  const float u = std::min(std::fma(static_cast<float>(x[token % 4]), 0x1p-32F, 0x1p-33F), 1 - 0x1p-24F);
  return -std::log(-std::log1p(-static_cast<double>(u)));
}

struct RowSettings {
  RowSettings(const Call& call, const Comparison& comparison, std::int64_t row) {
    const auto real = [&](const std::string& name) -> double {
      if (!call.has(name + "s")) return static_cast<float>(call.number(name));
      const HostTensor& tensor = comparison.input(name + "s");
      return static_cast<float>(tensor(tensor.extents[0] == 1 ? 0 : row));
    };
    // A double cannot hold every i64.
    const auto integer = [&](const std::string& name) {
      if (!call.has(name + "s"))
        return call.has(name) ? std::get<std::int64_t>(call.attribute(call.signature().index_of(name))) : row;
      const HostTensor& tensor = comparison.input(name + "s");
      const std::int64_t index = tensor.extents[0] == 1 ? 0 : row;
      if (tensor.element != i64) return static_cast<std::int64_t>(tensor(index));
      std::int64_t value = 0;
      std::memcpy(&value, tensor.bytes->data() + (tensor.offset + index * tensor.strides[0]) * byte_size(i64),
                  sizeof value);
      return value;
    };
    temperature = real("temperature");
    top_p = real("top_p");
    min_p = real("min_p");
    top_k = integer("top_k");
    seed = integer("seed");
    position = integer("position");
  }

  double temperature, top_p, min_p;
  std::int64_t top_k, seed, position;
};

// How many of the sorted tokens top-p and min-p keep, if every doubt goes against them (-1) or for them (1).
std::size_t count_kept(const std::vector<double>& log_weights, const RowSettings& settings, int doubt) {
  double total = 0;
  for (const double log_weight : log_weights) total += std::exp(log_weight);
  const double limit = settings.top_p < 1 ? settings.top_p * total * (1 + doubt * mass_tolerance) : HUGE_VAL;
  const double least = settings.min_p > 0 ? std::log(std::min(settings.min_p, 1.0)) : -HUGE_VAL;
  std::size_t count = 1;
  for (double mass = 1; count < log_weights.size() && mass < limit; ++count) {
    if (log_weights[count] < least * (1 + doubt * score_tolerance)) break;
    mass += std::exp(log_weights[count]);
  }
  return count;
}

// Nearly always one token. Where rounding could decide between several, it spans them.
Expected expected_token(std::vector<double> logits, Scalar element, const RowSettings& settings) {
  const double ceiling = element == f32 ? FLT_MAX : 0x1.FEp127;
  for (double& logit : logits) logit = std::isnan(logit) ? -HUGE_VAL : std::min(logit, ceiling);
  std::vector<std::int64_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t token) { return std::pair(-logits[token], token); });
  const double largest = logits[order.front()];
  if (!(settings.temperature > 0) || settings.top_p <= 0 || std::isinf(largest))
    return {static_cast<long double>(order.front())};
  if (settings.top_k > 0 && settings.top_k < std::ssize(order)) order.resize(settings.top_k);

  std::vector<double> log_weights;
  for (const std::int64_t token : order)
    log_weights.push_back((logits[token] - largest) / std::min<double>(settings.temperature, FLT_MAX));
  const std::size_t surely_kept = count_kept(log_weights, settings, -1);
  std::vector<double> scores(count_kept(log_weights, settings, 1));
  double best = -HUGE_VAL;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    scores[i] = log_weights[i] + gumbel_noise(settings.seed, settings.position, order[i]);
    if (i < surely_kept) best = std::max(best, scores[i]);
  }
  long double lowest = HUGE_VALL, highest = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] < best - score_tolerance) continue;
    lowest = std::min<long double>(lowest, order[i]);
    highest = std::max<long double>(highest, order[i]);
  }
  return {(lowest + highest) / 2, (highest - lowest) / 2};
}

void compare_sample(const Call& call, Comparison& comparison) {
  const auto chosen =
      comparison.choose({call.axis("rows")}, 100.0 * static_cast<double>(call.axis("vocabulary")));
  for (const std::int64_t row : chosen[0]) {
    comparison.expect("tokens", {row},
                      expected_token(comparison.input("logits").row({row}), call.dtype("logits"),
                                     RowSettings(call, comparison, row)));
  }
}

// The lists' lengths differ, so that the rows get many combinations.
std::optional<std::vector<double>> generate_row_settings(const Call& call, std::string_view input,
                                                         std::mt19937_64& random) {
  if (input == "logits") return std::nullopt;
  const std::map<std::string_view, std::vector<double>> usual = {{"temperatures", {1, 0.5, 2, 0, 0.75}},
                                                                 {"top_ks", {0, 3, 40}},
                                                                 {"top_ps", {0.25, 1, 0.875, 0.5}},
                                                                 {"min_ps", {0, 0.125}}};
  const auto list = usual.find(input);
  std::vector<double> values(call.tensor(input).extents[0]);
  for (std::size_t row = 0; row < values.size(); ++row)
    values[row] =
        list != usual.end() ? list->second[row % list->second.size()] : static_cast<double>(random() >> 34);
  return values;
}

}  // namespace

Reference sample_reference() {
  return {.compute = compare_sample,
          .samples = {"rows=3 vocabulary=2600 temperature=0.8 top_k=4 top_p=0.9 seed=7",
                      "rows=2 vocabulary=1001 dtype=f16 position=5",
                      ("rows=6 vocabulary=1204 dtype=f32 temperatures=1 top_ks=1 top_ps=1 min_ps=1 seeds=1 "
                       "positions=1")},
          .generate = generate_row_settings};
}

}  // namespace wavesmith::kernels
