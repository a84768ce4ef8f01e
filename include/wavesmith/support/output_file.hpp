#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// A file that is replaced whole or not at all: new content is written beside it, and renamed into place. A
/// symbolic link stays one, and the file keeps its mode and, where that is allowed, its owner. What a rename
/// would destroy is written where it stands: a device, a pipe, or an open descriptor such as /dev/stdout.
class OutputFile {
 public:
  using Parts = std::initializer_list<std::span<const std::byte>>;

  enum class Kind {
    lasting,
    /// A cache's entry. It takes the place of whatever has its name, and a power cut may damage it.
    disposable,
  };

  /// New content that is written aside. It is dropped unless it is committed.
  class Draft {
   public:
    /// Their names start with this. One stays behind if its writer is killed.
    static constexpr std::string_view prefix = ".wavesmith-";

    Draft(Draft&& other) noexcept : file_(other.file_), path_(std::exchange(other.path_, {})) {}
    ~Draft();

    void commit();

   private:
    friend OutputFile;
    Draft(const OutputFile& file, std::string path) : file_(file), path_(std::move(path)) {}

    const OutputFile& file_;
    std::string path_;
  };

  /// Refuses a path that cannot be written, so make one before the work. It touches nothing.
  explicit OutputFile(std::string path, Kind kind = Kind::lasting);

  /// The path with its links followed.
  [[nodiscard]] const std::string& destination() const { return destination_; }

  void replace(Parts parts) const;
  /// The first half of `replace`, for ordinary files that must change together. It must not outlive this.
  [[nodiscard]] Draft draft(Parts parts) const;

 private:
  std::string path_;
  Kind kind_;
  std::string destination_;
  bool is_stream_ = false;
  int descriptor_ = -1;  // Of this process, if the path names one.
};

/// Text that is safe to show on a terminal. Control characters, but for newlines and tabs, and bytes that are
/// not UTF-8 are written out, as in `\x1b`.
std::string printable(std::string_view text);

/// Makes the writers of something take turns, among threads and processes, by a lock on a file that exists
/// only meanwhile. A holder that dies frees it, and one that keeps it for 30 s makes the others throw.
class WriterLock {
 public:
  explicit WriterLock(std::string path);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

 private:
  std::string path_;
  int descriptor_ = -1;
};

}  // namespace wavesmith
