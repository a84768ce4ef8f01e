// The library's kernels as bundles, users' own through the tuner, and what the first release stored.
#include <set>

#include <fmt/core.h>

#include "common/scratch_folder.hpp"
#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

class BundledKernels : public OnDevice {
 protected:
  // Through a folder, wherever machine code can run.
  [[nodiscard]] Bundle load(const BundleSpec& spec) const {
    if (device().name().starts_with("sim:")) return {device(), spec};
    const ScratchFolder folder;
    save_bundle(spec, folder.path());
    return Bundle::open(device(), folder.path());
  }

  // Makes the bundle from the first problem that it is given, but for an M of `bundled_m`.
  [[nodiscard]] auto through_bundle(std::optional<Bundle>& bundle, std::int64_t bundled_m,
                                    std::set<std::string>* variants = nullptr) const {
    return [=, this, &bundle](GemmSpec spec, const GemmOptions& options, const GemmArguments& given) {
      spec.m = bundled_m;
      if (!bundle) bundle = load(gemm_bundle(target(), spec, options));
      const std::map<std::string, Argument> by_name = {
          {"a", given.a},
          {"b", given.b},
          {"c", given.c},
          {"alpha", given.alpha},
          {"beta", given.beta},
          {"bias", given.bias},
          {"a_scales", given.a_scales.values},
          {"b_scales", given.b_scales.values},
          {"input0", given.inputs.empty() ? Tensor() : given.inputs[0]},
          {"group_sizes", given.group_sizes}};
      std::vector<Argument> arguments;
      for (const Parameter& parameter : bundle->parameters()) arguments.push_back(by_name.at(parameter.name));
      if (variants != nullptr) variants->insert(bundle->variant_for(arguments));
      bundle->run({}, arguments);
    };
  }

  [[nodiscard]] bool is_emulated() const { return device().name().starts_with("emu:"); }
  // One configuration for every M, which is quick to compile.
  const GemmOptions one_kernel_ = {.schedule = GemmSchedule::persistent, .tile_m = 64, .tile_n = 128};
};

TEST_P(BundledKernels, GemmKeepsAlphaInF64) {
  std::optional<Bundle> bundle;
  EXPECT_TRUE((GemmProblem{.m = 9,
                           .n = 7,
                           .k = 5,
                           .input = f64,
                           .output = f64,
                           .alpha = 1 + 0x1p-40,
                           .options = {.tile_m = 32, .tile_n = 32},
                           .run = through_bundle(bundle, 9)}
                   .is_exact_on(device())));
}

TEST_P(BundledKernels, GemmRefusesAFactorThatRoundsToZero) {
  const Tensor one = filled(device(), f32, 1, 1, 1);
  const Tensor c = filled(device(), f32, 1, 1, 5);
  const Bundle bundle = load(gemm_bundle(target(), GemmSpec::of({.a = one, .b = one, .c = c, .beta = 1})));
  const auto run = [&](double alpha, double beta) {
    bundle.run({}, std::vector<Argument>{one, one, c, Literal(alpha), Literal(beta)});
  };
  run(0, 1);  // The next run's arguments have the same bits in f32.
  EXPECT_THAT(error_of([&] { run(1e-60, 1); }),
              testing::HasSubstr("\"alpha\" is so small that it is 0 in f32"));
  EXPECT_THAT(error_of([&] { run(1, -1e-60); }),
              testing::HasSubstr("\"beta\" is so small that it is 0 in f32"));
  EXPECT_TRUE(all_equal(c.buffer, 5));
}

TEST_P(BundledKernels, GemmRunsAnyM) {
  // N and K only guide its choices too.
  std::optional<Bundle> bundle = load(gemm_bundle(target(), GemmSpec::dense(4096, 2048, 4096, bf16, f32)));
  std::set<std::string> variants;
  for (const std::int64_t m : {16, 1, 0, 9, 33, 130, 515, device().is_simulated() ? 2 : 9001}) {
    const GemmProblem problem{.m = m, .n = 64, .k = 1024, .run = through_bundle(bundle, 4096, &variants)};
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
  EXPECT_GE(variants.size(), 4);
}

TEST_P(BundledKernels, GemmRunsAnyMWhereMIsContiguous) {
  std::optional<Bundle> bundle;
  for (const std::int64_t m : {64, 1, 37, 72, 128}) {
    const GemmProblem problem{.m = m,
                              .n = 64,
                              .k = 64,
                              .a = {.transposed = true},
                              .c = {.transposed = true},
                              .options = one_kernel_,
                              .run = through_bundle(bundle, 64)};
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
}

TEST_P(BundledKernels, GemmKeepsEveryFeature) {
  if (is_emulated() && !is_long_run()) GTEST_SKIP() << "for a long run";
  const std::vector<GemmProblem> problems = {{.m = 20,
                                              .n = 33,
                                              .k = 517,
                                              .batches = 2,
                                              .b = {.one_batch = true},
                                              .bias = bf16,
                                              .alpha = 2,
                                              .beta = -1,
                                              .options = {.splits = 2, .fix_up = GemmFixUp::second_kernel}},
                                             {.m = 70,
                                              .n = 256,
                                              .k = 384,
                                              .batches = 2,
                                              .input = narrowest_input(target()),
                                              .a_scaling = Scaling::row_block,
                                              .b_scaling = Scaling::block},
                                             {.m = 50,
                                              .n = 128,
                                              .k = 64,
                                              .batches = 3,
                                              .bias = f32,
                                              .has_epilogue = true,
                                              .gated = true,
                                              .group_sizes = {7, 0, 40}}};
  for (GemmProblem problem : problems) {
    std::optional<Bundle> bundle;
    problem.run = through_bundle(bundle, problem.m);
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
}

TEST_P(BundledKernels, GemmRefusesWhatAPlanWould) {
  GemmSpec spec = GemmSpec::dense(64, 64, 64, bf16, bf16);
  spec.bias = f32;
  const Bundle bundle = load(gemm_bundle(target(), spec, one_kernel_));
  const auto ones = [&](std::int64_t rows, std::int64_t columns) {
    return filled(device(), bf16, rows, columns, 1);
  };
  const Tensor a = ones(64, 64), b = ones(64, 64).transposed(), c = ones(64, 64);
  const Buffer bias = filled(device(), f32, 1, 64, 5).buffer;
  const auto refusal = [&](const auto&... arguments) {
    return error_of([&] { bundle.run({}, arguments...); });
  };
  EXPECT_THAT(refusal(a, ones(64, 32).transposed(), c, 1, bias),
              HasSubstr("axis \"k\" of \"b\" must be 64, and it is 32"));
  EXPECT_THAT(refusal(a, b, ones(63, 64), 1, bias),
              HasSubstr("axis \"m\" of \"c\" must be 64, and it is 63"));
  EXPECT_THAT(refusal(a, b, c, 1, bias.slice(0, 63)),
              HasSubstr("\"bias\" must have 64 elements, [groups, n]; it has 63"));
  EXPECT_THAT(refusal(a, b, a, 1, bias), HasSubstr("\"c\" overlaps \"a\""));
  EXPECT_THAT(refusal(a, b, Tensor{c.buffer, {64, 64}, {8, 1}}, 1, bias), HasSubstr("overlap"));
  EXPECT_THAT(refusal(a, ones(64, 64), c, 1, bias), HasSubstr("must be contiguous along axis 1"));
  bundle.run({}, a, b, c, 1, bias);
  EXPECT_TRUE(all_equal(c.buffer, 69));
}

TEST_P(BundledKernels, AttentionGivesAPlansBits) {
  const auto random = [&](std::int64_t heads, std::int64_t length, unsigned seed) {
    return Tensor::dense(normal_random(device(), heads * length, 64, seed).buffer, {1, heads, length, 64});
  };
  const AttentionOptions options{.causal = Causal::last_key};
  const AttentionSpec spec{.head_size = 64, .queries = 70};
  const Bundle bundle = load(attention_bundle(target(), spec, options));
  const AttentionPlan plan(device(), spec, options);
  const Tensor q = random(4, 70, 1), planned = random(4, 70, 2), bundled = random(4, 70, 3);
  for (const std::int64_t keys : {90, 0}) {
    const Tensor k = random(2, keys, 4), v = random(2, keys, 5);
    plan.run({q, k, v, planned, 0.25F});
    bundle.run({}, q, k, v, bundled, 0.25F, Buffer());
    EXPECT_EQ(bundled.buffer.values(), planned.buffer.values());
  }
  const auto refusal = [&](const auto&... arguments) {
    return error_of([&] { bundle.run({}, arguments...); });
  };
  const Tensor three = random(3, 8, 6);
  EXPECT_THAT(refusal(q, three, three, bundled, 1, Buffer()),
              HasSubstr("axis \"heads\" of \"q\" must be a multiple of \"kv_heads\", and 3 KV heads cannot "
                        "be shared evenly among 4"));
  EXPECT_THAT(refusal(q, q, three, bundled, 1, Buffer()),
              HasSubstr("axis \"kv_heads\" of \"v\" must be 4, and it is 3"));
  EXPECT_THAT(refusal(q, q, q, q, 1, Buffer()), HasSubstr("same memory"));
  EXPECT_THAT(refusal(q, q, q, bundled, -1, Buffer()),
              HasSubstr("this plan was made for a positive scale, of at least 1e-30"));
  EXPECT_THAT(refusal(q, q, q, bundled, 1, device().allocate(f32, 3)),
              HasSubstr("\"log_sum_exp\" must have 280 elements, [batch, heads, queries]; it has 3"));
}

TEST_P(BundledKernels, GemmTakesEachTunedM) {
  const ScratchFolder folder;
  const TuningFile file(folder / "tuning.json");
  const auto spec_for = [](std::int64_t m, std::int64_t n = 128) {
    return GemmSpec::dense(m, n, 128, bf16, f32);
  };
  file.store(device(), spec_for(48), {.band = 77});
  file.store(device(), spec_for(96, 256), {.band = 78});
  std::string names;
  for (const BundleVariant& variant : gemm_bundle(device(), spec_for(1024), file).variants)
    names += variant.name + "\n";
  EXPECT_THAT(names,
              AllOf(testing::ContainsRegex("m <= 48: [^\n]*band=77"), testing::Not(HasSubstr("band=78"))));
}

// y += x, where each thread also spins `waste` times.
BundleVariant adding(const Target& target, int waste, const Formula& when = "1") {
  const Builder b("add", target, {.threads = 64});
  const Value x = b.param("x", pointer_to(f32)), y = b.param("y", pointer_to(f32));
  const Value i = b.global_thread_id();
  Var value = b.var(b.load(x + i));
  b.for_range(0, waste, [&](const Value&) { value = sqrt(value * value); });
  b.store(y + i, b.load(y + i) + value);
  return {fmt::format("waste {}", waste), {{b.finish(), {"x.size / 64"}}}, when};
}

TEST_P(BundledKernels, TuningOwnVariantsSpoilsNothing) {
  const ScratchFolder folder;
  const TuningFile file(folder / "tuning.json");
  const BundleSpec spec{"add",
                        {adding(target(), 1, "x.size > 1000"), adding(target(), 2000), adding(target(), 0)}};
  const Buffer x = device().upload(std::vector<float>(128, 1)),
               y = device().upload(std::vector<float>(128, 2));
  const std::array<Argument, 2> like = {x, y};
  const VariantTuneResult result = tune_variants(device(), spec, like, {.file = file});
  EXPECT_THAT(y.values(), Each(2));
  ASSERT_EQ(result.timings.size(), 2);
  EXPECT_THAT(result.refusals.at("waste 1"), HasSubstr("no variant"));
  EXPECT_EQ(result.is_stored, !device().is_simulated());
  EXPECT_EQ(result.winner.name, device().is_simulated()
                                    ? "waste 2000"
                                    : std::ranges::min(result.timings, {}, &VariantTiming::seconds).name);
  EXPECT_EQ(file.find(device(), spec, like).has_value(), result.is_stored);

  file.store(device(), spec, like, "waste 0");
  EXPECT_EQ(file.find(device(), spec, like).value().name, "waste 0");
  EXPECT_FALSE(file.find(device(), spec, std::array<Argument, 2>{x.slice(0, 64), y}));
  EXPECT_FALSE(file.find(device(), {"add", {spec.variants[2]}}, like));
  EXPECT_THAT(error_of([&] { tune_variants(device(), spec, std::span(like).first(1), {.file = file}); }),
              HasSubstr("takes 2 arguments"));
}

TEST_P(BundledKernels, TuningRefusesVariantsThatDisagree) {
  BundleVariant lazy = adding(target(), 0);
  lazy.launches[0].blocks = {"1"};
  const BundleSpec spec{"add", {adding(target(), 1), lazy}};
  const std::array<Argument, 2> like = {device().upload(std::vector<float>(128, 1)),
                                        device().upload(std::vector<float>(128, 2))};
  EXPECT_THAT(error_of([&] { tune_variants(device(), spec, like, {.file = {}}); }),
              HasSubstr("\"waste 1\" and \"waste 0\" leave 3 and 2 in element 64 of argument 2"));
  EXPECT_EQ(tune_variants(device(), spec, like, {.file = {}, .tolerance = {}}).timings.size(), 2);
}

// y[i] = value(i, y[i]), for the first `count` of 64.
BundleVariant storing(const Target& target, Scalar element, int count,
                      const std::function<Value(const Value&, const Value&)>& value) {
  static int made = 0;
  const Builder b("store", target, {.threads = 64});
  const Value y = b.param("y", pointer_to(element)), i = b.thread_id();
  b.store_if(i < count, y + i, value(i, b.load(y + i)));
  return {fmt::format("variant {}", ++made), {{b.finish(), {"1"}}}};
}

TEST_P(BundledKernels, TuningComparesEachElement) {
  const auto tune = [&](const Buffer& y, const BundleVariant& one, const BundleVariant& other) {
    tune_variants(device(), {"store", {one, other}}, std::array<Argument, 1>{y}, {.file = {}});
  };
  const auto plus = [&](std::int64_t amount) {
    return storing(target(), i64, 64, [=](const Value&, const Value& y) { return y + amount; });
  };
  EXPECT_THAT(
      error_of([&] { tune(device().upload(std::vector<std::int64_t>(64, 1LL << 60)), plus(0), plus(100)); }),
      HasSubstr("leave 1152921504606846976 and 1152921504606847076"));

  // The first `large` elements become 100, and the others `small`.
  const auto filling = [&](int count, int large, float small) {
    return storing(target(), f32, count, [=](const Value& i, const Value& y) {
      return select(i < large, cast(i * 0, y.type().element) + 100.0F, small);
    });
  };
  const Buffer zeros = device().upload(std::vector<float>(64, 0));
  EXPECT_THAT(error_of([&] { tune(zeros, filling(64, 1, 1), filling(1, 1, 1)); }),
              HasSubstr("leave 1 and 0"));
  EXPECT_THAT(error_of([&] { tune(zeros, filling(64, 63, 1), filling(63, 63, 1)); }),
              HasSubstr("only one of them"));
  EXPECT_NO_THROW(tune(zeros, filling(64, 63, 0.001F), filling(64, 63, 0)));  // As where terms cancel.

  const auto nudging = [&](int count) {
    return storing(target(), f32, count, [](const Value&, const Value& y) { return y + 0.001F; });
  };
  EXPECT_THAT(error_of([&] { tune(device().upload(std::vector<float>(64, 1)), nudging(64), nudging(8)); }),
              HasSubstr("only one of them"));
}

WAVESMITH_TEST_ON(BundledKernels, "sim:sm_90a", "emu:gfx950", "cuda", "hip");

}  // namespace
}  // namespace wavesmith::test
