// Lesson 6: finding a race. A block reverses each row through shared memory, and one barrier is missing.
// On a GPU this kernel may well pass every test that you give it.
#include <iostream>

#include "lesson.hpp"

namespace {

constexpr int rows = 4, columns = 256;

ws::Kernel reverse_rows(const ws::Target& target, bool mended) {
  ws::Builder b("reverse_rows", target, {.threads = columns});
  auto x = b.param("x", ws::pointer_to(ws::f32));
  auto staging = b.shared("staging", ws::f32, columns);
  auto thread = b.thread_id();
  b.for_range(0, rows, [&](ws::Value row) {
    auto element = x + row * columns + thread;
    b.store(staging + thread, b.load(element));
    b.barrier();  // Everybody remembers this one: the writes come before the reads.
    b.store(element, b.load(staging + (columns - 1 - thread)));
    // But the reads must also come before the next row's writes, or a quick wave overtakes a slow one.
    if (mended) b.barrier();
  });
  return b.finish();
}

bool reverses(const ws::Device& device, bool mended) {
  std::vector<double> numbers = small_integers(rows * columns, 1);
  const auto x = device.upload(ws::f32, numbers);
  device.load(reverse_rows(device.target(), mended)).launch({.blocks = 1}, x);
  for (auto row = numbers.begin(); row != numbers.end(); row += columns) std::reverse(row, row + columns);
  return x.values() == numbers;
}

bool lesson(const ws::Device& device) {
  // The checker follows what orders each access, so one run finds the race, whether or not it did harm.
  const auto check = [&](bool mended) {
    return ws::check(device.target(), [&](const ws::Device& simulator) { reverses(simulator, mended); });
  };
  const ws::CheckReport report = check(false);
  for (const ws::Finding& finding : report.findings) std::cout << finding << '\n';

  const bool found = !report.is_clean() && report.findings[0].kind == ws::Finding::Kind::race &&
                     report.findings[0].buffer == "staging";
  return found && check(true).is_clean() && reverses(device, true);
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
