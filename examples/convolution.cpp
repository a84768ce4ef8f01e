// A convolution as an implicit GEMM. The image is never unfolded in memory: the loader's address function
// says where each element of the unfolded matrix lives, and which ones are padding. The operator "conv2d" is
// the same idea for any geometry, on the GEMM's kernels. Usage: convolution [DEVICE]
#include <cstdio>
#include <random>
#include <string>

#include <wavesmith/wavesmith.hpp>

namespace ws = wavesmith;

namespace {

// The image is [height, width, channels], the weights [filters, window, window, channels], and the output
// [height, width, filters].
constexpr int height = 13, width = 18, filters = 40, window = 3;
constexpr int pixels = height * width;
constexpr ws::MmaShape tile{.m = 64, .n = 64, .k = 32};

ws::Kernel convolution(const ws::Target& target, int channels) {
  ws::Builder b("convolution", target, {.threads = 128});
  auto image = b.param("image", ws::pointer_to(ws::f16));
  auto weights = b.param("weights", ws::pointer_to(ws::f16));
  auto output = b.tensor_param("output", {.element = ws::f32});
  const int depth = window * window * channels;

  // A row of the unfolded matrix is a pixel; a column is a place in the window, and a channel.
  const auto unfolded = [=](const ws::Value& pixel, const ws::Value& column) -> ws::ElementAddress {
    auto y = pixel / width + column / (window * channels) - window / 2;
    auto x = pixel % width + column / channels % window - window / 2;
    return {.offset = (y * width + x) * channels + column % channels,
            .valid = pixel < pixels && column < depth && y >= 0 && y < height && x >= 0 && x < width};
  };
  // A pixel's channels are contiguous. With 64 of them the loaders copy 16 bytes at a time, asynchronously
  // where the chip can; with 3 they load single elements through registers.
  const ws::ViewPromises promises{
      .run = channels, .alignment = channels % 8 == 0 ? 16 : 2, .limit = pixels * channels};
  ws::TileLoader patches(b, ws::MatrixView::gathered(image, unfolded, promises), {tile.m, tile.k});
  ws::TileLoader kernels(b, ws::MatrixView::strided(weights, filters, depth, depth, promises),
                         {tile.n, tile.k});
  ws::Pipeline pipeline(b, {patches, kernels}, 3);
  ws::Mma mma(b, ws::f16, tile);

  auto sums = mma.zeros();
  pipeline.run({0, ws::ceil_div(depth, tile.k)}, {patches.row(b.block_id(0)), kernels.row(b.block_id(1))},
               [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
  ws::store_tile(b, output, {b.block_id(0), b.block_id(1)}, mma.finish(sums));
  return b.finish();
}

std::vector<double> direct_convolution(const std::vector<double>& image, const std::vector<double>& weights,
                                       int channels) {
  std::vector<double> output(std::size_t{pixels} * filters);
  for (int i = 0; i < pixels * filters; ++i) {
    const int pixel = i / filters, filter = i % filters;
    for (int place = 0; place < window * window; ++place) {
      const int y = pixel / width + place / window - window / 2,
                x = pixel % width + place % window - window / 2;
      if (y < 0 || y >= height || x < 0 || x >= width) continue;
      for (int c = 0; c < channels; ++c) {
        output[i] += image[(y * width + x) * channels + c] *
                     weights[(filter * window * window + place) * channels + c];
      }
    }
  }
  return output;
}

bool matches_direct_loop(const ws::Device& device, int channels) {
  std::mt19937 random(channels);
  const auto small_integers = [&](int count) {
    std::vector<double> values(count);
    for (double& value : values) value = static_cast<int>(random() % 7) - 3;
    return values;
  };
  const auto image = small_integers(pixels * channels);
  const auto weights = small_integers(filters * window * window * channels);
  const auto output = device.allocate(ws::f32, std::int64_t{pixels} * filters);
  device.load(convolution(device.target(), channels))
      .launch({.blocks = {ws::ceil_div(pixels, tile.m), ws::ceil_div(filters, tile.n)}},
              device.upload(ws::f16, image), device.upload(ws::f16, weights),
              ws::Tensor::dense(output, {pixels, filters}));
  const bool right = output.values() == direct_convolution(image, weights, channels);
  std::printf("%d channels on %s: %s\n", channels, device.name().c_str(),
              right ? "matches the direct loop" : "WRONG");
  return right;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string name = argc > 1 ? argv[1] : "auto";
  // With the checker on, a race or any other finding makes the launch throw.
  const auto device = ws::Device::open(name, {.sim = {.check = name.starts_with("sim:")}});
  return matches_direct_loop(device, 3) && matches_direct_loop(device, 64) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
