#include <thread>

#include <fmt/core.h>
#include <sys/stat.h>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

BundleSpec filling(const Target& target, int value, bool prints = false) {
  const Builder b("fill", target, {.threads = 64});
  const TensorParam x = b.tensor_param("x", {i32, 1});
  b.when(b.global_thread_id() < x.extents[0], [&] { b.store(x.data + b.global_thread_id(), value); });
  if (prints) b.printf("filled\n");
  return {"fill", {{"with \"quotes\" and ü", {{b.finish(), {"ceil_div(x.extents[0], 64)"}}}}}};
}

class BundleFolder : public testing::Test {
 protected:
  void SetUp() override { save_bundle(filling(device_.target(), 7), path_); }

  [[nodiscard]] std::vector<double> result() const {
    const Tensor x = Tensor::dense(device_.allocate(i32, 100), {100});
    Bundle::open(device_, path_).run({}, x);
    return x.buffer.values();
  }
  [[nodiscard]] std::string refusal() const {
    const std::string message = error_of([&] { std::ignore = result(); });
    EXPECT_THAT(message, HasSubstr(fmt::format("the bundle \"{}\"", path_)));
    return message;
  }
  [[nodiscard]] std::vector<std::string> binaries() const {
    std::vector<std::string> found;
    for (const fs::path& entry : fs::directory_iterator(path_)) {
      if (entry.extension() == ".hsaco") found.push_back(entry);
    }
    return found;
  }
  void edit(std::string_view from, std::string_view to) const {
    std::string text = content_of(manifest_);
    ASSERT_NE(text.find(from), std::string::npos);
    std::ofstream(manifest_) << text.replace(text.find(from), from.size(), to);
  }

  Device device_ = Device::open("emu:gfx942");
  ScratchFolder scratch_;
  std::string path_ = scratch_ / "a folder/$(fill)";
  std::string manifest_ = path_ + "/launch.json";
};

TEST_F(BundleFolder, OpensAsItWasSavedAndTheSameEachTime) {
  EXPECT_THAT(result(), Each(7));
  save_bundle(filling(device_.target(), 7), scratch_ / "again");
  EXPECT_EQ(content_of(scratch_ / "again/launch.json"), content_of(manifest_));
}

TEST_F(BundleFolder, SurvivesAnEditorsByteOrderMarkAndLineEnds) {
  std::string text = "\xEF\xBB\xBF";
  for (const char c : content_of(manifest_)) text += c == '\n' ? "\r\n\t" : std::string(1, c);
  std::ofstream(manifest_) << text;
  EXPECT_THAT(result(), Each(7));
}

TEST_F(BundleFolder, IsRefusedOnAnotherChip) {
  EXPECT_THAT(error_of([&] { Bundle::open(Device::open("emu:gfx950"), path_); }),
              AllOf(HasSubstr(path_), HasSubstr("is for gfx942, and emu:gfx950 is gfx950")));
  EXPECT_THAT(error_of([&] { Bundle::open(Device::open("sim:gfx942"), path_); }), HasSubstr("or emu:gfx942"));
}

TEST_F(BundleFolder, IsRefusedInALaterFormat) {
  edit("\"format\": 1", "\"format\": 3");
  EXPECT_THAT(refusal(), HasSubstr("has format 3, and this Wavesmith knows formats up to 2"));
}

TEST_F(BundleFolder, IsRefusedWithAChangedRule) {
  edit("], 64)", "], 65)");
  EXPECT_THAT(refusal(), HasSubstr("is damaged: launch.json does not match its checksum"));
}

TEST_F(BundleFolder, IsRefusedWithABinaryThatIsChangedOrMissing) {
  const std::string binary = binaries().at(0), name = fs::path(binary).filename();
  fs::resize_file(binary, fs::file_size(binary) - 1);
  EXPECT_THAT(refusal(), HasSubstr(name + " does not match its checksum"));
  fs::remove(binary);
  EXPECT_THAT(refusal(), HasSubstr("has no readable " + name));
  ASSERT_EQ(mkfifo(binary.c_str(), 0600), 0);
  EXPECT_THAT(refusal(), HasSubstr("has no readable " + name));
}

TEST_F(BundleFolder, IsRefusedIfItIsNoBundle) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "is not JSON"},
           {"[]", "is not a Wavesmith bundle's"},
           {R"({"kind": "wavesmith bundle"})", "'format' not found"},
           {std::string(100000, '[') + std::string(100000, ']'), "nested more than 32 deep"},
           {std::string((16 << 20) + 1, ' '), "the limit is 16777216"}}) {
    std::ofstream(manifest_) << text;
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
  fs::remove_all(path_);
  EXPECT_THAT(refusal(), HasSubstr("has no readable launch.json"));
}

TEST_F(BundleFolder, NeverRunsOtherwiseAfterAFlippedBit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (const std::string& file : {manifest_, binaries().at(0)}) {
    const std::string original = content_of(file);
    int refused = 0;
    for (int i = 0; i < 200; ++i) {
      std::string changed = original;
      changed[random() % changed.size()] ^= static_cast<char>(1 << random() % 8);
      std::ofstream(file) << changed;
      try {
        EXPECT_THAT(result(), Each(7));
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr(path_));
        ++refused;
      }
    }
    EXPECT_GT(refused, 190);
    std::ofstream(file) << original;
  }
}

TEST_F(BundleFolder, IsReplacedWholeOrNotAtAll) {
  std::ofstream(path_ + "/mine.hsaco") << "kept";
  EXPECT_THAT(error_of([&] { save_bundle(filling(device_.target(), 8, true), path_); }),
              HasSubstr("calls printf"));
  EXPECT_THAT(result(), Each(7));
  save_bundle(filling(device_.target(), 8), path_);
  EXPECT_THAT(result(), Each(8));
  EXPECT_EQ(binaries().size(), 2);
  EXPECT_EQ(content_of(path_ + "/mine.hsaco"), "kept");
}

TEST_F(BundleFolder, IsWholeUnderTwoWritersAndAReader) {
  constexpr int rounds = 500;
  const std::array specs = {filling(device_.target(), 7), filling(device_.target(), 8),
                            filling(device_.target(), 9)};
  const auto is_whole = testing::AnyOf(Each(7), Each(8), Each(9));
  const std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_NO_THROW(EXPECT_THAT(result(), is_whole));
  });
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    {
      const auto save = [&](int index) { save_bundle(specs.at(index % specs.size()), path_); };
      const std::jthread one(save, round), other(save, round + 1);
    }
    EXPECT_THAT(result(), is_whole);
    EXPECT_EQ(std::distance(fs::directory_iterator(path_), {}), 2);
  }
}

TEST_F(BundleFolder, TakesAKernelOfTheLongestName) {
  const Builder b(std::string(256, 'k'), device_.target(), {.threads = 64});
  const TensorParam x = b.tensor_param("x", {i32, 1});
  b.store_if(b.global_thread_id() < x.extents[0], x.data + b.global_thread_id(), b.constant(i32, 5));
  save_bundle({"long", {{"only", {{b.finish(), {"2"}}}}}}, path_);
  EXPECT_THAT(result(), Each(5));
}

TEST_F(BundleFolder, LeavesAnotherProgramsLaunchFileAlone) {
  const std::string editors = R"({"version": "0.2.0", "configurations": []})";
  std::ofstream(manifest_) << editors;
  EXPECT_THAT(error_of([&] { save_bundle(filling(device_.target(), 8), path_); }),
              HasSubstr("It is left as it is"));
  EXPECT_EQ(content_of(manifest_), editors);
  EXPECT_THAT(error_of([&] { save_bundle(filling(device_.target(), 8), manifest_); }),
              HasSubstr("cannot make the folder"));
}

}  // namespace
}  // namespace wavesmith::test
