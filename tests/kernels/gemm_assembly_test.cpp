// No AMD GPU is at hand to time the GEMM, so these hold the shape of its main loop instead.
#include <algorithm>
#include <cstdio>

#include "common/devices.hpp"
#include "tile/amd_assembly.hpp"

namespace wavesmith::test {
namespace {

// The steady loop of an M×8192×8192 product: the first innermost one with MFMAs. A second drains the last
// steps.
class MainLoop {
 public:
  MainLoop(const std::string& chip, Scalar input, std::string_view layout, int m = 8192) {
    const GemmSpec spec = GemmSpec::dense(m, 8192, 8192, input, f32, layout);
    options = GemmPlan(Device::open("sim:" + chip), spec).options();
    const CompiledKernel compiled = compile(gemm_kernel(Target::named(chip), spec));
    spilled_bytes = compiled.resources.value().spilled_bytes;
    waves_ = compiled.kernel.options().threads / 64;
    const std::vector<AssemblyLine> all = assembly_lines(compiled.assembly);
    for (auto jump = all.begin(); jump != all.end() && count("v_mfma") == 0; ++jump) {
      if (!jump->is("s_cbranch") && !jump->is("s_branch")) continue;
      lines.assign(std::ranges::find(all.begin(), jump, jump->operands.at(0) + ":", &AssemblyLine::mnemonic),
                   jump);
    }
  }

  [[nodiscard]] std::ptrdiff_t count(std::string_view prefix, std::string_view part = "") const {
    return std::ranges::count_if(lines,
                                 [&](const AssemblyLine& line) { return line.is(prefix) && line.has(part); });
  }

  // How much of K one pass multiplies.
  [[nodiscard]] int depth() const {
    int products = 0;
    for (const AssemblyLine& line : lines) {
      int m = 0, n = 0, k = 0;
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): these are small numbers, and counted.
      if (std::sscanf(line.mnemonic.c_str(), "v_mfma_f32_%dx%dx%d", &m, &n, &k) == 3) products += m * n * k;
    }
    return products * waves_ / (options.tile_m * options.tile_n);
  }

  GemmOptions options;
  int spilled_bytes = 0;
  std::vector<AssemblyLine> lines;

 private:
  int waves_ = 0;
};

void expect_clean(const MainLoop& loop) {
  ASSERT_GE(loop.depth(), 64);
  // The one branch skips the barriers that precede the first step.
  EXPECT_LE(loop.count("s_cbranch") + loop.count("s_branch"), 1);
  EXPECT_EQ(loop.count("ds_write"), 0);
  EXPECT_EQ(loop.count("s_waitcnt", "vmcnt(0)"), 0);
  EXPECT_EQ(loop.spilled_bytes, 0);
  EXPECT_EQ(loop.count("scratch_") + loop.count("v_writelane") + loop.count("v_readlane"), 0);
  EXPECT_LE((loop.count("v_") - loop.count("v_mfma")) * 64, 8 * loop.depth());

  // Every load is a 16-byte copy into LDS, and the waits leave most of a step in flight.
  const std::ptrdiff_t copies = loop.count("buffer_load_dwordx4", " lds");
  EXPECT_GT(copies, 0);
  EXPECT_EQ(loop.count("buffer_") + loop.count("global_"), copies);
  EXPECT_EQ(loop.count("s_waitcnt", "vmcnt(8)") + loop.count("s_waitcnt", "vmcnt(6)"),
            loop.count("s_waitcnt", "vmcnt"));
}

TEST(GemmAssembly, Gfx950CopiesStraightIntoLdsAndNeverDrains) {
  const MainLoop loop("gfx950", bf16, "nt");
  expect_clean(loop);
  EXPECT_EQ(loop.count("ds_read"), loop.count("ds_read_b128"));
}

TEST(GemmAssembly, Gfx950ReadsAKByNOperandTransposed) {
  const MainLoop loop("gfx950", bf16, "nn");
  expect_clean(loop);
  EXPECT_GT(loop.count("ds_read_b64_tr_b16"), 0);
  EXPECT_EQ(loop.count("ds_read"), loop.count("ds_read_b128") + loop.count("ds_read_b64_tr_b16"));
}

TEST(GemmAssembly, Gfx950MultipliesFp8WithF8f6f4) {
  const MainLoop loop("gfx950", e4m3, "nt");
  expect_clean(loop);
  EXPECT_EQ(loop.count("v_mfma", "f8f6f4"), loop.count("v_mfma"));
}

TEST(GemmAssembly, Gfx942KeepsWideLoadsInFlightAcrossTheMfmas) {
  const MainLoop loop("gfx942", bf16, "nt");
  ASSERT_GE(loop.depth(), 64);
  EXPECT_GE(loop.options.tile_m * loop.options.tile_n, 256 * 128);
  EXPECT_EQ(loop.spilled_bytes, 0);
  EXPECT_EQ(loop.count("scratch_") + loop.count("v_writelane") + loop.count("v_readlane"), 0);
  const std::ptrdiff_t loads = loop.count("buffer_load_dwordx4");
  ASSERT_GT(loads, 0);
  EXPECT_EQ(loop.count("buffer_") + loop.count("global_"), loads);
  // A load is waited for a whole step after it starts.
  for (int left = 0; left < loads - 2; ++left)
    EXPECT_EQ(loop.count("s_waitcnt", "vmcnt(" + std::to_string(left) + ")"), 0);
}

TEST(GemmAssembly, Gfx942DecodeKeepsLoadsInFlightAcrossTheBarrier) {
  const MainLoop loop("gfx942", bf16, "nt", 32);
  const std::ptrdiff_t loads = loop.count("buffer_load_dwordx4");
  ASSERT_GT(loads, 0);
  // Each wait leaves the other operand's loads in flight.
  EXPECT_GT(loop.count("s_waitcnt", "vmcnt"), 0);
  EXPECT_EQ(loop.count("s_waitcnt", "vmcnt(0)"), 0);
}

}  // namespace
}  // namespace wavesmith::test
