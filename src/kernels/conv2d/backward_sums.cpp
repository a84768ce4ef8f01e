#include "kernels/conv2d/backward_sums.hpp"

#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/division.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int summing_waves = 4;
constexpr int finishing_threads = 256;
constexpr int columns_to_finish = 8;  // In a block of the second kernel. They are one sector.

// A block has `lanes` neighbouring vectors of filters, some of the taps, and one split of the pixels.
struct SumTiling {
  SumTiling(const Target& target, const ConvProblem& problem, bool has_x)
      : threads(summing_waves * target.wave_size) {
    constexpr int most_taps = 9;      // With these, three blocks fit the registers.
    constexpr int most_filters = 64;  // In 16 bits, they are a cache line.
    constexpr int loads_in_flight = 4;
    vector = problem.y.vector;
    if (has_x) vector = problem.group_filters == 1 ? std::min(vector, problem.x.vector) : 1;
    const auto wanted = static_cast<int>(std::bit_ceil(static_cast<unsigned>(problem.filters() / vector)));
    // In NCHW it is the pixels that are neighbours.
    if (problem.y.layout != ImageLayout::strided) lanes = std::min({wanted, most_filters / vector, 32});
    filter_tiles = divided_up(problem.filters(), lanes * vector);
    all_taps = has_x ? problem.taps() : 1;
    tap_tiles = divided_up(all_taps, most_taps);
    taps = divided_up(all_taps, tap_tiles);
    pixels_at_once = divided_up(loads_in_flight, taps);
  }

  [[nodiscard]] int pixel_lanes() const { return threads / lanes; }

  int threads;
  int vector = 1;
  int lanes = 1;
  int filter_tiles, all_taps, tap_tiles, taps, pixels_at_once;
};

// Adds the f32 vectors of the threads that are a multiple of `lanes` apart, and gives each sum to one thread.
void add_across_block(
    const Builder& b, Value own, int lanes,
    const std::function<void(const Value& lane, const Value& slot, const Value& sum)>& use) {
  const int wave_size = b.target().wave_size, threads = b.options().threads, waves = threads / wave_size;
  const int count = lanes * own.type().length;
  for (int distance = lanes; distance < wave_size; distance *= 2) own = own + shuffle_xor(own, distance);
  const Value of_waves = b.shared("sums_of_waves", f32, std::int64_t{waves} * count);
  b.when(b.lane_id() < lanes, [&] {
    for (int slot = 0; slot < own.type().length; ++slot)
      b.store(of_waves + (b.wave_id() * count + b.lane_id() + slot * lanes), slice(own, slot, 1));
  });
  b.barrier();
  b.for_range(b.thread_id(), count, threads, [&](const Value& index) {
    Value sum = b.load(of_waves + index);
    for (int wave = 1; wave < waves; ++wave) sum = sum + b.load(of_waves + (index + wave * count));
    use(remainder_of(index, lanes), quotient_of(index, lanes), sum);
  });
}

// Writes partial sums [splits, taps, filters].
Kernel build_partial_sums(const Target& target, const std::string& name, const ConvProblem& problem,
                          const SumTiling& tiling, bool has_x) {
  const Builder b(name, target, {.threads = tiling.threads});
  const auto image_param = [&](const char* parameter, ImageFormat format) {
    format.vector = tiling.vector;
    return ImageParam(b, parameter, problem.element, format);
  };
  const std::optional<ImageParam> x = has_x ? std::optional(image_param("x", problem.x)) : std::nullopt;
  const ImageParam dy = image_param("dy", problem.y);
  const PixelGrid pixels(b, "outputs");
  const Value partial_sums = b.param("partial_sums", pointer_to(f32));
  const Value split_length = b.param("split_length", u32);

  // The blocks that read the same pixels are neighbours, so they meet in L2.
  const Value block = cast(b.block_id(), u32), thread = cast(b.thread_id(), u32);
  const Value own_taps = block % tiling.tap_tiles * tiling.taps;
  const Value own_filters = block / tiling.tap_tiles % tiling.filter_tiles * (tiling.lanes * tiling.vector);
  const Value split = block / tiling.tap_tiles / tiling.filter_tiles;
  const Value filter = own_filters + thread % tiling.lanes * tiling.vector;
  const Value begin = split * split_length;
  const Value end = select(filter < problem.filters(), min(begin + split_length, pixels.count()), 0);

  // Where each tap lies in its window.
  std::vector<std::array<Value, 2>> taps;
  std::vector<Var> sums;
  for (int i = 0; i < tiling.taps; ++i) {
    const Value tap = tiling.tap_tiles == 1 ? b.constant(u32, i) : min(own_taps + i, tiling.all_taps - 1);
    taps.push_back({tap / problem.across.taps * problem.down.dilation,
                    tap % problem.across.taps * problem.across.dilation});
    sums.push_back(b.var(b.constant(vector_of(f32, tiling.vector), 0)));
  }

  follow_previous_kernel(b);
  const int step = tiling.pixel_lanes() * tiling.pixels_at_once;
  b.for_range(begin + thread / tiling.lanes, end, step, [&](const Value& first) {
    std::vector<Value> of_dy, of_x;
    for (int i = 0; i < tiling.pixels_at_once; ++i) {
      const Value index = first + i * tiling.pixel_lanes();
      const Pixel output = pixels.at(index);
      of_dy.push_back(dy.load(dy.offset(output) + dy.offset(1, filter), index < end, tiling.vector));
      if (!x) continue;
      const Pixel corner{output.image, first_tap(problem.down, output.row),
                         first_tap(problem.across, output.column)};
      const Value start = x->offset(corner) + x->offset(1, filter / problem.group_filters);
      for (const auto& [down, across] : taps) {
        const Value exists = index < end && x->has(2, corner.row + down) && x->has(3, corner.column + across);
        of_x.push_back(x->load(start + (x->offset(2, down) + x->offset(3, across)), exists, tiling.vector));
      }
    }
    for (int i = 0; i < tiling.pixels_at_once; ++i) {
      const Value gradient = cast(of_dy[i], f32);
      for (int tap = 0; tap < tiling.taps; ++tap)
        sums[tap] =
            x ? fma(cast(of_x[i * tiling.taps + tap], f32), gradient, sums[tap]) : sums[tap] + gradient;
    }
  });

  const std::vector<Value> own(sums.begin(), sums.end());
  add_across_block(b, concat(own), tiling.lanes, [&](const Value& lane, const Value& slot, const Value& sum) {
    const Value tap = cast(own_taps, i32) + quotient_of(slot, tiling.vector);
    const Value column = cast(own_filters, i32) + lane * tiling.vector + remainder_of(slot, tiling.vector);
    b.store_if(tap < tiling.all_taps && column < problem.filters(),
               partial_sums + ((cast(split, i64) * tiling.all_taps + tap) * problem.filters() + column), sum);
  });
  return b.finish();
}

Kernel build_final_sums(const Target& target, int filters, int taps, int filter_width, Scalar result) {
  constexpr int split_lanes = finishing_threads / columns_to_finish;
  constexpr int loads_in_flight = 4;
  const Builder b("conv2d_add_splits", target, {.threads = finishing_threads});
  const Value partial_sums = b.param("partial_sums", pointer_to(f32));
  const Value splits = b.param("splits", i32);
  const TensorParam sums = b.tensor_param("sums", {result, 4, std::nullopt});
  const int tiles = divided_up(filters, columns_to_finish);
  const Value tap = quotient_of(b.block_id(), tiles);
  const Value first_filter = remainder_of(b.block_id(), tiles) * columns_to_finish;
  const Value filter = first_filter + remainder_of(b.thread_id(), columns_to_finish);

  follow_previous_kernel(b);
  Var own = b.var(0.0F);
  b.for_range(
      quotient_of(b.thread_id(), columns_to_finish), splits, split_lanes * loads_in_flight,
      [&](const Value& first) {
        std::vector<Value> loaded;
        for (int i = 0; i < loads_in_flight; ++i) {
          const Value split = first + i * split_lanes;
          loaded.push_back(b.load_if(split < splits && filter < filters,
                                     partial_sums + ((cast(split, i64) * taps + tap) * filters + filter)));
        }
        for (const Value& part : loaded) own += part;
      });
  add_across_block(b, own, columns_to_finish, [&](const Value& lane, const Value&, const Value& sum) {
    const Value offset = cast(first_filter + lane, i64) * sums.strides[0] +
                         cast(quotient_of(tap, filter_width), i64) * sums.strides[2] +
                         cast(remainder_of(tap, filter_width), i64) * sums.strides[3];
    b.store_if(first_filter + lane < filters, sums.data + offset, cast(sum, result));
  });
  return b.finish();
}

}  // namespace

void add_pixel_sums(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                    const PixelSums& sums) {
  const SumTiling tiling(target, problem, sums.x.has_value());
  require_format(variant, sums.dy, problem.y, problem.element, sums.dy.of);
  if (sums.x) require_format(variant, *sums.x, problem.x, problem.element, sums.x->of);
  const auto define = [&](const char* suffix, const Formula& value) {
    return variant.definitions.emplace_back(sums.name + suffix, value).first;
  };
  // A shorter split would spend more on adding its threads' sums than on its pixels.
  const int shortest_split = 4 * tiling.pixel_lanes() * tiling.pixels_at_once;
  const std::int64_t tiles = std::int64_t{tiling.filter_tiles} * tiling.tap_tiles;
  const Formula length =
      define("_split_length", fmt::format("max(ceil_div(pixels, max({} * compute_units / {}, 1)), {})",
                                          sums.blocks_per_unit, tiles, shortest_split));
  const Formula splits = define("_splits", fmt::format("max(ceil_div(pixels, {}), 1)", length));
  const BundleView partial_sums{.offset_bytes = variant.workspace_bytes};
  variant.workspace_bytes =
      define("_end", fmt::format("{} + round_up({} * {}, 128)", partial_sums.offset_bytes, splits,
                                 std::int64_t{4} * tiling.all_taps * problem.filters()));

  BundleLaunch first{build_partial_sums(target, sums.name, problem, tiling, sums.x.has_value()),
                     {fmt::format("{} * {}", splits, tiles)},
                     PixelGrid::arguments("outputs", sums.dy)};
  first.arguments.insert({{"dy", sums.dy}, {"partial_sums", partial_sums}, {"split_length", length}});
  if (sums.x) first.arguments["x"] = *sums.x;
  variant.launches.push_back(first);
  variant.launches.push_back(
      {build_final_sums(target, problem.filters(), tiling.all_taps, sums.x ? problem.across.taps : 1,
                        sums.result),
       {std::to_string(std::int64_t{tiling.all_taps} * divided_up(problem.filters(), columns_to_finish))},
       {{"partial_sums", partial_sums}, {"splits", splits}, {"sums", sums.sums}}});
}

}  // namespace wavesmith::kernels
