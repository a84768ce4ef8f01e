#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// A file that is replaced atomically: the new content is written to a temporary file beside it, which is
/// then renamed. A symbolic link is preserved, and the file keeps its mode and, where that is allowed, its
/// owner. A device, a pipe or an open descriptor such as /dev/stdout is written in place, because a rename
/// would destroy it.
class OutputFile {
 public:
  using Parts = std::initializer_list<std::span<const std::byte>>;

  enum class Kind {
    lasting,
    /// A cache's entry. It takes the place of whatever has its name, and a power cut may damage it.
    disposable,
  };

  /// New content in a temporary file. It is discarded unless it is committed.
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

  /// Refuses a path that cannot be written, so construct it before you start the work. It changes nothing on
  /// disk.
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

/// Serialises writers among threads and processes, by locking a file that exists only while the lock is held.
/// The lock is released if its holder dies. If one holder keeps it for 30 s, the waiters throw.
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
