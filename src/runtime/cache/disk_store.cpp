// An entry is its content, its key, and a checksum of both. Its file's time is that of its last use.
#include "runtime/cache/disk_store.hpp"

#include <algorithm>
#include <fstream>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include "codegen/fingerprint.hpp"
#include "wavesmith/support/error.hpp"
#include "wavesmith/support/output_file.hpp"

namespace wavesmith::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view extension = ".wskernel";
constexpr std::size_t checksum_digits = 16;

std::string checksum_text(std::string_view bytes) { return fmt::format("{:016x}", codegen::checksum(bytes)); }

}  // namespace

DiskStore::DiskStore(fs::path folder, std::int64_t limit_bytes)
    : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

std::optional<std::string> DiskStore::read(const std::string& key) const {
  const fs::path path = folder_ / (key + std::string(extension));
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);  // It fails on a pipe, where reading would hang.
  if (error || size < key.size() + checksum_digits || std::cmp_greater(size, limit_bytes_))
    return std::nullopt;
  std::string entry(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(entry.data(), std::ssize(entry))) return std::nullopt;
  const std::string_view summed = std::string_view(entry).substr(0, size - checksum_digits);
  if (!summed.ends_with(key) || !entry.ends_with(checksum_text(summed))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  entry.resize(summed.size() - key.size());
  return entry;
}

void DiskStore::write(const std::string& key, const std::string& content) {
  std::string entry = content + key;
  entry += checksum_text(entry);
  const std::int64_t size = std::ssize(entry);
  if (size > limit_bytes_) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) return;
  // Listing a full folder takes milliseconds, so it is done once for every sixteenth of the limit.
  if (allowance_.fetch_sub(size) < size) {
    const std::int64_t allowance = std::min(limit_bytes_ / 16, limit_bytes_ - size);
    allowance_ = allowance;
    trim(limit_bytes_ - size - allowance);
  }

  try {
    OutputFile(folder_ / (key + std::string(extension)), OutputFile::Kind::disposable)
        .replace({std::as_bytes(std::span(entry))});
  } catch (const Error&) {
    return;  // It costs a compilation, and nothing else.
  }
}

void DiskStore::trim(std::int64_t to_bytes) const {
  std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t, std::string>> entries;
  std::int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder_, error); !error && next != fs::end(next); next.increment(error)) {
    struct stat file{};
    // A draft whose writer was killed counts as an entry that nobody uses, and so is dropped in its turn.
    const bool is_ours = next->path().extension() == extension ||
                         next->path().filename().string().starts_with(OutputFile::Draft::prefix);
    if (!is_ours || lstat(next->path().c_str(), &file) != 0) continue;
    entries.emplace_back(file.st_mtim.tv_sec, file.st_mtim.tv_nsec, file.st_size, next->path());
    total += file.st_size;
  }
  std::ranges::sort(entries);
  for (const auto& [seconds, nanoseconds, size, path] : entries) {
    if (total <= to_bytes) return;
    fs::remove(path, error);
    total -= size;
  }
}

}  // namespace wavesmith::detail
