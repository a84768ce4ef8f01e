#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "wavesmith/codegen/compile.hpp"

namespace WAVESMITH_API wavesmith {

/// `WAVESMITH_CACHE_DIR`, else `wavesmith` under `XDG_CACHE_HOME` or `~/.cache`. Empty if there is no home.
std::string cache_folder();

struct CacheOptions {
  std::string folder = cache_folder();  ///< It is created on the first write. Empty means no disk cache.
  /// Beyond these sizes, the least recently used entries are dropped.
  std::int64_t disk_bytes = 512 << 20;
  std::int64_t memory_bytes = 64 << 20;
};

/// A cache of compiled kernels, in memory and on disk. Copies share it. Any number of threads may use it, any
/// number of processes may share its folder, and none waits for another. A damaged entry or a folder that
/// cannot be written costs a compilation, but is never an error.
class CompileCache {
 public:
  explicit CompileCache(const CacheOptions& options = {});

  /// The cache that `Device::load` uses. `WAVESMITH_CACHE_MB` sets its size on disk.
  static const CompileCache& shared();

  /// Returns the same as `wavesmith::compile`. On a hit, the only stage in `times` is "memory cache" or "disk
  /// cache".
  [[nodiscard]] CompiledKernel compile(const Kernel& kernel, const CompileOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace wavesmith
