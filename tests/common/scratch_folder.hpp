#pragma once

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include <gtest/gtest.h>

namespace wavesmith::test {

// A folder that is there while this lives.
class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directories(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] std::string path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_ =
      testing::TempDir() + "wavesmith-test-" + std::to_string(std::random_device()());
};

inline std::string content_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// A file of tests/fixtures. The tests may be carried to another machine, so they run from the repository's
// root or are told where it is.
inline std::string fixture(const std::string& name) {
  const char* root = std::getenv("WAVESMITH_SOURCE_DIR");
  return std::string(root != nullptr ? root : ".") + "/tests/fixtures/" + name;
}

}  // namespace wavesmith::test
