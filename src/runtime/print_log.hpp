#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ir/function.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::detail {

class Backend;

struct PrintCall {
  std::string kernel;
  ir::PrintFormat format;
};

// A program's share of its device's log. While it lives, the log stays and its records can be formatted.
struct PrintLog {
  std::uint64_t address = 0;
  std::vector<std::shared_ptr<const PrintCall>> calls = {};
};

// The memory that all of a device's kernels printf into. ir/print_log.hpp has its layout.
class PrintLogs {
 public:
  explicit PrintLogs(std::function<void(std::string_view)> print) : print_(std::move(print)) {}

  std::shared_ptr<const PrintLog> open(Backend& backend, const Kernel& kernel);
  // Delivers the text of all launches so far. That of launches which other threads queue meanwhile may be
  // left for the next call.
  void deliver(Backend& backend);
  void release_all(Backend& backend) noexcept;

 private:
  std::string take_text(Backend& backend) const;
  // Gives whether the records end within `words`.
  bool format_records(std::span<const std::uint64_t> words, std::string& text) const;

  std::function<void(std::string_view)> print_;
  ForkSafeMutex mutex_;
  std::atomic<std::uint64_t> address_ = 0;                           // 0 while no program prints.
  std::map<std::uint64_t, std::shared_ptr<const PrintCall>> calls_;  // By tag.
};

}  // namespace wavesmith::detail
