#include "kernels/attention_reference.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::HasSubstr;

struct Place {
  int sequence, head, query, position, key;
};

struct Case {
  // One entry for each sequence. A batch that is not packed has equal ones.
  std::vector<int> queries = {70};
  std::vector<int> keys = {150};
  bool packed = false;
  int heads = 1;
  int key_heads = 1;
  int head_size = 64;
  Scalar element = bf16;
  std::optional<float> scale = {};
  bool length_outside_heads = false;
  int gap = 0;  // After each row.
  AttentionOptions options = {};
  std::function<double(double score, const Place&)> rule = nullptr;  // What the options' rules mean.
  std::vector<float> rule_data = {};
  int check_every = 1;  // Of the queries. The rest need only be written.
};

class Problem {
 public:
  explicit Problem(Case given)
      : c_(std::move(given)),
        query_starts_(starts_of(c_.queries)),
        key_starts_(starts_of(c_.keys)),
        q_(tensor(c_.heads, c_.queries)),
        k_(tensor(c_.key_heads, c_.keys)),
        v_(k_),
        o_(q_) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
    for (HostTensor* input : {&q_, &k_, &v_}) {
      for (int i = 0; i < input->extents[0] * input->extents[1] * input->extents[2]; ++i) {
        const std::int64_t rows = input->extents[2];
        input->randomize_row(input->row(i / rows / input->extents[1], i / rows % input->extents[1], i % rows),
                             random);
      }
    }
  }

  [[nodiscard]] AttentionArguments upload(const Device& device) const {
    return {.q = q_.upload(device),
            .k = k_.upload(device),
            .v = v_.upload(device),
            .o = o_.upload(device),
            .scale = c_.scale,
            .log_sum_exp = device.allocate(f32, q_.extents[0] * c_.heads * q_.extents[2]),
            .query_starts = c_.packed ? device.upload(query_starts_) : Buffer(),
            .key_starts = c_.packed ? device.upload(key_starts_) : Buffer(),
            .rule_data = c_.rule_data.empty() ? Buffer() : device.upload(c_.rule_data)};
  }

  void expect_right(const AttentionArguments& done) const {
    const std::vector<double> output = done.o.buffer.values();
    const std::vector<double> log_sums = done.log_sum_exp.values();
    for (int sequence = 0; sequence < std::ssize(c_.queries); ++sequence) {
      for (int head = 0; head < c_.heads; ++head)
        ASSERT_NO_FATAL_FAILURE(expect_head(output, log_sums, sequence, head));
    }
    const auto written = std::ranges::count_if(output, [](double x) { return !std::isnan(x); });
    EXPECT_EQ(written, std::ssize(log_sums) * c_.head_size) << "the gaps of O must stay as they were";
  }

 private:
  static std::vector<int> starts_of(const std::vector<int>& lengths) {
    std::vector<int> starts(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    return starts;
  }

  [[nodiscard]] HostTensor tensor(int heads, const std::vector<int>& lengths) const {
    return {c_.element,
            {c_.packed ? 1 : std::ssize(lengths), heads, c_.packed ? starts_of(lengths).back() : lengths[0],
             c_.head_size},
            c_.length_outside_heads ? std::vector{0, 2, 1} : std::vector{0, 1, 2},
            c_.gap};
  }

  void expect_head(const std::vector<double>& output, const std::vector<double>& log_sums, int sequence,
                   int head) const {
    const int batch = c_.packed ? 0 : sequence;
    std::vector<KeyAndValue> keys;
    for (int j = 0; j < c_.keys[sequence]; ++j) {
      const std::int64_t row =
          k_.row(batch, head / (c_.heads / c_.key_heads), j + (c_.packed ? key_starts_[sequence] : 0));
      keys.push_back({&k_.values[row], &v_.values[row]});
    }
    const int offset = c_.options.causal == Causal::first_key ? 0 : c_.keys[sequence] - c_.queries[sequence];
    for (int query = head % c_.check_every; query < c_.queries[sequence]; query += c_.check_every) {
      const auto score = [&](double dot, int key) {
        if (c_.options.causal != Causal::none && key > query + offset) return masked;
        const double scaled = dot * c_.scale.value_or(1 / std::sqrt(c_.head_size));
        return c_.rule ? c_.rule(scaled, {sequence, head, query, query + offset, key}) : scaled;
      };
      const int index = query + (c_.packed ? query_starts_[sequence] : 0);
      const std::int64_t row = q_.row(batch, head, index);
      ASSERT_TRUE(attends(&output[row], log_sums[(batch * c_.heads + head) * q_.extents[2] + index],
                          &q_.values[row], keys, c_.head_size, c_.element, score))
          << "sequence " << sequence << ", head " << head << ", query " << query;
    }
  }

  Case c_;
  std::vector<int> query_starts_, key_starts_;
  HostTensor q_, k_, v_, o_;
};

class Attention : public OnCheckedDevice {
 protected:
  void expect_right(const Case& given, SimOptions options = {}) const {
    const Device on = checked(options);
    const Problem problem(given);
    const AttentionArguments arguments = problem.upload(on);
    attention(on, arguments, given.options);
    problem.expect_right(arguments);
  }

  // One head of size 64, with every element the same.
  static Tensor filled(const Device& on, int length, double value) {
    return Tensor::dense(on.upload(bf16, std::vector<double>(64L * length, value)), {1, 1, length, 64});
  }
};
WAVESMITH_TEST_ON(Attention, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950", "cuda",
                  "hip");

TEST_P(Attention, MatchesF64ForEachHeadSize) {
  for (const int size : {8, 128, 136, 256}) {
    SCOPED_TRACE(size);
    expect_right({.queries = {33}, .keys = {131}, .head_size = size, .element = size == 128 ? bf16 : f16});
  }
}

// With one block resident, Hopper's kernel runs on from each item into the next.
TEST_P(Attention, TakesGroupsBatchesAndStrides) {
  expect_right({.queries = {20, 20},
                .keys = {140, 140},
                .heads = 4,
                .key_heads = 2,
                .head_size = 40,
                .length_outside_heads = true,
                .gap = 8},
               {.resident = 1});
}

TEST_P(Attention, TakesRowsThatAreNotAligned) {
  for (const int gap : {1, 4}) expect_right({.queries = {20}, .keys = {50}, .head_size = 24, .gap = gap});
  expect_right({.queries = {20}, .keys = {50}, .head_size = 200, .gap = 1});
}

// Without a mask, the order of the keys does not matter. These views also rule out TMA and AMD's buffers.
TEST_P(Attention, TakesStridesThatAreNegative) {
  const Device on = checked();
  const Problem problem({.queries = {10}, .keys = {70}});
  AttentionArguments arguments = problem.upload(on);
  for (Tensor* tensor : {&arguments.k, &arguments.v}) {
    tensor->offset = 69 * tensor->strides[2];
    tensor->strides[2] = -tensor->strides[2];
  }
  attention(on, arguments);
  problem.expect_right(arguments);
}

TEST_P(Attention, AlignsTheCausalMaskToEitherEnd) {
  expect_right({.queries = {180}, .keys = {270}, .options = {.causal = Causal::last_key}}, {.seed = 1});
  expect_right({.queries = {140}, .keys = {10}, .options = {.causal = Causal::last_key}},
               {.seed = 2, .resident = 1});
  expect_right({.queries = {70}, .keys = {150}, .options = {.causal = Causal::first_key}});
}

TEST_P(Attention, TakesPackedBatches) {
  expect_right({.queries = {5, 0, 130, 3, 64},
                .keys = {140, 9, 130, 0, 20},
                .packed = true,
                .head_size = 16,
                .options = {.causal = Causal::last_key, .tile_queries = 128}},
               {.seed = 3, .resident = 2});
}

TEST_P(Attention, TakesAnyScale) {
  for (const float scale : {-0.3F, 0.0F, 4.0F}) expect_right({.queries = {9}, .keys = {70}, .scale = scale});
}

TEST_P(Attention, BuildsWindowsCapsAndAlibiFromRules) {
  const auto meaning = [](double score, const Place& place) {
    if (place.key < place.position - 50 || place.key > place.position + 7) return masked;
    const std::array slopes = {0x1p-4, 0x1p-8, 0x1p-2};
    return 2 * std::tanh(score / 2) - slopes.at(place.head) * std::abs(place.key - place.position);
  };
  expect_right({.queries = {40},
                .keys = {280},
                .heads = 3,
                .options = {.rules = {sliding_window(50, 7), soft_cap(2), alibi(3)}},
                .rule = meaning});
}

TEST_P(Attention, RunsAUsersRuleThatReadsMemory) {
  const ScoreRule rule{.change = [](const Value& score, const ScorePlace& place) {
    const Value bias = place.b.load_if(place.exists, place.rule_data + place.batch * 50 + place.key);
    return select((place.query + place.key) % 3 == 0, masked, score + bias);
  }};
  std::vector<float> biases(100);
  for (std::size_t i = 0; i < biases.size(); ++i) biases[i] = static_cast<float>(i % 7);
  const auto meaning = [&](double score, const Place& place) {
    return (place.query + place.key) % 3 == 0 ? masked : score + biases[place.sequence * 50 + place.key];
  };
  expect_right({.queries = {10, 10},
                .keys = {50, 50},
                .options = {.rules = {rule}},
                .rule = meaning,
                .rule_data = biases});
}

// Had a block outside the window been multiplied, its NaN would show.
TEST_P(Attention, SkipsBlocksThatAreWhollyMasked) {
  const Device on = checked();
  std::vector<double> values(1024L * 64, not_a_number);
  std::fill(values.begin() + 384L * 64, values.begin() + 512L * 64, 1);
  const AttentionArguments arguments{filled(on, 8, 1), filled(on, 1024, 1),
                                     Tensor::dense(on.upload(bf16, values), {1, 1, 1024, 64}),
                                     filled(on, 8, 0)};
  const ScoreRule middle{
      .keys = [](const QueryPlace& place) { return KeyRange{place.query + 400, place.query + 500}; }};
  attention(on, arguments, {.rules = {middle}});
  EXPECT_THAT(arguments.o.buffer.values(), Each(1));
}

TEST_P(Attention, IgnoresNaNPastTheKeys) {
  const Device on = checked();
  std::vector<double> ones(256L * 64, not_a_number);
  std::fill_n(ones.begin(), 17 * 64, 1);
  const Buffer memory = on.upload(bf16, ones);
  for (const bool packed : {false, true}) {
    const Tensor keys = Tensor::dense(memory, {1, 1, packed ? 256 : 17, 64});
    const AttentionArguments arguments{.q = filled(on, 70, 0.5),
                                       .k = keys,
                                       .v = keys,
                                       .o = filled(on, 70, not_a_number),
                                       .query_starts = packed ? on.upload<int>({0, 70}) : Buffer(),
                                       .key_starts = packed ? on.upload<int>({0, 17}) : Buffer()};
    attention(on, arguments);
    EXPECT_THAT(arguments.o.buffer.values(), Each(1)) << packed;
  }
}

TEST_P(Attention, GivesZerosWithoutKeysAndDoesNothingWithoutQueries) {
  const Device on = checked();
  const Tensor none = Tensor::dense({}, {1, 1, 0, 64});
  const AttentionArguments arguments{filled(on, 5, 1),   none, none, filled(on, 5, not_a_number), {},
                                     on.allocate(f32, 5)};
  const AttentionPlan plan(on, AttentionSpec::of(arguments));
  plan.run({none, arguments.q, arguments.q, none});
  plan.run(arguments);
  EXPECT_THAT(arguments.o.buffer.values(), Each(0));
  EXPECT_THAT(arguments.log_sum_exp.values(), Each(masked));
}

TEST_P(Attention, RunsAgainWithOtherLengthsAndAStaleWorkspace) {
  const Device on = checked({.resident = 1});
  const AttentionPlan plan(on, {.head_size = 8, .queries = 10});
  for (const int length : {30, 3, 11}) {
    const Problem problem({.queries = {length}, .keys = {40 - length}, .heads = 2, .head_size = 8});
    AttentionArguments arguments = problem.upload(on);
    if (length == 11) arguments.workspace = on.upload<int>({-1, -1, -1, -1});
    plan.run(arguments);
    problem.expect_right(arguments);
  }
}

// The plan's first use of each stream is inside a capture.
TEST_P(Attention, ReplaysGraphsOnTwoStreamsAtOnce) {
  const Problem problem({.queries = {9}, .keys = {20}, .heads = 3, .head_size = 8});
  const AttentionPlan plan(device(), {.head_size = 8, .queries = 9});
  const std::array streams = {device().create_stream(), device().create_stream()};
  const std::array arguments = {problem.upload(device()), problem.upload(device())};
  const auto capture = [&](int i) {
    return streams.at(i).capture([&] { plan.run(arguments.at(i), streams.at(i)); });
  };
  const std::array graphs = {capture(0), capture(1)};
  for (int launch = 0; launch < (device().is_simulated() ? 4 : 2000); ++launch) {
    streams.at(launch % 2).fill(arguments.at(launch % 2).o.buffer, 0xFF);
    streams.at(launch % 2).launch(graphs.at(launch % 2));
  }
  for (const AttentionArguments& done : arguments) problem.expect_right(done);
}

TEST_P(Attention, MatchesF64OnRandomProblems) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const bool is_long = is_long_run() || !device().is_simulated();
  for (int round = 0; round < (is_long_run() ? 16 : is_long ? 6 : 1); ++round) {
    const int longest = is_long ? 600 : 100;
    Case given{.queries = {},
               .keys = {},
               .packed = below(2) == 0,
               .key_heads = 1 + below(2),
               .head_size = 8 + 8 * below(is_long ? 32 : 8),
               .element = below(2) == 0 ? bf16 : f16,
               .length_outside_heads = below(2) == 0,
               .gap = 8 * below(2),
               .options = {.causal = static_cast<Causal>(below(3))}};
    given.check_every = is_long ? 13 : 1;
    given.heads = given.key_heads * (1 + below(2));
    for (int sequence = 0; sequence < 2; ++sequence) {
      given.queries.push_back(given.packed || sequence == 0 ? 1 + below(longest) : given.queries[0]);
      given.keys.push_back(given.packed || sequence == 0 ? 1 + below(longest) : given.keys[0]);
    }
    SCOPED_TRACE(round);
    expect_right(given, {.seed = 1U + round, .resident = 1 + below(3)});
  }
}

// More items than the chip has blocks, so that each block runs on through several.
TEST_P(Attention, MatchesF64WithManyItems) {
  if (device().is_simulated()) GTEST_SKIP() << "the simulators do this with few blocks resident";
  std::vector<int> lengths(40);
  for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<int>(i * 97 % 330);
  expect_right({.queries = lengths,
                .keys = lengths,
                .packed = true,
                .heads = 8,
                .key_heads = 2,
                .head_size = 24,
                .options = {.causal = Causal::last_key},
                .check_every = 13});
  expect_right({.queries = std::vector(16, 380),
                .keys = std::vector(16, 140),
                .heads = 12,
                .key_heads = 4,
                .head_size = 16,
                .check_every = 13});
}

class AttentionOnSimulators : public Attention {};
WAVESMITH_TEST_ON_SIMULATORS(AttentionOnSimulators);

TEST_P(AttentionOnSimulators, SharedMemoryHasNoBankConflicts) {
  for (const int queries : {1, 20}) {
    const Device on = checked();
    attention(on, Problem({.queries = {queries}, .keys = {64}, .head_size = 128}).upload(on));
    const std::vector<LineProfile> profile = on.report().profile;
    ASSERT_FALSE(profile.empty());
    for (const LineProfile& line : profile)
      EXPECT_EQ(line.bank_conflicts, 0) << queries << " queries, " << line.where.to_string();
  }
}

TEST_P(AttentionOnSimulators, StartsThatFallOrOverrunAreReported) {
  const auto fault_of = [&](const std::vector<int>& query_starts, const std::vector<int>& key_starts) {
    const Device on = checked();
    return error_of(
        [&] {
          attention(on, {.q = filled(on, 9, 1),
                         .k = filled(on, 9, 1),
                         .v = filled(on, 9, 1),
                         .o = filled(on, 9, 0),
                         .query_starts = on.upload(query_starts),
                         .key_starts = on.upload(key_starts)});
        },
        Error::Kind::fault);
  };
  EXPECT_THAT(fault_of({0, 7, 4}, {0, 4, 9}),
              HasSubstr("query_starts gives sequence 1 the rows from 7 up to 4, of 9"));
  EXPECT_THAT(fault_of({0, 4, 9}, {0, 4, 10}),
              HasSubstr("key_starts gives sequence 1 the rows from 4 up to 10, of 9"));
}

TEST_P(AttentionOnSimulators, ARangeThatFallsIsReported) {
  const ScoreRule rule{.keys = [](const QueryPlace& place) { return KeyRange{.end = 30 - place.query}; }};
  EXPECT_THAT(error_of([&] { expect_right({.queries = {9}, .keys = {40}, .options = {.rules = {rule}}}); },
                       Error::Kind::fault),
              HasSubstr("a bound decreases from one query to the next"));
}

TEST(AttentionErrors, NameWhatIsWrong) {
  const Device device = Device::open("sim:sm_90a");
  const AttentionArguments good =
      Problem({.queries = {300}, .keys = {6}, .heads = 4, .key_heads = 2, .head_size = 16}).upload(device);
  // Its items differ in length, so it has a workspace.
  const AttentionPlan plan(device, AttentionSpec::of(good), {.causal = Causal::first_key});
  const auto refusal = [&](const std::function<void(AttentionArguments&)>& spoil) {
    AttentionArguments arguments = good;
    spoil(arguments);
    return error_of([&] { plan.run(arguments); });
  };
  const auto set_head_size = [](AttentionArguments& a, int size) {
    a.q.extents[3] = a.k.extents[3] = a.v.extents[3] = a.o.extents[3] = size;
  };
  EXPECT_THAT(refusal([](auto& a) { a.k.extents.pop_back(); }),
              HasSubstr("\"k\" has 3 extents and 4 strides"));
  EXPECT_THAT(refusal([](auto& a) { a.v.extents[2] = 5; }),
              HasSubstr("axis \"kv_length\" of \"v\" must be 6, and it is 5"));
  EXPECT_THAT(refusal([](auto& a) { a.k.extents[1] = a.v.extents[1] = 3; }),
              HasSubstr("axis \"heads\" of \"q\" must be a multiple of \"kv_heads\", and 3 KV heads cannot "
                        "be shared evenly among 4"));
  EXPECT_THAT(refusal([&](auto& a) { set_head_size(a, 12); }),
              HasSubstr("axis \"head_dim\" of \"q\" must be a multiple of 8, from 8 to 576, and it is 12"));
  EXPECT_THAT(refusal([&](auto& a) { set_head_size(a, 8); }),
              HasSubstr("this plan was made for a \"head_dim\" of 16, and here it is 8"));
  EXPECT_THAT(refusal([](auto& a) { a.v.buffer = a.v.buffer.as(f16); }),
              HasSubstr("\"v\" must hold bf16, not f16"));
  EXPECT_THAT(refusal([](auto& a) { a.q.strides[3] = 2; }),
              HasSubstr("axis \"head_dim\" of \"q\" must be contiguous, and its stride is 2"));
  EXPECT_THAT(refusal([](auto& a) { a.k.strides[1] *= 2; }), HasSubstr("does not fit its buffer"));
  EXPECT_THAT(refusal([](auto& a) { a.o.strides[2] = 8; }), HasSubstr("elements of \"o\" overlap"));
  EXPECT_THAT(refusal([](auto& a) { a.o = a.q; }), HasSubstr("\"o\" overlaps \"q\""));
  EXPECT_THAT(refusal([&](auto& a) {
                a.v.buffer = a.o.buffer = device.allocate(bf16, 20000);
                a.o.offset = 8 * a.v.strides[2];
              }),
              HasSubstr("\"o\" overlaps \"v\""));
  EXPECT_THAT(refusal([](auto& a) { a.log_sum_exp = a.q.buffer.as(f32).slice(4, 1200); }),
              HasSubstr("\"log_sum_exp\" overlaps \"q\""));
  EXPECT_THAT(refusal([](auto& a) { a.workspace = a.q.buffer; }), HasSubstr("the workspace overlaps \"q\""));
  EXPECT_THAT(refusal([](auto& a) { a.log_sum_exp = a.log_sum_exp.slice(0, 3); }),
              HasSubstr("\"log_sum_exp\" must have 1200 elements, [batch, heads, queries]; it has 3"));
  EXPECT_THAT(refusal([](auto& a) { a.scale = NAN; }), HasSubstr("\"scale\" must lie from -1e+30 to 1e+30"));
  EXPECT_THAT(refusal([](auto& a) { a.scale = -1; }), HasSubstr("made for a positive scale"));
  EXPECT_THAT(refusal([&](auto& a) { a.key_starts = device.upload<int>({0, 6}); }),
              HasSubstr("this plan was made without \"key_starts\""));
  EXPECT_THAT(refusal([&](auto& a) { a.workspace = device.allocate(u8, 4); }),
              HasSubstr("a workspace of 16 bytes"));
  EXPECT_THAT(error_of([&] { attention_kernel(device.target(), {.element = f32}); }),
              HasSubstr("e5m2fnuz, not f32"));
  EXPECT_THAT(error_of([&] { attention_kernel(device.target(), {}, {.tile_queries = 100}); }),
              HasSubstr("must be 64, 128 or 192"));
  EXPECT_THAT(error_of([] { attention_kernel(Target::named("gfx950"), {}, {.tile_keys = 16}); }),
              HasSubstr("`tile_keys` on gfx950 must be a multiple of 32"));
  EXPECT_THAT(error_of([] { sliding_window(-1); }), HasSubstr("0 or more keys"));
  EXPECT_THAT(error_of([] { soft_cap(0); }), HasSubstr("a positive number"));
}

}  // namespace
}  // namespace wavesmith::test
