#pragma once

#include <optional>
#include <string>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

// Hides ptxas for as long as it lives.
class EmptySearchPath {
 public:
  EmptySearchPath();
  EmptySearchPath(const EmptySearchPath&) = delete;
  EmptySearchPath& operator=(const EmptySearchPath&) = delete;
  ~EmptySearchPath();

 private:
  std::optional<std::string> path_;
};

bool has_ptxas();

// Takes an i32 pointer. Thread t of 256 stores t to shared memory, and writes out what thread t + 64 stored.
Kernel rotation(const Target& target, bool keep_copies = false, std::string_view name = "rotation");

// It keeps 96 sums in flight with 64 registers a thread, so ptxas makes each wgmma wait for the last.
Kernel serialised_wgmma();

// Three warpgroups that start with 168 registers a thread, and trade them.
Kernel register_trade();

}  // namespace wavesmith::test
