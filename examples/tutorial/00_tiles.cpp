// Lesson 0: the softmax of each row, written with tiles. The kernel names no thread, lane or chip.
#include <cmath>

#include "lesson.hpp"

namespace {

ws::Kernel softmax(const ws::Target& target, int columns) {
  ws::Builder b("softmax", target);
  const ws::TensorParam input = b.tensor_param("input", {ws::f32});
  const ws::TensorParam output = b.tensor_param("output", {ws::f32});
  // A tile is spread over the registers of the whole block. Its index counts whole tiles.
  const ws::Tile x = ws::load(b, input, {b.block_id(), 0}, {1, columns}, {.fill = -INFINITY});
  // A reduction keeps its axis, with a size of 1, so its result broadcasts back over the row.
  const ws::Tile e = ws::exp(x - ws::max(x, ws::Axis::column));
  ws::store(b, output, {b.block_id(), 0}, e / ws::sum(e, ws::Axis::column));
  return b.finish();
}

bool lesson(const ws::Device& device) {
  const int rows = 3;
  const int columns = 781;
  const std::vector<double> logits = small_integers(std::int64_t{rows} * columns, 1);
  const auto input = ws::Tensor::dense(device.upload(ws::f32, logits), {rows, columns});
  const auto output = ws::Tensor::dense(device.allocate(ws::f32, std::ssize(logits)), {rows, columns});
  device.load(softmax(device.target(), columns)).launch({.blocks = rows}, input, output);

  const std::vector<double> probabilities = output.buffer.values();
  std::vector<double> totals(rows);
  for (int i = 0; i < rows * columns; ++i) totals[i / columns] += std::exp(logits[i]);
  bool is_right = true;
  for (int i = 0; i < rows * columns; ++i)
    is_right = is_right && std::abs(probabilities[i] * totals[i / columns] / std::exp(logits[i]) - 1) < 1e-5;
  return is_right;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
