#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

enum class Form : std::uint8_t { plain, ping_pong, split, phased, interleaved };
enum class Feed : std::uint8_t { widest, registers, narrow_async, gathered, down_a_column };

struct RingCase {
  Form form = Form::plain;
  int stages = 2;
  std::vector<Feed> feeds;
  int readers = 256;
  int cluster = 1;
};

// One ring of any form, whose block has a further warpgroup at its end if it needs a producer.
class AnyPipeline {
 public:
  AnyPipeline(const Builder& b, const RingCase& ring, const std::vector<TileLoader>& loaders)
      : b_(b), ring_(ring) {
    if (ring.form == Form::split) {
      split_.emplace(b, loaders, ring.stages, Team{.threads = ring.readers});
    } else if (ring.form == Form::phased) {
      phased_.emplace(b, loaders, ring.stages);
    } else {
      whole_.emplace(b, loaders, ring.stages);
    }
  }

  static KernelOptions block_for(const RingCase& ring) {
    return {ring.readers + (ring.form == Form::split ? 128 : 0), ring.cluster};
  }

  // `bounds` holds a begin and an end for each run. `reader` calls `run` once for each.
  void run_all(const Value& bounds, int runs, const std::vector<TileStrip>& strips,
               const std::function<void(const Value& index, const Steps& steps)>& reader) const {
    const auto for_each_run = [&](const std::function<void(const Value&, const Steps&)>& body) {
      b_.for_range(0, runs,
                   [&](const Value& i) { body(i, {b_.load(bounds + 2 * i), b_.load(bounds + 2 * i + 1)}); });
    };
    if (!split_) return for_each_run(reader);
    b_.when(
        b_.wave_id() < ring_.readers / 32, [&] { for_each_run(reader); },
        [&] {
          b_.when(b_.thread_id() == ring_.readers, [&] {
            for_each_run([&](const Value&, const Steps& steps) { split_->produce(steps, strips); });
          });
        });
    if (ring_.cluster > 1) hopper::cluster_barrier(b_);
  }

  void run(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& body) const {
    if (split_) return split_->consume(steps, body);
    if (phased_) {
      const amd::Phase one_tile{1, [&](const Value&, const auto& tiles) { body(tiles); }, [] {}};
      return phased_->run(steps, strips, std::vector(strips.size(), one_tile));
    }
    if (ring_.form == Form::plain) return whole_->run(steps, strips, body);
    if (ring_.form == Form::interleaved) {
      return whole_->run_interleaved(steps, strips, [&](const auto& tiles, const auto& start_loads) {
        start_loads(static_cast<int>(strips.size()) - 1);  // Any others start after the body.
        body(tiles);
      });
    }
    whole_->run_ping_pong(steps, strips, body, [] {});
  }

 private:
  Builder b_;
  RingCase ring_;
  std::optional<Pipeline> whole_;
  std::optional<hopper::SplitPipeline> split_;
  std::optional<amd::PhasedPipeline> phased_;
};

constexpr Shape tile{24, 32};  // Its 16-byte chunks fill no whole number of passes.
constexpr int tile_size = tile.rows * tile.columns;

TileLoader loader_for(const Builder& b, const TensorParam& data, Feed feed, Multicast multicast) {
  const auto address = [data](const Value& row, const Value& column) {
    return ElementAddress{row * data.strides[0] + column, column >= 0 && column < data.extents[1]};
  };
  switch (feed) {
    case Feed::widest: return {b, data, tile, {.multicast = multicast}};
    case Feed::registers: return {b, data, tile, {.method = CopyMethod::registers}};
    case Feed::narrow_async: return {b, data, tile, {.method = CopyMethod::async, .width = 4}};
    case Feed::gathered:
      return {b, MatrixView::gathered(data.data, address, {4, 16}), tile, {.method = CopyMethod::async}};
    default: return {b, MatrixView(data).transposed(), {tile.columns, tile.rows}};
  }
}

// Each thread hashes, in order, elements that other waves have loaded.
Kernel hashing_kernel(const Target& target, const RingCase& ring, int runs) {
  const Builder b("hash_steps", target, AnyPipeline::block_for(ring));
  const TensorParam data = b.tensor_param("data", aligned_rows(u32));
  const Value bounds = b.param("bounds", pointer_to(i32));
  const Value out = b.param("out", pointer_to(u32)) + b.block_id() * (runs * ring.readers) + b.thread_id();
  std::vector<TileLoader> loaders;
  std::vector<TileStrip> strips;
  for (const Feed feed : ring.feeds) {
    const TileLoader& loader = loaders.emplace_back(loader_for(b, data, feed, {ring.cluster}));
    const int band = static_cast<int>(strips.size());
    strips.push_back(feed == Feed::down_a_column ? loader.column(band) : loader.row(band));
  }
  const AnyPipeline pipeline(b, ring, loaders);
  pipeline.run_all(bounds, runs, strips, [&](const Value& run, const Steps& steps) {
    Var hash = b.var(b.constant(u32, 1));
    pipeline.run(steps, strips, [&](const std::vector<SharedTile>& tiles) {
      for (const SharedTile& given : tiles) {
        const SharedTile stored = given.format().transposed ? given.transposed() : given;
        for (int first = 0; first < tile_size; first += ring.readers) {
          const Value i = tile_size - 1 - first - b.thread_id();
          hash = hash * 31 + b.load(stored.at(i / tile.columns, i % tile.columns));
        }
      }
    });
    b.store(out + run * ring.readers, hash);
  });
  return b.finish();
}

class TilePipeline : public TileTest {
 protected:
  void check(const RingCase& ring, int variant) {
    SCOPED_TRACE(fmt::format("form {}, {} stages, {} readers, feeds {}", static_cast<int>(ring.form),
                             ring.stages, ring.readers, testing::PrintToString(ring.feeds)));
    // Short, empty and backward runs, then some that start before the matrix and end after it.
    const int last = ring.stages + 3;
    const std::vector<int> bounds = {0, 2, 0, 0, 3, 3, 1, 2, 5, 2, 0, last, -last, 1, 1, last + 3, 2, 5};
    const int runs = static_cast<int>(bounds.size() / 2);
    const int rows = tile.rows * static_cast<int>(ring.feeds.size());
    const int columns = last * tile.columns - 12;
    const std::vector<double> data = Dice(variant).integers(std::int64_t{rows} * columns, 1, 1 << 20);

    std::vector<std::uint32_t> expected(static_cast<std::size_t>(ring.cluster) * runs * ring.readers, 1);
    for (int place = 0; place < std::ssize(expected); ++place) {
      const std::size_t run = place / ring.readers % runs;
      for (int step = bounds[2 * run]; step < bounds[2 * run + 1]; ++step) {
        for (int top = 0; top < rows; top += tile.rows) {
          for (int i = tile_size - 1 - place % ring.readers; i >= 0; i -= ring.readers) {
            const int column = step * tile.columns + i % tile.columns;
            const double value =
                column >= 0 && column < columns ? data[(top + i / tile.columns) * columns + column] : 0;
            expected[place] = expected[place] * 31 + static_cast<std::uint32_t>(value);
          }
        }
      }
    }
    const Kernel kernel = hashing_kernel(target(), ring, runs);
    if (ring.stages == 3 && variant % 4 == 0) expect_compiles(kernel);
    for (int schedule = 0; schedule < (device().is_simulated() ? 2 : 1); ++schedule) {
      const Device on = scheduled(2 * variant + schedule);
      const Buffer out = on.allocate(u32, std::ssize(expected));
      on.load(kernel).launch({.blocks = ring.cluster}, Tensor::dense(on.upload(u32, data), {rows, columns}),
                             on.upload(bounds), out);
      EXPECT_TRUE(same_elements(out.download<std::uint32_t>(), expected));
    }
  }

  // Multiplies 64×64 tiles of A, whose step j holds `a_step(j)`, by ones. Gives one sum for each run.
  std::vector<double> products(const RingCase& ring, const std::vector<int>& bounds, int (*a_step)(int),
                               int variant) {
    const int runs = static_cast<int>(bounds.size() / 2);
    const Builder b("products", target(), AnyPipeline::block_for(ring));
    const TileLoader a(b, b.tensor_param("a", aligned_rows(f16)), {64, 64}, {.method = CopyMethod::async});
    const TileLoader w(b, b.tensor_param("w", aligned_rows(f16)), {64, 64}, {.method = CopyMethod::async});
    const TensorParam c = b.tensor_param("c", aligned_rows(f32));
    const AnyPipeline pipeline(b, ring, {a, w});
    const Mma mma(b, f16, {64, 64, 64}, {.team = {.threads = ring.readers}});
    const std::vector<TileStrip> strips = {a.row(0), w.row(0)};
    pipeline.run_all(
        b.param("bounds", pointer_to(i32)), runs, strips, [&](const Value& run, const Steps& steps) {
          Accumulator sums = mma.zeros();
          pipeline.run(steps, strips, [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
          store_tile(b, c, {run, 0}, mma.finish(sums));
        });

    std::vector<double> values(64UL * 256);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = a_step(i % 256 / 64);
    const Device on = scheduled(variant);
    const Buffer out = on.allocate(f32, runs * 4096LL);
    const Kernel kernel = b.finish();
    if (variant == 2) expect_compiles(kernel);
    on.load(kernel).launch({}, Tensor::dense(on.upload(f16, values), {64, 256}),
                           Tensor::dense(on.upload(f16, std::vector<double>(values.size(), 1)), {64, 256}),
                           Tensor::dense(out, {runs * 64LL, 64}), on.upload(bounds));
    std::vector<double> sums;
    const std::vector<double> all = out.values();
    for (auto first = all.begin(); first != all.end(); first += 4096) {
      EXPECT_EQ(std::count(first, first + 4096, *first), 4096);
      sums.push_back(*first);
    }
    return sums;
  }

  [[nodiscard]] Form special_form() const {
    if (target().is_amd()) return Form::ping_pong;
    return target().has(Feature::tma) ? Form::split : Form::interleaved;
  }
};
WAVESMITH_TEST_EVERYWHERE(TilePipeline);

TEST_P(TilePipeline, EveryMixOfLoadersDeliversEveryStepInOrder) {
  constexpr int feeds = 5;
  for (int i = 0; i < sweep(feeds * feeds, 8) && !HasFailure(); ++i) {
    Dice dice(i);
    RingCase ring{.stages = 2 + i % 7, .feeds = {Feed(i % feeds), Feed((i + i / feeds) % feeds)}};
    ring.readers = dice.pick({128, 192, 256});
    check(ring, i);
    if (!target().is_amd()) check({Form::interleaved, ring.stages, ring.feeds, 192}, i);
    if (target().is_amd()) check({Form::ping_pong, 3 + i % 4, ring.feeds, dice.pick({128, 256, 384})}, i);
  }
}

TEST(TileInterleaving, StartsEachLoaderOnceAndOutsideBranches) {
  const auto refusal = [](const std::function<void(const Builder&, const std::function<void(int)>&)>& body) {
    const Builder b("k", Target::named("sm_80"));
    const TileLoader loader(b, b.tensor_param("data", aligned_rows(u32)), {32, 32});
    const Pipeline pipeline(b, {loader}, 2);
    return error_of([&] {
      pipeline.run_interleaved({0, b.param("steps", i32)}, {loader.row(0)},
                               [&](const auto& /*tiles*/, const auto& start_loads) { body(b, start_loads); });
    });
  };
  const auto rule = testing::HasSubstr("each of the loaders 0 to 0 once");
  EXPECT_THAT(refusal([](const Builder&, const auto& start) { start(1); }), rule);
  EXPECT_THAT(refusal([](const Builder&, const auto& start) { start(0), start(0); }), rule);
  EXPECT_THAT(
      refusal([](const Builder& b, const auto& start) { b.when(b.thread_id() == 0, [&] { start(0); }); }),
      rule);
}

TEST_P(TilePipeline, EveryStageCountWorks) {
  const int most = std::min(32, target().shared_bytes / (4 * tile_size));
  for (int stages = most; stages >= 2 && !HasFailure(); stages -= device().is_simulated() ? 1 : 15) {
    if (stages > 9 && stages < most && !is_long_run()) continue;
    check({Form::plain, stages, {Feed::narrow_async}, 128}, stages);
    if (stages > 2 || !target().is_amd()) check({special_form(), stages, {Feed::widest}}, stages);
  }
}

TEST_P(TilePipeline, AnEmptyRunDoesNotUpsetTheRing) {
  for (const Form form : {Form::plain, special_form()}) {
    EXPECT_THAT(products(
                    {form, 3, {}, 128}, {0, 2, 0, 0, 0, 0, 0, 1, 0, 0, 0, 3}, [](int) { return 1; }, 2),
                testing::ElementsAre(128, 0, 0, 64, 0, 192));
  }
}

TEST_P(TilePipeline, NoCopyCrossesABarrierWhetherItLandsEarlyOrLate) {
  for (int variant = 0; variant < sweep(4, 1); ++variant) {
    EXPECT_THAT(products(
                    {Form::plain, 2, {}, 256}, {0, 4}, [](int step) { return step + 1; }, variant),
                testing::ElementsAre(640));
  }
}

using TileSplitPipeline = TilePipeline;
WAVESMITH_SUITE_NEEDS(TileSplitPipeline, tma);
WAVESMITH_TEST_ON(TileSplitPipeline, "sim:sm_90a", "cuda");

TEST_P(TileSplitPipeline, AProducerWaitsForItsPeersConsumers) {
  for (int i = 0; i < sweep(6, 2); ++i)
    check({Form::split, 2 + i % 4, {Feed::widest, Feed::down_a_column}, 128 << i % 2, 2 << i % 2}, i);
}

using TilePhasedPipeline = TilePipeline;
WAVESMITH_TEST_WITH_EMULATORS(TilePhasedPipeline, "sim:gfx942", "sim:gfx950", "hip");

TEST_P(TilePhasedPipeline, EveryMixOfLoadersDeliversEveryStepInOrder) {
  for (int i = 0; i < sweep(75, 5) && !HasFailure(); ++i) {
    std::vector feeds = {Feed(i % 5), Feed((i + 2 + i / 5) % 5)};
    if (i % 2 == 1) feeds.push_back(Feed::narrow_async);
    check({Form::phased, 1 + i % 3, feeds, 128 << i % 2}, i);
  }
}

TEST(TilePipelineErrors, PhasesMustCoverTheLoaders) {
  const Builder b("refused", Target::named("gfx950"), {.threads = 256});
  const TileLoader loader(b, b.tensor_param("data", aligned_rows(u32)), tile);
  const amd::PhasedPipeline pipeline(b, {loader}, 1);
  const amd::Phase reads{1, [](const auto&...) {}, [] {}};
  const auto refusal = [&](const std::vector<amd::Phase>& phases) {
    return error_of([&] { pipeline.run({0, 1}, {loader.row(0)}, phases); });
  };
  EXPECT_THAT(refusal({reads}), HasSubstr("2 to 16 phases"));
  EXPECT_THAT(refusal({reads, reads}), HasSubstr("read 2 tiles, and the pipeline has 1"));
  EXPECT_THAT(refusal({reads, {}}), HasSubstr("and a `compute`"));
  const Builder hopper("refused", Target::named("sm_90a"));
  EXPECT_THAT(error_of([&] { amd::PhasedPipeline(hopper, {}, 2); }), HasSubstr("Use a `Pipeline`"));
}

TEST(TilePipelineErrors, MisuseIsRefused) {
  const Builder b("refused", Target::named("sm_90a"));
  const TensorParam data = b.tensor_param("data", aligned_rows(u32));
  const TileLoader by_tma(b, data, tile);
  const TileLoader by_team(b, data, tile, {.method = CopyMethod::registers, .team = {128}});
  const Pipeline pipeline(b, {by_tma}, 3);
  const StepBody nothing = [](const auto&) {};
  EXPECT_THAT(error_of([&] { Pipeline(b, {by_tma}, 1); }),
              AllOf(HasSubstr("pipeline_test.cpp"), HasSubstr("2 to 32")));
  EXPECT_THAT(error_of([&] { Pipeline(b, {}, 2); }), HasSubstr("at least one loader"));
  EXPECT_THAT(error_of([&] { Pipeline(b, {by_team}, 2); }), HasSubstr("one whole block"));
  EXPECT_THAT(error_of([&] { pipeline.run({0, 1}, {by_team.row(0)}, nothing); }),
              HasSubstr("a strip from each"));
  EXPECT_THAT(error_of([&] { pipeline.run_ping_pong({0, 1}, {by_tma.row(0)}, nothing, [] {}); }),
              HasSubstr("Use `run`"));
  EXPECT_THAT(error_of([&] { hopper::SplitPipeline(b, {by_team}, 2, {128}); }), HasSubstr("use TMA"));
  EXPECT_THAT(error_of([&] { hopper::SplitPipeline(b, {by_tma}, 2, {}); }), HasSubstr("none to produce"));
  const TileLoader by_consumers(b, data, tile, {.width = 16, .team = {128}});
  EXPECT_THAT(error_of([&] { hopper::SplitPipeline(b, {by_tma, by_consumers}, 2, {128}); }),
              HasSubstr("not consumers"));
  EXPECT_THAT(error_of([&] { pipeline.run({0, 1}, {by_tma.row(0)}, nullptr); }),
              AllOf(HasSubstr("pipeline_test.cpp"), HasSubstr("is empty")));
}

TEST(TilePipelineErrors, ARingIsNotMadeInABranchOrBeyondTheChipsMemory) {
  const auto refusal = [](int stages, bool in_branch) {
    return error_of([&] {
      const Builder b("refused", Target::named("gfx942"));
      const TileLoader loader(b, b.tensor_param("data", aligned_rows(u32)), tile);
      const auto make = [&] { Pipeline(b, {loader}, stages); };
      in_branch ? b.when(b.block_id() == 0, make) : make();
      (void)b.finish();
    });
  };
  EXPECT_THAT(refusal(2, true), HasSubstr("outside any loop"));
  EXPECT_THAT(refusal(24, false),
              AllOf(HasSubstr("pipeline_test.cpp"), HasSubstr("73728"), HasSubstr("65536")));
}

}  // namespace
}  // namespace wavesmith::test
