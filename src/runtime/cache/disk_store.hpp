#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace wavesmith::detail {

// Checksummed files in a folder, each named by its key. It takes no lock, so a process that dies holds nobody
// up, and it reports no failure: whatever cannot be stored or read back is simply not there.
class DiskStore {
 public:
  DiskStore(std::filesystem::path folder, std::int64_t limit_bytes);

  [[nodiscard]] std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& content);

 private:
  void trim(std::int64_t to_bytes) const;

  std::filesystem::path folder_;
  std::int64_t limit_bytes_;
  // What may be written before the folder is measured again.
  std::atomic<std::int64_t> allowance_ = 0;
};

}  // namespace wavesmith::detail
