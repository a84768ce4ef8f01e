// One suite over every registered operator and every device. A new operator is tested here by its samples.
#include "common/devices.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> library_operators() {
  // Other tests register operators of their own, after the suite has been listed.
  static const std::vector<std::string> names = operator_names();
  return names;
}

class EveryOperator : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const std::string& name = std::get<1>(GetParam());
    if (name == "cuda" || name == "hip") {
      const GpuOrReason& gpu = shared_gpu(name);
      if (!gpu.device) GTEST_SKIP() << gpu.why_not;
      device_ = gpu.device;
    } else {
      device_ = Device::open(name, {.sim = {.check = true}});
      const bool is_swept = device().target().chip <= swept_targets().back().chip;
      const std::string_view test = testing::UnitTest::GetInstance()->current_test_info()->name();
      if (!is_swept && !test.starts_with("MatchesItsReference")) GTEST_SKIP() << "for a long run";
    }
  }

  [[nodiscard]] static const Operator& op() { return operator_named(std::get<0>(GetParam())); }
  [[nodiscard]] const Device& device() const { return *device_; }
  [[nodiscard]] bool is_emulated() const { return device().name().starts_with("emu:"); }

  // An emulator compiles each kernel, so outside a long run it takes the first sample alone.
  [[nodiscard]] std::vector<Settings> samples() const {
    std::vector<Settings> all = samples_for(op(), device().target());
    if (is_emulated() && !is_long_run()) all.resize(1);
    // sm_89 differs from sm_80 in its fp8.
    if (device().name() == "sim:sm_89" && !is_long_run()) {
      const auto lacks_fp8 = [](const Settings& sample) {
        return sample.to_string().find("fp8") == std::string::npos;
      };
      all.erase(std::remove_if(all.begin() + 1, all.end(), lacks_fp8), all.end());
    }
    return all;
  }

  [[nodiscard]] Call filled(const Settings& sample) const {
    return with_sample_data(device(), sample_call(op(), device().target(), sample));
  }

  void expect_right(const Call& call, const std::function<void()>& run) const {
    const Verification result = verify(device(), call, run);
    EXPECT_EQ(result.compared, result.elements);
    EXPECT_EQ(result.wrong, 0) << result.first_wrong->to_string();
    if (device().is_simulated()) {
      EXPECT_THAT(device().report().findings, IsEmpty());
    }
  }

 private:
  std::optional<Device> device_;
};

TEST_P(EveryOperator, MatchesItsReferenceOnEverySample) {
  ASSERT_FALSE(samples().empty());
  const PlanCache cache;
  for (const Settings& sample : samples()) {
    SCOPED_TRACE(sample.to_string());
    const Call call = filled(sample);
    expect_right(call, [&] { cache.run(device(), call); });
    EXPECT_GT(bytes_of(call), 0);
  }
}

TEST_P(EveryOperator, HasAReferenceThatFindsAResultOffByATenth) {
  if (is_emulated()) GTEST_SKIP() << "the simulators do this";
  for (const Settings& sample : samples()) {
    SCOPED_TRACE(sample.to_string());
    const Call call = filled(sample);
    const auto& declarations = op().signature.declarations;
    const Buffer output =
        call.tensor(std::ranges::find_if(declarations, &Declaration::is_output)->name).buffer;
    const Verification result = verify(device(), call, [&] {
      Plan(device(), call).run(call);
      std::vector<double> values = output.values();
      for (double& value : values) value *= 1.1;
      output.write(encode(output.element(), values));
    });
    // Elements near 0 may stay within their bounds.
    EXPECT_GT(result.wrong, result.elements / 8);
  }
}

TEST_P(EveryOperator, RunsAsABundle) {
  const Call call = filled(samples().front());
  const BundleSpec spec = operator_bundle(device().target(), specialize(call));
  const ScratchFolder folder;
  const bool runs_machine_code = !device().name().starts_with("sim:");
  if (runs_machine_code) save_bundle(spec, folder.path());
  const Bundle bundle = runs_machine_code ? Bundle::open(device(), folder.path()) : Bundle(device(), spec);
  expect_right(call, [&] { bundle.run({}, bundle_arguments(bundle.parameters(), call)); });
}

TEST_P(EveryOperator, IsTunedAndThenTakesTheStoredWinner) {
  if (is_emulated()) GTEST_SKIP() << "the simulators do this";
  const Call call = filled(samples().front());
  const ScratchFolder folder;
  const TuningFile file(folder.path() + "/tuning.json");
  const TuneResult result = tune(device(), call, {.candidates = 3, .file = file});
  EXPECT_EQ(result.is_stored, !device().is_simulated());
  ASSERT_GE(result.search.size(), 2U);
  const Settings other = result.search[1].configuration;
  file.store(device(), specialize(call), other);
  EXPECT_EQ(file.find(device(), specialize(call)), other);
  const Plan plan(device(), call, other);
  EXPECT_EQ(plan.configuration(), other);
  expect_right(call, [&] { plan.run(call); });
}

// Each tensor in turn gets one fault. The signature, a plan and a bundle must all say the same.
TEST_P(EveryOperator, RefusesInTheSameWordsAtEveryDoor) {
  if (is_emulated()) GTEST_SKIP() << "the simulators do this";
  const Call good = filled(samples().front());
  const Plan plan(device(), good);
  const Bundle bundle(device(), plan.recipe());
  const Device elsewhere = Device::open(device().name() == "sim:gfx942" ? "sim:gfx950" : "sim:gfx942");
  const auto message_for = [&](int index, const Tensor& tensor) {
    const Call call = Call(good).set(index, tensor);
    std::string message = error_of([&] { plan.run(call); });
    EXPECT_EQ(error_of([&] { PlanCache().run(device(), call); }), message);
    EXPECT_EQ(error_of([&] { bundle.run({}, bundle_arguments(bundle.parameters(), call)); }), message);
    EXPECT_THAT(message, HasSubstr('"' + op().signature.declarations[index].name + '"'));
    return message;
  };
  const auto& declarations = op().signature.declarations;
  const auto output =
      static_cast<int>(std::ranges::find_if(declarations, &Declaration::is_output) - declarations.begin());
  const Tensor result = *good.given_tensor(output);

  Tensor deeper = result;
  deeper.extents.insert(deeper.extents.begin(), 1);
  deeper.strides.insert(deeper.strides.begin(), 0);
  EXPECT_THAT(message_for(output, deeper), HasSubstr(declarations[output].axes_text()));
  Tensor narrower = result;
  --narrower.extents.back();
  EXPECT_THAT(message_for(output, narrower),
              HasSubstr("axis \"" + declarations[output].axes.back().name + "\""));
  Tensor far = result;
  far.buffer = elsewhere.allocate(result.buffer.element(), result.buffer.size());
  EXPECT_THAT(message_for(output, far), HasSubstr("on another device"));
  const Buffer shared = device().allocate(result.buffer.element(),
                                          result.buffer.size() + good.given_tensor(0)->buffer.bytes() + 64);
  Tensor first = *good.given_tensor(0), shifted = result;
  first.buffer = shared.as(first.buffer.element());
  shifted.buffer = shared.slice(64, shared.size() - 64);
  const Call overlapping = Call(good).set(0, first).set(output, shifted);
  const std::string message = error_of([&] { plan.run(overlapping); });
  EXPECT_THAT(message, HasSubstr("overlaps \"" + declarations[0].name + "\""));
  EXPECT_EQ(error_of([&] { bundle.run({}, bundle_arguments(bundle.parameters(), overlapping)); }), message);

  // A bundle is made for one type, so it names that one where the signature may name several.
  Tensor integers = result;
  integers.buffer = device().allocate(i16, result.buffer.size());
  const Call mistyped = Call(good).set(output, integers);
  const std::string start = '"' + declarations[output].name + "\" must hold ";
  const std::string type(name_of(result.buffer.element()));
  for (const std::string& text : {error_of([&] { plan.run(mistyped); }), error_of([&] {
                                    bundle.run({}, bundle_arguments(bundle.parameters(), mistyped));
                                  })})
    EXPECT_THAT(text,
                testing::AllOf(testing::StartsWith(start), HasSubstr(type), testing::EndsWith(", not i16.")));
}

TEST_P(EveryOperator, DoesNothingWithAnEmptyFirstAxis) {
  if (is_emulated()) GTEST_SKIP() << "the simulators do this";
  Settings sample = samples().front();
  // It is the first input's first axis that the first output has too, so not one that is reduced over.
  const auto& declarations = op().signature.declarations;
  const std::vector<NamedAxis>& of_output = std::ranges::find_if(declarations, &Declaration::is_output)->axes;
  const auto kept = std::ranges::find_first_of(declarations.front().axes, of_output, {}, &NamedAxis::name,
                                               &NamedAxis::name);
  if (kept == declarations.front().axes.end()) GTEST_SKIP() << "its output keeps no axis of its first input";
  const std::string axis = kept->name;
  // Where the sample leaves it to follow another axis, as tokens follow the batch, that one is emptied.
  const std::string* followed = sample.find(axis) == nullptr ? op().reference.defaults.find(axis) : nullptr;
  sample.set(followed != nullptr && sample.find(*followed) != nullptr ? *followed : axis, 0);
  const Call call = filled(sample);
  const Plan plan(device(), call);
  plan.run(call);
  const Bundle bundle(device(), plan.recipe());
  EXPECT_EQ(bundle.variant_for(bundle_arguments(bundle.parameters(), call)), "nothing to do");
}

INSTANTIATE_TEST_SUITE_P(, EveryOperator,
                         testing::Combine(testing::ValuesIn(library_operators()),
                                          testing::Values("sim:gfx942", "sim:gfx950", "sim:sm_90a",
                                                          "emu:gfx942", "emu:gfx950", "emu:gfx90a",
                                                          "sim:sm_80", "sim:sm_89", "cuda", "hip")),
                         [](const auto& test) {
                           std::string label = std::get<0>(test.param) + "_" + std::get<1>(test.param);
                           std::ranges::replace(label, ':', '_');
                           return label;
                         });

}  // namespace
}  // namespace wavesmith::test
