#include "runtime/hip/driver.hpp"

#include <bit>
#include <mutex>

#include <dlfcn.h>

#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::hip {
namespace {

std::mutex preferred_mutex;
std::vector<std::string> preferred_libraries;

std::vector<std::string> library_names() {
  const std::scoped_lock lock(preferred_mutex);
  std::vector<std::string> names = preferred_libraries;
  const auto add_folder = [&](const std::string& folder) {
    for (const char* version : {".7", ".6", ""}) names.push_back(folder + "libamdhip64.so" + version);
  };
  if (const char* rocm = secure_getenv("ROCM_PATH"); rocm != nullptr && *rocm != '\0')
    add_folder(std::string(rocm) + "/lib/");
  add_folder("");  // The dynamic linker's own search.
  add_folder("/opt/rocm/lib/");
  return names;
}

void* open_library() {
  const std::vector<std::string> names = library_names();
  std::string reason;
  // First one that the process has already, such as PyTorch's: a second would not know its memory or streams.
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const std::string& name : names) {
      if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return library;
      // A complaint that does not start with the name is about a library that is there, and says more.
      const char* complaint = dlerror();
      if (only_if_loaded == 0 && (reason.empty() || !std::string_view(complaint).starts_with(name)))
        reason = complaint;
    }
  }
  fail("there is no HIP runtime of ROCm 6 or 7: {}", reason);
}

Driver open_driver() { return {}; }

}  // namespace

void* find_symbol(const char* name) {
  static void* const library = open_library();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("the HIP runtime lacks {}. Wavesmith needs that of ROCm 6 or 7.", name);
  return symbol;
}

void fail_with(Result result, std::string_view call) {
  const char* name = reinterpret_cast<const char* (*)(Result)>(find_symbol("hipGetErrorName"))(result);
  const bool is_fault = gpu::is_fault(result);
  driver().take_last_error.unchecked();  // Or the host program would find it, and take it for its own.
  throw Error(
      fmt::format("{} gave {} ({}).{}", call, name, result,
                  is_fault ? "\n  A kernel has faulted. Run it on the emulator to find the line." : ""),
      is_fault ? Error::Kind::fault : Error::Kind::invalid);
}

const Driver& driver() { return gpu::opened_once<open_driver>(); }

void launch(Handle function, std::array<int, 3> blocks, std::array<int, 3> threads, int shared_bytes,
            std::span<std::byte> arguments, Handle stream) {
  std::size_t bytes = arguments.size();
  // HIP takes the keys in this order only, and adds the hidden arguments itself.
  std::array<void*, 5> extra = {std::bit_cast<void*>(launch_buffer), arguments.data(),
                                std::bit_cast<void*>(launch_buffer_size), &bytes,
                                std::bit_cast<void*>(launch_end)};
  driver().launch(function, blocks[0], blocks[1], blocks[2], threads[0], threads[1], threads[2], shared_bytes,
                  stream, nullptr, bytes == 0 ? nullptr : extra.data());
}

}  // namespace wavesmith::hip

void wavesmith::prefer_hip_library(std::string path) {
  const ForkDelay delay;
  const std::scoped_lock lock(hip::preferred_mutex);
  hip::preferred_libraries.push_back(std::move(path));
}
