#include "wavesmith/support/output_file.hpp"

#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "support/fail.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot_write(const std::string& path, int error = errno) {
  fail("cannot write \"{}\": {}.", path, std::generic_category().message(error));
}

class Descriptor {
 public:
  Descriptor(int number, const std::string& path) : number_(number) {
    if (number < 0) cannot_write(path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

void write_parts(int descriptor, OutputFile::Parts parts, const std::string& path) {
  for (std::span<const std::byte> rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(descriptor, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) cannot_write(path);
      rest = rest.subspan(std::max<ssize_t>(written, 0));
    }
  }
}

// The access control list is one of them. Without it, the mode would give the file's group all that the list
// gave to anybody.
void copy_attributes(const std::string& from, int to) {
  std::string names(XATTR_LIST_MAX, '\0'), value(XATTR_SIZE_MAX, '\0');
  const ssize_t length = listxattr(from.c_str(), names.data(), names.size());
  for (const char* name = names.data(); name - names.data() < length; name += std::strlen(name) + 1) {
    const ssize_t size = getxattr(from.c_str(), name, value.data(), value.size());
    if (size >= 0) fsetxattr(to, name, value.data(), size, 0);
  }
}

// A link there stands for a file that is open already, and not for the name that it reads as.
bool is_in_proc(const fs::path& folder) {
  struct statfs system{};
  return statfs(folder.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

// Link by link, since the last may point at a file that does not exist yet.
fs::path follow_links(const std::string& given) {
  constexpr int most_links = 40;
  std::error_code error;
  fs::path path = fs::absolute(given, error);
  for (int links = 0; links <= most_links; ++links) {
    const fs::path folder = fs::canonical(path.parent_path(), error);
    if (error) cannot_write(given, error.value());
    path = folder / path.filename();
    if (is_in_proc(folder) || !fs::is_symlink(path, error)) return path;
    path = folder / fs::read_symlink(path, error);
  }
  cannot_write(given, ELOOP);
}

}  // namespace

OutputFile::OutputFile(std::string path, Kind kind)
    : path_(std::move(path)), kind_(kind), destination_(path_) {
  if (path_.empty()) fail("the name of the output file is empty.");
  if (kind == Kind::disposable) return;
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (error && error != std::errc::no_such_file_or_directory) cannot_write(path_, error.value());
  if (fs::is_directory(status) || path_.ends_with('/')) cannot_write(path_, EISDIR);

  const fs::path destination = follow_links(path_), folder = destination.parent_path();
  destination_ = destination;
  is_stream_ = fs::is_other(status) || is_in_proc(folder);
  if (fs::equivalent(folder, "/proc/self/fd", error) ||
      fs::equivalent(folder, "/proc/thread-self/fd", error)) {
    const std::string number = destination.filename();
    std::from_chars(number.data(), number.data() + number.size(), descriptor_);
    const int flags = fcntl(descriptor_, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) == O_RDONLY) cannot_write(path_, EBADF);
    return;
  }
  if (fs::exists(status) && access(path_.c_str(), W_OK) != 0) cannot_write(path_);
  if (!is_stream_ && access(folder.c_str(), W_OK) != 0) cannot_write(path_);
}

void OutputFile::replace(Parts parts) const {
  if (!is_stream_) return draft(parts).commit();
  // Through the descriptor itself, so that whatever else writes to it keeps its place.
  if (descriptor_ >= 0) return write_parts(descriptor_, parts, path_);
  const Descriptor stream(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC), path_);
  write_parts(stream.number(), parts, path_);
}

OutputFile::Draft OutputFile::draft(Parts parts) const {
  if (is_stream_) fail("cannot replace \"{}\": it is not an ordinary file.", path_);
  std::random_device random;
  const fs::path aside =
      fs::path(destination_).parent_path() / fmt::format("{}{:08x}{:08x}", Draft::prefix, random(), random());
  struct stat old{};
  const bool replaces = kind_ == Kind::lasting && stat(destination_.c_str(), &old) == 0;
  // What may be private is never open to others, even for a moment.
  const Descriptor file(open(aside.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666),
                        path_);
  Draft written(*this, aside);
  if (replaces) {
    // Only root may give a file away, and some file systems have neither owners nor modes.
    if (fchown(file.number(), old.st_uid, old.st_gid) != 0)
      std::ignore = fchown(file.number(), -1, old.st_gid);
    copy_attributes(destination_, file.number());
    fchmod(file.number(), old.st_mode & ALLPERMS);
  }
  write_parts(file.number(), parts, path_);
  if (kind_ == Kind::lasting && fsync(file.number()) != 0) cannot_write(path_);
  return written;
}

OutputFile::Draft::~Draft() {
  if (!path_.empty()) unlink(path_.c_str());
}

void OutputFile::Draft::commit() {
  if (rename(path_.c_str(), file_.destination_.c_str()) != 0) cannot_write(file_.path_);
  path_.clear();
}

WriterLock::WriterLock(std::string path) : path_(std::move(path)) {
  constexpr auto patience = std::chrono::seconds(30);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (std::chrono::steady_clock::now() < deadline) {
    Descriptor file(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666), path_);
    if (flock(file.number(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) cannot_write(path_);
      sleep_heeding_interrupts(std::chrono::milliseconds(2));
      continue;
    }
    // The last holder may have removed the file after we opened it.
    struct stat locked{}, named{};
    if (fstat(file.number(), &locked) != 0 || stat(path_.c_str(), &named) != 0 ||
        locked.st_ino != named.st_ino)
      continue;
    descriptor_ = file.release();
    return;
  }
  fail("another writer has held the lock \"{}\" for {} seconds.", path_, patience.count());
}

WriterLock::~WriterLock() {
  unlink(path_.c_str());
  close(descriptor_);
}

}  // namespace wavesmith
