// TMA's im2col mode: the view, the limits, and bundles. tests/conformance has the instruction's own results.
#include "wavesmith/tile/im2col.hpp"

#include "common/scratch_folder.hpp"
#include "tile/tile_testing.hpp"
#include "wavesmith/builder/tma_im2col.hpp"

namespace wavesmith::test {
namespace {

using hopper::FilterAxis;

constexpr TensorFormat image_format(Scalar element, int spatial_axes) {
  return {.element = element, .rank = spatial_axes + 2, .alignment = 16};
}

// Writes the whole im2col matrix of each group. A cluster takes a row of tiles.
Kernel unfolding(const Target& target, Scalar element, const hopper::Im2colGeometry& geometry, Shape tile,
                 int cluster = 1, bool transposed = false) {
  const Builder b("unfold", target, {.threads = 256, .cluster = cluster});
  const MatrixView from = hopper::im2col_view(
      b.tensor_param("x", image_format(element, static_cast<int>(geometry.spatial.size()))), geometry);
  const TensorParam to = b.tensor_param("to", {element, 3});
  const TileLoader loader(b, transposed ? from.transposed() : from,
                          transposed ? Shape{tile.columns, tile.rows} : tile, {.multicast = {cluster}});
  const Team consumers{.first_thread = 128};
  const hopper::SplitPipeline pipeline(b, {loader}, 2, consumers);
  const Value row = b.block_id() / cluster, group = b.block_id(1);
  const Steps steps{0, cast(ceil_div(to.extents[2], tile.columns), i32)};
  b.when(b.thread_id() == 0, [&] {
    pipeline.produce(steps, {transposed ? loader.column(row, group) : loader.row(row, group)});
    pipeline.drain();
  });
  b.when(b.wave_id() >= 4, [&] {
    const auto store = [&](const std::vector<SharedTile>& tiles) {
      // The blocks of a cluster take turns, and each has loaded only its share.
      b.when(pipeline.step() % cluster == b.block_id() % cluster, [&] {
        store_tile(b, to, {row, pipeline.step(), group}, transposed ? tiles[0].transposed() : tiles[0],
                   consumers);
      });
    };
    pipeline.consume(steps, store, hopper::StepEnd::finished);
  });
  return b.finish();
}

std::int64_t outputs_along(const FilterAxis& axis, std::int64_t extent) {
  return (extent + axis.pad_before + axis.pad_after - (axis.taps - 1) * axis.dilation - 1) / axis.stride + 1;
}

// The element of dense `images` in a cell of the matrix, by the definition of a convolution.
std::optional<std::int64_t> source_of(const Tensor& images, const hopper::Im2colGeometry& geometry, int group,
                                      std::int64_t pixel, std::int64_t column) {
  std::int64_t index = std::int64_t{group} * geometry.channels + column % geometry.channels;
  std::int64_t tap = column / geometry.channels;
  for (std::size_t i = geometry.spatial.size(); i-- > 0;) {
    const FilterAxis& axis = geometry.spatial[i];
    const std::int64_t outputs = outputs_along(axis, images.extents[i + 1]);
    const std::int64_t input =
        pixel % outputs * axis.stride + tap % axis.taps * axis.dilation - axis.pad_before;
    if (input < 0 || input >= images.extents[i + 1]) return std::nullopt;
    index += input * images.strides[i + 1];
    pixel /= outputs;
    tap /= axis.taps;
  }
  if (tap > 0 || pixel >= images.extents[0]) return std::nullopt;
  return index + pixel * images.strides[0];
}

using Im2colView = TileTest;
WAVESMITH_SUITE_NEEDS(Im2colView, tma);
WAVESMITH_TEST_ON(Im2colView, "sim:sm_90a", "cuda");

TEST_P(Im2colView, AnyGeometryArrivesWithZerosBeyondTheLastPixelAndTap) {
  for (int seed = 0; seed < sweep(24, 12) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Scalar element = dice.pick({u8, f16, f16, f32});
    const int unit = 32 / byte_size(element), groups = dice.pick({1, 1, 2});
    hopper::Im2colGeometry geometry{.channels = unit * dice.pick({1, 2, 3, 4, 8}), .spatial = {}};
    std::vector<std::int64_t> extents = {dice.between(1, 3)};
    std::int64_t rows = extents[0], columns = geometry.channels;
    const int axes = dice.pick({1, 2, 2, 2, 3});
    while (std::ssize(geometry.spatial) < axes) {
      const FilterAxis axis{dice.between(1, axes == 3 ? 2 : 3), dice.pick({1, 1, 2, 3}), dice.pick({1, 1, 2}),
                            dice.between(-1, 2), dice.between(-1, 2)};
      const int least = (axis.taps - 1) * axis.dilation + 1 - axis.pad_before - axis.pad_after;
      extents.push_back(std::max(least, 1) + dice.between(0, 8 / axes));
      geometry.spatial.push_back(axis);
      rows *= outputs_along(axis, extents.back());
      columns *= axis.taps;
    }
    extents.push_back(std::int64_t{groups} * geometry.channels);
    const Shape tile{dice.pick({16, 24, 48}), unit * dice.pick({1, 2, 4, 8})};
    const int cluster = dice.pick({1, 2});
    const Kernel kernel = unfolding(target(), element, geometry, tile, cluster, dice.one_in(3));
    if (seed == 0) expect_compiles(kernel);

    const Device on = scheduled(seed);
    std::int64_t count = 1;
    for (const std::int64_t extent : extents) count *= extent;
    const std::vector<double> memory = dice.integers(count, 1, 255);
    const Tensor images = Tensor::dense(on.upload(element, memory), extents);
    rows += tile.rows;
    columns += tile.columns;
    std::vector<double> expected;
    for (std::int64_t i = 0; i < groups * rows * columns; ++i) {
      const auto from =
          source_of(images, geometry, static_cast<int>(i / columns / rows), i / columns % rows, i % columns);
      expected.push_back(from ? memory.at(*from) : 0);
    }
    const Tensor to = Tensor::dense(on.allocate(element, std::ssize(expected)), {groups, rows, columns});
    on.load(kernel).launch({.blocks = {ceil_div(rows, tile.rows) * cluster, groups}}, images, to);
    EXPECT_TRUE(same_elements(to.buffer.values(), expected));
  }
}

// The second run moves the first one's map to another buffer.
TEST_P(Im2colView, ABundleWithItHasFormat2AndRunsOnOtherBuffers) {
  const hopper::Im2colGeometry geometry{8, {{2, 1, 1, 1, 0}, {1, 2, 1, 0, 0}}};
  const BundleSpec spec{"unfold", {{"usual", {{unfolding(target(), f32, geometry, {8, 8}), {"1"}}}}}};
  if (compile(spec.variants[0].launches[0].kernel).binary.empty()) GTEST_SKIP() << "no ptxas";
  const ScratchFolder folder;
  save_bundle(spec, folder / "unfold");
  EXPECT_THAT(content_of(folder / "unfold/launch.json"), HasSubstr("\"format\": 2"));
  // Only a GPU runs machine code, and a simulator says so once it has read all else.
  if (device().is_simulated()) {
    EXPECT_THAT(error_of([&] { Bundle::open(device(), folder / "unfold"); }), HasSubstr("cannot be loaded"));
  }
  const Bundle bundle =
      device().is_simulated() ? Bundle(device(), spec) : Bundle::open(device(), folder / "unfold");
  std::vector<Tensor> kept;
  for (const int seed : {1, 2}) {
    const std::vector<double> memory = Dice(seed).integers(96, 1, 99);
    const Tensor& images = kept.emplace_back(Tensor::dense(device().upload(f32, memory), {1, 4, 3, 8}));
    const Tensor to = Tensor::dense(device().allocate(f32, 128), {1, 8, 16});
    bundle.run({}, images, to);
    std::vector<double> expected;
    for (int i = 0; i < 128; ++i) {
      const auto from = source_of(images, geometry, 0, i / 16, i % 16);
      expected.push_back(from ? memory.at(*from) : 0);
    }
    EXPECT_TRUE(same_elements(to.buffer.values(), expected));
  }
}

class Im2colMisuse : public testing::Test {
 protected:
  [[nodiscard]] std::string map_error(int pixels, int channels,
                                      const std::vector<hopper::Im2colAxis>& spatial, int rank = 4) {
    const TensorParam tensor = b_.tensor_param(fmt::format("t{}", count_++), image_format(f16, rank - 2));
    return error_of([&] { hopper::im2col_map(tensor, pixels, channels, spatial); });
  }

  // Of one load from an image that is 4 wide, whose first tap takes -1 and 1.
  [[nodiscard]] std::string run_error(int start, int offset, std::int64_t width = 4,
                                      Error::Kind kind = Error::Kind::fault) const {
    const Builder b("load", device_.target(), {.threads = 1});
    const hopper::TensorMap map =
        hopper::im2col_map(b.tensor_param("x", image_format(f16, 1)), 4, 8, {{-1, -2, 2}});
    const Value landed = b.shared("landed", u64, 1);
    hopper::mbarrier_init(landed, 1);
    hopper::tma_load_im2col(b.shared("tile", f16, 32, 128), map, {0, start, 0}, {b.thread_id() + offset},
                            landed);
    const Tensor image = Tensor::dense(device_.allocate(f16, 8 * width), {1, width, 8});
    return error_of(
        [&] {
          device_.load(b.finish()).launch({.blocks = 1}, image);
          device_.synchronize();
        },
        kind);
  }

  Device device_ = Device::open("sim:sm_90a");
  Builder b_{"misuse", device_.target()};
  int count_ = 0;
};

TEST_F(Im2colMisuse, AMapsLimitsAreNamed) {
  EXPECT_THAT(map_error(1025, 8, {{}, {}}), HasSubstr("`pixels` must be 1 to 1024, not 1025"));
  EXPECT_THAT(map_error(8, 264, {{}, {}}), HasSubstr("`channels` must be 1 to 256, not 264"));
  EXPECT_THAT(map_error(8, 4, {{}, {}}), HasSubstr("rows of 8 bytes"));
  EXPECT_THAT(map_error(8, 8, {{.lower = -129}, {}}),
              HasSubstr("`lower` corner must be -128 to 127, not -129"));
  EXPECT_THAT(map_error(8, 8, {{}, {}, {.upper = 16}}, 5),
              HasSubstr("`upper` corner must be -16 to 15, not 16"));
  EXPECT_THAT(map_error(8, 8, {{.upper = 32768}}, 3), HasSubstr("must be -32768 to 32767"));
  EXPECT_THAT(map_error(8, 8, {{}, {.stride = 9}}), HasSubstr("`stride` must be 1 to 8, not 9"));
  EXPECT_THAT(map_error(8, 8, {{}}), HasSubstr("this has 1 of 4 axes"));
  EXPECT_THAT(map_error(8, 8, {}, 2), HasSubstr("1 to 3 spatial axes"));
}

TEST_F(Im2colMisuse, ACopyNeedsAMapOfItsOwnMode) {
  using namespace hopper;
  const TensorParam x = b_.tensor_param("x", image_format(f16, 2));
  const TensorMap im2col = im2col_map(x, 8, 8, {{}, {}}), tiled = tensor_map(x, {1, 1, 8, 8});
  const Value tile = b_.shared("tile", f16, 64, 128), landed = b_.shared("landed", u64, 1);
  const std::vector<Operand> origin(4, 0);
  const auto load_error = [&](const TensorMap& map, const std::vector<Operand>& offsets) {
    return error_of([&] { tma_load_im2col(tile, map, origin, offsets, landed); });
  };
  EXPECT_THAT(error_of([&] { tma_load(tile, im2col, origin, landed); }), HasSubstr("only `tma_load_im2col`"));
  EXPECT_THAT(error_of([&] { tma_store(tile, im2col, origin); }), HasSubstr("only `tma_load_im2col`"));
  EXPECT_THAT(load_error(tiled, {0, 0}), HasSubstr("a map from `im2col_map`"));
  EXPECT_THAT(load_error(im2col, {0}), HasSubstr("2 spatial axes, and 1 offsets"));
  EXPECT_THAT(load_error(im2col, {0, 256}), HasSubstr("must be 0 to 255, not 256"));
}

TEST_F(Im2colMisuse, ALoadMustStartAtAPositionOfTheBoundingBox) {
  for (const int start : {-3, 0, 3}) {
    EXPECT_THAT(run_error(start, 0), AllOf(HasSubstr(fmt::format("starts at {} along the width", start)),
                                           HasSubstr("-1 to 1 in steps of 2")));
  }
  EXPECT_THAT(run_error(1, -1), HasSubstr("offset along the width must be 0 to 65535, not -1"));
  EXPECT_THAT(run_error(-1, 0, 1, Error::Kind::invalid),
              HasSubstr("the corners -1 and -2 of its im2col map enclose nothing"));
}

TEST_F(Im2colMisuse, AViewNamesWhatTmaCannotDo) {
  const TensorParam x = b_.tensor_param("x", image_format(f16, 2));
  const auto view_error = [&](int channels, const FilterAxis& axis) {
    return error_of([&] { hopper::im2col_view(x, {channels, {{}, axis}}); });
  };
  EXPECT_THAT(view_error(24, {}), HasSubstr("a multiple of 32 bytes, and they are 48"));
  EXPECT_THAT(view_error(16, {.stride = 9}), HasSubstr("`stride` must be 1 to 8, not 9"));
  EXPECT_THAT(view_error(16, {.pad_before = 129}), HasSubstr("`pad_before` must be -127 to 128, not 129"));
  EXPECT_THAT(view_error(16, {.taps = 2, .dilation = 129}), HasSubstr("must be -128 to 127, not -129"));
  EXPECT_THAT(view_error(16, {.taps = 3, .dilation = 128, .pad_after = 128}), HasSubstr("0 to 255, not 256"));
  const MatrixView view = hopper::im2col_view(x, {16, {{}, {}}});
  EXPECT_THAT(error_of([&] { TileLoader(b_, view, {8, 16}, {.method = CopyMethod::registers}); }),
              HasSubstr("only TMA can read an im2col view"));
  const Builder amd("misuse", Target::named("gfx950"));
  EXPECT_THAT(error_of([&] { hopper::im2col_view(amd.tensor_param("x", x.format), {16, {{}, {}}}); }),
              HasSubstr("needs TMA, which gfx950 lacks"));
}

}  // namespace
}  // namespace wavesmith::test
