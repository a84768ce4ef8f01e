// Draws a recipe and a problem from a seed, and compares the kernel's product with the host's.
#include "fuzz/random_tiles.hpp"

#include <cstring>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

using Loop = TileRecipe::Loop;
using PlaceOfA = TileRecipe::PlaceOfA;

TileRecipe::Matrix random_matrix(Dice& dice, const TileRecipe& recipe, const Target& target) {
  using enum TileRecipe::View;
  TileRecipe::Matrix matrix;
  matrix.transposed = dice.one_in(3);
  matrix.promises_limit = !dice.one_in(3);
  if (dice.one_in(3)) matrix.loader.swizzle_bytes = dice.pick({0, 32, 64, 128});
  if (recipe.is_split()) return matrix;  // It needs TMA.
  matrix.view = dice.pick({tensor, tensor, strided, gathered});
  matrix.loader.method =
      dice.pick({CopyMethod::automatic, CopyMethod::automatic, CopyMethod::registers, CopyMethod::async});
  matrix.loader.access.max_bytes = dice.pick({4, 8, 16, 16, 16});
  // A plain loop has no mbarrier for TMA.
  if (recipe.loop == Loop::plain && target.has(Feature::tma) && matrix.view == tensor) matrix.view = strided;
  return matrix;
}

// Chooses the input type, the instruction, and a tile and a team that suit it.
void choose_product(Dice& dice, const Target& target, TileRecipe& recipe) {
  std::vector<MatrixInstruction> instructions = target.matrix_instructions;
  // A recipe's sums are f32.
  std::erase_if(instructions,
                [](const auto& entry) { return entry.input == i8 || byte_size(entry.input) > 2; });
  MatrixInstruction unit = instructions[dice.between(0, static_cast<int>(instructions.size()) - 1)];
  const bool uses_wgmma = target.has(Feature::wgmma) && !dice.one_in(4);
  if (uses_wgmma) {
    const Scalar input = dice.pick({f16, f16, bf16, bf16, e4m3, e5m2});
    unit = {64, dice.pick({8, 16, 24, 32, 64}), 32 / byte_size(input), input};
  } else {
    recipe.mma.instruction = unit;
  }
  recipe.input = unit.input;
  if (byte_size(unit.input) != 2 || recipe.loop == Loop::ping_pong) recipe.place_of_a = PlaceOfA::shared;

  Shape waves{dice.pick({1, 2}), dice.pick({1, 1, 2})};
  if (recipe.place_of_a != PlaceOfA::shared) waves.columns = 1;
  if (!uses_wgmma) waves.rows *= recipe.is_split() ? 4 : dice.pick({1, 2});
  if (recipe.loop == Loop::split_in_turn) waves = {uses_wgmma ? 1 : 4, 1};
  recipe.mma.waves = waves;
  const int rows_of_instructions = dice.pick({1, 1, 2});
  const int columns_of_instructions = dice.pick({1, 2, rows_of_instructions == 1 ? 4 : 1});
  recipe.tile = {waves.rows * rows_of_instructions * unit.m, waves.columns * columns_of_instructions * unit.n,
                 unit.k * dice.pick({1, 2, unit.k < 64 ? 4 : 1})};
  const int team = waves.rows * waves.columns * (uses_wgmma ? 128 : target.wave_size);
  recipe.threads = team;
  if (!recipe.is_split()) return;
  recipe.mma.team = {.first_thread = 128, .threads = team, .copies = recipe.loop == Loop::split ? 1 : 2};
  recipe.threads = 128 + team * recipe.mma.team.copies;
}

// Whether the registers of a Hopper thread surely hold the recipe. If not, ptxas would serialise its wgmmas.
bool leaves_registers(const TileRecipe& recipe) {
  const int team = recipe.is_split() ? recipe.mma.team.threads : recipe.threads;
  const int sums =
      recipe.tile.m * recipe.tile.n / team * (recipe.sums == TileRecipe::Sums::added_each_step ? 2 : 1);
  const int a = recipe.place_of_a == PlaceOfA::shared ? 0 : recipe.tile.m * recipe.tile.k / team;
  return sums + 2 * a + 64 <= std::min(255, 65536 / recipe.threads);
}

std::string describe_matrix(const TileRecipe::Matrix& matrix) {
  return fmt::format("{}{}, limit {}, method {}, {} bytes, swizzle {}",
                     matrix.transposed ? "transposed " : "",
                     std::array{"tensor", "strided", "gathered"}.at(static_cast<int>(matrix.view)),
                     matrix.promises_limit, static_cast<int>(matrix.loader.method),
                     matrix.loader.access.max_bytes, matrix.loader.swizzle_bytes.value_or(-1));
}

// The elements of a matrix in the order of memory, as bytes.
std::vector<std::byte> stored(Scalar element, Shape shape, bool transposed,
                              const std::function<int(int row, int column)>& at) {
  std::vector<double> values;
  const int lines = transposed ? shape.columns : shape.rows;
  const int length = transposed ? shape.rows : shape.columns;
  for (int line = 0; line < lines; ++line) {
    for (int i = 0; i < length; ++i) values.push_back(transposed ? at(i, line) : at(line, i));
  }
  return encode(element, values);
}

Tensor tensor_of(const Device& device, Scalar element, Shape shape, bool transposed,
                 const std::function<int(int row, int column)>& at) {
  const Buffer memory = device.allocate(element, std::int64_t{shape.rows} * shape.columns);
  memory.write(stored(element, shape, transposed, at));
  return {memory, {shape.rows, shape.columns}, {transposed ? 1 : shape.columns, transposed ? shape.rows : 1}};
}

// ptxas 13.0 takes a few of these kernels to read their accumulators before the wait, though their PTX does
// not, and serialises their wgmmas. They must still be exact.
Program load_product(const Device& device, const Kernel& kernel) {
  try {
    return device.load(kernel);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("(C7514)") == std::string_view::npos) throw;
    return device.load(kernel, {.allow_degraded = true});
  }
}

}  // namespace

TileRecipe TileRecipe::random(const Target& target, std::uint64_t seed, int attempt) {
  Dice dice(static_cast<int>((seed * 1000 + attempt) % INT32_MAX));
  TileRecipe recipe;
  recipe.loop =
      target.is_amd()
          ? dice.pick({Loop::plain, Loop::pipeline, Loop::pipeline, Loop::pipeline, Loop::ping_pong})
          : dice.pick({Loop::plain, Loop::pipeline, Loop::pipeline, Loop::pipeline, Loop::split, Loop::split,
                       Loop::split_in_turn});
  if (recipe.is_split() && !target.has(Feature::tma)) recipe.loop = Loop::pipeline;
  recipe.stages = dice.between(2, 5);
  recipe.place_of_a = dice.pick({PlaceOfA::shared, PlaceOfA::shared, PlaceOfA::loaded,
                                 PlaceOfA::fetched_ahead, PlaceOfA::computed, PlaceOfA::product});
  if (recipe.loop != Loop::ping_pong && dice.one_in(3))
    recipe.sums = dice.pick({Sums::added_each_step, Sums::restarted_each_step});
  choose_product(dice, target, recipe);
  recipe.run = recipe.is_split() ? 16 / byte_size(recipe.input) : dice.pick({1, 2, 4, 8, 16, 16, 16});
  recipe.a = random_matrix(dice, recipe, target);
  recipe.w = random_matrix(dice, recipe, target);
  recipe.c = {.transposed = dice.one_in(4), .promises_limit = dice.one_in(2)};
  recipe.output = dice.pick({f32, f32, f16, bf16});
  recipe.store = dice.pick({Store::direct, Store::long_runs, Store::through_shared,
                            recipe.mma.instruction ? Store::direct : Store::staged});
  if (recipe.loop == Loop::split_in_turn) {
    if (recipe.store == Store::through_shared)
      recipe.store = Store::direct;  // The copies would share the tile.
    return recipe;
  }
  recipe.schedule = {dice.pick({Partition::whole_tiles, Partition::whole_tiles, Partition::aligned,
                                Partition::stream_k, Partition::stream_k_tail}),
                     dice.between(2, 3), dice.pick({Reduction::ordered, Reduction::atomic}),
                     dice.pick({1, 8})};
  return recipe;
}

std::string TileRecipe::to_string() const {
  const auto name = [](const auto& names, auto choice) { return names.at(static_cast<int>(choice)); };
  const MatrixInstruction unit = mma.instruction.value_or(MatrixInstruction{});
  const Shape waves = mma.waves.value_or(Shape{});
  return fmt::format(
      "{}×{}×{} {} to {} by {}, {}×{} waves of {} threads in all, runs of {}\n"
      "{} loop of {} stages, A {}, sums {}, {} store, partition {}, reduction {}\nA: {}\nW: {}\nC: {}\n",
      tile.m, tile.n, tile.k, name_of(input), name_of(output),
      mma.instruction ? fmt::format("{}×{}×{}", unit.m, unit.n, unit.k) : "wgmma", waves.rows, waves.columns,
      threads, run, name(std::array{"plain", "pipeline", "ping-pong", "split", "split in turn"}, loop),
      stages, name(std::array{"shared", "loaded", "fetched ahead", "computed", "from a product"}, place_of_a),
      name(std::array{"carried", "added each step", "restarted each step"}, sums),
      name(std::array{"direct", "long-run", "shared", "staged"}, store), static_cast<int>(schedule.partition),
      static_cast<int>(schedule.reduction), describe_matrix(a), describe_matrix(w), describe_matrix(c));
}

RandomTiles::RandomTiles(const Target& target, std::uint64_t its_seed) : seed(its_seed) {
  constexpr int most_attempts = 100;
  for (int attempt = 0; !kernel; ++attempt) {
    recipe = TileRecipe::random(target, seed, attempt);
    if (!recipe.mma.instruction && !leaves_registers(recipe)) continue;
    try {
      kernel = build_tile_kernel(target, recipe);
    } catch (const Error&) {
      if (attempt >= most_attempts) throw;
    }
  }
}

std::string RandomTiles::first_error(const Device& device) const {
  Dice dice(static_cast<int>(seed % INT32_MAX));
  const bool fills_a_gpu = !device.is_simulated();
  const MmaShape tile = recipe.tile;
  const auto extent = [&](int side, int tiles) {
    const int ragged = side * tiles - (dice.one_in(3) ? 0 : dice.between(0, side - 1));
    return static_cast<int>(ceil_div(ragged, recipe.run)) * recipe.run;
  };
  const int m = extent(tile.m, dice.between(1, 2));
  const int n = extent(tile.n, m > tile.m ? 1 : dice.between(1, 3));
  const int k = extent(tile.k, fills_a_gpu ? dice.between(24, 48) : dice.between(1, 7));
  const std::int64_t tiles = ceil_div(m, tile.m) * ceil_div(n, tile.n);
  const int blocks = fills_a_gpu ? dice.pick({132, 264, 528}) : dice.between(1, 3);
  const std::int64_t batches =
      fills_a_gpu ? ceil_div(dice.between(blocks, 3 * blocks), tiles) : 1 + (tiles == 1);

  const std::vector<double> weights = dice.integers(std::int64_t{n} * depth_period, -1, 2);
  const auto element_of_w = [&](int row, int depth) {
    return static_cast<int>(weights[row * depth_period + depth % depth_period]);
  };
  const auto element_of_c = [&](int row, int column) {
    int sum = 0;
    for (int depth = 0; depth < std::min(k, depth_period); ++depth)
      sum += element_of_a(row, depth) * element_of_w(column, depth) * ((k - 1 - depth) / depth_period + 1);
    return sum;
  };

  const bool by_columns = recipe.c.transposed;
  const Buffer result = device.allocate(recipe.output, batches * m * n);
  std::vector found(batches * m * n * byte_size(recipe.output), std::byte{0xFF});  // NaN.
  result.write(found);
  const std::int64_t partial_sums = recipe.schedule.partial_sums(blocks, {tile.m, tile.n});
  load_product(device, kernel.value())
      .launch({.blocks = blocks},
              tensor_of(device, recipe.input, {m, k}, recipe.a.transposed, element_of_a<int>),
              tensor_of(device, recipe.input, {n, k}, recipe.w.transposed, element_of_w),
              Tensor{result, {batches, m, n}, {std::int64_t{m} * n, by_columns ? 1 : n, by_columns ? m : 1}},
              device.upload(std::vector<int>(blocks)), device.upload(std::vector<float>(partial_sums + 4)));

  const std::vector<std::byte> wanted = stored(recipe.output, {m, n}, by_columns, element_of_c);
  result.read(found);
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    const std::span own = std::span(found).subspan(batch * wanted.size(), wanted.size());
    if (std::memcmp(own.data(), wanted.data(), wanted.size()) == 0) continue;
    // Zeros may still differ in their signs.
    const testing::AssertionResult same =
        same_elements(decode(recipe.output, own), decode(recipe.output, wanted));
    if (!same)
      return fmt::format("{}×{}×{} in {} blocks, batch {}: {}", m, n, k, blocks, batch, same.message());
  }
  return "";
}

}  // namespace wavesmith::test
