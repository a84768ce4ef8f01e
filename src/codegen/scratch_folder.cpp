#include "codegen/scratch_folder.hpp"

#include <cstdlib>
#include <fstream>
#include <tuple>

#include <llvm/Support/FileSystem.h>

#include "support/fail.hpp"

namespace wavesmith::codegen {
namespace {

[[noreturn]] void fail_to_write(const std::error_code& error) {
  fail("cannot write the compiler's temporary files: {}.\n  Point TMPDIR at a folder with room.",
       error.message());
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::error_code error;
  std::string pattern = std::filesystem::temp_directory_path(error) / "wavesmith-XXXXXX";
  if (error) fail_to_write(error);
  if (mkdtemp(pattern.data()) == nullptr) fail_to_write({errno, std::generic_category()});
  path_ = pattern;
}

// PyTorch's libtorch.so exports a `std::filesystem::remove_all` that crashes, and it may take the real one's
// place.
ScratchFolder::~ScratchFolder() { std::ignore = llvm::sys::fs::remove_directories(path_.native()); }

std::string ScratchFolder::write(std::string_view name, std::string_view content) const {
  std::ofstream file(path_of(name), std::ios::binary);
  if (!(file << content << std::flush)) fail_to_write({errno, std::generic_category()});
  return path_of(name);
}

std::vector<std::byte> ScratchFolder::read(std::string_view name) const {
  std::ifstream file(path_of(name), std::ios::binary);
  if (!file) return {};
  std::vector<std::byte> bytes(std::filesystem::file_size(path_of(name)));
  file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

}  // namespace wavesmith::codegen
