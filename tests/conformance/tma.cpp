// TMA: boxes of every rank and swizzle, partly outside their tensors, and im2col loads.
#include <algorithm>
#include <bit>

#include "conformance/probe.hpp"
#include "wavesmith/builder/tma_add.hpp"
#include "wavesmith/builder/tma_im2col.hpp"

namespace wavesmith::test {
namespace {

using namespace hopper;

// Axes run outermost first.
struct Copy {
  Scalar type;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
  std::vector<int> box;
  std::vector<int> corner;
  int swizzle_bytes = 0;

  [[nodiscard]] int box_elements() const {
    int count = 1;
    for (const int side : box) count *= side;
    return count;
  }

  // With room after the last row, for a store that writes more than the row.
  [[nodiscard]] int tensor_elements() const {
    std::int64_t count = 16;
    for (std::size_t axis = 0; axis < box.size(); ++axis) count += (extents[axis] - 1) * strides[axis];
    return static_cast<int>(count);
  }

  // Of the element at `index` in shared memory. Rows count as `row_multiple` elements or a multiple of that.
  [[nodiscard]] std::optional<std::int64_t> tensor_index(int index, int row_multiple = 1) const {
    int rest = swizzle(index * byte_size(type), swizzle_bytes) / byte_size(type);
    std::int64_t place = 0;
    for (const bool contiguous : {true, false}) {
      for (std::size_t axis = box.size(); axis-- > 0;) {
        if ((strides[axis] == 1) != contiguous) continue;
        const int coordinate = corner[axis] + rest % box[axis];
        const std::int64_t extent =
            contiguous ? ceil_div(extents[axis], row_multiple) * row_multiple : extents[axis];
        if (coordinate < 0 || coordinate >= extent) return std::nullopt;
        place += coordinate * strides[axis];
        rest /= box[axis];
      }
    }
    return place;
  }

  [[nodiscard]] std::vector<Operand> coordinates() const { return {corner.begin(), corner.end()}; }

  [[nodiscard]] std::string label(std::string_view verb) const {
    return fmt::format("TMA {} of {}, rank {}, last extent {}, first coordinate {}, swizzle {}", verb,
                       name_of(type), box.size(), extents.back(), corner[0], swizzle_bytes);
  }
};

// `start` must fill a tile with `expected`. With a multicast mask, the lowest of its ranks sends.
void expect_load(Probe& p, const std::string& label, const TensorMap& map, const std::vector<Bits>& expected,
                 int multicast, const std::function<void(const Value& tile, const Value& landed)>& start) {
  const Builder& b = p.b;
  const Scalar type = map.handle.type().element;
  const auto count = static_cast<int>(expected.size());
  const Value tile = p.shared_input(type, std::vector<Bits>(count, 9));
  const Value landed = b.shared("landed", u64, 1);
  const Value leader = b.thread_id() == 0;
  b.when(leader, [&] {
    tma_prefetch_map(map);
    mbarrier_init(landed, 1);
    fence_mbarrier_init(b);
  });
  multicast != 0 ? cluster_barrier(b) : b.barrier();
  const int receivers = std::max(multicast, 1);
  b.when((receivers >> cluster_rank(b) & 1) == 1, [&] {
    b.when(leader, [&] { mbarrier_arrive(landed, count * byte_size(type)); });
    b.when(leader && cluster_rank(b) == std::countr_zero(static_cast<unsigned>(receivers)),
           [&] { start(tile, landed); });
    mbarrier_wait(landed, 0);
  });
  if (multicast != 0) cluster_barrier(b);
  p.expect_shared(label, tile, count, [&](int block, int i) -> Bits {
    return (receivers >> block % b.options().cluster & 1) == 0 ? 9 : expected[i];
  });
}

void load(Probe& p, const Copy& copy, int multicast = 0) {
  const std::vector<Bits> data = p.random_bits(copy.type, copy.tensor_elements());
  const TensorMap map = tensor_map(p.tensor("a source", copy.type, copy.extents, copy.strides, data, data),
                                   copy.box, copy.swizzle_bytes);
  std::vector<Bits> expected(copy.box_elements());
  for (int i = 0; i < copy.box_elements(); ++i) {
    if (const std::optional<std::int64_t> from = copy.tensor_index(i)) expected[i] = data.at(*from);
  }
  expect_load(p, copy.label(fmt::format("load with mask {}", multicast)), map, expected, multicast,
              [&](const Value& tile, const Value& landed) {
                tma_load(tile, map, copy.coordinates(), landed, multicast, copy.swizzle_bytes > 0);
              });
}

void store(Probe& p, const Copy& copy) {
  const std::vector<Bits> data = p.random_bits(copy.type, copy.box_elements());
  const std::vector<Bits> before(copy.tensor_elements(), 9);
  std::vector<Bits> after = before;
  for (int i = 0; i < copy.box_elements(); ++i) {
    if (const auto to = copy.tensor_index(i, 16 / byte_size(copy.type))) after.at(*to) = data[i];
  }
  const TensorMap map =
      tensor_map(p.tensor(copy.label("store"), copy.type, copy.extents, copy.strides, before, after),
                 copy.box, copy.swizzle_bytes);
  const Value tile = p.shared_input(copy.type, data);
  p.b.when(p.thread == 0, [&] {
    tma_store(tile, map, copy.coordinates());
    tma_store_commit(p.b);
    tma_store_wait(p.b, 0);
  });
}

// Two threads of the first block add the same box. The numbers are small integers, so the sums are exact.
void add(Probe& p, const Copy& copy) {
  const auto bits_of = [](int number) -> Bits {
    return std::bit_cast<std::uint32_t>(static_cast<float>(number));
  };
  std::vector<Bits> data;
  const std::vector<Bits> before(copy.tensor_elements(), bits_of(9));
  std::vector<Bits> after = before;
  for (int i = 0; i < copy.box_elements(); ++i) {
    data.push_back(bits_of(i - 50));
    if (const auto to = copy.tensor_index(i)) after.at(*to) = bits_of(9 + 2 * (i - 50));
  }
  const TensorMap map =
      tensor_map(p.tensor(copy.label("addition"), copy.type, copy.extents, copy.strides, before, after),
                 copy.box, copy.swizzle_bytes);
  const Value tile = p.shared_input(copy.type, data);
  p.b.when(p.thread < 2, [&] {
    tma_add(tile, map, copy.coordinates());
    tma_store_commit(p.b);
    tma_store_wait(p.b, 0);
  });
}

// The second has strides that do not fall from axis to axis, and so reorders its rows.
void additions(Probe& p) {
  add(p, {f32, {9, 24}, {32, 1}, {8, 16}, {4, 12}});
  add(p, {f32, {2, 3, 4, 2, 32}, {32, 512, 64, 256, 1}, {2, 2, 4, 2, 32}, {0, 1, 0, 0, 0}, 128});
}

// Each of these hangs over the far end of its tensor.
std::vector<Copy> ranks_and_swizzles() {
  return {{u32, {100}, {1}, {64}, {48}},
          {u8, {20, 48}, {64, 1}, {8, 48}, {15, 16}},
          {u64, {3, 5, 6}, {48, 8, 1}, {2, 4, 4}, {2, 2, 4}},
          {u16, {3, 4, 5, 16}, {480, 120, 24, 1}, {2, 3, 2, 16}, {1, 2, 4, 8}},
          {u32, {2, 3, 2, 3, 8}, {144, 48, 24, 8, 1}, {2, 2, 2, 2, 4}, {0, 2, 0, 1, 4}},
          {u16, {24, 10}, {1, 32}, {16, 4}, {16, 7}},
          {u16, {40, 72}, {80, 1}, {24, 16}, {19, 64}, 32},
          {u8, {41, 96}, {96, 1}, {24, 64}, {20, 48}, 64},
          {u16, {42, 72}, {80, 1}, {24, 64}, {21, 16}, 128},
          {u32, {3, 9, 32}, {288, 32, 1}, {2, 5, 32}, {1, 5, 0}, 128}};
}

void loads_at_edges(Probe& p) {
  load(p, {u16, {20, 32}, {32, 1}, {8, 32}, {-3, -8}});
  load(p, {u16, {20, 32}, {32, 1}, {8, 32}, {500, 0}});
  load(p, {u16, {20, 13}, {16, 1}, {8, 64}, {0, 0}, 128});
  load(p, {u8, {3, 1}, {16, 1}, {64, 16}, {0, 0}});
}

void loads_with_stride_zero(Probe& p) {
  load(p, {u16, {4, 8, 16}, {0, 16, 1}, {2, 8, 16}, {1, 0, 0}});
  load(p, {u16, {6, 32}, {0, 1}, {8, 32}, {0, 0}, 64});
  load(p, {u32, {1, 8}, {8, 1}, {4, 8}, {0, 0}});  // The launch gives an axis of one element the stride 0.
}

// The simulator holds that a store fills the last 16 bytes of a row whole. If the chip stops at the row's
// end, this fails with the padding's 9 as the GPU's result.
void stores_of_ragged_rows(Probe& p) {
  store(p, {u8, {4, 21}, {64, 1}, {4, 48}, {0, 0}});
  store(p, {u16, {4, 13}, {64, 1}, {4, 64}, {0, 0}, 128});
  store(p, {u32, {4, 5}, {16, 1}, {4, 12}, {0, 0}});
}

void multicasts(Probe& p) {
  for (const int mask : {0b1111, 0b0110, 0b1000})
    load(p, {u16, {42, 72}, {80, 1}, {24, 64}, {21, 16}, 128}, mask);
}

// The simulator walks from position to position. This numbers the positions as a convolution numbers its
// outputs, and divides.
struct Im2colCopy {
  Scalar type;
  std::vector<std::int64_t> extents;  // The images, the spatial axes, and the channels.
  std::vector<Im2colAxis> spatial;
  std::vector<int> offsets;
  int first_position;
  int pixels;
  int first_channel;
  int channels;
  int swizzle_bytes = 0;

  // With a gap after each pixel, row and image.
  [[nodiscard]] std::vector<std::int64_t> strides() const {
    const int unit = 16 / byte_size(type);
    std::vector<std::int64_t> list(extents.size(), 1);
    for (std::size_t axis = list.size() - 1; axis-- > 0;)
      list[axis] = (list[axis + 1] * extents[axis + 1] / unit + 1) * unit;
    return list;
  }

  [[nodiscard]] int positions_along(std::size_t axis) const {
    const auto [lower, upper, stride] = spatial[axis];
    return static_cast<int>(ceil_div(extents[axis + 1] + upper - lower, stride));
  }

  [[nodiscard]] std::vector<int> coordinates_of(int position, int channel) const {
    std::vector<int> list = {channel};
    for (std::size_t axis = spatial.size(); axis-- > 0; position /= positions_along(axis))
      list.insert(list.begin(),
                  spatial[axis].lower + position % positions_along(axis) * spatial[axis].stride);
    list.insert(list.begin(), position);
    return list;
  }

  [[nodiscard]] std::optional<std::int64_t> tensor_index(int index) const {
    const int cell = swizzle(index * byte_size(type), swizzle_bytes) / byte_size(type);
    std::vector<int> at = coordinates_of(first_position + cell / channels, first_channel + cell % channels);
    for (std::size_t axis = 0; axis < offsets.size(); ++axis) at[axis + 1] += offsets[axis];
    const std::vector<std::int64_t> steps = strides();
    std::int64_t place = 0;
    for (std::size_t axis = 0; axis < at.size(); ++axis) {
      if (at[axis] < 0 || at[axis] >= extents[axis]) return std::nullopt;
      place += at[axis] * steps[axis];
    }
    return place;
  }

  [[nodiscard]] std::string label() const {
    std::string text = fmt::format(
        "im2col load of {}×{} {} from position {} and channel {}; {} images of {} channels", pixels, channels,
        name_of(type), first_position, first_channel, extents.front(), extents.back());
    for (std::size_t i = 0; i < spatial.size(); ++i) {
      text += fmt::format("; extent {}, corners {} and {}, stride {}, offset {}", extents[i + 1],
                          spatial[i].lower, spatial[i].upper, spatial[i].stride, offsets[i]);
    }
    return text;
  }
};

void load_im2col(Probe& p, const Im2colCopy& copy, int multicast = 0) {
  const std::vector<Bits> data =
      p.random_bits(copy.type, static_cast<int>(copy.extents[0] * copy.strides()[0]));
  const TensorMap map = im2col_map(p.tensor("an image", copy.type, copy.extents, copy.strides(), data, data),
                                   copy.pixels, copy.channels, copy.spatial, copy.swizzle_bytes);
  std::vector<Bits> expected(static_cast<std::size_t>(copy.pixels) * copy.channels);
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (const std::optional<std::int64_t> from = copy.tensor_index(i)) expected[i] = data.at(*from);
  }
  const std::vector<int> start = copy.coordinates_of(copy.first_position, copy.first_channel);
  expect_load(p, copy.label(), map, expected, multicast, [&](const Value& tile, const Value& landed) {
    tma_load_im2col(tile, map, {start.begin(), start.end()}, {copy.offsets.begin(), copy.offsets.end()},
                    landed, multicast, copy.swizzle_bytes == 64);
  });
}

Im2colCopy random_im2col(std::mt19937_64& random, int axes) {
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  const Scalar type = std::array{u8, u16, u16, u32}.at(between(0, 3));
  const int unit = 16 / byte_size(type), swizzle_bytes = std::array{0, 32, 64, 128}.at(between(0, 3));
  Im2colCopy copy{type,
                  {between(1, 3)},
                  {},
                  {},
                  0,
                  8 * between(1, 6),
                  unit * between(0, 1),
                  swizzle_bytes > 0 ? swizzle_bytes / byte_size(type) : unit * between(1, 3),
                  swizzle_bytes};
  int positions = static_cast<int>(copy.extents[0]);
  for (int axis = 0; axis < axes; ++axis) {
    const int extent = between(3, 2 + 12 / axes), lower = between(-2, 1);
    copy.extents.push_back(extent);
    copy.spatial.push_back({lower, std::max(between(-2, 1), lower + 1 - extent), between(1, 3)});
    copy.offsets.push_back(between(0, 2));
    positions *= copy.positions_along(axis);
  }
  copy.extents.push_back(copy.first_channel + copy.channels + between(-3, 3));
  copy.first_position = between(0, positions / 2);
  return copy;
}

// Each settles one question, so that a failure on a GPU names it.
void im2col_walks(Probe& p) {
  // The order of the corners, of the offsets, and of the strides.
  load_im2col(p, {u16, {2, 4, 6, 8}, {{-1, 0}, {-2, -3}}, {0, 0}, 0, 48, 0, 8});
  load_im2col(p, {u16, {2, 4, 6, 8}, {{}, {}}, {1, 2}, 0, 48, 0, 8});
  load_im2col(p, {u16, {2, 4, 6, 8}, {{0, 0, 2}, {0, 0, 3}}, {0, 0}, 0, 8, 0, 8});
  // A stride that oversteps the bounding box starts again at its lower corner.
  load_im2col(p, {u16, {3, 5, 7, 8}, {{-1, -1, 2}, {-1, -1, 3}}, {1, 1}, 4, 16, 0, 8});
  // Beyond the last image, partly and wholly, and beyond the last channel.
  load_im2col(p, {u16, {1, 3, 3, 64}, {{-1, -1}, {-1, -1}}, {2, 2}, 0, 64, 0, 64, 128});
  load_im2col(p, {u16, {2, 3, 3, 64}, {{-1, -1}, {-1, -1}}, {1, 1}, 18, 8, 0, 64, 128});
  load_im2col(p, {u16, {2, 3, 3, 21}, {{}, {}}, {0, 0}, 0, 16, 0, 64, 128});
  // Images of one pixel.
  load_im2col(p, {u16, {9, 1, 1, 8}, {{-1, -1}, {-1, -1}}, {1, 1}, 0, 8, 0, 8});
}

void im2col_limits(Probe& p) {
  load_im2col(p, {u8, {3, 20, 20, 16}, {{}, {}}, {0, 0}, 7, 1024, 0, 16});
  load_im2col(p, {u8, {1, 2, 3, 256}, {{}, {}}, {0, 0}, 0, 6, 0, 256});
  load_im2col(p, {u8, {2, 3, 130, 16}, {{-128, -128}, {-128, -128, 8}}, {128, 255}, 0, 64, 0, 16});
  load_im2col(p, {u8, {2, 130, 2, 16}, {{127, 0}, {-1, 127, 8}}, {0, 1}, 0, 64, 0, 16});
  load_im2col(p, {u8, {2, 2, 2, 18, 16}, {{-16, -16}, {0, 15, 8}, {-16, -16}}, {16, 1, 31}, 0, 64, 0, 16});
  load_im2col(p, {u8, {2, 9, 16}, {{-32768, -32768}}, {32770}, 0, 24, 0, 16});
}

void im2col_multicasts(Probe& p) {
  for (const int mask : {0b1111, 0b0110}) load_im2col(p, random_im2col(p.random, 2), mask);
}

}  // namespace

std::vector<Recipe> tma_recipes() {
  return {{"tma_loads",
           [](Probe& p) {
             for (const Copy& copy : ranks_and_swizzles()) load(p, copy);
           }},
          {"tma_stores",
           [](Probe& p) {
             for (const Copy& copy : ranks_and_swizzles()) store(p, copy);
           }},
          {"tma_additions", additions},
          {"tma_loads_at_edges", loads_at_edges},
          {"tma_loads_with_stride_zero", loads_with_stride_zero},
          {"tma_stores_of_ragged_rows", stores_of_ragged_rows},
          {"tma_multicasts", multicasts, {.threads = 64, .cluster = 4}, 8},
          {"tma_im2col_walks", im2col_walks},
          {"tma_im2col_limits", im2col_limits},
          {"tma_im2col_at_random",
           [](Probe& p) {
             for (const int axes : {1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3})
               load_im2col(p, random_im2col(p.random, axes));
           }},
          {"tma_im2col_multicasts", im2col_multicasts, {.threads = 64, .cluster = 4}, 8}};
}

}  // namespace wavesmith::test
