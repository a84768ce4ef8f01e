// Lesson 5: matrix instructions, and a pipeline that feeds them. C = max(A·Wᵀ, 0), with a block for each
// tile.
#include "lesson.hpp"

namespace {

constexpr ws::MmaShape tile = {.m = 128, .n = 64, .k = 32};

ws::Kernel relu_gemm(const ws::Target& target) {
  ws::Builder b("relu_gemm", target, {.threads = 256});
  // A limit on the row stride keeps offsets within a tile to 32 bits, as AMD's buffer instructions need.
  const ws::TensorFormat rows{
      .element = ws::bf16, .alignment = 16, .extent_multiple = 8, .max_pitch = 1 << 20};
  auto a = b.tensor_param("a", rows);
  auto w = b.tensor_param("w", rows);
  auto c = b.tensor_param("c", rows);

  // A three-stage pipeline: while one step is multiplied, the next two are loading. The pipeline derives
  // every wait, barrier and fence, whether the copies use TMA or go through registers.
  const ws::TileLoader a_tiles(b, a, {tile.m, tile.k});
  const ws::TileLoader w_tiles(b, w, {tile.n, tile.k});
  const ws::Pipeline pipeline(b, {a_tiles, w_tiles}, 3);

  // This divides the tile among the waves, and each wave's part into MFMAs on AMD, or wgmmas on Hopper.
  const ws::Mma mma(b, ws::bf16, tile);
  auto sums = mma.zeros();

  // Step s gets tile s along K from both A and W. The last tile is padded with zeros.
  auto row = b.block_id(0), column = b.block_id(1);
  pipeline.run({0, ws::ceil_div(ws::cast(a.extents[1], ws::i32), tile.k)},
               {a_tiles.row(row), w_tiles.row(column)},
               [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });

  // The accumulator is a register tile: a vector in each thread, and a layout that locates its elements. An
  // elementwise epilogue needs only the vector, and the store uses the layout.
  const ws::RegisterTile total = mma.finish(sums);
  ws::store_tile(b, c, {row, column}, ws::cast(total.with(ws::max(total.values, 0.0F)), ws::bf16));
  return b.finish();
}

bool lesson(const ws::Device& device) {
  const int m = 150, n = 72, k = 200;
  const auto a = small_integers(m * k, 1), w = small_integers(n * k, 2);
  const auto c = device.allocate(ws::bf16, m * n);
  const ws::Kernel kernel = relu_gemm(device.target());
  device.load(kernel).launch({.blocks = {ws::ceil_div(m, tile.m), ws::ceil_div(n, tile.n)}},
                             ws::Tensor::dense(device.upload(ws::bf16, a), {m, k}),
                             ws::Tensor::dense(device.upload(ws::bf16, w), {n, k}),
                             ws::Tensor::dense(c, {m, n}));

  // Compiling needs no GPU. The result also has the assembly, and the binary.
  if (const auto resources = device.compile(kernel).resources) {
    std::printf("%d registers, %d bytes spilled, %d bytes of shared memory.\n", resources->registers,
                resources->spilled_bytes, resources->shared_bytes);
  }

  std::vector<double> wanted = product(a, w, k, ws::bf16);
  for (double& value : wanted) value = std::max(value, 0.0);
  return c.values() == wanted;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
