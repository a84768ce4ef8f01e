// Lesson 3: layouts, which say where each element of a tile is kept: in which thread, or at which address.
// A block transposes a tile through shared memory, and a swizzle takes most of its bank conflicts away.
#include "lesson.hpp"

namespace {

constexpr int side = 32;

// Each bit of the thread's number stands for a step (rows, columns), and the steps of the bits that are set
// are XORed. Here five bits go along a row and the sixth goes down one, which covers 2×32 elements. Sixteen
// copies of that, one below the other, give each of the 64 threads 16 slots.
ws::Layout rows_over_threads() {
  return ws::Layout({{0, 1}, {0, 2}, {0, 4}, {0, 8}, {0, 16}, {1, 0}}, {}).repeat_slots(16, ws::Axis::row);
}

ws::Kernel transpose(const ws::Target& target, const ws::SharedFormat& format) {
  const ws::Layout layout = rows_over_threads();
  ws::Builder b("transpose", target, {.threads = layout.threads()});
  auto from = b.param("from", ws::pointer_to(ws::f32));
  auto to = b.param("to", ws::pointer_to(ws::f32));
  const ws::SharedTile tile(b, "tile", format);

  // Given Values, a layout emits the arithmetic that finds a cell. `at` does the same for an address.
  const auto cell = [&](int slot) { return layout.element_at(b.thread_id(), b.constant(ws::i32, slot)); };
  for (int slot = 0; slot < layout.slots(); ++slot) {
    const auto [row, column] = cell(slot);
    b.store(tile.at(row, column), b.load(from + row * side + column));
  }
  b.barrier();
  // Neighbouring lanes now read down a column. In a plain tile, all of a column lies in one or two banks.
  for (int slot = 0; slot < layout.slots(); ++slot) {
    const auto [row, column] = cell(slot);
    b.store(to + row * side + column, b.load(tile.at(column, row)));
  }
  return b.finish();
}

bool transposes(const ws::Device& device, const ws::SharedFormat& format) {
  std::vector<float> numbers, wanted;
  for (int row = 0; row < side; ++row) {
    for (int column = 0; column < side; ++column) {
      numbers.push_back(row * side + column);
      wanted.push_back(column * side + row);
    }
  }
  const auto result = device.allocate(ws::f32, side * side);
  device.load(transpose(device.target(), format)).launch({.blocks = 1}, device.upload(numbers), result);
  return result.download<float>() == wanted;
}

// The checker counts them, on a simulator of the same chip.
std::int64_t bank_conflicts(const ws::Target& target, const ws::SharedFormat& format) {
  const ws::CheckReport report =
      ws::check(target, [&](const ws::Device& device) { transposes(device, format); });
  std::int64_t conflicts = 0;
  for (const ws::LineProfile& line : report.profile) conflicts += line.bank_conflicts;
  return conflicts;
}

bool lesson(const ws::Device& device) {
  const ws::SharedFormat plain{.element = ws::f32, .shape = {side, side}, .swizzle_bytes = 0};
  const ws::SharedFormat swizzled{.element = ws::f32, .shape = {side, side}, .swizzle_bytes = 128};

  // Given ints, a layout answers on the host. A shared tile's has one thread, and its slots are offsets.
  std::puts("Where each row keeps its 16-byte units, with the swizzle:");
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < side; column += 4)
      std::printf(" %d", swizzled.layout().place_of(row, column).slot % side / 4);
    std::puts("");
  }

  const std::int64_t before = bank_conflicts(device.target(), plain);
  const std::int64_t after = bank_conflicts(device.target(), swizzled);
  std::printf("Bank conflicts: %ld plain, %ld swizzled.\n", before, after);
  return transposes(device, plain) && transposes(device, swizzled) && after < before / 4;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
