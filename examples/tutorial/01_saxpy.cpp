// Lesson 1: y = a·x + y, the smallest whole program. It runs on a GPU if there is one, and else on a
// simulator. Like every lesson, it takes the name of a device, such as sim:sm_90a.
#include <cstdio>
#include <string>
#include <vector>

#include <wavesmith/wavesmith.hpp>

namespace ws = wavesmith;

namespace {

// This function runs on the host, once. It computes nothing: it records what each thread will do.
ws::Kernel saxpy(const ws::Target& target) {
  ws::Builder b("saxpy", target, {.threads = 256});
  // A launch passes these in the same order.
  auto x = b.param("x", ws::pointer_to(ws::f32));
  auto y = b.param("y", ws::pointer_to(ws::f32));
  auto a = b.param("a", ws::f32);
  auto n = b.param("n", ws::i64);
  auto i = b.global_thread_id();
  // `i < n` is a Value, not a bool, so a C++ `if` cannot take it. `when` records a branch.
  b.when(i < n, [&] { b.store(y + i, a * b.load(x + i) + b.load(y + i)); });
  return b.finish();
}

}  // namespace

int main(int argc, char** argv) try {
  const int n = 1000;
  const std::string name = argc > 1 ? argv[1] : "auto";
  // With the checker on, a race or any other finding makes the launch throw.
  auto device =
      ws::Device::open(name, {.sim = {.check = name.starts_with("sim:") || name.starts_with("emu:")}});
  auto x = device.upload(std::vector<float>(n, 3.0F));
  auto y = device.upload(std::vector<float>(n, 1.0F));

  // `load` compiles it. A launch checks the count and the types of its arguments, and `download` waits for
  // it.
  auto program = device.load(saxpy(device.target()));
  program.launch({.blocks = ws::ceil_div(n, 256)}, x, y, 2.0F, n);

  const bool right = y.download<float>() == std::vector<float>(n, 7.0F);
  std::printf("saxpy on %s: %s\n", device.name().c_str(), right ? "2 * 3 + 1 = 7 everywhere" : "WRONG");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
