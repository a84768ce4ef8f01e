#include <csignal>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

// LLVM installs its handlers only once, so this can fail only in a process of its own, as CTest runs it.
TEST(HostProgram, KeepsItsSignalHandlersThroughACompilation) {
  const auto handlers = [] {
    std::vector<void (*)(int)> installed;
    for (const int number : {SIGINT, SIGTERM, SIGSEGV, SIGABRT, SIGPIPE}) {
      struct sigaction action = {};
      sigaction(number, nullptr, &action);
      installed.push_back(action.sa_handler);
    }
    return installed;
  };
  const auto before = handlers();
  for (const Target& target : Target::all()) compile(Builder("nothing", target).finish());
  EXPECT_EQ(handlers(), before);
}

}  // namespace
}  // namespace wavesmith::test
