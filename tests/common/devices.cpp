#include "common/devices.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

namespace wavesmith::test {
namespace {

std::map<std::string, Feature>& needs_of_suites() {
  static std::map<std::string, Feature> needs;
  return needs;
}

}  // namespace

bool suite_needs(const std::string& suite, Feature feature) {
  return needs_of_suites().emplace(suite, feature).second;
}

const GpuOrReason& shared_gpu(const std::string& family) {
  // First, so that the drivers' exit handlers run after the devices have gone.
  static const std::vector<DeviceInfo> listed = Device::list();
  static std::map<std::string, GpuOrReason> gpus;
  if (gpus.contains(family)) return gpus[family];
  // Only a GPU that is absent may skip a test: one that is listed and does not open is a failure.
  for (const DeviceInfo& info : listed) {
    if (!info.name.starts_with(family)) continue;
    if (info.target != nullptr) return gpus[family] = {Device::open(family)};
    gpus[family].why_not = info.description;
  }
  return gpus[family];
}

void OnDevice::SetUp() {
  if (GetParam() == "cuda" || GetParam() == "hip") {
    const GpuOrReason& gpu = shared_gpu(GetParam());
    if (!gpu.device) GTEST_SKIP() << "no supported GPU: " << gpu.why_not;
    device_ = gpu.device;
  } else {
    device_ = Device::open(GetParam());
  }
  const auto needed = needs_of_suites().find(testing::UnitTest::GetInstance()->current_test_suite()->name());
  if (needed != needs_of_suites().end() && !target().has(needed->second))
    GTEST_SKIP() << target().name << " has no " << name_of(needed->second);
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

std::span<const Target> swept_targets() { return is_long_run() ? Target::all() : Target::all().first(3); }

std::vector<std::string> with_other_targets(std::vector<std::string> devices) {
  const auto has = [&](const char* name) { return std::ranges::count(devices, name) > 0; };
  if (!has("cuda") || !has("hip") || (!is_long_run() && std::getenv("WAVESMITH_TEST_TARGETS") == nullptr))
    return devices;
  if (has("sim:sm_90a")) devices.insert(devices.end(), {"sim:sm_80", "sim:sm_89"});
  if (has("sim:gfx942")) devices.emplace_back("sim:gfx90a");
  if (has("emu:gfx942")) devices.emplace_back("emu:gfx90a");
  return devices;
}

std::vector<std::string> with_emulators(std::string_view suite, std::vector<std::string> devices) {
  const std::set<std::string_view> quick = {"Runtime", "Launches", "TileLayoutInKernel"};
  if (!quick.contains(suite) && !is_long_run() && std::getenv("WAVESMITH_TEST_EMULATORS") == nullptr)
    return with_other_targets(std::move(devices));
  for (const std::string chip : {"gfx942", "gfx950"}) {
    if (std::ranges::count(devices, "sim:" + chip) > 0) devices.push_back("emu:" + chip);
  }
  return with_other_targets(std::move(devices));
}

}  // namespace wavesmith::test
