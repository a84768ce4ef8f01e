// However a test program is started, it keeps out of the user's cache, and has one beside itself.
#include <cstdlib>
#include <filesystem>

namespace {

[[maybe_unused]] const int status =
    setenv("WAVESMITH_CACHE_DIR",
           (std::filesystem::read_symlink("/proc/self/exe").parent_path() / "cache").c_str(), 1);

}  // namespace
