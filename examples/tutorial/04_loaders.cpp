// Lesson 4: views and loaders, which move tiles with no index arithmetic and no edge cases of yours.
// An embedding lookup: row i of the output is the table's row tokens[i].
#include "lesson.hpp"

namespace {

constexpr ws::Shape tile_shape = {32, 64};

ws::Kernel embed(const ws::Target& target) {
  ws::Builder b("embed", target, {.threads = 128});
  // A tensor brings its extents and strides. Its format is a promise, which each launch checks: here, that
  // rows start at multiples of 16 bytes and hold multiples of 8 elements. Promises are what allow wide
  // accesses.
  const ws::TensorFormat rows{.element = ws::bf16, .alignment = 16, .extent_multiple = 8};
  auto table = b.tensor_param("table", rows);
  auto tokens = b.param("tokens", ws::pointer_to(ws::i32));
  auto out = b.tensor_param("out", rows);

  // A tensor can be used as a view directly. A gathered view is a function from an element to its offset and
  // whether it exists. It is also called for elements beyond the edge, so its own load is guarded.
  const auto address = [=](ws::Value row, ws::Value column) {
    auto inside = row < out.extents[0] && column < out.extents[1];
    auto token = ws::cast(b.load_if(inside, tokens + row), ws::i64);
    return ws::ElementAddress{token * table.strides[0] + column, inside && token >= 0};
  };
  const auto view = ws::MatrixView::gathered(table.data, address, {.run = 8, .alignment = 16});

  // The loader picks the instruction, the width, each thread's part and the swizzle, for this chip and view.
  const ws::TileLoader loader(b, view, tile_shape);
  std::printf("The loader moves %d bytes a lane, %s.\n", loader.width(),
              loader.is_async() ? "straight into shared memory" : "through registers");

  const ws::SharedTile tile(b, "tile", loader.format());
  const ws::TileIndex index{b.block_id(0), b.block_id(1)};  // In whole tiles.
  if (loader.is_async()) {                                  // A C++ branch: the kernel has only one side.
    loader.start(index, tile);
  } else {
    loader.commit(loader.fetch(index), tile);
  }
  b.barrier();                          // It also waits for this kind of copy.
  ws::store_tile(b, out, index, tile);  // What lies beyond the edge is not written.
  return b.finish();
}

bool lesson(const ws::Device& device) {
  // Neither size is a multiple of the tile's. Token -1 is padding: what does not exist arrives as zero.
  const int vocabulary = 50, count = 45, width = 72;
  const std::vector<double> table = small_integers(vocabulary * width, 1);
  std::vector<int> tokens;
  std::vector<double> wanted;
  for (int i = 0; i < count; ++i) {
    const int token = tokens.emplace_back(i % 10 == 9 ? -1 : i * 7 % vocabulary);
    for (int column = 0; column < width; ++column)
      wanted.push_back(token < 0 ? 0 : table[token * width + column]);
  }

  const auto out = device.allocate(ws::bf16, count * width);
  const ws::Grid grid(ws::ceil_div(count, tile_shape.rows), ws::ceil_div(width, tile_shape.columns));
  device.load(embed(device.target()))
      .launch({.blocks = grid}, ws::Tensor::dense(device.upload(ws::bf16, table), {vocabulary, width}),
              device.upload(tokens), ws::Tensor::dense(out, {count, width}));
  return out.values() == wanted;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
