#include <random>
#include <set>
#include <thread>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// Stores its number, and the size of its grid.
Kernel echo_kernel(const Target& target) {
  const Builder b("echo", target, {.threads = 1});
  const Value out = b.param("out", pointer_to(i64));
  const Value value = b.param("value", i64);
  b.when(b.block_id() == 0, [&] {
    b.store(out, value);
    b.store(out + 1, cast(b.grid_size(), i64));
  });
  return b.finish();
}

class Formulas : public testing::Test {
 protected:
  [[nodiscard]] BundleSpec spec_for(const Formula& formula) const {
    return {"echo",
            {{"only", {{kernel_, {"1"}, {{"value", formula}}}}}},
            {{"out", pointer_to(i64)}, {"p", i64}, {"q", i32}, {"t", TensorFormat{f32, 3}}, {"f", f32}}};
  }

  std::int64_t value_of(const BundleSpec& spec, std::int64_t p = 7, int q = -2) const {
    Bundle(device_, spec).run({}, out_, p, q, Tensor{data_, {4, 3}, {1, 8}, 2}, 1.5);
    return out_.download<std::int64_t>()[0];
  }
  std::int64_t value_of(const Formula& formula, std::int64_t p = 7, int q = -2) const {
    return value_of(spec_for(formula), p, q);
  }
  std::string refusal_of(const Formula& formula, std::int64_t p = 7) const {
    return error_of([&] { value_of(formula, p); });
  }

  Device device_ = Device::open("sim:gfx942");
  Kernel kernel_ = echo_kernel(device_.target());
  Buffer out_ = device_.allocate(i64, 2);
  Buffer data_ = device_.allocate(f32, 64);
};

TEST_F(Formulas, MeanWhatTheyDoInC) {
  const std::vector<std::pair<Formula, std::int64_t>> cases = {{"1 + p * 3 - 4", 18},
                                                               {"(1 + p) * 3", 24},
                                                               {"20 - p - 3", 10},
                                                               {"p / q", -3},
                                                               {"p % q", 1},
                                                               {"-p % 4", -3},
                                                               {"ceil_div(p, 2)", 4},
                                                               {"ceil_div(-p, 2)", -3},
                                                               {"ceil_div(-p, q)", 4},
                                                               {"round_up(p, 4)", 8},
                                                               {"min(p, 9, q)", -2},
                                                               {"max(q, 3)", 3},
                                                               {"p > 3 && q > 0", 0},
                                                               {"0 && 0 || p", 1},
                                                               {"!p + 1", 1},
                                                               {"q < 0 ? 1 : p < 0 ? 2 : 3", 1},
                                                               {"p <= 7", 1},
                                                               {"p != 7", 0},
                                                               {"\tp\r\n", 7},
                                                               {"compute_units", 304},
                                                               {"t.extents[0]", 1},
                                                               {"t.extents[1] * 10 + t.extents[-1]", 43},
                                                               {"t.strides[0] + t.strides[2]", 8},
                                                               {"t.may_overlap_itself", 0},
                                                               {"out.size", 2},
                                                               {"f.bits", 0x3FC00000}};
  for (const auto& [formula, expected] : cases) EXPECT_EQ(value_of(formula), expected) << formula;
  EXPECT_EQ(value_of("t.address"), data_.address() + 8);
  EXPECT_EQ(value_of("echo.resident_blocks"), device_.load(kernel_).resident_blocks());
}

// Constants are folded and arguments are not, so each random formula is tried both ways.
TEST_F(Formulas, AgreeWithRandomTrees) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  using Term = std::pair<std::string, std::int64_t>;
  const std::function<Term(int)> term = [&](int depth) -> Term {
    if (depth == 0) {
      const auto number = static_cast<std::int64_t>(random() % 9);
      return std::array<Term, 3>{{{"p", 7}, {"q", -2}, {std::to_string(number), number}}}[random() % 3];
    }
    const auto [x, a] = term(depth - 1);
    const auto [y, b] = term(static_cast<int>(random() % depth));
    const std::array<Term, 8> choices = {{{"({0} + {1})", a + b},
                                          {"({0} - {1})", a - b},
                                          {"({0} * {1})", a * b},
                                          {"({1} == 0 ? 0 : {0} / {1})", b == 0 ? 0 : a / b},
                                          {"({1} && {0} % {1})", b != 0 && a % b != 0},
                                          {"min({0}, {1})", std::min(a, b)},
                                          {"({0} >= {1})", a >= b},
                                          {"(-{0})", -a}}};
    const Term& chosen = choices[random() % choices.size()];
    return {fmt::format(fmt::runtime(chosen.first), x, y), chosen.second};
  };
  for (int i = 0; i < 200; ++i) {
    const auto [text, expected] = term(4);
    ASSERT_EQ(value_of(text), expected) << text;
    std::string constant;
    for (const char c : text) constant += c == 'p' ? "7" : c == 'q' ? "(-2)" : std::string(1, c);
    ASSERT_EQ(value_of(constant), expected) << constant;
  }
}

TEST_F(Formulas, AreRefusedWithThePlaceAndTheCause) {
  EXPECT_THAT(refusal_of("p + m"),
              AllOf(HasSubstr("bundle \"echo\": variant \"only\": kernel \"echo\": parameter \"value\""),
                    HasSubstr("\"m\" is unknown; the parameters are (out, p, q, t, f)")));
  const std::vector<std::pair<Formula, std::string>> cases = {
      {"", "a number or a name is missing"},
      {"p +", "at character 4"},
      {"1.5", "an operator is missing"},
      {"p // 2", "a number or a name is missing"},
      {"(p", "\")\" is missing"},
      {"0 < p < 8", "do not chain"},
      {"pow(p, 2)", "the functions are ceil_div, round_up, min, max"},
      {"ceil_div(p, 1, 2)", "\")\" is missing"},
      {"t.extents[3]", "has 3 axes, and no axis 3"},
      {"t.size", "only t.extents, t.strides"},
      {"f + 1", "only f.bits"},
      {"9223372036854775808", "does not fit 64 bits"},
      {std::string(100, '(') + "p", "nested more than 64"},
      {std::string(5000, '1'), "the limit is 4096"},
      {"p / (q + 2)", "divides by zero"},
      {"1 / 0", "divides by zero"},
      {"p * 9223372036854775807", "overflows 64 bits"},
      {"round_up(9223372036854775807, p + 1)", "overflows"}};
  for (const auto& [formula, message] : cases)
    EXPECT_THAT(refusal_of(formula), HasSubstr(message)) << formula;
  EXPECT_THAT(refusal_of("p / -1", INT64_MIN), HasSubstr("overflows"));
  std::string chain = "p";
  for (int i = 0; i < 300; ++i) chain += "+p";
  EXPECT_THAT(refusal_of(chain), HasSubstr("more than 256 operations deep"));
}

TEST_F(Formulas, WorkOutADefinitionOnceAndOnlyIfItIsNeeded) {
  BundleSpec spec = spec_for("d60");
  spec.definitions = {{"unused", "1 / (q + 2)"}, {"d0", "q + 3"}};
  for (int i = 1; i <= 60; ++i)
    spec.definitions.emplace_back(fmt::format("d{}", i), fmt::format("d{0} + d{0}", i - 1));
  EXPECT_EQ(value_of(spec), 1LL << 60);
}

TEST_F(Formulas, KeepEachVariantsDefinitionsApart) {
  BundleSpec spec = spec_for("own");
  spec.variants.push_back(spec.variants[0]);
  spec.variants[0].definitions = {{"own", "p + 1"}};
  spec.variants[0].when = "own > 100";
  spec.variants[1].name = "second";
  spec.variants[1].definitions = {{"own", "p + 2"}};
  EXPECT_EQ(value_of(spec, 7), 9);
  EXPECT_EQ(value_of(spec, 100), 101);
  spec.variants[1].when = "p < 0";
  EXPECT_THAT(error_of([&] { value_of(spec); }),
              HasSubstr("no variant of bundle \"echo\" is for these arguments"));
}

TEST_F(Formulas, PutValuesIntoARequirementsMessage) {
  BundleSpec spec = spec_for("1");
  spec.requirements = {{"p % 2 == 0", "p is {p}, and {p + 1} would do."}};
  EXPECT_EQ(error_of([&] { value_of(spec); }), "p is 7, and 8 would do.");
  EXPECT_EQ(value_of(spec, 8), 1);
}

TEST_F(Formulas, ComeWithASpecThatIsChecked) {
  const auto refusal = [&](const std::function<void(BundleSpec&, BundleLaunch&)>& change) {
    BundleSpec spec = spec_for("1");
    change(spec, spec.variants[0].launches[0]);
    return error_of([&] { value_of(spec); });
  };
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.variants.clear(); }), HasSubstr("1 to 256 variants"));
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.name = "a/b"; }), HasSubstr("cannot name a bundle"));
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.variants.push_back({"only"}); }),
              HasSubstr("two variants"));
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.definitions = {{"p", "1"}}; }),
              HasSubstr("defined twice"));
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.variants[0].zeroed_bytes = "p"; }),
              HasSubstr("depends on no argument"));
  EXPECT_THAT(refusal([](auto& spec, auto&) { spec.variants[0].zeroed_bytes = "8"; }),
              HasSubstr("8 are to be zeroed"));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.blocks.clear(); }), HasSubstr("1 to 3 sides"));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.blocks = {"q"}; }),
              HasSubstr("cannot run a grid of -2"));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.arguments["vaule"] = "1"; }),
              HasSubstr("no parameter \"vaule\""));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.arguments["out"] = "t"; }),
              HasSubstr("is f32 with 3 axes"));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.arguments["out"] = BundleView{"out", "24"}; }),
              HasSubstr("24 bytes into 2 elements"));
  EXPECT_THAT(refusal([](auto&, auto& launch) { launch.kernel = echo_kernel(Target::named("sm_90a")); }),
              HasSubstr("was built for sm_90a"));
}

// Counts its blocks in the workspace. The last to arrive adds `count` to each of `sums`, and leaves the
// counter at 0.
Kernel counting_kernel(const Target& target) {
  const Builder b("counting", target, {.threads = 1});
  const TensorParam sums = b.tensor_param("sums", {i32, 1});
  const Value counter = b.param("counter", pointer_to(i32));
  b.when(b.atomic(AtomicOp::add, counter, 1, {Order::acq_rel}) == b.grid_size() - 1, [&] {
    b.store(counter, 0);
    b.for_range(0, sums.extents[0],
                [&](const Value& i) { b.store(sums.data + i, b.load(sums.data + i) + b.grid_size()); });
  });
  return b.finish();
}

class Bundles : public OnDevice {
 protected:
  // The second launch takes the elements from the `skip`th on.
  [[nodiscard]] BundleSpec twice() const {
    const BundleLaunch all{counting_kernel(target()), {"blocks"}, {{"counter", BundleView()}}};
    BundleLaunch rest = all;
    rest.arguments["sums"] = BundleView{"sums", "4 * skip", {"2"}, {"1"}};
    return {"twice",
            {{.name = "only", .launches = {all, rest}, .workspace_bytes = "16", .zeroed_bytes = "4"}},
            {{"sums", TensorFormat{i32, 1}}, {"blocks", i32}, {"skip", i32}}};
  }
  [[nodiscard]] Tensor zeros() const { return Tensor::dense(device().upload(std::vector<int>(3)), {3}); }
};

TEST_P(Bundles, TakeTheParametersThatTheirKernelsLack) {
  const Bundle bundle(device(), {"echo", {{"only", {{echo_kernel(target()), {"ceil_div(value, 4)"}}}}}});
  ASSERT_EQ(bundle.parameters().size(), 2);
  const Buffer out = device().allocate(i64, 2);
  bundle.run({}, out, 9);
  EXPECT_THAT(out.values(), ElementsAre(9, 3));
  EXPECT_THAT(error_of([&] { bundle.run({}, out); }), HasSubstr("takes 2 arguments (out, value), not 1"));
  EXPECT_THAT(error_of([&] { bundle.run({}, 1, 1); }), HasSubstr("\"out\", must be a Buffer, not a number"));
  EXPECT_THAT(error_of([&] { bundle.run({}, out.as(u64), 1); }), HasSubstr("must hold i64, not u64"));
  EXPECT_THAT(error_of([&] { bundle.run({}, out, 1.5); }),
              HasSubstr("\"value\" is 1.5, which does not fit i64"));
}

TEST_P(Bundles, ZeroTheirOwnWorkspaceOrTheCallers) {
  const Bundle bundle(device(), twice());
  const Tensor sums = zeros();
  const Buffer dirty = device().upload(std::vector<int>(4, -1));
  EXPECT_EQ(bundle.workspace_bytes(std::array<Argument, 3>{sums, 1, 1}), 16);
  bundle.run({}, sums, 5, 1);
  bundle.run({.workspace = dirty}, sums, 2, 0);
  EXPECT_THAT(sums.buffer.values(), ElementsAre(9, 14, 12));
  EXPECT_THAT(error_of([&] { bundle.run({.workspace = dirty.slice(0, 1)}, sums, 2, 0); }),
              HasSubstr("16 bytes"));
}

// Runs are remembered, so each of these differs from an earlier one in a single thing.
TEST_P(Bundles, TellNearlyEqualRunsApart) {
  BundleSpec spec = twice();
  spec.variants[0].workspace_bytes = "16 * blocks";
  const Bundle bundle(device(), spec);
  const Buffer memory = device().upload(std::vector<int>(6));
  const Tensor first{memory, {2}, {1}};
  for (int pass = 0; pass < 2; ++pass) {
    bundle.run({}, first, 1, 0);
    bundle.run({}, first, 10, 0);
    bundle.run({}, first, 10, 2);
    bundle.run({}, Tensor{memory, {3}, {1}}, 1, 0);
    bundle.run({}, Tensor{memory, {2}, {1}, 4}, 1, 0);
    bundle.run({}, Tensor{memory.slice(4, 2), {2}, {1}}, 1, 0);
    for (const Tensor& bad :
         {Tensor{memory, {2}, {2}}, Tensor{memory.slice(0, 1), {2}, {1}}, Tensor{memory.as(u32), {2}, {1}}})
      error_of([&] { bundle.run({}, bad, 1, 0); });
    error_of([&] { bundle.run({}, first, 1.0, 0); });
  }
  EXPECT_THAT(memory.values(), ElementsAre(68, 68, 22, 20, 8, 8));
  spec.variants[0].launches.pop_back();
  Bundle(device(), spec).run({}, first, 1, 0);
  EXPECT_EQ(memory.values()[0], 69);
}

// A bundle that has never run has nothing to remember.
TEST_P(Bundles, DoWithMovedArgumentsWhatAFreshBundleDoes) {
  BundleSpec spec = twice();
  spec.parameters.push_back({"other", pointer_to(i32)});
  spec.definitions = {{"place", "sums.address / 4 % 4"}};
  spec.requirements = {{"sums.address != other.address", "they overlap"}};
  BundleVariant aligned = spec.variants[0];
  aligned.name = "aligned";
  aligned.when = "place == 0";
  aligned.launches[1].arguments["sums"] = BundleView{"other", "4 * (other.size - 2)", {"2"}, {"1"}};
  spec.variants[0].launches[0].blocks = {"blocks + place / 2"};
  spec.variants.insert(spec.variants.begin(), aligned);
  const Bundle used(device(), spec);

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const Buffer memory = device().allocate(i32, 16);
  const Buffer scratch = device().allocate(i32, 16);
  std::set<std::string> outcomes;
  for (int attempt = 0; attempt < 150; ++attempt) {
    const Tensor sums{memory.slice(below(8), 4 + below(4)), {2}, {1}, below(5) - 1};
    const std::array<Argument, 4> arguments = {sums, below(2), 2, memory.slice(below(4), 2 + below(2))};
    const BundleRunOptions options{.workspace = below(3) == 0 ? scratch.slice(4 * below(4), 4) : Buffer()};
    const auto outcome = [&](const Bundle& bundle) {
      device().wrap_stream().fill(memory, 0);
      try {
        bundle.run(options, std::span<const Argument>(arguments));
      } catch (const Error& error) {
        return std::string(error.what());
      }
      return testing::PrintToString(memory.values());
    };
    const std::string got = outcome(used);
    ASSERT_EQ(got, outcome(Bundle(device(), spec))) << "attempt " << attempt;
    outcomes.insert(got);
  }
  EXPECT_THAT(outcomes, testing::IsSupersetOf(
                            {HasSubstr("they overlap"), HasSubstr("does not fit"), HasSubstr("2, 2")}));
}

// The GPU is far behind, so each run is queued while the earlier ones still wait with their own arguments.
TEST_P(Bundles, KeepTheArgumentsOfRunsThatAreStillQueued) {
  const int runs = device().is_simulated() ? 20 : 3000;
  const Bundle bundle(device(), twice());
  const Buffer memory = device().upload(std::vector<int>(3L * runs));
  const Stream stream = device().create_stream();
  std::vector<double> expected;
  for (int run = 0; run < runs; ++run) {
    const double blocks = run % 7 * (device().is_simulated() ? 1 : 1000);
    bundle.run({stream}, Tensor{memory, {3}, {1}, 3L * run}, static_cast<int>(blocks), 1);
    expected.insert(expected.end(), {blocks, 2 * blocks, 2 * blocks});
  }
  EXPECT_EQ(memory.values(), expected);
}

TEST_P(Bundles, ShareAStreamAmongThreads) {
  const Bundle bundle(device(), twice());
  const Stream stream = device().create_stream();
  const std::array sums = {zeros(), zeros()};
  const auto work = [&](int thread) {
    for (int i = 0; i < 200; ++i) bundle.run({stream}, sums.at(thread), 1 + thread, 1);
  };
  std::thread other(work, 1);
  work(0);
  other.join();
  EXPECT_THAT(sums[0].buffer.values(), ElementsAre(200, 400, 400));
  EXPECT_THAT(sums[1].buffer.values(), ElementsAre(400, 800, 800));
}

TEST_P(Bundles, RunManyLaunches) {
  BundleSpec spec = twice();
  spec.variants[0].launches.resize(9, spec.variants[0].launches[0]);
  const Tensor sums = zeros();
  Bundle(device(), spec).run({}, sums, 1, 1);
  EXPECT_THAT(sums.buffer.values(), ElementsAre(8, 9, 9));
}

TEST_P(Bundles, RunNothingIfALaterLaunchIsRefused) {
  const Tensor sums = zeros();
  EXPECT_THAT(error_of([&] { Bundle(device(), twice()).run({}, sums, 5, 2); }),
              HasSubstr("does not fit its buffer"));
  EXPECT_THAT(sums.buffer.values(), Each(0));
}

TEST_P(Bundles, StartAfreshAfterARunThatFaulted) {
  if (!device().is_simulated()) GTEST_SKIP() << "a GPU runs nothing after a fault";
  const Builder b("spoil", target(), {.threads = 1});
  const Value counter = b.param("counter", pointer_to(i32));
  b.when(b.param("skip", i32) == 0, [&] {
    b.store(counter, 77);
    b.store(counter + 100000, 0);
  });
  BundleSpec spec = twice();
  std::vector<BundleLaunch>& launches = spec.variants[0].launches;
  launches.insert(launches.begin(), {b.finish(), {"1"}, {{"counter", BundleView()}}});
  const Bundle bundle(device(), spec);
  const Tensor sums = zeros();
  error_of([&] { bundle.run({}, sums, 5, 0); }, Error::Kind::fault);
  bundle.run({}, sums, 5, 1);
  EXPECT_THAT(sums.buffer.values(), ElementsAre(5, 10, 10));

  // The second graph takes over the workspace of the first.
  const Stream stream = device().create_stream();
  const auto replay = [&](int skip) {
    stream.launch(stream.capture([&] { bundle.run({stream}, sums, 5, skip); }));
  };
  error_of([&] { replay(0); }, Error::Kind::fault);
  replay(1);
  EXPECT_THAT(sums.buffer.values(), ElementsAre(10, 20, 20));
}

TEST_P(Bundles, RunFromManyThreadsAndInGraphs) {
  const Bundle bundle(device(), twice());
  const std::array sums = {zeros(), zeros()};
  const auto work = [&](const Tensor& own) {
    const Stream stream = device().create_stream();
    const Graph graph = stream.capture([&] { bundle.run({stream}, own, 3, 1); });
    for (int i = 0; i < 10; ++i) {
      stream.launch(graph);
      bundle.run({stream}, own, 2, 1);
    }
    stream.synchronize();
  };
  std::thread other(work, sums[0]);
  work(sums[1]);
  other.join();
  for (const Tensor& own : sums) EXPECT_THAT(own.buffer.values(), ElementsAre(50, 100, 100));
}

WAVESMITH_TEST_ON(Bundles, "sim:sm_90a", "emu:gfx942", "cuda", "hip");

}  // namespace
}  // namespace wavesmith::test
