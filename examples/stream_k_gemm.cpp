// A pipelined Stream-K GEMM, C = A·Wᵀ, from the five building blocks. One source serves all three targets.
// Usage: stream_k_gemm [DEVICE [M N K]], with N and K multiples of 8.
#include <algorithm>
#include <cstdio>
#include <random>
#include <string>

#include <wavesmith/wavesmith.hpp>

namespace ws = wavesmith;

namespace {

constexpr ws::SchedulePolicy policy{.split = ws::Split::stream_k_tail, .band = 16};

// As much of K in a step as leaves room for two stages, up to 64.
ws::MmaShape tile_for(const ws::Target& target) {
  return {.m = 128, .n = 256, .k = std::min(64, target.shared_bytes / 2048)};
}

ws::Kernel stream_k_gemm(const ws::Target& target) {
  const ws::MmaShape tile = tile_for(target);
  ws::Builder b("stream_k_gemm", target, {.threads = 256});
  // Each launch checks these promises. They allow TMA, buffer instructions and 16-byte vectors.
  const ws::TensorFormat rows{
      .element = ws::bf16, .alignment = 16, .extent_multiple = 8, .max_pitch = 1 << 20};
  auto a = b.tensor_param("a", rows);
  auto w = b.tensor_param("w", rows);
  auto c = b.tensor_param("c", rows);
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

  schedule.for_each([&](const ws::TileWork& work) {
    auto sums = mma.zeros();
    pipeline.run(work.steps, {a_tiles.row(work.row), w_tiles.row(work.column)},
                 [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
    schedule.when_complete(work, mma.finish(sums), [&](const ws::RegisterTile& total) {
      ws::store_tile(b, c, {work.row, work.column}, ws::cast(total, ws::bf16));
    });
  });
  return b.finish();
}

std::vector<double> small_integers(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<double> values(count);
  std::ranges::generate(values, [&] { return static_cast<int>(random() % 5) - 2; });
  return values;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto size = [&](int index, std::int64_t usual) {
    return argc > index ? std::stol(argv[index]) : usual;
  };
  const std::int64_t m = size(2, 200), n = size(3, 264), k = size(4, 328);
  const std::string name = argc > 1 ? argv[1] : "auto";
  // With the checker on, a race or any other finding makes the launch throw.
  auto device = ws::Device::open(name, {.sim = {.check = name.starts_with("sim:")}});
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

  // The sums are exact, so each must be the true one, rounded once. Large products are sampled.
  const std::vector<double> result = c.values();
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < m * n; i += m * n * k > 1 << 28 ? 1009 : 1) {
    double sum = 0;
    for (std::int64_t j = 0; j < k; ++j) sum += a[i / n * k + j] * w[i % n * k + j];
    wrong += result[i] != ws::decode(ws::bf16, ws::encode(ws::bf16, sum)) ? 1 : 0;
  }
  std::printf("%ld×%ld×%ld on %s, in %ld blocks: %ld wrong\n", m, n, k, device.name().c_str(), blocks, wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
