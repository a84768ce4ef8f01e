#pragma once

#include <functional>
#include <optional>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

// A suite whose tests run once on each device that it is instantiated with. Those for "cuda" and "hip"
// report as skipped where there is no such GPU.
class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  [[nodiscard]] const Device& device() const { return device_.value(); }
  [[nodiscard]] const Target& target() const { return device().target(); }

 private:
  std::optional<Device> device_;
};

// "cuda" or "hip". It is opened once and kept, as that takes longer than most tests.
struct GpuOrReason {
  std::optional<Device> device;
  std::string why_not;
};
const GpuOrReason& shared_gpu(const std::string& family);

std::string device_label(const testing::TestParamInfo<std::string>& info);

// The message of the Error that `action` throws. The test fails if it throws none, or one of another kind.
std::string error_of(const std::function<void()>& action, Error::Kind kind = Error::Kind::invalid);

// Whether `make test-long` is running, so that sweeps should go on for much longer.
bool is_long_run();

// gfx942, gfx950 and sm_90a, and in a long run every target. The others have a sample of tests in a usual
// run.
std::span<const Target> swept_targets();

// In a long run, or if WAVESMITH_TEST_TARGETS is set, a suite that is meant for any GPU also runs on the
// CPU's stand-ins for gfx90a, sm_80 and sm_89.
std::vector<std::string> with_other_targets(std::vector<std::string> devices);

// The chip's fp8 if it multiplies that, and otherwise f16.
inline Scalar narrowest_input(const Target& target) {
  return target.has(Feature::fp8_products) ? target.native_e4m3 : f16;
}

// Makes an `OnDevice` suite report as skipped on a device that lacks the feature. It gives true.
bool suite_needs(const std::string& suite, Feature feature);

// Adds the emulator of each AMD simulator among `devices`. They compile every kernel, so the slower suites
// get them only in a long run, or if WAVESMITH_TEST_EMULATORS is set.
std::vector<std::string> with_emulators(std::string_view suite, std::vector<std::string> devices);

}  // namespace wavesmith::test

#define WAVESMITH_SKIP_WITHOUT(feature) \
  if (!target().has(Feature::feature)) GTEST_SKIP() << target().name << " has no " #feature
#define WAVESMITH_SUITE_NEEDS(suite, feature) \
  [[maybe_unused]] const bool suite##_needs = wavesmith::test::suite_needs(#suite, Feature::feature)
#define WAVESMITH_TEST_ON(suite, ...)                                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(wavesmith::test::with_other_targets({__VA_ARGS__})), \
                           wavesmith::test::device_label)
#define WAVESMITH_TEST_ON_SIMULATORS(suite) WAVESMITH_TEST_ON(suite, "sim:gfx942", "sim:gfx950", "sim:sm_90a")
#define WAVESMITH_TEST_WITH_EMULATORS(suite, ...)                                                     \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                   \
                           testing::ValuesIn(wavesmith::test::with_emulators(#suite, {__VA_ARGS__})), \
                           wavesmith::test::device_label)
#define WAVESMITH_TEST_EVERYWHERE(suite) \
  WAVESMITH_TEST_WITH_EMULATORS(suite, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "cuda", "hip")
