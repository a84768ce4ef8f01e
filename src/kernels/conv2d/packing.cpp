#include "kernels/conv2d/packing.hpp"

#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int packing_threads = 256;

// A thread copies one chunk of a pixel's group at a time, and a block a tile of pixels × chunks.
struct PackingTile {
  explicit PackingTile(const ImagePacking& packing) : vector(16 / byte_size(packing.element)) {
    // From NCHW, the lanes run along the pixels, and a thread gathers a whole sector before it stores.
    const bool is_planar = packing.from.layout == ImageLayout::strided;
    length = is_planar && packing.packed_channels % (2 * vector) == 0 ? 2 * vector : vector;
    group_chunks = packing.packed_channels / length;
    all_chunks = group_chunks * packing.groups;
    chunks = std::min<int>(static_cast<int>(std::bit_floor(static_cast<unsigned>(all_chunks))),
                           is_planar ? 4 : 32);
    pixels = packing_threads / chunks;
    across = divided_up(all_chunks, chunks);
    lanes_run_along_pixels = is_planar;
  }

  int vector;
  int length = 0;  // Of a chunk, in elements.
  int group_chunks = 0, all_chunks = 0;
  int pixels = 0, chunks = 0;
  int across = 0;  // The tiles that cover a pixel's chunks.
  bool lanes_run_along_pixels = false;
};

// Both tensors are [images, channels of a group, height, width, groups].
Kernel build_image_packing(const Target& target, const std::string& name, const ImagePacking& packing) {
  const PackingTile tile(packing);
  const int channels = packing.group_channels, size = byte_size(packing.element);
  const int piece = std::gcd(packing.from.vector, channels);
  const Builder b(name, target, {.threads = packing_threads});
  const TensorParam from =
      b.tensor_param("from", {packing.element, 5, piece > 1 ? std::optional(1) : std::nullopt, piece * size});
  const TensorParam to = b.tensor_param("to", {packing.element, 5, 1, 16, tile.vector});
  const PixelGrid pixels(b, "pixels");
  const auto offset = [](const TensorParam& tensor, int axis, const Value& index) {
    return cast(cast(index, i32), i64) * tensor.strides[axis];
  };

  const Value thread = cast(b.thread_id(), u32);
  const Value own_pixel = tile.lanes_run_along_pixels ? thread % tile.pixels : thread / tile.chunks;
  const Value own_chunk = tile.lanes_run_along_pixels ? thread / tile.pixels : thread % tile.chunks;
  const auto copy = [&](const Value& index, const Value& chunk) {
    const Pixel pixel = pixels.at(index);
    const Value group = chunk / tile.group_chunks, first = chunk % tile.group_chunks * tile.length;
    const Value row =
        from.data + (offset(from, 0, pixel.image) + offset(from, 2, pixel.row) + offset(from, 4, group));
    std::vector<Value> pieces;
    for (int place = 0; place < tile.length; place += piece) {
      const Value element = first + place;
      const Value tap = packing.fold.taps > 1 ? element / channels : b.constant(u32, 0);
      const Value column = first_tap(packing.fold, pixel.column) + tap * packing.fold.dilation;
      const Value exists = element < packing.fold.taps * channels && column < cast(from.extents[3], u32);
      pieces.push_back(b.load_if(
          exists, row + (offset(from, 3, column) + offset(from, 1, element - tap * channels)), piece));
    }
    const Value values = concat(pieces);
    const Value start = to.data + (offset(to, 0, pixel.image) + offset(to, 2, pixel.row) +
                                   offset(to, 3, pixel.column) + offset(to, 4, group) + cast(first, i64));
    for (int place = 0; place < tile.length; place += tile.vector)
      b.store(start + place, slice(values, place, tile.vector));
  };

  const Value tiles = b.param("tiles", u64);
  follow_previous_kernel(b);
  b.for_range(cast(b.block_id(), u64), tiles, cast(b.grid_size(), u64), [&](const Value& turn) {
    const Value index = cast(turn / tile.across, u32) * tile.pixels + own_pixel;
    const Value chunk = cast(turn % tile.across, u32) * tile.chunks + own_chunk;
    b.when(index < pixels.count() && chunk < tile.all_chunks, [&] { copy(index, chunk); });
  });
  return b.finish();
}

}  // namespace

BundleView add_packed_image(BundleVariant& variant, const Target& target, const std::string& name,
                            const ImagePacking& packing, const BundleView& from, const Formula& width) {
  const auto define = [&](const char* suffix, const Formula& value) {
    return variant.definitions.emplace_back(name + suffix, value).first;
  };
  const Formula groups = std::to_string(packing.groups), packed = std::to_string(packing.packed_channels);
  const Formula channels = std::to_string(std::int64_t{packing.packed_channels} * packing.groups);
  const Formula row = define("_row", fmt::format("({}) * {}", width, channels));
  const Formula image = define("_image", fmt::format("({}) * {}", from.extents[2], row));
  BundleView copy{.offset_bytes = variant.workspace_bytes,
                  .extents = {from.extents[0], channels, from.extents[2], width},
                  .strides = {image, "1", row, channels}};
  variant.workspace_bytes =
      define("_end", fmt::format("{} + round_up(({}) * {} * {}, 256)", copy.offset_bytes, from.extents[0],
                                 image, byte_size(packing.element)));

  const auto by_groups = [&](BundleView view, const Formula& group_channels, const Formula& stride) {
    view.extents[1] = group_channels;
    view.extents.push_back(groups);
    view.strides.push_back(stride);
    return view;
  };
  const PackingTile tile(packing);
  const Formula tiles =
      define("_tiles", fmt::format("ceil_div({}, {}) * {}", pixels_in(copy), tile.pixels, tile.across));
  BundleLaunch launch{build_image_packing(target, name, packing),
                      {fmt::format("min({}, {})", tiles, 1 << 22)},
                      PixelGrid::arguments("pixels", copy)};
  launch.arguments["from"] = by_groups(from, std::to_string(packing.group_channels),
                                       fmt::format("({}) * {}", from.strides[1], packing.group_channels));
  launch.arguments["to"] = by_groups(copy, packed, packed);
  launch.arguments["tiles"] = tiles;
  variant.launches.push_back(std::move(launch));
  return copy;
}

}  // namespace wavesmith::kernels
