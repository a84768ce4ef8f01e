#include "kernels/conv2d/packing.hpp"

#include <numeric>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int packing_threads = 256;

// The elements of a pixel's group that one thread copies.
int chunk_length(const ImagePacking& packing) {
  const int vector = 16 / byte_size(packing.element);
  // With a whole folded pixel, each element's tap and channel are constants.
  if (packing.fold.taps > 1 && packing.packed_channels <= 4 * vector) return packing.packed_channels;
  // From NCHW, a thread gathers a whole sector before it stores.
  const bool is_planar = packing.from.layout == ImageLayout::strided;
  return is_planar && packing.packed_channels % (2 * vector) == 0 ? 2 * vector : vector;
}

// A block copies a tile of pixels × chunks at a time.
struct PackingTile {
  explicit PackingTile(const ImagePacking& packing)
      : lanes_run_along_pixels(packing.from.layout == ImageLayout::strided),
        length(chunk_length(packing)),
        group_chunks(packing.packed_channels / length),
        all_chunks(group_chunks * packing.groups),
        across(divided_up(all_chunks, lanes_run_along_pixels ? 4 : 32)),
        chunks(divided_up(all_chunks, across)),
        pixels(packing_threads / chunks) {}

  bool lanes_run_along_pixels;
  int length;
  int group_chunks, all_chunks;
  int across;  // The tiles that cover a pixel's chunks.
  int chunks, pixels;
};

// All that the copy assumes of its source.
ImageFormat source_format(const ImagePacking& packing) {
  const int vector = std::gcd(packing.from.vector, packing.group_channels);
  return {vector > 1 ? ImageLayout::channels_last : ImageLayout::strided, vector, packing.from.is_narrow};
}

Kernel build_image_packing(const Target& target, const std::string& name, const std::string& source,
                           const ImagePacking& packing) {
  const PackingTile tile(packing);
  const int channels = packing.group_channels, vector = 16 / byte_size(packing.element);
  const int piece = source_format(packing).vector;
  const Builder b(name, target, {.threads = packing_threads});
  const ImageParam from(b, source, packing.element, source_format(packing));
  const TensorParam to = b.tensor_param("to", {packing.element, 2, 1, 16, vector});
  const PixelGrid pixels(b, "pixels");
  const Value tiles = b.param("tiles", u64);

  const auto copy = [&](const Value& index, const Value& chunk) {
    const Pixel pixel = pixels.at(index);
    const Pixel corner{pixel.image, pixel.row, first_tap(packing.fold, pixel.column)};
    const Value start = from.offset(corner) + from.offset(1, chunk / tile.group_chunks * channels);
    std::vector<Value> pieces;
    for (int place = 0; place < tile.length; place += piece) {
      const Value element = chunk % tile.group_chunks * tile.length + place;
      const Value tap = packing.fold.taps > 1 ? element / channels : b.constant(u32, 0);
      const Value distance = tap * packing.fold.dilation;
      pieces.push_back(
          from.load(start + from.offset(3, distance) + from.offset(1, element - tap * channels),
                    element < packing.fold.taps * channels && from.has(3, corner.column + distance), piece));
    }
    const Value values = concat(pieces);
    const Value first = to.data + (cast(index, i64) * tile.all_chunks + cast(chunk, i64)) * tile.length;
    for (int place = 0; place < tile.length; place += vector)
      b.store(first + place, slice(values, place, vector));
  };

  const Value thread = cast(b.thread_id(), u32);
  const Value own_pixel = tile.lanes_run_along_pixels ? thread % tile.pixels : thread / tile.chunks;
  const Value own_chunk = tile.lanes_run_along_pixels ? thread / tile.pixels : thread % tile.chunks;
  follow_previous_kernel(b);
  b.for_range(cast(b.block_id(), u64), tiles, cast(b.grid_size(), u64), [&](const Value& turn) {
    const Value index = cast(turn / tile.across, u32) * tile.pixels + own_pixel;
    const Value chunk = cast(turn % tile.across, u32) * tile.chunks + own_chunk;
    b.when(thread < tile.pixels * tile.chunks && index < pixels.count() && chunk < tile.all_chunks,
           [&] { copy(index, chunk); });
  });
  return b.finish();
}

}  // namespace

BundleView add_packed_image(BundleVariant& variant, const Target& target, const std::string& name,
                            const ImagePacking& packing, const BundleView& from, const Formula& width) {
  const auto define = [&](const char* suffix, const Formula& value) {
    return variant.definitions.emplace_back(name + suffix, value).first;
  };
  require_format(variant, from, source_format(packing), packing.element, from.of);
  const Formula channels = std::to_string(std::int64_t{packing.packed_channels} * packing.groups);
  const Formula row = define("_row", fmt::format("({}) * {}", width, channels));
  const Formula image = define("_image", fmt::format("({}) * {}", from.extents[2], row));
  BundleView copy{.offset_bytes = variant.workspace_bytes,
                  .extents = {from.extents[0], channels, from.extents[2], width},
                  .strides = {image, "1", row, channels}};
  variant.workspace_bytes =
      define("_end", fmt::format("{} + round_up(({}) * {} * {}, 256)", copy.offset_bytes, from.extents[0],
                                 image, byte_size(packing.element)));

  const PackingTile tile(packing);
  const Formula tiles =
      define("_tiles", fmt::format("ceil_div({}, {}) * {}", pixels_in(copy), tile.pixels, tile.across));
  BundleLaunch launch{build_image_packing(target, name, from.of, packing),
                      {fmt::format("min({}, {})", tiles, 1 << 22)},
                      PixelGrid::arguments("pixels", copy)};
  launch.arguments[from.of] = from;
  launch.arguments["to"] =
      BundleView{copy.of, copy.offset_bytes, {pixels_in(copy), channels}, {channels, "1"}};
  launch.arguments["tiles"] = tiles;
  variant.launches.push_back(std::move(launch));
  return copy;
}

}  // namespace wavesmith::kernels
