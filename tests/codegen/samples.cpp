#include "codegen/samples.hpp"

#include <cstdlib>

namespace wavesmith::test {

EmptySearchPath::EmptySearchPath() {
  if (const char* path = std::getenv("PATH")) path_ = path;
  setenv("PATH", "/nonexistent", 1);
}

EmptySearchPath::~EmptySearchPath() { path_ ? setenv("PATH", path_->c_str(), 1) : unsetenv("PATH"); }

bool has_ptxas() { return !compile(Builder("empty", Target::named("sm_90a")).finish()).binary.empty(); }

Kernel rotation(const Target& target, bool keep_copies, std::string_view name) {
  const Builder b(name, target);
  const Value out = b.param("out", pointer_to(i32));
  const Value slots = b.shared("slots", i32, 256);
  const Value t = b.thread_id();
  b.store(slots + t, t);
  keep_copies ? b.barrier_keeping_copies() : b.barrier();
  b.store(out + t, b.load(slots + (t + 64) % 256));
  return b.finish();
}

Kernel serialised_wgmma() {
  using namespace hopper;
  const Builder b("serialised", Target::named("sm_90a"), {.threads = 1024});
  const Value out = b.param("out", pointer_to(f32)) + b.thread_id() * 96;
  const Value tile = matrix_descriptor(b.shared("tile", bf16, 4096, 1024), {});
  std::vector<Value> sums = wgmma_fence(b, {b.load(out, 32), b.load(out + 32, 32), b.load(out + 64, 32)});
  for (Value& part : sums) part = wgmma(part, tile, tile);
  wgmma_commit(b);
  b.store(out, concat(wgmma_wait(b, 0, sums)));
  return b.finish();
}

Kernel register_trade() {
  const Builder b("register_trade", Target::named("sm_90a"), {.threads = 384});
  const Value out = b.param("out", pointer_to(i32));
  const auto role = [&](int registers) {
    return [&, registers] {
      hopper::set_registers(b, registers);
      b.store(out + b.thread_id(), b.thread_id());
    };
  };
  b.when(b.wave_id() < 4, role(40), role(232));
  return b.finish();
}

}  // namespace wavesmith::test
