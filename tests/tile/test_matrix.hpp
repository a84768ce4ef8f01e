#pragma once

#include "tile/tile_testing.hpp"

namespace wavesmith::test {

enum class Source : std::uint8_t { tensor, column_major_tensor, strided, gathered };

// A matrix that ends inside its second row and column of tiles. It is placed no better than it promises, and
// what lies around it holds `filler`.
struct TestMatrix {
  static constexpr double filler = 192;

  Scalar element = f16;
  Shape stored_tile;  // The way round that memory has it.
  Source source = Source::tensor;
  bool transposed = false;  // Whether the kernel sees it the other way round.
  int run = 1;
  int alignment = 0;
  bool near = true;  // Whether it promises a limit.

  static TestMatrix random(Dice& dice);

  [[nodiscard]] Shape tile() const {
    return transposed ? Shape{stored_tile.columns, stored_tile.rows} : stored_tile;
  }
  [[nodiscard]] std::string to_string() const;

  // Declares the kernel's next parameter, for which a launch passes `argument`.
  [[nodiscard]] MatrixView view(const Builder& b) const;
  [[nodiscard]] Argument argument(const Buffer& memory) const;

  [[nodiscard]] int memory_size() const { return offset() + extent().rows * pitch(); }
  // Where the view's element is in memory, if it has one there.
  [[nodiscard]] std::optional<int> index_of(int row, int column) const;
  // Small positive integers, which every type holds exactly.
  [[nodiscard]] std::vector<double> random_memory() const;

 private:
  [[nodiscard]] Shape extent() const;
  [[nodiscard]] int offset() const { return std::max(alignment / byte_size(element), 1); }
  [[nodiscard]] int pitch() const;
};

// Blocks take a whole tile, the three that are cut by edges, and one that lies outside.
inline constexpr int tested_tiles = 5;
Cell<int> tested_tile(int block);
TileIndex tested_tile(const Value& block);

}  // namespace wavesmith::test
