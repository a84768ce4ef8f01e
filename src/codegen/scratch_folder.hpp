#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace wavesmith::codegen {

// A private temporary folder, for ptxas and LLD, which work on files.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] std::string path_of(std::string_view name) const { return path_ / name; }
  // Gives the file's path.
  [[nodiscard]] std::string write(std::string_view name, std::string_view content) const;
  // Empty if there is no such file.
  [[nodiscard]] std::vector<std::byte> read(std::string_view name) const;

 private:
  std::filesystem::path path_;
};

}  // namespace wavesmith::codegen
