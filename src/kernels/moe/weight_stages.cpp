#include "kernels/moe/weight_stages.hpp"

#include <fmt/core.h>

#include "kernels/quantized_linear/codes.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith::kernels::moe {
namespace {

constexpr int swizzled_row_bytes = 128;
constexpr int widest_box = 256;

int code_bytes_of_row(const Experts& experts) {
  if (!experts.packed) return swizzled_row_bytes;
  return experts.layout_of(experts.down()).chunks_per_step() * PackedLayout::row_bytes;
}

int scale_bytes_of_row(const Experts& experts) {
  return experts.packed ? experts.layout_of(experts.down()).step_scale_bytes() : 0;
}

int scale_box_words(const Experts& experts) {
  return std::min(WeightStages::side * scale_bytes_of_row(experts) / 4, widest_box);
}

}  // namespace

int WeightStages::depth(const Experts& experts) {
  return experts.packed ? PackedLayout::step : swizzled_row_bytes / byte_size(experts.weight);
}

int WeightStages::stage_bytes(const Experts& experts) {
  return 2 * side * (code_bytes_of_row(experts) + scale_bytes_of_row(experts));
}

WeightStages::WeightStages(const Builder& b, const Experts& experts, const Projection& projection,
                           const Operands& operands, int stages, LaunchArguments& arguments)
    : b_(b),
      experts_(experts),
      projection_(projection),
      operands_(operands),
      codes_(b.shared("weights", u8, 2LL * stages * side * code_bytes_of_row(experts), 1024)) {
  if (experts.packed) {
    layout_ = experts.layout_of(projection);
    scales_ = b.shared("scales", u8, 2LL * stages * side * scale_bytes_of_row(experts), 128);
    declare_packed(arguments);
    return;
  }
  for (int half = 0; half < (projection.is_gated ? 2 : 1); ++half) {
    const TensorParam weights = operands.declare_half(half, arguments);
    parameters_.push_back(weights.data);
    maps_.push_back(hopper::tensor_map(weights, {1, side, depth(experts)}, swizzled_row_bytes));
  }
}

void WeightStages::declare_packed(LaunchArguments& arguments) {
  const PackedLayout& layout = layout_.value();
  const std::string packed = "packed_" + projection_.name;
  const auto add_map = [&](const std::string& name, std::int64_t offset, std::int64_t rows,
                           std::int64_t row_bytes, const std::vector<int>& box) {
    const std::string words = std::to_string(row_bytes / 4);
    arguments[name] = BundleView{packed,
                                 std::to_string(offset),
                                 {"experts", std::to_string(rows), words},
                                 {packed + ".strides[0]", words, "1"}};
    const TensorParam view = b_.tensor_param(name, {.element = i32, .rank = 3, .alignment = 16});
    parameters_.push_back(view.data);
    maps_.push_back(hopper::tensor_map(view, box));
  };
  constexpr int group_rows = PackedLayout::group_rows;
  add_map("codes", PackedLayout::codes_offset, layout.padded_rows() / group_rows, layout.row_group_bytes(),
          {1, side / group_rows, group_rows * code_bytes_of_row(experts_) / 4});
  add_map("scales", layout.scales_offset(), layout.steps(), layout.padded_rows() * layout.step_scale_bytes(),
          {1, 1, scale_box_words(experts_)});
}

void WeightStages::declare_constant() const {
  for (const Value& parameter : parameters_) wavesmith::declare_constant(parameter);
}

void WeightStages::prefetch_maps() const {
  for (const hopper::TensorMap& map : maps_) hopper::tma_prefetch_map(map);
}

void WeightStages::load(const ExpertTile& tile, const Value& step, const Value& stage, const Value& barrier,
                        bool evicts_first) const {
  const int code_bytes = code_bytes_of_row(experts_), scale_bytes = scale_bytes_of_row(experts_);
  const auto copy = [&](const Value& to, Scalar element, const hopper::TensorMap& map, const Value& row,
                        const Value& column) {
    hopper::tma_load(bitcast(to, pointer_to(element, AddressSpace::shared)), map, {tile.expert, row, column},
                     barrier, 0, evicts_first);
  };
  for (int half = 0; half < 2; ++half) {
    const Value channel = operands_.first_channel(tile, half, side), place = (2 * stage + half) * side;
    if (!layout_) {
      copy(codes_ + place * code_bytes, experts_.weight, maps_[half % maps_.size()], channel,
           step * depth(experts_));
      continue;
    }
    // Interleaved rows are loaded as they lie, and told apart when they are read.
    const Value row = projection_.is_gated && experts_.is_interleaved ? 2 * channel + half * side
                                                                      : operands_.weight_row(half, channel);
    copy(codes_ + place * code_bytes, i32, maps_[0], quotient_of(row, PackedLayout::group_rows),
         step * (PackedLayout::group_rows * code_bytes / 4));
    for (int word = 0; word < side * scale_bytes / 4; word += scale_box_words(experts_))
      copy(scales_ + place * scale_bytes + 4 * word, i32, maps_[1], step,
           quotient_of(row * scale_bytes, 4) + word);
  }
}

Value WeightStages::rows_of(const Value& stage, int half) const {
  const Value warpgroup = (b_.wave_id() >> 2) - 1;
  return codes_ + ((2 * stage + half) * side + warpgroup * 64) * swizzled_row_bytes;
}

Value WeightStages::own_row() const { return (b_.wave_id() - 4) * 16 + (b_.lane_id() >> 2); }

// Rows come in multiples of 16, so the thread's two lie in one block.
Value WeightStages::block_scales(const ExpertTile& tile, const Value& step) const {
  std::array<Value, 2> scales;
  for (int half = 0; half < 2; ++half) {
    const Value row = operands_.weight_row(half, operands_.first_channel(tile, half, side) + own_row());
    scales[half] = b_.load(operands_.block_scale(tile.expert, row, step));
  }
  return concat(scales);
}

WeightStages::Row WeightStages::read_packed(const Value& stage, int half, const Value& row) const {
  const PackedLayout& layout = layout_.value();
  const bool alternates = projection_.is_gated && experts_.is_interleaved;
  const Value place = alternates ? 2 * row + half : row + half * side;
  const int chunks = layout.chunks_per_step();
  const Value start = codes_ + stage * (2 * side * code_bytes_of_row(experts_)) +
                      ((place >> 3) * (chunks * PackedLayout::chunk_bytes) +
                       (place & 7) * PackedLayout::row_bytes + (b_.lane_id() & 3) * 16);
  std::vector<Value> quarters(chunks);
  for (int chunk = 0; chunk < chunks; ++chunk)
    quarters[chunk] =
        b_.load(bitcast(start + chunk * PackedLayout::chunk_bytes, pointer_to(u32, AddressSpace::shared)), 4);
  return {concat(quarters),
          StepScales::load(b_, layout, scales_ + (2 * side * stage + place) * layout.step_scale_bytes())};
}

WeightStages::Rows WeightStages::read(const Value& stage, const Value& block_scales) const {
  Rows rows;
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2;
    const Value row = own_row() + i % 2 * 8;
    if (layout_) {
      rows[i] = read_packed(stage, half, row);
    } else {
      rows[i] = {codes_ + ((2 * stage + half) * side + row) * swizzled_row_bytes + (b_.lane_id() & 3) * 2,
                 block_scales[half]};
    }
  }
  return rows;
}

Value WeightStages::widened_run(const Row& row, int run) const {
  std::vector<Value> pairs;
  for (int column = run * PackedLayout::run; column < (run + 1) * PackedLayout::run; column += 8) {
    const Value from = row.codes + ((b_.lane_id() >> 2) ^ (column / 16)) * 16 + column % 16;
    pairs.push_back(b_.load(bitcast(from, pointer_to(experts_.weight, AddressSpace::shared)), 2));
  }
  return cast(widen(b_, concat(pairs), f32) * row.scales, experts_.dtype);
}

Value WeightStages::unpacked_run(const Row& row, int run) const {
  const PackedLayout& layout = layout_.value();
  const StepScales scales(b_, layout, row.scales);
  const int words = layout.chunks_per_step(), group = run * PackedLayout::run / layout.format.group;
  const Value codes = slice(row.codes, run * words, words);
  return scales.scaled(unpack_run(b_, layout, codes, scales.zero_point(group), experts_.dtype), group);
}

std::array<Value, 4> WeightStages::dequantize(const Rows& rows, int run) const {
  std::array<Value, 4> weights, fragments;
  for (int i = 0; i < 4; ++i) weights[i] = layout_ ? unpacked_run(rows[i], run) : widened_run(rows[i], run);
  for (std::size_t i = 0; i < 4; ++i) {
    const Value &low = weights[i % 2 * 2], &high = weights[i % 2 * 2 + 1];
    const int first = i < 2 ? 0 : 4;
    fragments[i] = concat(
        {slice(low, first, 2), slice(high, first, 2), slice(low, first + 2, 2), slice(high, first + 2, 2)});
  }
  return fragments;
}

}  // namespace wavesmith::kernels::moe
