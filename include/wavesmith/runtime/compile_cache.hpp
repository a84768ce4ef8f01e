#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "wavesmith/codegen/compile.hpp"

namespace WAVESMITH_API wavesmith {

/// `WAVESMITH_CACHE_DIR`, else `wavesmith` under `XDG_CACHE_HOME` or `~/.cache`. Empty if there is no home.
std::string cache_folder();

struct CacheOptions {
  std::string folder = cache_folder();  ///< Made when it is first written to. Empty for no cache on disk.
  /// Past these sizes, the entries that were used longest ago are dropped.
  std::int64_t disk_bytes = 512 << 20;
  std::int64_t memory_bytes = 64 << 20;
};

/// Compiled kernels, kept in memory and on disk. Copies share it. Any number of threads may use it, and any
/// number of processes its folder, and none waits for another. A damaged entry or a folder that cannot be
/// written costs a compilation, and is never an error.
class CompileCache {
 public:
  explicit CompileCache(const CacheOptions& options = {});

  /// The one that `Device::load` uses. `WAVESMITH_CACHE_MB` sets its size on disk.
  static const CompileCache& shared();

  /// What `wavesmith::compile` gives. On a hit, the only stage in `times` is "memory cache" or "disk cache".
  [[nodiscard]] CompiledKernel compile(const Kernel& kernel, const CompileOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace wavesmith
