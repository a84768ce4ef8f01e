#include <filesystem>
#include <fstream>
#include <thread>

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"
#include "wavesmith/runtime/compile_cache.hpp"

namespace wavesmith::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using Numbers = std::vector<double>;

// While it lives, the default tuning file is in a folder of its own.
class PrivateFolder {
 public:
  PrivateFolder() {
    std::ignore = CompileCache::shared();  // It keeps the folder that it first saw.
    fs::remove_all(folder_);
    fs::create_directories(folder_);
    setenv("WAVESMITH_CACHE_DIR", folder_.c_str(), 1);
  }
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    setenv("WAVESMITH_CACHE_DIR", before_.c_str(), 1);
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

 private:
  std::string before_ = cache_folder();
  fs::path folder_ = fs::path(before_) / fmt::format("tuning-{}", getpid());
};

GemmSpec spec_with_rows(std::int64_t m) { return GemmSpec::dense(m, 128, 128, bf16, f32); }

// No cost model would pick this band.
const GemmOptions marked = {.schedule = GemmSchedule::persistent, .tile_m = 64, .tile_n = 64, .band = 77};

class Tuner : public OnDevice {
 protected:
  [[nodiscard]] Tensor ones(Scalar element, std::int64_t count = 128 * 128) const {
    return Tensor::dense(device().upload(element, Numbers(count, 1)), {128, 128});
  }

 private:
  PrivateFolder folder_;
};
WAVESMITH_TEST_EVERYWHERE(Tuner);

TEST_P(Tuner, TuningAnAccumulatingProductLeavesItsOutputAlone) {
  const GemmArguments arguments = {.a = ones(bf16), .b = ones(bf16).transposed(), .c = ones(f32), .beta = 1};
  const GemmSpec spec = GemmSpec::of(arguments);
  const GemmTuneResult result = tune_gemm(device(), spec, arguments, {.candidates = 3});
  const GemmPlan plan(device(), spec);
  plan.run(arguments);
  EXPECT_THAT(arguments.c.buffer.values(), Each(129));

  EXPECT_EQ(plan.options(), result.winner);
  ASSERT_EQ(result.search.size(), 3);
  const GemmOptions model =
      rank_gemm(target(), spec, {}, device().compute_units(), device().memory_bandwidth())
          .candidates.front()
          .options;
  EXPECT_EQ(result.search.front().options, model);
  EXPECT_EQ(result.finalists.front().options, model);
  EXPECT_EQ(result.winner, device().is_simulated()
                               ? model
                               : std::ranges::min(result.finalists, {}, &GemmCandidate::seconds).options);
  EXPECT_EQ(result.is_stored, !device().is_simulated());
  EXPECT_FALSE(result.is_estimate);
  EXPECT_EQ(fs::exists(TuningFile().path()), !device().is_simulated());
}

TEST_P(Tuner, AGemmTunedByEstimateSaysSo) {
  if (!device().name().starts_with("emu:")) GTEST_SKIP() << "the timing model needs an emulator";
  const GemmArguments arguments = {.a = ones(bf16), .b = ones(bf16).transposed(), .c = ones(f32)};
  const GemmTuneResult result =
      tune_gemm(device(), GemmSpec::of(arguments), arguments, {.candidates = 1, .by_estimate = true});
  EXPECT_TRUE(result.is_estimate);
  EXPECT_FALSE(result.is_stored);
}

TEST_P(Tuner, ScratchTensorsKeepOddPitchesAndBases) {
  GemmArguments arguments = {.a = {ones(bf16).buffer, {9, 33}, {-35, 1}, 301},
                             .b = {ones(bf16).buffer, {33, 20}, {1, 40}, 8},
                             .c = {ones(f32).buffer, {9, 20}, {21, 1}, 3}};
  const GemmSpec spec = GemmSpec::of(arguments);
  EXPECT_GT(tune_gemm(device(), spec, arguments, {1, std::nullopt}).search.front().seconds, 0);
  EXPECT_THAT(arguments.c.buffer.values(), Each(1));
  EXPECT_FALSE(fs::exists(TuningFile().path()));

  EXPECT_THAT(error_of([&] { tune_gemm(device(), spec, arguments, {0}); }), HasSubstr("1 to 256 candidates"));
  EXPECT_THAT(error_of([&] { tune_gemm(device(), spec_with_rows(5), arguments); }), HasSubstr("must agree"));
  arguments.a.offset = 1;
  EXPECT_THAT(error_of([&] { tune_gemm(device(), spec, arguments); }),
              HasSubstr("\"a\" does not fit its buffer of 16384 elements"));
}

class TuningFileTest : public testing::Test {
 protected:
  PrivateFolder folder_;
  Device device_ = Device::open("sim:gfx950");
  TuningFile file_;
};

TEST_F(TuningFileTest, APlanWithNoOptionsTakesTheStoredWinner) {
  GemmSpec spec = spec_with_rows(64);
  const int untuned = GemmPlan(device_, spec).options().band;
  file_.store(device_, spec, marked);
  EXPECT_EQ(GemmPlan(device_, spec).options().band, 77);
  EXPECT_NE(GemmPlan(device_, spec, {.stages = 2}).options().band, 77);
  EXPECT_NE(untuned, 77);

  EXPECT_FALSE(file_.find(Device::open("sim:gfx942"), spec));
  EXPECT_FALSE(file_.find(device_, spec_with_rows(65)));
  EXPECT_FALSE(file_.find(device_, GemmSpec::dense(64, 128, 128, f16, f32)));
  EXPECT_FALSE(file_.find(device_, GemmSpec::dense(64, 128, 128, bf16, f32, "nn")));

  // A product with a bias borrows the plain one's entry, until it has its own.
  spec.bias = f32;
  EXPECT_EQ(file_.find(device_, spec).value().band, 77);
  file_.store(device_, spec, {.band = 78});
  EXPECT_EQ(file_.find(device_, spec).value().band, 78);
  EXPECT_EQ(file_.find(device_, spec_with_rows(64)).value().band, 77);
}

TEST_F(TuningFileTest, AnEntryWithATypoIsNamedAndKept) {
  file_.store(device_, spec_with_rows(1), marked);
  std::string text = content_of(file_.path());
  text.replace(text.find("band=77"), 4, "novelty");
  std::ofstream(file_.path()) << text;
  const auto names_it = AllOf(HasSubstr("gemm 1x128x128"), HasSubstr("novelty"));
  EXPECT_THAT(error_of([&] { std::ignore = file_.find(device_, spec_with_rows(1)); }), names_it);
  testing::internal::CaptureStderr();
  EXPECT_NE(GemmPlan(device_, spec_with_rows(1)).options().band, 77);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), names_it);
  file_.store(device_, spec_with_rows(2), marked);
  EXPECT_THAT(content_of(file_.path()), AllOf(HasSubstr("novelty=77"), HasSubstr("band=77")));
}

TEST_F(TuningFileTest, WritersInManyProcessesAndThreadsLoseNothing) {
  constexpr int processes = 4, threads = 2, each = 6;
  const auto write = [&](int writer) {
    for (int i = 1; i <= each; ++i) {
      file_.store(device_, spec_with_rows(writer * each + i), marked);
      std::ignore = file_.find(device_, spec_with_rows(1));  // It throws if it sees half a file.
    }
  };
  std::vector<pid_t> children;
  for (int writer = 0; writer < processes; ++writer) {
    if (children.emplace_back(fork()) != 0) continue;
    [&]() noexcept { write(writer); }();
    _exit(0);
  }
  {
    std::vector<std::jthread> writers;
    for (int i = 0; i < threads; ++i) writers.emplace_back(write, processes + i);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  for (int m = 1; m <= (processes + threads) * each; ++m)
    EXPECT_TRUE(file_.find(device_, spec_with_rows(m))) << m;
}

TEST_F(TuningFileTest, WhatAKilledWriterLeftDoesNoHarm) {
  file_.store(device_, spec_with_rows(1), marked);
  std::ofstream(file_.path() + ".lock") << "left";
  file_.store(device_, spec_with_rows(2), marked);
  EXPECT_TRUE(file_.find(device_, spec_with_rows(1)));
  EXPECT_TRUE(file_.find(device_, spec_with_rows(2)));
}

TEST_F(TuningFileTest, KeepsItsLinkItsModeAndTheUsersKeys) {
  const std::string shared = file_.path() + ".shared";
  constexpr fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  std::ofstream(shared) << R"({"format": 1, "chips": {}, "notes": {"by": ["team", 7]}})";
  fs::permissions(shared, owner_only);
  fs::create_symlink(shared, file_.path());
  file_.store(device_, spec_with_rows(1), marked);
  EXPECT_TRUE(fs::is_symlink(file_.path()));
  EXPECT_EQ(fs::status(shared).permissions(), owner_only);
  EXPECT_THAT(content_of(shared), AllOf(HasSubstr("\"team\""), HasSubstr("band=77")));
}

TEST_F(TuningFileTest, ADamagedOrLaterFileIsRefusedByNameAndKept) {
  const GemmSpec spec = spec_with_rows(1);
  file_.store(device_, spec, marked);
  const std::string whole = content_of(file_.path());
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is damaged"},
      {whole.substr(0, whole.size() / 2), "is damaged"},
      {whole + "x", "is damaged"},
      {"[1]", "is damaged"},
      {R"({"format": "1", "chips": {}})", "is damaged"},
      {R"({"format": 1, "chips": {"x": {"y": 5}}})", "is damaged"},
      {std::string(100000, '['), "is damaged"},
      {R"({"format": 2, "gpus": []})", "has format 2, and this Wavesmith knows format 1"}};
  for (const auto& [text, cause] : cases) {
    std::ofstream(file_.path()) << text;
    const auto names_it = AllOf(HasSubstr(file_.path()), HasSubstr(cause));
    EXPECT_THAT(error_of([&] { std::ignore = file_.find(device_, spec); }), names_it);
    EXPECT_THAT(error_of([&] { file_.store(device_, spec, marked); }), names_it);
    EXPECT_EQ(content_of(file_.path()), text);
  }
  EXPECT_NE(GemmPlan(device_, spec).options().band, 77);
}

TEST_F(TuningFileTest, APlaceThatCannotBeWrittenIsNamed) {
  std::ofstream(file_.path()) << "a file, not a folder";
  const TuningFile below(file_.path() + "/tuning.json");
  EXPECT_FALSE(below.find(device_, spec_with_rows(1)));
  EXPECT_THAT(error_of([&] { below.store(device_, spec_with_rows(1), marked); }),
              AllOf(HasSubstr(below.path()), HasSubstr("cannot be written")));
}

}  // namespace
}  // namespace wavesmith::test
