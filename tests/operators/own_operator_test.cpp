// An operator that is registered from outside the library gets all that the library's have.
#include <cmath>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct FoldSpec {
  std::int64_t columns = 0;
  std::int64_t rows = 0;

  void fields(auto visit) {
    visit("columns", columns);
    visit("rows", rows);
  }
};

// y[i, j] = gain · (x[i, j] ± x[i, j + columns / 2]). With `threads=16`, it is wrong.
Operator define_fold(std::vector<std::string> configurations = {"threads=64", "threads=128"}) {
  Operator op{.name = "fold", .description = "Adds the halves of each row."};
  Signature& s = op.signature;
  s.dtype("dtype", {f32, f16});
  s.input("x", {"rows", "columns"}, "dtype", "The input.").contiguous_rows().at_least(1);
  s.output("y", {"rows", {"half", "columns / 2"}}, "dtype", "The result.").contiguous_rows().at_least(1);
  s.real("gain", 1, "Multiplies the result.").at_run_time().within(-8, 8);
  s.flag("subtracts", false, "Subtracts instead.");
  s.require("columns % 2 == 0 && columns <= 128",
            "axis \"columns\" of \"x\" must be even and at most 128, not {columns}.");
  s.shardings = {{{"rows"}, "!subtracts"}};
  op.specialize = [](const Call& call) {
    return Specialization(call, FoldSpec{call.axis("columns"), call.axis("rows")});
  };
  op.guides = {"rows"};
  op.shared_plan = [](const Specialization& spec, std::int64_t rows) {
    return Specialization(spec, FoldSpec{spec.as<FoldSpec>().columns, ceil_div(rows, 10) * 10});
  };
  const auto build = [](const Target& target, const Specialization& spec, const Settings& configuration) {
    const int threads = configuration.get<int>("threads");
    const Builder b("fold", target, {.threads = std::max(threads, 64)});
    const TensorParam x = b.tensor_param("x", {spec.dtype("x")});
    const TensorParam y = b.tensor_param("y", {spec.dtype("y")});
    const Value gain = b.param("gain", f32);
    const Value row = cast(b.block_id(), i64);
    const std::int64_t half = spec.as<FoldSpec>().columns / 2;
    b.when(b.thread_id() < std::min<std::int64_t>(half, threads), [&] {
      const Value from = x.data + row * x.strides[0] + b.thread_id();
      const Value sum =
          cast(b.load(from), f32) + cast(b.load(from + half), f32) * (spec.flag("subtracts") ? -1 : 1);
      b.store(y.data + row * y.strides[0] + b.thread_id(), cast(sum * gain, spec.dtype("y")));
    });
    return std::vector<BundleVariant>{{"usual", {{b.finish(), {"rows"}}}}};
  };
  op.implementations = {
      {.name = "with MX", .needs = {Feature::mx_products}, .rank = among(configurations), .build = build},
      {.name = "plain", .rank = among(configurations), .build = build}};
  op.reference.samples = {"rows=3 columns=100", "rows=2 columns=6 dtype=f16 gain=2 subtracts=1"};
  op.reference.compute = [](const Call& call, Comparison& comparison) {
    const HostTensor& x = comparison.input("x");
    const std::int64_t half = call.axis("columns") / 2;
    for (std::int64_t i = 0; i < call.axis("rows"); ++i) {
      for (std::int64_t j = 0; j < half; ++j) {
        const double y = call.number("gain") * (x(i, j) + (call.flag("subtracts") ? -1 : 1) * x(i, j + half));
        comparison.expect("y", {i, j}, {y, 0x1p-22 * std::abs(y)});
      }
    }
  };
  return op;
}

class OwnOperator : public OnDevice {
 protected:
  [[nodiscard]] Call call_with(const std::vector<float>& x, std::int64_t rows = 1) const {
    return Call(fold_)
        .set("x", Tensor::dense(device().upload(x), {rows, std::ssize(x) / rows}))
        .allocate_outputs(device());
  }
  [[nodiscard]] Call sample(const std::string& settings) const {
    return with_sample_data(device(), sample_call(fold_, target(), Settings::parse(settings)));
  }

  const Operator& fold_ = register_operator(define_fold());
};
WAVESMITH_TEST_ON(OwnOperator, "sim:sm_90a", "emu:gfx950", "cuda", "hip");

TEST_P(OwnOperator, RunsByNameAndMatchesItsReference) {
  EXPECT_EQ(&operator_named("fold"), &fold_);
  Call call = call_with({1, 2, 30, 40});
  const Plan plan(device(), call);
  EXPECT_EQ(plan.implementation().name, target().has(Feature::mx_products) ? "with MX" : "plain");
  plan.run(call.set("gain", 2));
  EXPECT_THAT(call.tensor("y").buffer.values(), ElementsAre(62, 84));
  for (const Settings& settings : samples_for(fold_, target())) {
    const Call filled = sample(settings.to_string());
    EXPECT_EQ(verify(device(), filled, [&] { PlanCache::shared().run(device(), filled); }).wrong, 0);
  }
}

TEST_P(OwnOperator, VerifyingSeesSkippedWorkAndAChangedInput) {
  const Call call = sample("rows=40 columns=8");
  const Plan plan(device(), call);
  plan.run(call);
  EXPECT_EQ(verify(device(), call, [] {}).wrong, 160);
  const auto spoil_input = [&] {
    plan.run(call);
    device().wrap_stream().fill(call.tensor("x").buffer, 0);
  };
  EXPECT_THAT(error_of([&] { verify(device(), call, spoil_input); }, Error::Kind::fault),
              HasSubstr("changed \"x\""));

  Operator sampled = define_fold();
  sampled.reference.compute = [](const Call&, Comparison& comparison) {
    comparison.expect("y", {0, 0}, {0});
  };
  const Call other = Call(register_operator(sampled)).set("x", call.tensor("x")).set("y", call.tensor("y"));
  const auto first_row_alone = [&] { device().wrap_stream().fill(call.tensor("y").buffer.slice(0, 4), 0); };
  EXPECT_THAT(error_of([&] { verify(device(), other, first_row_alone); }, Error::Kind::fault),
              HasSubstr("element 4 of \"y\" was never written"));
}

TEST(OwnOperatorDefinition, EachAxisNeedsASourceAndEachDefaultItsRange) {
  const auto changed = [](const std::function<void(Signature&)>& change) {
    Operator op = define_fold();
    change(op.signature);
    return error_of([&] { Call(register_operator(op)).declare("x", f32, {2, 4}).declare_outputs(); });
  };
  EXPECT_THAT(changed([](Signature& s) { s.input("w", {"rows", "depth"}, "f32", "").dense().optional(); }),
              HasSubstr("only dense tensors of several axes have the axis \"depth\""));
  EXPECT_THAT(changed([](Signature& s) { s.output("z", {"bins"}, "f32", ""); }),
              HasSubstr("\"z\" must be given"));
  EXPECT_THAT(changed([](Signature& s) { s.real("g", 5, "").within(0, 1); }),
              HasSubstr("must lie from 0 to 1"));
}

TEST_P(OwnOperator, APlanRefusesWhatItWasNotMadeFor) {
  Call call = call_with({1, 2, 30, 40});
  const Plan plan(device(), call);
  plan.run(call_with({1, 2, 3, 4, 5, 6, 7, 8}, 2));
  EXPECT_THAT(error_of([&] { plan.run(call_with({1, 2})); }),
              HasSubstr("made for a \"columns\" of 4, and here it is 2"));
  EXPECT_THAT(error_of([&] { plan.run(Call(call).set("subtracts", true)); }),
              HasSubstr("made for subtracts=0"));
  EXPECT_THAT(error_of([&] { call.set("gain", 9); }), HasSubstr("\"gain\" must lie from -8 to 8"));
  EXPECT_THAT(error_of([&] { call.set("gain", NAN); }), HasSubstr("\"gain\" must lie from -8 to 8"));
  EXPECT_THAT(error_of([&] { call.set("subtracts", 0.5); }), HasSubstr("must be true or false, not 0.5"));
  EXPECT_THAT(error_of([&] { call.set("gian", 1); }), HasSubstr("The arguments are x, y, gain, subtracts"));
  EXPECT_THAT(error_of([&] { std::ignore = call_with({1, 2, 3}); }),
              HasSubstr("must be even and at most 128, not 3"));
  EXPECT_THAT(error_of([&] { Plan(device(), call, Settings::parse("threads=7")); }),
              HasSubstr("threads=64; threads=128"));
}

TEST_P(OwnOperator, ItsBundleChecksTheSignature) {
  const Call call = call_with({1, 2, 30, 40});
  const Bundle bundle(device(), operator_bundle(target(), specialize(call)));
  const Tensor x = call.tensor("x"), y = call.tensor("y");
  bundle.run({}, x, y, -8.0);
  EXPECT_THAT(y.buffer.values(), ElementsAre(-248, -336));
  for (const double gain : {-8.5, 8.5, double{NAN}, -double{NAN}})
    EXPECT_EQ(error_of([&] { bundle.run({}, x, y, gain); }), "\"gain\" must lie from -8 to 8.");
  EXPECT_THAT(error_of([&] { bundle.run({}, x, x, 1.0); }),
              HasSubstr("axis \"half\" of \"y\" must be 2, and it is 4"));
}

TEST_P(OwnOperator, AWrongWinnerIsNotStored) {
  const Operator& flawed = register_operator(define_fold({"threads=16"}));
  const ScratchFolder folder;
  const TuningFile file(folder.path() + "/tuning.json");
  const Call call =
      with_sample_data(device(), sample_call(flawed, target(), Settings::parse("rows=3 columns=100")));
  // The caller's output holds the right result, which must not hide the elements that the winner skips.
  Plan(device(), Call(fold_).set("x", call.tensor("x")).set("y", call.tensor("y")))
      .run(Call(fold_).set("x", call.tensor("x")).set("y", call.tensor("y")));
  EXPECT_THAT(error_of([&] { tune(device(), call, {.file = file}); }, Error::Kind::fault),
              HasSubstr("wrong result with \"threads=16\": element (0, 16) of \"y\""));
  EXPECT_THAT(file.keys(device()), testing::IsEmpty());
}

TEST_P(OwnOperator, NearSizesShareAPlanAndOldOnesAreDropped) {
  const PlanCache cache({.capacity = 2, .plans_at_once = 1});
  const auto made_after = [&](int rows) {
    cache.run(device(), sample("columns=4 rows=" + std::to_string(rows)));
    return cache.counts().plans_made;
  };
  EXPECT_THAT((std::array{made_after(1), made_after(10), made_after(11), made_after(1), made_after(21),
                          made_after(1), made_after(11)}),
              ElementsAre(1, 1, 2, 2, 3, 3, 4));
}

TEST_P(OwnOperator, ASecondSizeBringsItsNeighbours) {
  const PlanCache cache({.plans_at_once = 4});
  for (int rows = 1; rows <= 90; rows += 5)
    cache.run(device(), sample("columns=4 rows=" + std::to_string(rows)));
  EXPECT_EQ(cache.counts().plans_made, 9);
  EXPECT_EQ(cache.counts().waits, 3);
}

TEST_P(OwnOperator, NothingWaitsAfterCompilingAhead) {
  const PlanCache cache({.capacity = 1, .plans_at_once = 1});
  cache.run(device(), sample("columns=8 rows=1"));
  std::vector<std::pair<int, int>> told;
  EXPECT_EQ(cache.compile_ahead([&] { cache.run(device(), sample("columns=4 rows=15")); }, 41,
                                [&](int done, int total) { told.emplace_back(done, total); }),
            4);
  EXPECT_EQ(told.front(), std::pair(0, 4));
  EXPECT_EQ(told.back(), std::pair(4, 4));
  const std::int64_t waits = cache.counts().waits;
  for (int rows = 1; rows <= 41; ++rows)
    cache.run(device(), sample("columns=4 rows=" + std::to_string(rows)));
  EXPECT_EQ(cache.counts().waits, waits);
}

TEST(Signature, GivesOutputShapesAndShardings) {
  Call call(register_operator(define_fold()));
  call.declare("x", f16, {7, 10});
  EXPECT_THAT(call.output_extents(1), ElementsAre(7, 5));
  EXPECT_EQ(call.dtype("y"), f16);
  const SizeExpression half = call.output_expressions(1).back();
  EXPECT_EQ(half.operation, "divide");
  EXPECT_EQ(std::tie(half.operands[0].operation, half.operands[0].tensor, half.operands[0].value),
            std::tuple("extent", "x", -1));
  EXPECT_THAT(call.declare("x", f16, {10}).output_extents(1), ElementsAre(5));
  EXPECT_EQ(specialize(call.set("subtracts", true).set("gain", 3)).to_string(),
            "fold x=f16 y=f16 subtracts=1 columns=10 rows=1");
  EXPECT_EQ(call.shardings().size(), 0U);
  EXPECT_EQ(call.set("subtracts", false).shardings().size(), 1U);
  EXPECT_THAT(error_of([&] { std::ignore = specialize(call).real("gain"); }),
              HasSubstr("known only at run time"));
}

TEST(Registry, RefusesAFaultyDefinitionByItsFault) {
  const auto refusal = [](const std::function<void(Operator&)>& spoil) {
    Operator op = define_fold();
    spoil(op);
    return error_of([&] { register_operator(op); });
  };
  EXPECT_THAT(refusal([](Operator& op) { op.name = "gemm"; }), HasSubstr("already an operator \"gemm\""));
  EXPECT_THAT(refusal([](Operator& op) { op.name = "a b"; }), HasSubstr("cannot name"));
  EXPECT_THAT(refusal([](Operator& op) { op.signature.flag("rows", false, ""); }),
              HasSubstr("\"rows\" two meanings"));
  EXPECT_THAT(refusal([](Operator& op) { op.signature.require("colums > 0", ""); }),
              HasSubstr("\"colums\" is unknown"));
  EXPECT_THAT(refusal([](Operator& op) { op.signature.input("z", {"rows"}, "f33", ""); }), HasSubstr("f33"));
  EXPECT_THAT(refusal([](Operator& op) { op.signature.shardings = {{{"heads"}}}; }),
              HasSubstr("which no tensor has"));
  EXPECT_THAT(refusal([](Operator& op) { op.implementations.clear(); }), HasSubstr("no implementation"));
  EXPECT_THAT(error_of([] { operator_named("gem"); }), HasSubstr("gemm"));
}

TEST(PlanCacheOfCode, AChangedEpilogueGetsAnotherPlan) {
  const Device device = Device::open("sim:gfx950");
  const PlanCache cache;
  float added = 1;
  const decltype(Epilogue::function) epilogue = [&](const EpilogueValues& v) { return v.x + added; };
  const Tensor ones = Tensor::dense(device.upload(bf16, std::vector(8, 1.0)), {1, 8});
  Call call(operator_named("gemm"));
  call.set("a", ones)
      .set("b", ones.transposed())
      .set("epilogue_function", Code{epilogue})
      .allocate_outputs(device);
  const Plan first = cache.plan_for(device, call);
  for (const float number : {1, 2, 1}) {
    added = number;
    cache.run(device, call);
    EXPECT_THAT(call.tensor("c").buffer.values(), ElementsAre(8 + number));
  }
  EXPECT_EQ(cache.counts().plans_made, 2);
  added = 3;
  EXPECT_THAT(error_of([&] { first.run(call); }), HasSubstr("does something else"));
}

}  // namespace
}  // namespace wavesmith::test
