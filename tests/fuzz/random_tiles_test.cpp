// Random compositions of the tile helpers give exact products. WAVESMITH_TEST_SEED=N runs that seed alone,
// and shows its IR.
#include "fuzz/random_tiles.hpp"

#include <cstdlib>
#include <set>

#include "common/devices.hpp"
#include "support/fail.hpp"

namespace wavesmith::test {
namespace {

constexpr int tile_shards = 8;

class RandomTileKernels : public testing::TestWithParam<std::tuple<std::string, int>> {};

TEST_P(RandomTileKernels, AreExact) {
  const auto& [name, shard] = GetParam();
  const bool on_gpu = name == "cuda" || name == "hip";
  if (on_gpu && !shared_gpu(name).device) GTEST_SKIP() << "no supported GPU: " << shared_gpu(name).why_not;
  const int count = is_long_run() ? 1000 : name.starts_with("emu:") || name.starts_with("sim:sm_8") ? 8 : 32;
  const char* only = std::getenv("WAVESMITH_TEST_SEED");

  int failures = 0;
  for (int i = shard; i < (only != nullptr ? 1 : count) && failures < 10; i += tile_shards) {
    const std::uint64_t seed = only != nullptr ? std::stoull(only) : i;
    const Device device =
        on_gpu ? *shared_gpu(name).device : Device::open(name, {.sim = {.check = true, .seed = seed}});
    const RandomTiles random(device.target(), seed);
    if (only != nullptr) std::cout << random.recipe.to_string() << random.kernel->to_string();
    std::string wrong;
    try {
      wrong = random.first_error(device);
    } catch (const Error& error) {
      wrong = error.what();
    }
    if (wrong.empty()) continue;
    ADD_FAILURE() << "seed " << seed << " on " << name << ":\n" << random.recipe.to_string() << wrong;
    ++failures;
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomTileKernels,
                         testing::Combine(testing::Values("sim:sm_90a", "emu:gfx942", "emu:gfx950",
                                                          "sim:sm_89", "emu:gfx90a", "cuda", "hip"),
                                          testing::Range(0, tile_shards)),
                         [](const auto& info) {
                           return fmt::format("{}_{}", std::get<1>(info.param),
                                              device_label({std::get<0>(info.param), info.index}));
                         });

// A recipe that is refused is drawn again, which must not hide a whole kind of kernel.
TEST(RandomTileGenerator, KeepsEveryChoice) {
  std::set<TileRecipe::Loop> loops;
  std::set<std::pair<bool, TileRecipe::PlaceOfA>> places;
  std::set<TileRecipe::Sums> sums;
  std::set<TileRecipe::Store> stores;
  std::set<Partition> partitions;
  for (std::uint64_t seed = 0; seed < 80; ++seed) {
    const Target& target = Target::named(seed % 2 == 0 ? "sm_90a" : "gfx950");
    const TileRecipe recipe = RandomTiles(target, seed).recipe;
    loops.insert(recipe.loop);
    places.emplace(target.is_amd(), recipe.place_of_a);
    sums.insert(recipe.sums);
    stores.insert(recipe.store);
    partitions.insert(recipe.schedule.partition);
  }
  EXPECT_EQ(loops.size(), 5);
  EXPECT_EQ(places.size(), 10);
  EXPECT_EQ(sums.size(), 3);
  EXPECT_EQ(stores.size(), 4);
  EXPECT_EQ(partitions.size(), 4);
}

}  // namespace
}  // namespace wavesmith::test
