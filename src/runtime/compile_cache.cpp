#include "wavesmith/runtime/compile_cache.hpp"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "codegen/backend.hpp"
#include "codegen/fingerprint.hpp"
#include "codegen/memory_guard.hpp"
#include "runtime/cache/disk_store.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith {
namespace {

// An entry is only ever read by the build that wrote it, so its form needs neither version nor byte order.
template <typename T>
concept Plain = std::is_trivially_copyable_v<T>;

struct Writer {
  void field(const Plain auto& value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof(value)); }

  template <typename T>
  void field(const std::optional<T>& value) {
    field(value ? std::vector{*value} : std::vector<T>());
  }

  template <std::ranges::contiguous_range Range>
  void field(const Range& items) {
    field(items.size());
    if constexpr (Plain<typename Range::value_type>) {
      bytes.append(reinterpret_cast<const char*>(items.data()), std::span(items).size_bytes());
    } else {
      for (const auto& item : items) field(item);
    }
  }

  std::string bytes;
};

struct Reader {
  void field(Plain auto& value) { take(std::as_writable_bytes(std::span(&value, 1))); }

  template <typename T>
  void field(std::optional<T>& value) {
    std::vector<T> items;
    field(items);
    if (!items.empty()) value = items.front();
  }

  template <std::ranges::contiguous_range Range>
  void field(Range& items) {
    using Item = typename Range::value_type;
    std::size_t count = 0;
    field(count);
    is_sound = is_sound && count <= rest.size() / (Plain<Item> ? sizeof(Item) : sizeof(count));
    if (!is_sound) return;
    items.resize(count);
    if constexpr (Plain<Item>) {
      take(std::as_writable_bytes(std::span(items)));
    } else {
      for (auto& item : items) field(item);
    }
  }

  void take(std::span<std::byte> to) {
    is_sound = is_sound && to.size() <= rest.size();
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(to.data()), to.size()));
  }

  std::string_view rest;
  bool is_sound = true;
};

// A new member of CompiledKernel does not compile until it is named here. The kernel is always the caller's
// own, so that reports give the caller's source lines.
void transfer(auto& archive, auto& compiled) {
  auto& [kernel, llvm_ir, assembly, binary, resources, log, warnings, times] = compiled;
  [&](auto&... fields) { (archive.field(fields), ...); }(llvm_ir, assembly, binary, resources, log, warnings);
}

using Entry = std::shared_ptr<const std::string>;

class MemoryStore {
 public:
  explicit MemoryStore(std::int64_t limit_bytes) : free_bytes_(limit_bytes) {}

  Entry read(const std::string& key) {
    const ForkDelay delay;
    const std::scoped_lock lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    by_last_use_.splice(by_last_use_.end(), by_last_use_, found->second);
    return found->second->second;
  }

  void write(const std::string& key, const Entry& entry) {
    const ForkDelay delay;
    const std::scoped_lock lock(mutex_);
    if (places_.contains(key)) return;
    places_[key] = by_last_use_.emplace(by_last_use_.end(), key, entry);
    for (free_bytes_ -= std::ssize(*entry); free_bytes_ < 0; by_last_use_.pop_front()) {
      free_bytes_ += std::ssize(*by_last_use_.front().second);
      places_.erase(by_last_use_.front().first);
    }
  }

 private:
  using List = std::list<std::pair<std::string, Entry>>;

  std::mutex mutex_;
  std::int64_t free_bytes_;
  List by_last_use_;
  std::map<std::string, List::iterator> places_;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

CacheOptions options_from_environment() {
  CacheOptions options;
  const std::string text = variable("WAVESMITH_CACHE_MB");
  if (text.empty()) return options;
  std::uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
  if (error != std::errc() || *end != '\0') {
    fail(
        "WAVESMITH_CACHE_MB is \"{}\", which is not a size.\n  Give a whole number of MiB below 2^32, or 0 "
        "to "
        "keep nothing on disk.",
        text);
  }
  options.disk_bytes = std::int64_t{megabytes} << 20;
  return options;
}

}  // namespace

std::string cache_folder() {
  if (std::string named = variable("WAVESMITH_CACHE_DIR"); !named.empty()) return named;
  // The XDG specification has a relative path ignored.
  if (const std::string base = variable("XDG_CACHE_HOME"); base.starts_with('/')) return base + "/wavesmith";
  const std::string home = variable("HOME");
  return home.empty() ? "" : home + "/.cache/wavesmith";
}

struct CompileCache::State {
  explicit State(const CacheOptions& options) : memory(options.memory_bytes) {
    std::error_code error;  // The folder stays where it is if the program changes its working directory.
    const std::filesystem::path folder = std::filesystem::absolute(options.folder, error);
    if (!options.folder.empty() && !error) disk.emplace(folder / "kernels", options.disk_bytes);
  }

  MemoryStore memory;
  std::optional<detail::DiskStore> disk;
};

CompileCache::CompileCache(const CacheOptions& options) {
  if (options.disk_bytes < 0 || options.memory_bytes < 0)
    fail("a cache cannot hold {} bytes.", std::min(options.disk_bytes, options.memory_bytes));
  state_ = std::make_shared<State>(options);
}

const CompileCache& CompileCache::shared() {
  const ForkDelay delay;
  // Never destroyed, as other threads may still be compiling while the program exits.
  static const auto* const cache = new CompileCache(options_from_environment());
  return *cache;
}

CompiledKernel CompileCache::compile(const Kernel& kernel, const CompileOptions& options) const try {
  CompiledKernel compiled{.kernel = kernel};
  codegen::Stopwatch stopwatch(compiled);
  const auto is_hit = [&](const std::string& entry, const char* stage) {
    Reader reader{entry};
    transfer(reader, compiled);
    stopwatch.lap(stage);
    return reader.is_sound && reader.rest.empty();
  };
  const std::string key = codegen::fingerprint(kernel, options);
  if (const Entry entry = state_->memory.read(key); entry && is_hit(*entry, "memory cache")) return compiled;
  auto content = state_->disk ? state_->disk->read(key) : std::nullopt;
  if (content && is_hit(*content, "disk cache")) {
    state_->memory.write(key, std::make_shared<const std::string>(std::move(*content)));
    return compiled;
  }

  compiled = wavesmith::compile(kernel, options);
  Writer writer;
  transfer(writer, std::as_const(compiled));
  // A ptxas that was passed over may work in another process, such as one with other libraries.
  const bool is_lasting = !compiled.binary.empty() || compiled.warnings.empty();
  if (state_->disk && is_lasting) state_->disk->write(key, writer.bytes);
  state_->memory.write(key, std::make_shared<const std::string>(std::move(writer.bytes)));
  return compiled;
} catch (const std::bad_alloc&) {
  codegen::fail_for_memory(kernel);
}

}  // namespace wavesmith
