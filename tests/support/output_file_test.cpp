#include "wavesmith/support/output_file.hpp"

#include <filesystem>
#include <fstream>

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "common/devices.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

namespace fs = std::filesystem;

class OutputFileTest : public testing::Test {
 protected:
  static void put(const std::string& path, std::string_view text) {
    OutputFile(path).replace({std::as_bytes(std::span(text))});
  }
  [[nodiscard]] std::string path_of(const char* name) const { return folder_ / name; }

  ScratchFolder folder_;
};

TEST_F(OutputFileTest, KeepsAChainOfLinksToAFileThatIsNotThereYet) {
  fs::create_symlink("second", path_of("first"));
  fs::create_symlink("file", path_of("second"));
  put(path_of("first"), "text");
  EXPECT_TRUE(fs::is_symlink(path_of("first")) && fs::is_symlink(path_of("second")));
  EXPECT_EQ(content_of(path_of("file")), "text");
}

TEST_F(OutputFileTest, RefusesALoopOfLinks) {
  fs::create_symlink("loop", path_of("loop"));
  EXPECT_THAT(error_of([&] { put(path_of("loop"), "text"); }), testing::HasSubstr("symbolic links"));
}

TEST_F(OutputFileTest, WritesToAnOpenDescriptorWhereItStands) {
  const int descriptor = open(path_of("log").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  fs::create_symlink(fmt::format("/proc/self/fd/{}", descriptor), path_of("link"));
  ASSERT_EQ(write(descriptor, "a", 1), 1);
  put(fmt::format("/dev/fd/{}", descriptor), "b");
  put(path_of("link"), "c");
  ASSERT_EQ(write(descriptor, "d", 1), 1);
  close(descriptor);
  EXPECT_EQ(content_of(path_of("log")), "abcd");
}

TEST_F(OutputFileTest, ADraftThatIsDroppedLeavesNothing) {
  put(path_of("file"), "old");
  const OutputFile file(path_of("file"));
  std::ignore = file.draft({std::as_bytes(std::span("new"))});
  EXPECT_EQ(content_of(path_of("file")), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
}

TEST(Printable, KeepsTextAndWritesOutTheRest) {
  EXPECT_EQ(printable("a\tü×€😀\n"), "a\tü×€😀\n");
  EXPECT_EQ(printable("\x1b[2J\r\x7f"), R"(\x1b[2J\x0d\x7f)");
  EXPECT_EQ(printable("\xc2\x9b \x9b \xc0\x9b \xe2\x82"), R"(\xc2\x9b \x9b \xc0\x9b \xe2\x82)");
}

}  // namespace
}  // namespace wavesmith::test
