// Lesson 8: causal attention for one head, O = softmax(Q·Kᵀ / √d)·V. The scores never leave registers. A
// block takes a tile of queries, and runs an online softmax over the keys, with a running maximum and sum.
#include <cmath>
#include <numbers>

#include "lesson.hpp"

namespace {

constexpr int head = 64, queries = 64, keys = 32;  // The last two are the tile's sizes.

ws::Kernel attention(const ws::Target& target) {
  ws::Builder b("attention", target, {.threads = 128});
  const ws::TensorFormat format{
      .element = ws::bf16, .alignment = 16, .extent_multiple = 8, .max_pitch = 1 << 20};
  auto q = b.tensor_param("q", format);
  auto k = b.tensor_param("k", format);
  auto v = b.tensor_param("v", format);
  auto o = b.tensor_param("o", format);

  // In both products a wave has whole rows. So a row's maximum stays within a wave, and the first accumulator
  // already has the layout of the second product's A operand.
  const ws::Mma scoring(b, ws::bf16, {queries, keys, head}, {.whole_rows = true});
  const ws::Mma mixing(b, ws::bf16, {queries, head, keys}, {.whole_rows = true});
  const ws::TileRows score_rows(b, scoring.layout()), output_rows(b, mixing.layout());
  const ws::TileLoader k_tiles(b, k, {keys, head}), v_tiles(b, v, {keys, head});
  const ws::Pipeline pipeline(b, {k_tiles, v_tiles}, 2);

  const ws::RegisterTile q_tile = ws::load_tile(b, q, {b.block_id(), 0}, scoring.operand());
  auto query = b.block_id() * queries + score_rows.indices();  // Like the next two, one for each row.
  auto largest = b.var(score_rows.filled(-INFINITY));
  auto total = b.var(score_rows.filled(0));
  auto empty = mixing.zeros();
  const ws::RegisterTile output = mixing.finish(empty);
  auto mixed = b.var(output.values);

  // Keys after the tile's last query are never loaded.
  const ws::Steps steps{0, (b.block_id() + 1) * (queries / keys)};
  pipeline.run(steps, {k_tiles.column(0), v_tiles.column(0)}, [&](const auto& tiles) {
    auto products = scoring.multiply(q_tile, tiles[0]);
    ws::RegisterTile scores = scoring.finish(products);
    // The chips have 2^x, so log2(e) goes into the scale. A query sees the keys up to its own.
    scores = scores.with(scores.values * (std::numbers::log2e / std::sqrt(head)));
    auto first_key = pipeline.step() * keys;
    scores = score_rows.mask(scores, std::nullopt, query + 1 - first_key, -INFINITY);

    // When a row's maximum grows, its sum and its output accumulator are rescaled to match.
    const auto larger = [](ws::Value x, ws::Value y) { return ws::max(x, y); };
    auto grown = larger(largest, score_rows.reduce(scores, larger));
    auto shrink = ws::exp2(largest - grown);
    const ws::RegisterTile weights = scores.with(ws::exp2(scores.values - score_rows.spread(grown)));
    largest = grown;
    total = total * shrink + score_rows.reduce(weights, std::plus<>());

    // An Mma takes its second operand as N×K. Transposing a shared tile moves nothing; it changes the reads.
    auto sums = mixing.starting_from(output.with(mixed * output_rows.spread(shrink)));
    mixing.accumulate(sums, ws::cast(weights, ws::bf16), tiles[1].transposed());
    mixed = mixing.finish(sums).values;
  });
  ws::store_tile(b, o, {b.block_id(), 0}, ws::cast(output.with(mixed / output_rows.spread(total)), ws::bf16));
  return b.finish();
}

bool lesson(const ws::Device& device) {
  const int length = 100;
  const auto q = small_integers(length * head, 1), k = small_integers(length * head, 2),
             v = small_integers(length * head, 3);
  const auto matrix = [](const ws::Buffer& buffer) { return ws::Tensor::dense(buffer, {length, head}); };
  const auto o = device.allocate(ws::bf16, length * head);
  device.load(attention(device.target()))
      .launch({.blocks = ws::ceil_div(length, queries)}, matrix(device.upload(ws::bf16, q)),
              matrix(device.upload(ws::bf16, k)), matrix(device.upload(ws::bf16, v)), matrix(o));

  const std::vector<double> scores = product(q, k, head, ws::f64), found = o.values();
  for (int i = 0; i < length * head; ++i) {
    double mixed = 0, total = 0;
    for (int key = 0; key <= i / head; ++key) {
      const double weight = std::exp(scores[i / head * length + key] / std::sqrt(head));
      mixed += weight * v[key * head + i % head];
      total += weight;
    }
    // The weights and the result are each rounded to bf16, and no value passes 2. NaN fails this too.
    if (!(std::abs(found[i] - mixed / total) <= 0x1p-6)) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, lesson); }
