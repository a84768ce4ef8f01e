#include "tile/test_matrix.hpp"

namespace wavesmith::test {

TestMatrix TestMatrix::random(Dice& dice) {
  TestMatrix matrix{.element = dice.pick({u8, e4m3, f16, bf16, f32, u64})};
  const int size = byte_size(matrix.element);
  matrix.run = std::max(dice.pick({1, 2, 4, 8, 12, 16, 16, 16, 48}) / size, 1);
  const int run_bytes = matrix.run * size;
  matrix.alignment = dice.one_in(6) ? dice.pick({0, size}) : run_bytes & -run_bytes;
  const int row_bytes = dice.pick({12, 16, 24, 32, 48, 64, 96, 128, 256});
  matrix.stored_tile = {dice.pick({1, 5, 8, 16, 24, 33}),
                        dice.one_in(6) ? dice.between(1, 40) : std::max(row_bytes / size, 1)};
  matrix.source = dice.pick({Source::tensor, Source::column_major_tensor, Source::strided, Source::gathered});
  matrix.transposed = dice.one_in(3);
  matrix.near = !dice.one_in(3);
  return matrix;
}

std::string TestMatrix::to_string() const {
  return fmt::format("{}×{} {}, source {}, transposed {}, run {}, alignment {}, near {}", stored_tile.rows,
                     stored_tile.columns, name_of(element), static_cast<int>(source), transposed, run,
                     alignment, near);
}

Shape TestMatrix::extent() const {
  return {stored_tile.rows * 3 / 2 + 1, static_cast<int>(ceil_div(stored_tile.columns * 3 / 2, run)) * run};
}

int TestMatrix::pitch() const {
  return (static_cast<int>(ceil_div(extent().columns + 1, offset())) | 1) * offset();
}

MatrixView TestMatrix::view(const Builder& b) const {
  const auto limit = near ? std::optional<std::int64_t>(memory_size()) : std::nullopt;
  const auto seen = [&](const MatrixView& view, bool is_transposed) {
    return is_transposed == transposed ? view : view.transposed();
  };
  if (source == Source::tensor || source == Source::column_major_tensor) {
    const int contiguous_axis = source == Source::tensor ? 1 : 0;
    return seen(b.tensor_param("matrix", {element, 2, contiguous_axis, alignment, run, limit}),
                contiguous_axis == 0);
  }
  const Value data = b.param("matrix", pointer_to(element));
  const ViewPromises promises{run, alignment, limit};
  if (source == Source::strided)
    return seen(MatrixView::strided(data, extent().rows, extent().columns, pitch(), promises), false);
  // The rows come last first, and every third is invalid.
  const auto address = [size = extent(), step = pitch()](const Value& row, const Value& column) {
    return ElementAddress{(size.rows - 1 - row) * step + column, row >= 0 && row < size.rows &&
                                                                     row % 3 != 2 && column >= 0 &&
                                                                     column < size.columns};
  };
  return seen(MatrixView::gathered(data, address, promises), false);
}

Argument TestMatrix::argument(const Buffer& memory) const {
  Tensor tensor{memory, {extent().rows, extent().columns}, {pitch(), 1}, offset()};
  if (source == Source::tensor) return tensor;
  if (source == Source::column_major_tensor) return tensor.transposed();
  return memory.slice(offset(), memory_size() - offset());
}

std::optional<int> TestMatrix::index_of(int row, int column) const {
  if (transposed) std::swap(row, column);
  const Shape size = extent();
  const bool gathered = source == Source::gathered;
  if (row < 0 || row >= size.rows || column < 0 || column >= size.columns || (gathered && row % 3 == 2))
    return std::nullopt;
  return offset() + (gathered ? size.rows - 1 - row : row) * pitch() + column;
}

std::vector<double> TestMatrix::random_memory() const {
  Dice dice(memory_size());
  std::vector<double> memory(memory_size(), filler);
  for (int row = 0; row < extent().rows; ++row) {
    for (int column = 0; column < extent().columns; ++column)
      memory[offset() + row * pitch() + column] = dice.between(1, is_fp8(element) ? 16 : 180);
  }
  return memory;
}

Cell<int> tested_tile(int block) { return {block == 4 ? -1 : block / 2, block % 2}; }
TileIndex tested_tile(const Value& block) { return {select(block == 4, -1, block / 2), block % 2}; }

}  // namespace wavesmith::test
