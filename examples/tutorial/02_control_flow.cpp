// Lesson 2: loops, branches and variables, and lanes that work together.
// A wave takes a row, packs its positive numbers to the front, and sums them.
#include "lesson.hpp"

namespace {

ws::Kernel keep_positives(const ws::Target& target) {
  // A wave (warp) has 64 lanes on AMD and 32 on NVIDIA. That is a C++ number, known at build time.
  const int lanes = target.wave_size;
  ws::Builder b("keep_positives", target, {.threads = lanes});
  auto x = b.param("x", ws::pointer_to(ws::f32));
  auto kept = b.param("kept", ws::pointer_to(ws::f32));
  auto sums = b.param("sums", ws::pointer_to(ws::f32));
  auto columns = b.param("columns", ws::i32);

  // Types never mix silently. Offsets are made 64 bits wide before they can overflow.
  auto row_start = ws::cast(b.block_id(), ws::i64) * ws::cast(columns, ws::i64);
  auto lanes_below = (b.constant(ws::u64, 1) << ws::cast(b.lane_id(), ws::u64)) - 1;

  // A Value never changes, and ends with the body that made it. A Var carries a result out.
  auto count = b.var(0);
  auto sum = b.var(0.0F);

  // The lambda is called once, now, to record the loop's body. `columns` is known only on the device.
  b.for_range(0, columns, lanes, [&](ws::Value first) {
    // Every lane must reach `ballot`, so those past the end stay in the loop, and load a zero.
    auto column = first + b.lane_id();
    auto value = b.load_if(column < columns, x + row_start + column);
    auto votes = ws::ballot(value > 0.0F);  // A bit for each lane.
    b.when(value > 0.0F, [&] {
      auto place = count + ws::cast(ws::popcount(votes & lanes_below), ws::i32);
      b.store(kept + row_start + place, value);
      sum += value;
    });
    count += ws::cast(ws::popcount(votes), ws::i32);
  });

  // A C++ loop runs while the kernel is built, so it unrolls: five or six shuffles, after which every lane
  // has the total. `ws::wave_reduce(sum, std::plus<>())` is this very loop.
  for (int distance = 1; distance < lanes; distance *= 2) sum += ws::shuffle_xor(sum, distance);
  b.store_if(b.lane_id() == 0, sums + b.block_id(), sum);
  return b.finish();
}

bool lesson(const ws::Device& device) {
  const int rows = 5, columns = 150;
  const std::vector<double> x = small_integers(rows * columns, 1);
  std::vector<double> wanted_kept(x.size()), wanted_sums(rows);
  const auto kept = device.upload(ws::f32, wanted_kept);
  const auto sums = device.allocate(ws::f32, rows);
  device.load(keep_positives(device.target()))
      .launch({.blocks = rows}, device.upload(ws::f32, x), kept, sums, columns);

  for (int row = 0; row < rows; ++row) {
    int next = row * columns;
    for (const double value : std::span(x).subspan(row * columns, columns)) {
      if (value <= 0) continue;
      wanted_kept[next++] = value;
      wanted_sums[row] += value;
    }
  }
  return kept.values() == wanted_kept && sums.values() == wanted_sums;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
