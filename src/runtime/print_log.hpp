#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "ir/function.hpp"

namespace wavesmith::detail {

class Backend;

struct PrintLog {
  std::uint64_t address;
  Kernel kernel;
};

// The logs that a device's kernels printf into. Each stays until its program is gone and its text is
// delivered.
class PrintLogs {
 public:
  explicit PrintLogs(std::function<void(std::string_view)> print) : print_(std::move(print)) {}

  std::shared_ptr<const PrintLog> open(Backend& backend, const Kernel& kernel);
  // The device must be idle.
  void deliver(Backend& backend);
  void release_all(Backend& backend) noexcept;

 private:
  std::function<void(std::string_view)> print_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const PrintLog>> logs_;
};

}  // namespace wavesmith::detail
