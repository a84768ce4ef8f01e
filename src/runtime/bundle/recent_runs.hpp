// A model runs the same kernels on the same memory at every step. So each thread remembers its recent runs as
// they were packed, and need not check and pack them again.
#pragma once

#include <vector>

#include "runtime/backend.hpp"
#include "wavesmith/runtime/bundle.hpp"

namespace wavesmith::detail {

struct RecentRun {
  // The entry in which this run is, or is to be kept. `is_valid` says which. It lasts until the thread's next
  // call.
  static RecentRun& find(std::uint64_t bundle, const std::vector<Parameter>& parameters,
                         std::span<const Argument> arguments, const Buffer& workspace, const void* stream);

  // All that the packed launches follow from, but for where the stream's own workspace lies.
  std::vector<std::uint64_t> key;
  bool is_valid = false;
  std::size_t variant = 0;
  std::int64_t workspace_bytes = 0;
  std::uint64_t workspace_address = 0;
  std::vector<GridSize> grids;
  std::vector<std::byte> arguments;  // Those of all the launches, end to end.
};

}  // namespace wavesmith::detail
