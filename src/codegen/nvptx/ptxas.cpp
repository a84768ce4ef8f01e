// Runs ptxas as a child process. LLVM's own helper times out by SIGALRM, which a library must leave alone.
#include <array>

#include <fcntl.h>
#include <llvm/ADT/ScopeExit.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "codegen/backend.hpp"
#include "codegen/memory_guard.hpp"
#include "codegen/nvptx/find_ptxas.hpp"
#include "codegen/scratch_folder.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith::codegen::nvptx {
namespace {

constexpr std::chrono::seconds longest_silence(300);

// Everything up to the end of the stream.
std::string read_all(int stream) {
  using Clock = std::chrono::steady_clock;
  std::string text;
  std::array<char, 4096> chunk{};
  for (auto last_heard = Clock::now(); Clock::now() - last_heard < longest_silence;) {
    pollfd request{.fd = stream, .events = POLLIN};
    const int ready = poll(&request, 1, wait_slice.count());
    heed_interrupt();  // Before the stream's end is seen, since Ctrl-C at a terminal ends ptxas too.
    if (ready == 0 || (ready < 0 && errno == EINTR)) continue;
    const ssize_t count = ready > 0 ? read(stream, chunk.data(), chunk.size()) : -1;
    if (count <= 0) return text;
    text.append(chunk.data(), count);
    last_heard = Clock::now();
  }
  fail("ptxas did not finish within {} seconds.\n  Make the kernel smaller.", longest_silence.count());
}

int status_of(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

// On a later GPU than the target's own, the PTX is assembled for that GPU.
std::string architecture_of(const Target& target) {
  if (target.compute_capability == Target::named(target.name).compute_capability)
    return std::string(target.name);
  return fmt::format("sm_{}", target.compute_capability);
}

// Nothing, if this ptxas cannot be started.
std::optional<AssemblerOutput> run_ptxas(const std::string& program, const std::string& ptx,
                                         const std::string& architecture) {
  const ScratchFolder folder;
  std::array<std::string, 6> words = {"ptxas", "-arch=" + architecture,
                                      "-v",    folder.write("kernel.ptx", ptx),
                                      "-o",    folder.path_of("kernel.cubin")};
  std::array<char*, words.size() + 1> arguments{};
  for (std::size_t i = 0; i < words.size(); ++i) arguments.at(i) = words.at(i).data();

  // A child that was forked with the pipe's writing end would keep it open.
  std::optional<ForkDelay> delay(std::in_place);
  std::array<int, 2> pipe_ends{};
  if (pipe2(pipe_ends.data(), O_CLOEXEC) != 0)
    fail("cannot start ptxas: {}.", std::generic_category().message(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&actions, pipe_ends[1], stream);
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(pipe_ends[1]);
  delay.reset();
  const llvm::scope_exit closing([&] { close(pipe_ends[0]); });
  if (error == ENOENT || error == EACCES || error == ENOEXEC) return std::nullopt;
  if (error != 0) fail("cannot start ptxas: {}.", std::generic_category().message(error));

  std::string log;
  try {
    log = read_all(pipe_ends[0]);
  } catch (...) {
    kill(child, SIGKILL);
    status_of(child);
    throw;
  }
  const int status = status_of(child);
  std::vector<std::byte> cubin = folder.read("kernel.cubin");
  return AssemblerOutput{status == 0 && !cubin.empty(), std::move(cubin), std::move(log)};
}

// Whether the fault is the kernel's. The words in which old releases refuse the chip or the PTX version vary,
// so this tries a kernel with nothing in it.
bool assembles_empty_kernel(const std::string& program, const std::string& ptx,
                            const std::string& architecture) {
  const std::optional<AssemblerOutput> output = run_ptxas(
      program,
      ptx.substr(0, ptx.find(".address_size")) + ".address_size 64\n.visible .entry empty() { ret; }\n",
      architecture);
  return output && output->succeeded;
}

}  // namespace

void assemble(CompiledKernel& compiled, const CompileOptions& options) {
  Stopwatch stopwatch(compiled);
  const std::string architecture = architecture_of(compiled.kernel.target());
  bool started = false;
  for (const std::string& program : find_ptxas()) {
    std::optional<AssemblerOutput> output = run_ptxas(program, compiled.assembly, architecture);
    if (!output) continue;
    started = true;
    if (!output->succeeded && output->log.find("Memory allocation failure") != std::string::npos)
      fail_for_memory(compiled.kernel);
    if (output->succeeded || assembles_empty_kernel(program, compiled.assembly, architecture)) {
      accept(compiled, std::move(*output), options);
      break;
    }
    compiled.warnings.push_back(
        fmt::format("{} was passed over, as it cannot assemble for {}. That takes CUDA 12.0 or later, and a "
                    "later one still for Blackwell or for fp8 on sm_89. It said: {}",
                    program, architecture, output->log.substr(0, output->log.find('\n'))));
    compiled.log = std::move(output->log);
  }
  if (started) stopwatch.lap("ptxas");
}

}  // namespace wavesmith::codegen::nvptx
