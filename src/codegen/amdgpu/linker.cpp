#include <mutex>

#include <lld/Common/Driver.h>
#include <llvm/Plugins/PassPlugin.h>

#include "codegen/backend.hpp"
#include "codegen/scratch_folder.hpp"
#include "support/fail.hpp"

LLD_HAS_DRIVER(elf)

// LLD's archives name Polly, for link-time optimisation, which we never ask for.
// NOLINTNEXTLINE(readability-identifier-naming)
llvm::PassPluginLibraryInfo getPollyPluginInfo() { return {}; }

// To delete its output after a crash, LLD would take over the host program's signal handlers and signal
// stack. The build sends its calls of llvm::sys::RemoveFileOnSignal here instead.
extern "C" bool wavesmith_keep_signals(llvm::StringRef /*file*/, std::string* /*error*/) { return false; }

namespace wavesmith::codegen::amdgpu {

std::vector<std::byte> link(const std::string& object) {
  const ScratchFolder folder;
  const std::string input = folder.write("kernel.o", object);
  const std::string output = folder.path_of("kernel.hsaco");
  std::string log;
  llvm::raw_string_ostream stream(log);

  static std::mutex one_at_a_time;  // LLD is not re-entrant.
  const std::scoped_lock lock(one_at_a_time);
  const lld::Result result = lld::lldMain(
      {"ld.lld", "-shared", "--no-undefined", "--threads=1", input.c_str(), "-o", output.c_str()}, stream,
      stream, {{lld::Gnu, &lld::elf::link}});
  if (result.retCode != 0) fail("cannot link the code object: {}", log);
  return folder.read("kernel.hsaco");
}

}  // namespace wavesmith::codegen::amdgpu
