// Attention and decode at the ends of their types' ranges, and with NaN where no query looks.
#include <fmt/core.h>

#include "kernels/attention_reference.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::IsNan;
using Elements = std::vector<double>;

constexpr double plus_infinity = std::numeric_limits<double>::infinity();

double largest_of(Scalar element) {
  return element == f16 ? 65504 : element == bf16 ? 0x1.FEp127 : 0x1.FFFFFEp127;
}

const ScoreRule key_bias{.change = [](const Value& score, const ScorePlace& at) {
  return score + at.b.load_if(at.exists, at.rule_data + at.key);
}};

// One key head. Decode takes the queries as heads, so there all are aligned with the last key.
struct Head {
  Scalar element = bf16;
  int size = 64;
  Elements q, k, v;  // Row after row.
  float scale = 0.125;
  std::vector<ScoreRule> rules = {};
  std::vector<float> biases = {};

  [[nodiscard]] std::int64_t queries() const { return std::ssize(q) / size; }
  [[nodiscard]] std::int64_t keys() const { return std::ssize(k) / size; }
};

// Rows of 64, each of which repeats one number.
Elements rows_of(const Elements& numbers) {
  Elements rows;
  for (const double number : numbers) rows.insert(rows.end(), 64, number);
  return rows;
}

struct Attended {
  Elements output, log_sums;
};

enum class Path { forward, unaligned_forward, decode };
constexpr std::array all_paths = {Path::forward, Path::unaligned_forward, Path::decode};

// Compiles once, for heads of the model's type, size and rules, and scales of its sign.
class HeadRunner {
 public:
  HeadRunner(const Device& device, Path path, const Head& model) : device_(device), path_(path) {
    if (path == Path::decode) {
      decode_.emplace(device,
                      PagedDecodeSpec{.element = model.element,
                                      .cache_element = model.element,
                                      .head_size = model.size,
                                      .page_size = 1},
                      PagedDecodeOptions{.rules = model.rules, .splits = 3, .tile_keys = 16});
    } else {
      forward_.emplace(device,
                       AttentionSpec{.element = model.element,
                                     .head_size = model.size,
                                     .queries = model.queries(),
                                     .alignment = path == Path::forward ? 16 : 8,
                                     .positive_scale = model.scale > 0},
                       AttentionOptions{.rules = model.rules, .tile_keys = 32});
    }
  }

  Attended operator()(const Head& head) const {
    const auto shaped = [&](const Elements& elements, const std::vector<std::int64_t>& extents) {
      return Tensor::dense(device_.upload(head.element, elements), extents);
    };
    const Buffer o = device_.upload(head.element, Elements(head.q.size(), 77));
    const Buffer log_sums = device_.allocate(f32, head.queries());
    const Buffer biases = head.biases.empty() ? Buffer() : device_.upload(head.biases);
    if (path_ == Path::decode) {
      std::vector<int> pages(head.keys());
      std::iota(pages.begin(), pages.end(), 0);
      decode_->run({.q = shaped(head.q, {1, head.queries(), head.size}),
                    .k = shaped(head.k, {head.keys(), 1, 1, head.size}),
                    .v = shaped(head.v, {head.keys(), 1, 1, head.size}),
                    .o = Tensor::dense(o, {1, head.queries(), head.size}),
                    .page_table = Tensor::dense(device_.upload(pages), {1, head.keys()}),
                    .lengths = device_.upload<int>({static_cast<int>(head.keys())}),
                    .scale = head.scale,
                    .log_sum_exp = log_sums,
                    .rule_data = biases});
    } else {
      forward_->run({.q = shaped(head.q, {1, 1, head.queries(), head.size}),
                     .k = shaped(head.k, {1, 1, head.keys(), head.size}),
                     .v = shaped(head.v, {1, 1, head.keys(), head.size}),
                     .o = Tensor::dense(o, {1, 1, head.queries(), head.size}),
                     .scale = head.scale,
                     .log_sum_exp = log_sums,
                     .rule_data = biases});
    }
    return {o.values(), log_sums.values()};
  }

 private:
  Device device_;
  Path path_;
  std::optional<AttentionPlan> forward_;
  std::optional<PagedDecodePlan> decode_;
};

class AttentionExtremes : public OnCheckedDevice {
 protected:
  // Only Hopper has a second forward kernel.
  void on_each_path(const Head& model, const std::function<void(const HeadRunner&, Path)>& body) const {
    for (const Path path : all_paths) {
      if (path == Path::unaligned_forward && target().is_amd()) continue;
      SCOPED_TRACE(fmt::format("path {} in {}", static_cast<int>(path), name_of(model.element)));
      body(HeadRunner(checked(), path, model), path);
    }
  }

  // Each head suits the first one's kernels, and every element of its output is the number beside it.
  void expect_outputs(const std::vector<std::pair<Head, double>>& cases) const {
    on_each_path(cases[0].first, [&](const HeadRunner& run, Path) {
      for (std::size_t i = 0; i < cases.size(); ++i) {
        const Elements output = run(cases[i].first).output;
        const auto differs = [&](double x) {
          return std::isnan(cases[i].second) ? !std::isnan(x) : x != cases[i].second;
        };
        const auto wrong = std::ranges::find_if(output, differs);
        EXPECT_TRUE(wrong == output.end())
            << "case " << i << " gives " << *wrong << ", not " << cases[i].second;
      }
    });
  }
};
WAVESMITH_TEST_ON(AttentionExtremes, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950",
                  "cuda", "hip");

TEST_P(AttentionExtremes, OneKeyGivesItsValueWhateverItScores) {
  for (const Scalar element : {f16, bf16}) {
    std::vector<std::pair<Head, double>> cases;
    for (const double q : {971.0, 1019.0, -971.0, 0.1, largest_of(element), -largest_of(element)})
      cases.push_back({{element, 64, rows_of({q}), rows_of({49152}), rows_of({3})}, 3});
    cases.push_back({{element, 64, rows_of({-60000}), rows_of({60000}), rows_of({3}), 1e30F}, 3});
    expect_outputs(cases);
  }
}

TEST_P(AttentionExtremes, AMaskedKeyStaysMaskedThroughLaterRules) {
  const auto biased = [](std::vector<float> biases) {
    return Head{bf16,
                64,
                rows_of({1}),
                rows_of({-12.5, -12.5}),
                rows_of({1, 100}),
                0.125,
                {key_bias, soft_cap(30)},
                std::move(biases)};
  };
  expect_outputs({{biased({0, -INFINITY}), 1}, {biased({-INFINITY, -INFINITY}), 0}});
}

TEST_P(AttentionExtremes, AFiniteBiasIsNoMask) {
  std::vector<std::pair<Head, double>> cases;
  for (const double bias : {-largest_of(bf16), -largest_of(f32), largest_of(f32), -1e9}) {
    cases.push_back({{bf16,
                      64,
                      rows_of({0}),
                      rows_of({1, 1, 1}),
                      rows_of({1, 2, 3}),
                      0.125,
                      {key_bias},
                      std::vector(3, static_cast<float>(bias))},
                     2});
  }
  expect_outputs(cases);
}

// The first elements take the sum to minus infinity, and the rest would have outweighed them.
TEST_P(AttentionExtremes, ADotProductThatOverflowsKeepsItsSign) {
  Elements k = rows_of({0, 0x1p127});
  std::fill_n(k.begin() + 64, 16, -0x1p127);
  expect_outputs({{{bf16, 64, rows_of({1}), k, rows_of({1, 3})}, 3}});
  expect_outputs({{{bf16, 64, rows_of({1}), k, rows_of({1, 3}), 0.125, {soft_cap(30)}}, 3}});
  expect_outputs({{{bf16, 64, rows_of({1}), k, rows_of({1, 3}), 0}, 2},
                  {{bf16, 64, rows_of({1}), k, rows_of({1, 3}), -1e30F}, 1}});
}

TEST_P(AttentionExtremes, ScoresBeyondF32KeepTheirOrderUnderABiasAndAreNaNUnderOtherRules) {
  const auto head = [](double q, const ScoreRule& rule) {
    return Head{bf16, 64, rows_of({q}), rows_of({1e30, 2e30}), rows_of({1, 3}), 0.125, {rule}, {5, -5}};
  };
  expect_outputs({{head(1e30, key_bias), 3}, {head(-1e30, key_bias), 1}});
  const ScoreRule halve{.change = [](const Value& score, const ScorePlace&) { return score * 0.5F; }};
  expect_outputs({{head(1e30, halve), not_a_number}});
}

// The rounded weights sum to more than the exact ones, and in bf16 their products overflow f32.
TEST_P(AttentionExtremes, TheLargestValuesAverageToThemselves) {
  for (const Scalar element : {f16, bf16}) {
    const double value = largest_of(element);
    on_each_path({element, 64, rows_of({1})}, [&](const HeadRunner& run, Path) {
      for (const double key : {-0.085, -0.0857, -0.0861, -0.0865}) {
        Elements keys(40, key);
        keys[0] = 0;
        EXPECT_THAT(run({element, 64, rows_of({1}), rows_of(keys), rows_of(Elements(40, value))}).output,
                    Each(testing::DoubleNear(value, 0x1p-10 * value)));
      }
    });
  }
}

TEST_P(AttentionExtremes, ATinyWeightStillCountsBesideAHugeValue) {
  for (const auto& [element, key] : {std::pair(f16, -2.25), {bf16, -11.25}}) {
    const Head head{element, 64, rows_of({1}), rows_of({0, key}), rows_of({0, largest_of(element)})};
    const double wanted = std::exp(8 * key) * largest_of(element);
    on_each_path(head, [&](const HeadRunner& run, Path) {
      EXPECT_THAT(run(head).output, Each(testing::DoubleNear(wanted, 0x1p-7 * wanted)));
    });
  }
}

TEST_P(AttentionExtremes, KeysOutsideAWindowOrMaskedByARuleReachNoOutput) {
  std::vector<std::pair<Head, double>> windowed, biased;
  for (const double junk : {not_a_number, plus_infinity, -plus_infinity}) {
    Elements spoiled(45, 3);
    std::fill_n(spoiled.begin(), 37, junk);
    std::vector<float> biases(45, 0);
    std::fill_n(biases.begin(), 37, -INFINITY);
    const Elements clean(45, 3);
    for (const auto& [k, v] : {std::pair(clean, spoiled), {spoiled, clean}}) {
      windowed.push_back(
          {{bf16, 64, rows_of({1, 1}), rows_of(k), rows_of(v), 0.125, {sliding_window(6)}}, 3});
      biased.push_back(
          {{f16, 64, rows_of({1, 1}), rows_of(k), rows_of(v), 0.125, {key_bias, soft_cap(30)}, biases}, 3});
    }
  }
  expect_outputs(windowed);
  expect_outputs(biased);
}

TEST_P(AttentionExtremes, ANaNThatAQuerySeesReachesItsOutput) {
  const Elements ones = rows_of({1, 1});
  const Elements spoiled = rows_of({1, not_a_number});
  expect_outputs({{{bf16, 64, ones, spoiled, ones}, not_a_number},
                  {{bf16, 64, ones, ones, spoiled}, not_a_number},
                  {{bf16, 64, rows_of({not_a_number}), ones, ones}, not_a_number}});
}

// The second head's items follow the first's in Hopper's one resident block.
TEST_P(AttentionExtremes, ALaterKeyNeverReachesAnEarlierQuery) {
  const Device on = checked({.resident = 1});
  constexpr int length = 70;
  Elements values(2L * length * 8, 3);
  for (const int head : {0, 1}) values[(head * length + 66) * 8 + 5] = not_a_number;
  const auto tensor = [&](const Elements& elements) {
    return Tensor::dense(on.upload(bf16, elements), {1, 2, length, 8});
  };
  const Elements zeros(values.size(), 0);
  const Tensor o = tensor(zeros);
  attention(on, {tensor(zeros), tensor(zeros), tensor(values), o}, {.causal = Causal::last_key});
  for (const int head : {0, 1}) {
    for (int query = 66; query < length; ++query) values[(head * length + query) * 8 + 5] = not_a_number;
  }
  EXPECT_THAT(o.buffer.values(), testing::Pointwise(testing::NanSensitiveDoubleEq(), values));
}

// Each element is a small integer times its row's power of two, so a dot product is exact unless it leaves
// f32's range, and the bound need not allow for cancellation.
Head random_head(Head head, bool has_subnormals, std::mt19937& random) {
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  const int least_normal = head.element == f16 ? -14 : -126;
  const int lowest = least_normal - (!has_subnormals ? 0 : head.element == f16 ? 10 : 7);
  const int highest = head.element == f16 ? 13 : 125;
  const auto rows = [&](int count, int power) {
    Elements elements;
    const bool has_outliers = between(0, 3) == 0;
    for (int row = 0; row < count; ++row) {
      const int own = has_outliers && between(0, 7) == 0 ? between(lowest, highest) : power;
      for (int i = 0; i < head.size; ++i) elements.push_back(std::ldexp(between(-7, 7), own));
    }
    return elements;
  };
  const int q_power = between(lowest, highest);
  const int k_power = between(lowest, highest);
  // Mostly the scale brings the scores to where more than one key counts, or to the edge of f32's precision.
  const int scale_power =
      between(0, 3) == 0 ? between(-99, 99) : between(-9, between(0, 1) * 20 - 4) - q_power - k_power;
  head.scale = std::ldexp(head.scale, std::clamp(scale_power, -99, 99));
  const int keys = between(1, 70);
  head.q = rows(3, q_power);
  head.k = rows(keys, k_power);
  head.v = rows(keys, between(lowest, highest));
  return head;
}

void expect_near_f64(const Head& head, const Attended& found, const std::function<double(double)>& rule) {
  for (std::int64_t query = 0; query < head.queries(); ++query) {
    Elements weights;
    for (std::int64_t key = 0; key < head.keys(); ++key) {
      const double* q = &head.q[query * head.size];
      weights.push_back(
          rule(std::inner_product(q, q + head.size, &head.k[key * head.size], 0.0) * head.scale));
    }
    const double largest = std::ranges::max(weights);
    for (double& weight : weights) weight = std::exp(weight - largest);
    const double sum = std::reduce(weights.begin(), weights.end());
    const double log_sum = decode(f32, encode(f32, largest + std::log(sum)));
    if (found.log_sums[query] != log_sum) {
      ASSERT_NEAR(found.log_sums[query], log_sum, 1e-5 + 1e-6 * std::min(std::abs(log_sum), 1e39))
          << "query " << query;
    }

    // A weight and the output are each rounded once, and so is a score, in f32, while it is small enough.
    const double roundoff =
        (head.element == bf16 ? 0x1p-7 : 0x1p-10) + 0x1p-22 * std::min(std::abs(largest), 0x1p16);
    // The spacing of the smallest outputs, and the weight below which a key may be dropped.
    const auto [spacing, least_weight] =
        head.element == bf16 ? std::pair(0x1p-133, 0x1p-125) : std::pair(0x1p-24, 0x1p-34);
    for (int i = 0; i < head.size; ++i) {
      double exact = 0;
      double bound = spacing;
      for (std::int64_t key = 0; key < head.keys(); ++key) {
        const double value = head.v[key * head.size + i];
        exact += weights[key] / sum * value;
        bound += roundoff * weights[key] / sum * std::abs(value) +
                 std::min(least_weight * std::abs(value), 0x1p-23);
      }
      ASSERT_NEAR(found.output[query * head.size + i], exact, bound)
          << "query " << query << ", element " << i;
    }
  }
}

TEST_P(AttentionExtremes, MatchesF64AtEveryMagnitude) {
  const int rounds = is_long_run() || !device().is_simulated() ? 300 : 12;
  const auto sweep = [&](const Head& model, const std::function<double(double)>& rule) {
    on_each_path(model, [&](const HeadRunner& run, Path path) {
      for (int round = 0; round < rounds; ++round) {
        std::mt19937 random(round * all_paths.size() + static_cast<int>(path));
        const Head head = random_head(model, !target().has(Feature::flushed_subnormals), random);
        SCOPED_TRACE(fmt::format("round {}, scale {}, {} rules", round, head.scale, head.rules.size()));
        ASSERT_NO_FATAL_FAILURE(expect_near_f64(head, run(head), rule));
      }
    });
  };
  sweep({.element = bf16, .size = 40, .scale = 1.1F}, std::identity());
  sweep({.element = f16, .size = 24, .scale = 1.1F}, std::identity());
  if (GetParam().starts_with("emu:") && !is_long_run()) return;
  sweep({.element = bf16, .size = 8, .scale = -1.1F}, std::identity());
  sweep({.element = bf16, .size = 8, .scale = 1.1F, .rules = {soft_cap(5)}},
        [](double score) { return 5 * std::tanh(score / 5); });
}

TEST_P(AttentionExtremes, DecodeAppliesScalesWhoseProductIsBelowF32) {
  const Device on = checked();
  const auto cache = [&](const Elements& numbers) {
    return Tensor::dense(on.upload(bf16, rows_of(numbers)), {1, 1, 2, 64});
  };
  const Tensor o = Tensor::dense(on.allocate(bf16, 64), {1, 1, 64});
  paged_decode(on, {.q = Tensor::dense(on.upload(bf16, rows_of({0x1p100})), {1, 1, 64}),
                    .k = cache({0, 0x1p100}),
                    .v = cache({1, 0x1p127}),
                    .o = o,
                    .page_table = Tensor::dense(on.upload<int>({0}), {1, 1}),
                    .lengths = on.upload<int>({2}),
                    .scale = 0x1p-100F,
                    .k_scale = 0x1p-100F,
                    .v_scale = 0x1p-125F});
  EXPECT_THAT(o.buffer.values(), Each(4));
}

// The simulator and the checker stop at these faults. Machine code alone cannot.
class AttentionUnchecked : public OnDevice {
 protected:
  [[nodiscard]] Tensor tensor(const Elements& numbers) const {
    return Tensor::dense(device().upload(bf16, rows_of(numbers)), {1, 1, std::ssize(numbers), 64});
  }
};
WAVESMITH_TEST_ON(AttentionUnchecked, "emu:gfx942", "emu:gfx950", "cuda", "hip");

TEST_P(AttentionUnchecked, StartsThatFallOrOverrunMakeEveryOutputNaN) {
  using Starts = std::vector<int>;
  const Starts good = {0, 2, 4, 9};
  const Tensor ones = tensor(Elements(9, 1));
  for (const int alignment : {16, 8}) {
    if (alignment < 16 && target().is_amd()) continue;
    const AttentionPlan plan(device(),
                             {.head_size = 64, .queries = 3, .packed = true, .alignment = alignment});
    const auto run = [&](const Starts& query_starts, const Starts& key_starts) {
      const Tensor o = tensor(Elements(9, 0));
      const Buffer log_sums = device().upload(f32, Elements(9, 0));
      plan.run(
          {ones, ones, ones, o, {}, log_sums, device().upload(query_starts), device().upload(key_starts)});
      return Attended{o.buffer.values(), log_sums.values()};
    };
    for (const Starts& bad :
         {Starts{0, 7, 4, 9}, {0, 4, 9, 10}, {-1, 2, 4, 9}, {9, 6, 3, 0}, {INT32_MAX, INT32_MIN, 0, 9}}) {
      for (const Attended& found : {run(bad, good), run(good, bad)}) {
        EXPECT_THAT(found.output, Each(IsNan())) << testing::PrintToString(bad);
        EXPECT_THAT(found.log_sums, Each(IsNan()));
      }
    }
    EXPECT_THAT(run(good, good).output, Each(1));
  }
}

TEST_P(AttentionUnchecked, ARangeThatFallsIsStillRight) {
  Elements indices(200);
  std::iota(indices.begin(), indices.end(), 0);
  const ScoreRule one_key{.keys = [](const QueryPlace& at) {
    const Value key = (at.query * 130 + 60) % 200;
    return KeyRange{key, key + 1};
  }};
  const Tensor o = tensor({0, 0, 0, 0});
  attention(device(), {tensor({0, 0, 0, 0}), tensor(indices), tensor(indices), o}, {.rules = {one_key}});
  EXPECT_EQ(o.buffer.values(), rows_of({60, 190, 120, 50}));
}

}  // namespace
}  // namespace wavesmith::test
