// Random kernels give the simulator's bits once they are compiled. WAVESMITH_TEST_SEED=N runs that seed
// alone, and shows its IR.
#include <cmath>
#include <cstdlib>
#include <set>

#include "common/devices.hpp"
#include "fuzz/random_kernel.hpp"
#include "ir/function.hpp"
#include "support/fail.hpp"

namespace wavesmith::test {
namespace {

// So that CTest, or GoogleTest's sharding, can spread a sweep over the cores.
constexpr int shards = 16;

class RandomKernels : public testing::TestWithParam<std::tuple<std::string, int>> {};

TEST_P(RandomKernels, AgreeWithTheSimulator) {
  const auto& [name, shard] = GetParam();
  const bool emulated = name.starts_with("emu:");
  if (!emulated && !shared_gpu(name).device) GTEST_SKIP() << "no supported GPU: " << shared_gpu(name).why_not;
  const int count = emulated ? (is_long_run()          ? 5000
                                : name == "emu:gfx90a" ? 16
                                                       : 64)
                             : (is_long_run() ? 2000 : 128);
  const int first = name == "emu:gfx950" ? 5000 : 0;
  const char* only = std::getenv("WAVESMITH_TEST_SEED");

  int failures = 0;
  for (int i = shard; i < (only != nullptr ? 1 : count) && failures < 10; i += shards) {
    const std::uint64_t seed = only != nullptr ? std::stoull(only) : first + i;
    const DeviceOptions checked = {.sim = {.check = true, .seed = seed}};
    // To find source lines, the emulator's checker compiles a kernel again, which doubles a sweep's time.
    const DeviceOptions emulation = {.sim = {.check = !is_long_run() || i / shards % 8 == 0, .seed = seed}};
    const Device device = emulated ? Device::open(name, emulation) : *shared_gpu(name).device;
    std::string wrong;
    try {
      const RandomKernel random(device.target(), seed);
      if (only != nullptr) std::cout << random.kernel->to_string();
      // First, so that a kernel which races or faults never reaches a chip.
      const auto wanted = random.run(Device::open(fmt::format("sim:{}", device.target().name), checked));
      wrong = random.differences(random.run(device), wanted);
    } catch (const Error& error) {
      wrong = error.what();
    }
    if (wrong.empty()) continue;
    ADD_FAILURE() << "seed " << seed << " on " << name << ":\n" << wrong;
    ++failures;
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomKernels,
                         testing::Combine(testing::Values("emu:gfx942", "emu:gfx950", "emu:gfx90a", "cuda",
                                                          "hip"),
                                          testing::Range(0, shards)),
                         [](const auto& info) {
                           return fmt::format("{}_{}", std::get<1>(info.param),
                                              device_label({std::get<0>(info.param), info.index}));
                         });

TEST(RandomKernelGenerator, UsesEveryTypeEveryExactOperationAndTheMatrixAndCopyInstructions) {
  std::set<ir::Opcode> opcodes;
  std::set<Scalar> elements;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const RandomKernel random(Target::all()[seed % 3], seed);
    const ir::Function& function = ir::Function::of(*random.kernel);
    const std::function<void(const ir::Region&)> visit = [&](const ir::Region& region) {
      for (const ir::Operation& operation : region.operations) {
        opcodes.insert(operation.opcode);
        for (const ir::Region& inner : operation.regions) visit(inner);
      }
    };
    visit(function.body);
    for (const RandomKernel::Output& output : random.outputs) elements.insert(output.element);
  }
  EXPECT_EQ(elements.size(), static_cast<int>(e5m2fnuz));  // All but i1, which is stored as u8.
  using enum ir::Opcode;
  for (int code = static_cast<int>(add); code <= static_cast<int>(cast); ++code) {
    const auto opcode = static_cast<ir::Opcode>(code);
    const bool approximate = opcode >= approx_exp2 && opcode <= approx_rsqrt;
    EXPECT_EQ(opcodes.contains(opcode), !approximate) << code;
  }
  EXPECT_THAT(opcodes,
              testing::IsSupersetOf({bitcast, concat, slice, if_else, for_range, while_loop, atomic_load,
                                     atomic_store, atomic_update, compare_exchange, barrier, shuffle,
                                     shuffle_xor, shuffle_shift, ballot, uniform}));
  EXPECT_THAT(opcodes, testing::IsSupersetOf({mma, scaled_mma, wgmma, read_transposed, load_matrices,
                                              buffer_load_to_lds, global_load_to_lds, copy_async, tma_load}));
}

TEST(RandomKernelGenerator, NvidiasKernelsAreCleanAndCompile) {
  for (std::uint64_t seed = 0; seed < (is_long_run() ? 400 : 24); ++seed) {
    const char* name =
        std::array{"sim:sm_90a", "sim:sm_90a", "sim:sm_80", "sim:sm_90a", "sim:sm_90a", "sim:sm_89"}.at(seed %
                                                                                                        6);
    const Device device = Device::open(name, {.sim = {.check = true, .seed = seed}});
    const RandomKernel random(device.target(), seed);
    EXPECT_NO_THROW(std::ignore = random.run(device)) << "seed " << seed;
    EXPECT_NO_THROW(compile(*random.kernel, {.allow_degraded = true})) << "seed " << seed;
  }
}

TEST(RandomKernelGenerator, NoticesAChangedBitInEveryOutputUnlessBothAreNaN) {
  const Device device = Device::open("sim:gfx950");
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const RandomKernel random(device.target(), seed);
    const std::vector<std::byte> wanted = random.run(device);
    EXPECT_NE(wanted, random.output_before);
    for (const RandomKernel::Output& output : random.outputs) {
      std::vector<std::byte> found = wanted;
      found[output.offset] ^= std::byte{1};
      const auto first = [&](std::span<const std::byte> bytes) {
        return decode(output.element, bytes.subspan(output.offset, byte_size(output.element)))[0];
      };
      EXPECT_EQ(random.differences(found, wanted).empty(),
                std::isnan(first(found)) && std::isnan(first(wanted)));
    }
  }
}

}  // namespace
}  // namespace wavesmith::test
