#include "io/files.hpp"

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include <unistd.h>

#include "messages.hpp"

namespace wavesmith::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot(std::string_view verb, const std::string& path, int error = errno) {
  refuse("cannot {} \"{}\": {}.", verb, path, std::generic_category().message(error));
}

bool write_all(std::FILE* file, std::initializer_list<std::span<const std::byte>> parts) {
  const auto write = [&](std::span<const std::byte> part) {
    return part.empty() || std::fwrite(part.data(), 1, part.size(), file) == part.size();
  };
  return file != nullptr && std::ranges::all_of(parts, write) && std::fflush(file) == 0;
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rb")) {
  if (!file_) cannot("read", path_);
}

std::string InputFile::read(std::size_t count) {
  // By pieces, so that a header that promises more than the file holds costs no memory.
  constexpr std::size_t piece_bytes = 1 << 24;
  std::string bytes;
  while (bytes.size() < count && std::feof(file_.get()) == 0) {
    const std::size_t held = bytes.size();
    bytes.resize(std::min(count, held + piece_bytes));
    const std::size_t added = std::fread(&bytes[held], 1, bytes.size() - held, file_.get());
    if (std::ferror(file_.get()) != 0) cannot("read", path_);
    bytes.resize(held + added);
  }
  return bytes;
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) refuse("the name of the output file is empty.");
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (error && error != std::errc::no_such_file_or_directory) cannot("write", path_, error.value());
  if (fs::is_directory(status) || path_.ends_with('/')) cannot("write", path_, EISDIR);
  if (fs::exists(status) && access(path_.c_str(), W_OK) != 0) cannot("write", path_);
  is_stream_ = fs::is_other(status);
  if (is_stream_) return;
  destination_ = fs::weakly_canonical(fs::absolute(path_));
  if (access(destination_.parent_path().c_str(), W_OK) != 0) cannot("write", path_);
}

void OutputFile::replace(std::initializer_list<std::span<const std::byte>> parts) const {
  if (is_stream_) {
    const std::unique_ptr<std::FILE, CloseFile> stream(std::fopen(path_.c_str(), "wb"));
    if (!write_all(stream.get(), parts)) cannot("write", path_);
    return;
  }
  draft(parts).commit();
}

OutputFile::Draft OutputFile::draft(std::initializer_list<std::span<const std::byte>> parts) const {
  const fs::path aside =
      destination_.parent_path() / fmt::format(".wavesmith-{:08x}", std::random_device()());
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(aside.c_str(), "wbx"));
  if (!file) cannot("write", path_);
  Draft written(*this, aside);
  std::error_code ignored;
  if (const fs::file_status old = fs::status(destination_, ignored); fs::exists(old))
    fs::permissions(aside, old.permissions(), ignored);
  if (!write_all(file.get(), parts) || fsync(fileno(file.get())) != 0) cannot("write", path_);
  return written;
}

OutputFile::Draft::~Draft() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove(path_, ignored);
}

void OutputFile::Draft::commit() {
  if (std::rename(path_.c_str(), file_.destination_.c_str()) != 0) cannot("write", file_.path_);
  path_.clear();
}

}  // namespace wavesmith::cli
