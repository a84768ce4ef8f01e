// Lesson 7: Stream-K. With a block for each tile, as in lesson 5, a few tiles leave most of the chip idle.
// Here a fixed number of blocks stay resident, and share out the K steps of all the tiles.
#include "lesson.hpp"

namespace {

// Blocks take whole tiles while those fill the chip, and use Stream-K only in the last rounds. Tiles are
// visited in bands of 16 rows, so that concurrent tiles share their operands in L2.
constexpr ws::SchedulePolicy policy{.partition = ws::Partition::stream_k_tail, .band = 16};

// The largest K step, up to 64, that leaves room for two stages in shared memory.
ws::MmaShape tile_for(const ws::Target& target) {
  return {.m = 128, .n = 256, .k = target.shared_bytes > 96 * 1024 ? 64 : 32};
}

ws::Kernel stream_k_gemm(const ws::Target& target) {
  const ws::MmaShape tile = tile_for(target);
  ws::Builder b("stream_k_gemm", target, {.threads = 256});
  const ws::TensorFormat rows{
      .element = ws::bf16, .alignment = 16, .extent_multiple = 8, .max_pitch = 1 << 20};
  auto a = b.tensor_param("a", rows);
  auto w = b.tensor_param("w", rows);
  auto c = b.tensor_param("c", rows);
  // The workspace for reducing split tiles. The counters start at 0, and the kernel leaves them at 0.
  auto counters = b.param("counters", ws::pointer_to(ws::i32));
  auto partial_sums = b.param("partial_sums", ws::pointer_to(ws::f32));

  ws::TileLoader a_tiles(b, a, {tile.m, tile.k});
  ws::TileLoader w_tiles(b, w, {tile.n, tile.k});
  const int stage_bytes = a_tiles.format().bytes() + w_tiles.format().bytes();
  ws::Pipeline pipeline(b, {a_tiles, w_tiles}, std::min(8, target.shared_bytes / stage_bytes));
  ws::Mma mma(b, ws::bf16, tile);
  const ws::TileGrid grid{.rows = ws::ceil_div(c.extents[0], tile.m),
                          .columns = ws::ceil_div(c.extents[1], tile.n),
                          .steps = ws::ceil_div(a.extents[1], tile.k)};
  ws::TileSchedule schedule(b, grid, policy, {counters, partial_sums});

  // A piece of work is some of the steps of one tile. The main loop is that of lesson 5.
  schedule.for_each([&](const ws::TileWork& work) {
    auto sums = mma.zeros();
    pipeline.run(work.steps, {a_tiles.row(work.row), w_tiles.row(work.column)},
                 [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
    // No block waits. Each writes its partial accumulator, and the last to arrive adds them in the order of K
    // and runs this body. So the result is deterministic, however few blocks are resident.
    schedule.when_complete(work, mma.finish(sums), [&](const ws::RegisterTile& total) {
      ws::store_tile(b, c, {work.row, work.column}, ws::cast(total, ws::bf16));
    });
  });
  return b.finish();
}

bool lesson(const ws::Device& device) {
  const std::int64_t m = 200, n = 264, k = 328;
  auto program = device.load(stream_k_gemm(device.target()));
  const ws::MmaShape tile = tile_for(device.target());

  const auto a = small_integers(m * k, 1), w = small_integers(n * k, 2);
  const auto c = device.allocate(ws::bf16, m * n);
  const std::int64_t tiles = ws::ceil_div(m, tile.m) * ws::ceil_div(n, tile.n);
  const std::int64_t blocks = policy.workers(tiles, ws::ceil_div(k, tile.k), program.resident_blocks());
  program.launch({.blocks = blocks}, ws::Tensor::dense(device.upload(ws::bf16, a), {m, k}),
                 ws::Tensor::dense(device.upload(ws::bf16, w), {n, k}), ws::Tensor::dense(c, {m, n}),
                 device.upload(std::vector<int>(blocks)),
                 device.allocate(ws::f32, policy.partial_sums(blocks, {tile.m, tile.n})));

  std::printf("%ld blocks share %ld tiles.\n", blocks, tiles);
  return c.values() == product(a, w, k, ws::bf16);
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
