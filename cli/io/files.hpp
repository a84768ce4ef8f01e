#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace wavesmith::cli {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

// A file or a pipe, read from front to back.
class InputFile {
 public:
  explicit InputFile(std::string path);

  [[nodiscard]] const std::string& path() const { return path_; }
  // Gives fewer bytes only at the end of the file.
  std::string read(std::size_t count);

 private:
  std::string path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

// Make one before the work, so that a path that cannot be written is refused at once. Nothing is touched
// until `replace`.
class OutputFile {
 public:
  // New content that is written aside. It is dropped unless it is committed.
  class Draft {
   public:
    Draft(const OutputFile& file, std::filesystem::path path) : file_(file), path_(std::move(path)) {}
    Draft(Draft&& other) noexcept : file_(other.file_), path_(std::exchange(other.path_, {})) {}
    ~Draft();

    void commit();

   private:
    const OutputFile& file_;
    std::filesystem::path path_;
  };

  explicit OutputFile(std::string path);

  // The file holds either what it held before, or all the parts.
  void replace(std::initializer_list<std::span<const std::byte>> parts) const;
  // The first half of `replace`, for ordinary files that must change together.
  [[nodiscard]] Draft draft(std::initializer_list<std::span<const std::byte>> parts) const;

 private:
  std::string path_;
  std::filesystem::path destination_;  // With links followed, so that they stay links.
  bool is_stream_ = false;             // Such as /dev/null or a pipe, which a rename would destroy.
};

}  // namespace wavesmith::cli
