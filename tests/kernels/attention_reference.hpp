// Attention in f64, for the tests of the forward kernel and of decode.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <random>

#include "common/devices.hpp"

namespace wavesmith::test {

inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
inline constexpr double masked = -std::numeric_limits<double>::infinity();

// A tensor on the host, in a buffer whose gaps hold NaN.
struct HostTensor {
  // `order` lists the axes but the last, outermost in memory first. `gap` elements follow each row.
  HostTensor(Scalar type, std::vector<std::int64_t> sizes, const std::vector<int>& order, int gap = 0)
      : element(type), extents(std::move(sizes)), strides(extents.size(), 1) {
    std::int64_t stride = extents.back() + gap;
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      strides[*axis] = stride;
      stride *= extents[*axis];
    }
    values.assign(stride, not_a_number);
  }

  [[nodiscard]] std::int64_t row(std::int64_t i, std::int64_t j, std::int64_t k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }
  void randomize_row(std::int64_t start, std::mt19937& random) {
    std::normal_distribution<double> normal;
    for (std::int64_t i = 0; i < extents.back(); ++i)
      values[start + i] = decode(element, encode(element, normal(random)));
  }
  [[nodiscard]] Tensor upload(const Device& device) const {
    return {device.upload(element, values), extents, strides};
  }

  Scalar element;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
  std::vector<double> values;
};

struct KeyAndValue {
  const double* key;
  const double* value;
};

// Compares one query's output and log sum with f64. `score` turns q·k into the score of that key. Rounding
// each weight, and the output, to the element type moves an output by at most a unit roundoff of the weighted
// magnitudes and of itself; the bound allows for that and no more.
inline testing::AssertionResult attends(const double* found, double found_log_sum, const double* query,
                                        const std::vector<KeyAndValue>& keys, int size, Scalar element,
                                        const std::function<double(double dot, int key)>& score,
                                        double v_scale = 1) {
  std::vector<double> weights(keys.size());
  double largest = masked;
  for (std::size_t j = 0; j < keys.size(); ++j) {
    weights[j] = score(std::inner_product(query, query + size, keys[j].key, 0.0), static_cast<int>(j));
    largest = std::max(largest, weights[j]);
  }
  double sum = 0;
  for (double& weight : weights) sum += weight = weight == masked ? 0 : std::exp(weight - largest);
  const double log_sum = sum == 0 ? masked : largest + std::log(sum);
  if (found_log_sum != log_sum &&
      !(std::abs(found_log_sum - log_sum) <= 1e-4 * std::max(1.0, std::abs(largest)) && sum > 0))
    return testing::AssertionFailure() << "the log sum is " << found_log_sum << ", not " << log_sum;
  const double roundoff = element == bf16 ? 0x1p-8 : 0x1p-11;
  for (int i = 0; i < size; ++i) {
    double exact = 0;
    double magnitude = 0;
    for (std::size_t j = 0; j < keys.size() && sum > 0; ++j) {
      if (weights[j] == 0) continue;
      const double term = weights[j] / sum * keys[j].value[i] * v_scale;
      exact += term;
      magnitude += std::abs(term);
    }
    if (std::abs(found[i] - exact) <= roundoff * (magnitude + std::abs(exact)) + (sum > 0 ? 1e-5 : 0))
      continue;
    return testing::AssertionFailure() << "element " << i << " is " << found[i] << ", not " << exact;
  }
  return testing::AssertionSuccess();
}

// Runs each test on a device whose checker is on, if it has one.
class OnCheckedDevice : public OnDevice {
 protected:
  // The emulator needs each kernel compiled, which takes longer than running it. So unless the run is a long
  // one, it takes only these.
  void SetUp() override {
    const std::string_view test = testing::UnitTest::GetInstance()->current_test_info()->name();
    const std::array chosen = {"TakesPackedBatches/",    "TakesRules/",
                               "IgnoresNaNPastTheKeys/", "MatchesF64ForSequencesOfAnyLength/",
                               "ReachesBothEnds",        "MatchesF64AtEveryMagnitude/"};
    if (GetParam().starts_with("emu:") && !is_long_run() &&
        std::getenv("WAVESMITH_TEST_EMULATORS") == nullptr &&
        std::ranges::none_of(chosen, [&](const char* name) { return test.starts_with(name); })) {
      GTEST_SKIP() << "for a long run";
    }
    OnDevice::SetUp();
  }

  [[nodiscard]] Device checked(SimOptions options = {}) const {
    options.check = true;
    return device().is_simulated() ? Device::open(device().name(), {.sim = options}) : device();
  }
};

}  // namespace wavesmith::test
