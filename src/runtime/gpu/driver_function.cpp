#include "runtime/gpu/driver_function.hpp"

#include <pthread.h>

#include "support/fail.hpp"

namespace wavesmith::gpu {
namespace {

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks_above_this_process; });
}

}  // namespace

void fail_after_fork(const char* call) {
  fail(
      "{} cannot be called: this process was forked after its parent had opened the GPU's driver.\n  Start "
      "the "
      "child with `spawn`, or fork before the first use of a device.",
      call);
}

}  // namespace wavesmith::gpu
