#include "common/devices.hpp"

#include <algorithm>
#include <cstdlib>

namespace wavesmith::test {

void OnDevice::SetUp() {
  if (GetParam() == "cuda") {
    // Opened once and kept: making a CUDA context takes longer than most tests.
    static const Device best = Device::open("auto");
    if (best.is_simulated()) GTEST_SKIP() << "no supported GPU: " << Device::list().front().description;
    device_ = best;
  } else {
    device_ = Device::open(GetParam());
  }
}

std::string device_label(const testing::TestParamInfo<std::string>& info) {
  std::string label = info.param;
  std::ranges::replace(label, ':', '_');
  return label;
}

std::string error_of(const std::function<void()>& action, Error::Kind kind) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "no Error was thrown";
  return {};
}

bool is_long_run() { return std::getenv("WAVESMITH_TEST_LONG") != nullptr; }

}  // namespace wavesmith::test
