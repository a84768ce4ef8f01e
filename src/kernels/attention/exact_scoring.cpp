// What the two references share.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/attention/reference.hpp"

namespace wavesmith::kernels {
namespace {

double in_f32(const Call& call, const char* name) {
  return call.signature().find(name) && call.has(name) ? decode(f32, encode(f32, call.number(name))) : 1;
}

}  // namespace

// The weights are rounded to Q's type, or beside fp8 values to that or to f16.
ExactScoring::ExactScoring(const Call& call, const Comparison& comparison, const char* keys)
    : call_(call),
      comparison_(comparison),
      roundoff_(call.dtype("q") == bf16 ? 0x1p-8 : 0x1p-11),
      smallest_weight_(call.dtype(keys) == bf16 ? 0x1p-125 : 0x1p-25),
      heads_(call.axis("heads")),
      value_size_(call.axis("value_dim")),
      scale_(in_f32(call, "scale") * in_f32(call, "q_scale") * in_f32(call, "k_scale")),
      value_scale_(in_f32(call, "v_scale")),
      cap_(call.has("soft_cap") ? call.real("soft_cap") : 0),
      has_alibi_(call.flag("alibi")),
      has_mask_(call.has("mask")),
      window_(Window::of(call)) {
  if (call.has("rules")) throw Error("the reference cannot compute score rules of your own.");
  if (call.flag("causal")) window_.after = 0;
}

Visible ExactScoring::visible(std::int64_t position, std::int64_t keys) const {
  const std::int64_t begin =
      window_.before ? std::clamp<std::int64_t>(position - *window_.before, 0, keys) : 0;
  return {begin, window_.after ? std::clamp(position + *window_.after + 1, begin, keys) : keys};
}

// As Press, Smith and Lewis choose them.
double ExactScoring::slope(std::int64_t head) const {
  const auto regular = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(heads_));
  const double step =
      head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
  return std::exp2(-8 * step / static_cast<double>(regular));
}

// As a bias.
double ExactScoring::mask_at(std::vector<std::int64_t> index, std::int64_t key) const {
  const HostTensor& mask = comparison_.input("mask");
  index.push_back(key);
  for (std::size_t axis = 0; axis < index.size(); ++axis)
    index[axis] = std::min(index[axis], mask.extents[axis] - 1);
  if (mask.element != u8) return mask.at(index);
  return mask.at(index) != 0 ? 0 : -HUGE_VAL;
}

std::optional<ExactScoring::Score> ExactScoring::score_of(const std::vector<double>& query,
                                                          const std::vector<std::int64_t>& index,
                                                          std::int64_t position, const Rows& keys,
                                                          std::int64_t key) const {
  const double mask = has_mask_ ? mask_at(index, key) : 0;
  if (mask == -HUGE_VAL) return std::nullopt;
  double score = 0;
  double magnitude = 0;
  for (std::size_t i = 0; i < query.size(); ++i) {
    const double product = query[i] * keys[key][i] * scale_;
    score += product;
    magnitude += std::abs(product);
  }
  if (cap_ > 0) score = cap_ * std::tanh(score / cap_);
  const double bias = has_alibi_ ? slope(index[1]) * static_cast<double>(std::abs(key - position)) : 0;
  return Score{score - bias + mask,
               0x1p-21 * (magnitude + (cap_ > 0 ? 2 * std::abs(score) : 0) + bias + std::abs(mask)),
               cap_ > 0 ? 1 - (score / cap_) * (score / cap_) : 1};
}

// The bound allows for the f32 sums behind the scores, for rounding each weight, and for f16's weights below
// its normal range.
std::vector<Expected> ExactScoring::attend(const std::vector<double>& query,
                                           const std::vector<std::int64_t>& index, std::int64_t position,
                                           const Rows& keys, const Rows& values,
                                           const std::function<double(std::int64_t)>& dropout) const {
  const auto [begin, end] = visible(position, std::ssize(keys));
  const std::int64_t head = index[1];
  const double sink = call_.has("sinks") ? comparison_.input("sinks")(head) : -HUGE_VAL;
  std::vector<std::pair<std::int64_t, double>> scores;  // Of the keys that are seen.
  std::vector<double> errors;
  double largest = sink;
  for (std::int64_t key = begin; key < end; ++key) {
    const std::optional<Score> score = score_of(query, index, position, keys, key);
    if (!score) continue;
    largest = std::max(largest, scores.emplace_back(key, score->value).second);
    errors.push_back(score->error);
  }
  const auto weight_of = [&](double score) { return score == -HUGE_VAL ? 0 : std::exp(score - largest); };
  double sum = weight_of(sink);
  double score_error = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    sum += weight_of(scores[i].second);
    // A key that a large negative bias leaves without weight, error and all, does not count.
    if (weight_of(scores[i].second + errors[i]) != 0) score_error = std::max(score_error, errors[i]);
  }

  const double relative = roundoff_ + std::expm1(2 * score_error) + 0x1p-16;
  std::vector<double> output(value_size_), bounds(value_size_, smallest_weight_);
  for (const auto& [key, score] : scores) {
    const double weight = weight_of(score);
    const double factor = dropout ? dropout(key) : 1;
    for (std::int64_t i = 0; i < value_size_ && sum != 0 && factor != 0; ++i) {
      const double value = values[key][i] * value_scale_ * factor / sum;
      output[i] += weight * value;
      bounds[i] += (weight * relative + smallest_weight_) * std::abs(value);
    }
  }
  std::vector<Expected> results;
  for (std::int64_t i = 0; i < value_size_; ++i)
    results.push_back({output[i], std::isnan(bounds[i]) ? HUGE_VAL : bounds[i], !std::isfinite(output[i])});
  const double log_sum = sum == 0 ? -HUGE_VAL : largest + std::log(sum);
  results.push_back({log_sum, score_error + 0x1p-16 + 0x1p-21 * std::abs(log_sum), std::isnan(log_sum)});
  return results;
}

void expect_query(const Call& call, Comparison& comparison, std::vector<std::int64_t> index,
                  const std::function<Expected(std::int64_t)>& result_at) {
  const std::int64_t size = call.axis("value_dim");
  if (call.has("log_sum_exp")) comparison.expect("log_sum_exp", index, result_at(size));
  for (index.push_back(0); index.back() < size; ++index.back())
    comparison.expect("o", index, result_at(index.back()));
}

std::vector<double> random_starts(std::int64_t count, std::int64_t rows, std::mt19937_64& random) {
  std::vector<double> starts(count);
  for (double& start : starts) start = static_cast<double>(random() % static_cast<std::uint64_t>(rows + 1));
  std::ranges::sort(starts);
  starts.back() = static_cast<double>(rows);
  starts.front() = 0;
  return starts;
}

std::vector<double> random_mask(const Call& call, std::mt19937_64& random) {
  const std::vector<std::int64_t> extents = call.tensor("mask").extents;
  const bool is_boolean = call.dtype("mask") == u8;
  const double hidden = is_boolean ? 0 : -HUGE_VAL;
  const double plain = is_boolean ? 1 : 0;
  const std::int64_t keys = extents.back();
  std::int64_t count = 1;
  for (const std::int64_t extent : extents) count *= extent;
  std::vector<double> mask(count);
  std::normal_distribution<double> normal;
  for (std::int64_t i = 0; i < count; ++i) {
    // The stretches trade places from one matrix to the next.
    const std::int64_t stretch = (3 * (i % keys) / keys + i / (keys * extents.rbegin()[1])) % 3;
    const double changed = random() % 3 == 0 ? hidden : is_boolean ? 1 : normal(random);
    mask[i] = stretch == 0 ? changed : stretch == 1 ? hidden : plain;
  }
  return mask;
}

}  // namespace wavesmith::kernels
