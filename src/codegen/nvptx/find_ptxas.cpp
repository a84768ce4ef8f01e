#include "codegen/nvptx/find_ptxas.hpp"

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <ranges>
#include <string_view>

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

namespace wavesmith::codegen::nvptx {
namespace {

bool is_program(const std::string& path) {
  struct stat file{};
  return stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) && access(path.c_str(), X_OK) == 0;
}

std::optional<std::string> ptxas_on_search_path() {
  const char* variable = std::getenv("PATH");
  const std::string_view search_path = variable != nullptr ? variable : "/bin:/usr/bin";
  for (const auto part : std::views::split(search_path, ':')) {
    std::string path = (part.empty() ? "." : std::string(part.begin(), part.end())) + "/ptxas";
    if (is_program(path)) return path;
  }
  return std::nullopt;
}

// Our wheel has this library in wavesmith/lib. Elsewhere, what lies two folders up may be anybody's.
std::optional<std::filesystem::path> site_packages() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<const void*>(&site_packages), &library) == 0) return std::nullopt;
  const auto package =
      std::filesystem::path(library.dli_fname).lexically_normal().parent_path().parent_path();
  if (package.filename() != "wavesmith" || access((package / "__init__.py").c_str(), F_OK) != 0)
    return std::nullopt;
  return package.parent_path();
}

}  // namespace

std::vector<std::string> find_ptxas() {
  std::vector<std::string> found;
  if (auto path = ptxas_on_search_path()) found.push_back(std::move(*path));
  if (const auto packages = site_packages()) {
    // CUDA 12's goes before CUDA 13's, because its cubins load on the drivers of both.
    for (const char* wheel : {"cuda_nvcc", "cu13"}) {
      std::string path = *packages / "nvidia" / wheel / "bin/ptxas";
      if (is_program(path)) found.push_back(std::move(path));
    }
  }
  return found;
}

}  // namespace wavesmith::codegen::nvptx
