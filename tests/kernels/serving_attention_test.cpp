// What a server asks of attention: masks, sinks, fp8, MLA, split-KV and mixed paged batches, called by name.
#include <cmath>
#include <numbers>
#include <random>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;

using Numbers = std::vector<double>;

class Serving : public OnDevice {
 protected:
  [[nodiscard]] Device checked(SimOptions options = {}) const {
    options.check = true;
    return device().is_simulated() ? Device::open(GetParam(), {.sim = options}) : device();
  }

  static Call sample(const Device& on, const char* op, const std::string& settings) {
    return with_sample_data(on, sample_call(operator_named(op), on.target(), Settings::parse(settings)));
  }

  static void fill(const Call& call, const char* name, const std::function<double(std::int64_t)>& value_at) {
    const Buffer buffer = call.tensor(name).buffer;
    Numbers values(buffer.size());
    for (std::int64_t i = 0; i < buffer.size(); ++i) values[i] = value_at(i);
    buffer.write(encode(buffer.element(), values));
  }
  static void fill(const Call& call, const char* name, const Numbers& repeated) {
    fill(call, name, [&](std::int64_t i) { return repeated[i % repeated.size()]; });
  }

  // Gives the output, which must match the reference.
  static Numbers run(const Device& on, const Call& call, const std::string& configuration = "") {
    const Verification result =
        verify(on, call, [&] { Plan(on, call, Settings::parse(configuration)).run(call); });
    EXPECT_EQ(result.wrong, 0) << result.first_wrong->to_string();
    if (on.is_simulated()) {
      EXPECT_THAT(on.report().findings, IsEmpty());
    }
    return call.tensor("o").buffer.values();
  }

  void expect_right(const char* op, const std::string& settings,
                    const std::string& configuration = "") const {
    SCOPED_TRACE(settings + " | " + configuration);
    const Device on = checked();
    run(on, sample(on, op, settings), configuration);
  }

  // Each pair is a sequence's queries and its KV length.
  static Call mixed_batch(const Device& on, const std::vector<std::pair<int, int>>& sequences,
                          const std::string& settings, int spare_tokens = 0) {
    Numbers starts = {0}, lengths;
    for (const auto& [queries, keys] : sequences) {
      starts.push_back(starts.back() + queries);
      lengths.push_back(keys);
    }
    const int page_size = Settings::parse("page_size=16 " + settings).get<int>("page_size");
    const std::int64_t width = ceil_div(static_cast<int>(std::ranges::max(lengths)), page_size) + 1;
    Call call = sample(on, "paged_attention",
                       fmt::format("batch={} tokens={} q_starts=1 log_sum_exp=1 max_pages={} pages={} {}",
                                   lengths.size(), starts.back() + spare_tokens, width, width + 3, settings));
    fill(call, "q_starts", starts);
    fill(call, "kv_lengths", lengths);
    return call;
  }
};
WAVESMITH_TEST_EVERYWHERE(Serving);

TEST_P(Serving, AWindowCountsTheQuerysOwnKey) {
  const Device on = checked();
  const Call call = sample(on, "attention", "batch=1 heads=1 queries=10 head_dim=8 causal=1 window=4");
  fill(call, "q", {0.0});
  fill(call, "v", [](std::int64_t i) { return i / 8; });
  EXPECT_EQ(run(on, call).back(), 7.5);
}

TEST_P(Serving, EmptySplitsMergeInAnyOrder) {
  for (const int seen : {0, 150, 299}) {
    const Device on = checked();
    Call call = sample(on, "attention", "batch=1 heads=1 queries=1 kv_length=300 head_dim=8 log_sum_exp=1");
    fill(call, "q", {0.0});
    fill(call, "v", {3});
    // A rule hides the other keys, since a mask tensor would leave their splits nothing to do.
    call.set("rules",
             Code{std::vector<ScoreRule>{{.change = [seen](const Value& score, const ScorePlace& at) {
               return select(at.key == seen, score, -INFINITY);
             }}}});
    Plan(on, call, Settings::parse("splits=3")).run(call);
    EXPECT_THAT(call.tensor("o").buffer.values(), Each(3));
    EXPECT_NEAR(call.tensor("log_sum_exp").buffer.values().at(0), 0, 1e-6);
  }
}

TEST_P(Serving, ASinkCountsOnceHoweverManySplits) {
  for (const char* splits : {"splits=1", "splits=2", "splits=4"}) {
    const Device on = checked();
    const Call call = sample(
        on, "attention", "batch=2 heads=1 queries=1 kv_length=512 head_dim=8 sinks=1 mask=u8 log_sum_exp=1");
    fill(call, "q", {0.0});
    fill(call, "v", {4});
    fill(call, "sinks", {0.0});
    fill(call, "mask", [](std::int64_t i) { return i >= 509 && i < 512; });
    const Numbers output = run(on, call, splits);
    EXPECT_EQ(output.front(), 3) << splits;
    EXPECT_EQ(output.back(), 0) << splits;
  }
}

TEST_P(Serving, Fp8KeepsOneHeavyKeyOfALongContext) {
  const int keys = device().is_simulated() && !is_long_run() ? 4096 : 131072;
  const Call call =
      sample(device(), "attention",
             fmt::format("batch=1 heads=1 queries=1 kv_length={} head_dim=16 dtype=fp8 scale=1.5", keys));
  const auto is_heavy = [&](std::int64_t i) { return i / 16 == keys / 3; };
  fill(call, "q", {1});
  fill(call, "k", [&](std::int64_t i) { return is_heavy(i) ? 1 : 0; });
  fill(call, "v", [&](std::int64_t i) { return is_heavy(i) ? 3.25 : 1; });
  for (const char* splits : {"splits=1", ""}) {
    Plan(device(), call, Settings::parse(splits)).run(call);
    EXPECT_THAT(call.tensor("o").buffer.values(), Each(3.25));
  }
}

TEST_P(Serving, ANeighboursNanLeavesAnInvariantSequencesBits) {
  const Device on = checked();
  const Call call = sample(on, "attention",
                           "batch=1 heads=1 queries=50 kv_length=50 head_dim=64 query_starts=1 key_starts=1 "
                           "starts=3 batch_invariant=1");
  constexpr std::int64_t own = 37L * 64;
  for (const char* starts : {"query_starts", "key_starts"}) fill(call, starts, {0, 37, 50});
  Numbers before = run(on, call);
  for (const char* name : {"q", "k", "v"}) {
    const Numbers old = call.tensor(name).buffer.values();
    fill(call, name, [&](std::int64_t i) { return i < own ? old[i] : std::nan(""); });
  }
  Plan(on, call).run(call);
  Numbers after = call.tensor("o").buffer.values();
  before.resize(own);
  after.resize(own);
  EXPECT_EQ(after, before);
}

TEST_P(Serving, ASplitMayStartOrEndWithHiddenBlocksOrHaveNoOther) {
  const Device on = checked();
  for (const std::string mask : {"u8", "bf16"}) {
    const Call call =
        sample(on, "attention",
               "batch=1 heads=1 queries=20 kv_length=768 head_dim=8 broadcast=queries mask=" + mask);
    // Four splits of three blocks.
    fill(call, "mask", [&](std::int64_t key) {
      const bool is_visible = "110000010011"[key / 64] == '1';
      return mask == "u8" ? +is_visible : is_visible ? 0 : -HUGE_VAL;
    });
    run(on, call, "splits=4 tile_keys=64");
  }
}

TEST_P(Serving, NanInTheBlocksBeforeAWindowChangesNoBit) {
  const Device on = checked();
  const Call call =
      sample(on, "attention", "batch=1 heads=1 queries=130 kv_length=322 head_dim=8 causal=1 window=65");
  const Numbers before = run(on, call);
  for (const char* name : {"k", "v"}) {
    const Numbers old = call.tensor(name).buffer.values();
    fill(call, name, [&](std::int64_t i) { return i / 8 < 128 ? std::nan("") : old[i]; });
  }
  EXPECT_EQ(run(on, call), before);
}

TEST_P(Serving, MlaMergesSplitsWithTheGivenScale) {
  const Device on = checked();
  Call call = sample(on, "paged_attention",
                     "batch=1 heads=8 kv_heads=1 head_dim=576 value_dim=512 view=v_pages,k_pages pages=2 "
                     "max_pages=2 page_size=64 mask=u8 broadcast=heads");
  call.set("scale", std::log(3.0) / 4);
  fill(call, "page_table", {0, 1});
  fill(call, "kv_lengths", {65});
  fill(call, "mask", [](std::int64_t key) { return key % 64 == 0; });
  fill(call, "q", [](std::int64_t i) { return i % 576 == 575; });
  fill(call, "k_pages", [](std::int64_t i) { return i / 576 == 64 ? 4 : 0; });
  EXPECT_THAT(run(on, call, "splits=2"), Each(3));
}

TEST_P(Serving, TakesValuesOfAnotherSizeAndHeadsUpTo576) {
  expect_right("attention", "batch=1 heads=1 queries=70 head_dim=192 value_dim=128 causal=1");
  expect_right("attention", "batch=1 heads=2 kv_heads=1 queries=3 kv_length=70 head_dim=576 log_sum_exp=1",
               "splits=2");
  expect_right("attention", "batch=1 heads=1 queries=20 head_dim=40 value_dim=328 sinks=1");
  expect_right(
      "attention",
      "batch=1 heads=8 kv_heads=1 queries=9 kv_length=70 head_dim=576 value_dim=512 view=v,k causal=1");
  expect_right("attention",
               "batch=1 heads=1 queries=1 kv_length=20 head_dim=384 value_dim=320 view=v,k cache_dtype=fp8");
}

TEST_P(Serving, PacksGroupsOfAnySizeAndSplitsTheirKeys) {
  expect_right(
      "attention",
      "batch=1 heads=7 kv_heads=1 queries=21 kv_length=300 head_dim=64 causal=1 alibi=1 log_sum_exp=1",
      "splits=2");
  expect_right("attention",
               "batch=2 heads=6 kv_heads=2 queries=5 kv_length=1100 head_dim=16 causal=1 window=700");
}

TEST_P(Serving, TakesMasksOfEveryTypeAndBroadcast) {
  for (const char* settings :
       {"mask=u8 heads=2 queries=130 kv_length=401 broadcast=batch,heads causal=1",
        "mask=bf16 heads=2 queries=40 kv_length=400 soft_cap=3",
        "mask=f32 batch=2 heads=4 kv_heads=2 queries=3 kv_length=777 broadcast=queries",
        "mask=f16 dtype=f16 heads=1 queries=20 kv_length=30 broadcast=kv_length"})
    expect_right("attention", fmt::format("batch=1 head_dim=16 log_sum_exp=1 {}", settings));
}

TEST_P(Serving, AHiddenKeyMayHoldAnything) {
  const Device on = checked();
  const Call call = sample(on, "attention", "batch=1 heads=1 queries=2 kv_length=20 head_dim=8 mask=f32");
  fill(call, "mask", [](std::int64_t i) { return i % 20 == 3 ? -INFINITY : i < 20 ? 0 : -3e38; });
  for (const char* name : {"k", "v"}) fill(call, name, [](std::int64_t i) { return i / 8 == 3 ? NAN : 2; });
  EXPECT_THAT(run(on, call), Each(2));
}

TEST_P(Serving, MixesDecodeDraftsChunksAndPrompts) {
  const std::vector<std::pair<int, int>> sequences = {{1, 700},  {0, 5},   {4, 130},
                                                      {50, 290}, {33, 33}, {2, 0}};
  for (const char* settings :
       {"heads=3 kv_heads=1 head_dim=64 sinks=1",
        "heads=2 kv_heads=2 head_dim=16 page_size=5 window=140 cache_dtype=fp8 k_scale=0.5"}) {
    SCOPED_TRACE(settings);
    const Device on = checked({.resident = 3});
    run(on, mixed_batch(on, sequences, settings, 2));
  }
}

// The window holds fewer than 1,024 entries of the table, so a chunk's blocks then go in several runs.
TEST_P(Serving, AChunkReadsALongPageTableInParts) {
  const Device on = checked();
  run(on, mixed_batch(on, {{35, 1090}}, "heads=1 head_dim=8 page_size=1"), "splits=1");
}

TEST_P(Serving, TakesTurnsWithSmallBlocksOfFp8) {
  if (!target().is_amd()) GTEST_SKIP() << "only AMD's waves take such turns";
  expect_right("attention", "batch=1 heads=1 queries=130 kv_length=70 head_dim=64 cache_dtype=fp8",
               "tile_queries=256 tile_keys=32");
}

TEST_P(Serving, PlansMoreSequencesThanTheSchedulerHasThreads) {
  std::vector<std::pair<int, int>> sequences(1100, {0, 3});
  sequences[7] = {1, 20};
  sequences[600] = {2, 600};
  sequences[1099] = {1, 300};
  const Device on = checked();
  run(on, mixed_batch(on, sequences, "heads=1 head_dim=8"));
}

TEST_P(Serving, AGraphReplaysWithOtherLengths) {
  const Call call = mixed_batch(device(), {{1, 600}, {8, 20}}, "heads=2 kv_heads=1 head_dim=16");
  const Plan plan(device(), call);
  const Stream stream = device().create_stream();
  const Graph graph = stream.capture([&] { plan.run(call, {stream}); });
  for (const auto& [starts, lengths] :
       {std::pair<Numbers, Numbers>({0, 1, 9}, {600, 20}), {{0, 5, 6}, {5, 610}}}) {
    fill(call, "q_starts", starts);
    fill(call, "kv_lengths", lengths);
    EXPECT_EQ(verify(device(), call, [&] { stream.launch(graph); }).wrong, 0);
  }
}

TEST_P(Serving, ASequenceHasTheSameBitsAloneAndInAnyBatch) {
  const Call batch =
      mixed_batch(device(), {{1, 530}, {40, 200}}, "heads=2 kv_heads=1 head_dim=16 batch_invariant=1");
  const Numbers together = run(device(), batch);
  Call alone = batch;
  for (const char* name : {"q", "o", "page_table", "kv_lengths", "log_sum_exp"}) {
    Tensor first = batch.tensor(name);
    first.extents[0] = 1;
    alone.set(name, first);
  }
  alone.set("q_starts", Buffer());
  fill(alone, "o", {0.0});
  Plan(device(), alone).run(alone);
  const Numbers output = alone.tensor("o").buffer.values();
  EXPECT_TRUE(std::equal(output.begin(), output.begin() + 32, together.begin()));
}

// The checker says what is wrong. Machine code spoils that sequence, and no other.
TEST_P(Serving, ABadPageLengthOrStartSpoilsOnlyItsSequence) {
  const auto expect_caught = [&](const char* name, int index, double value, const std::string& message,
                                 const std::vector<int>& spoiled) {
    const Call call =
        mixed_batch(device(), {{2, 20}, {70, 300}, {2, 20}, {2, 20}}, "heads=2 kv_heads=1 head_dim=8");
    Numbers values = call.tensor(name).buffer.values();
    values.at(index) = value;
    fill(call, name, values);
    if (GetParam().starts_with("sim:")) {
      EXPECT_THAT(error_of([&] { run(device(), call); }, Error::Kind::fault), HasSubstr(message));
      return;
    }
    const Verification result = verify(device(), call, [&] { Plan(device(), call).run(call); });
    EXPECT_EQ(result.wrong, 0) << result.first_wrong->to_string();
    const Numbers output = call.tensor("o").buffer.values();
    for (const int token : {0, 2, 72, 74})
      EXPECT_EQ(std::isnan(output.at(16L * token)), std::ranges::count(spoiled, token) > 0) << message;
  };
  expect_caught("page_table", 20 + 1, 1 << 20, "entry 1 of sequence 1's page table is 1048576", {2});
  expect_caught("page_table", 20 + 18, -1, "entry 18 of sequence 1's page table is -1", {2});
  expect_caught("kv_lengths", 2, 321, "sequence 2 has a KV length of 321", {72});
  expect_caught("q_starts", 4, 77, "q_starts gives sequence 3 the tokens from 74 up to 77, of 76", {74});
  expect_caught("q_starts", 2, -9, "q_starts gives sequence ", {2, 72});
}

TEST_P(Serving, MatchesF64OnRandomProblems) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  const auto pick = [&]<typename T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const int scale = device().is_simulated() && !is_long_run() ? 1 : 8;
  for (int round = 0; round < (is_long_run() ? 60 : 2 * scale); ++round) {
    const int kv_heads = pick({1, 2});
    const bool is_paged = round % 2 == 0;
    std::string settings =
        fmt::format("kv_heads={} heads={} log_sum_exp=1", kv_heads, kv_heads * pick({1, 2, 5}));
    const auto add = [&](std::initializer_list<const char*> choices) {
      settings += std::string(" ") + pick(choices);
    };
    add({"head_dim=24", "head_dim=64", "head_dim=128", "head_dim=256", "head_dim=192 value_dim=128",
         "head_dim=320"});
    add({"", "dtype=f16", "cache_dtype=fp8 v_scale=0.3", "dtype=fp8 q_scale=0.7"});
    add({"causal=0", "causal=1", "causal=1 window=90", "causal=1 soft_cap=2 sinks=1"});
    add({"", "", "mask=u8", "mask=bf16 broadcast=heads"});
    const int keys = 1 + static_cast<int>(random() % (300L * scale));
    if (is_paged) {
      const int page_size = pick({1, 7, 16, 64});
      settings += fmt::format(" batch=3 page_size={} max_pages={} pages={}", page_size,
                              ceil_div(keys, page_size), keys / page_size + 2);
      add({"", "q_starts=1 tokens=40"});
    } else {
      settings += fmt::format(" batch=1 kv_length={} queries={}", keys, pick({1, 6, 40, 40 * scale}));
    }
    expect_right(is_paged ? "paged_attention" : "attention", settings, pick({"", "", "splits=3"}));
  }
}

class ServingOnSimulators : public Serving {};
WAVESMITH_TEST_ON_SIMULATORS(ServingOnSimulators);

TEST_P(ServingOnSimulators, SkipsTheBlocksThatAMaskHides) {
  const auto products = [&](const std::function<double(std::int64_t)>& mask) {
    const Device on = checked();
    const Call call = sample(on, "attention",
                             "batch=1 heads=1 queries=20 kv_length=640 head_dim=8 mask=u8 broadcast=queries");
    fill(call, "mask", mask);
    run(on, call);
    std::int64_t count = 0;
    for (const LineProfile& line : on.report().profile) count += line.matrix_instructions;
    return count;
  };
  EXPECT_EQ(5 * products([](std::int64_t key) { return key / 128 == 1 || key / 128 == 3; }),
            2 * products([](std::int64_t) { return 1; }));
}

}  // namespace
}  // namespace wavesmith::test
