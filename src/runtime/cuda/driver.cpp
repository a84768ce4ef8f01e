#include "runtime/cuda/driver.hpp"

#include <optional>

#include <dlfcn.h>

#include "support/fail.hpp"

namespace wavesmith::cuda {

void* find_symbol(const char* name) {
  static void* const library = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) fail("there is no NVIDIA driver: {}", dlerror());
    return opened;
  }();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr)
    fail("the NVIDIA driver is too old: it lacks {}. Wavesmith needs one for CUDA 12.0 or later.", name);
  return symbol;
}

void fail_with(Result result, std::string_view call) {
  const char* name = "an unknown error";
  const char* description = "no description";
  const char* text = nullptr;
  if (Function<Result, const char**>("cuGetErrorName").unchecked(result, &text) == 0) name = text;
  if (Function<Result, const char**>("cuGetErrorString").unchecked(result, &text) == 0) description = text;
  const bool is_fault = gpu::is_fault(result);
  throw Error(fmt::format("{} gave {} ({}): {}.{}", call, name, result, description,
                          is_fault ? "\n  A kernel has faulted. Run it on sim:sm_90a to find the line." : ""),
              is_fault ? Error::Kind::fault : Error::Kind::invalid);
}

namespace {

Driver open_driver() {
  Driver opened;
  opened.init(0);
  return opened;
}

template <typename Functions, int first_version>
std::optional<Functions> open_if_new_enough() {
  int version = 0;
  driver().version.unchecked(&version);
  return version < first_version ? std::nullopt : std::optional(Functions());
}

}  // namespace

const Driver& driver() { return gpu::opened_once<open_driver>(); }

const GraphDriver* graph_driver() {
  const auto& functions = gpu::opened_once<open_if_new_enough<GraphDriver, 12030>>();
  return functions ? &*functions : nullptr;
}

const GreenDriver* green_driver() {
  const auto& functions = gpu::opened_once<open_if_new_enough<GreenDriver, 12040>>();
  return functions ? &*functions : nullptr;
}

}  // namespace wavesmith::cuda
