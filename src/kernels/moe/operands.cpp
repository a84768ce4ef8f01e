#include "kernels/moe/operands.hpp"

#include <map>
#include <numeric>

#include <fmt/core.h>

#include "kernels/gated_activation/gate.hpp"
#include "wavesmith/builder/streaming.hpp"

namespace wavesmith::kernels::moe {
namespace {

TensorFormat input_format(const Experts& experts, const Projection& projection) {
  const bool is_x = projection.is_gated && !experts.multiplies_fp8();
  return {.element = experts.operand, .alignment = is_x ? experts.x_alignment : 16};
}

}  // namespace

Operands::Operands(const Builder& b, const Experts& experts, const Projection& projection)
    : input(b.tensor_param("input", input_format(experts, projection))),
      output(b.tensor_param(
          "output",
          {.element = experts.dtype, .alignment = 16, .extent_multiple = std::gcd(projection.channels, 8)})),
      b_(b),
      experts_(experts),
      projection_(projection) {
  if (experts.multiplies_fp8()) input_scales = b.tensor_param("input_scales", {f32});
  if (experts.packed)
    packed_ = b.tensor_param("packed_" + projection.name, {.element = i32, .alignment = 16});
  if (is_fp8(experts.weight)) scales_ = b.tensor_param(projection.name + "_scales", {f32, 3, std::nullopt});
  if (experts.given.has(projection.name + "_bias"))
    bias_ = b.tensor_param(projection.name + "_bias", {experts.dtype, 2, std::nullopt});
}

TensorParam Operands::declare_half(int half, LaunchArguments& arguments) const {
  const int size = byte_size(experts_.weight);
  const TensorFormat format{.element = experts_.weight,
                            .rank = 3,
                            .alignment = experts_.weight_alignment,
                            .extent_multiple = std::gcd(projection_.k, 16 / size)};
  const std::string name = half == 0 ? "weights" : "up_weights";
  const Formula stride = projection_.name + ".strides[1]";
  const bool alternates = projection_.is_gated && experts_.is_interleaved;
  const std::int64_t first_row = half * (alternates ? 1 : projection_.channels);
  arguments[name] =
      BundleView{.of = projection_.name,
                 .offset_bytes = fmt::format("{} * {}", stride, first_row * size),
                 .extents = {"experts", std::to_string(projection_.channels), std::to_string(projection_.k)},
                 .strides = {projection_.name + ".strides[0]", alternates ? "2 * " + stride : stride, "1"}};
  return b_.tensor_param(name, format);
}

void Operands::declare_weights_constant() const {
  if (packed_) declare_constant(packed_->data);
  if (scales_) declare_constant(scales_->data);
}

Value Operands::weight_row(int half, const Value& channel) const {
  if (!projection_.is_gated) return channel;
  return experts_.is_interleaved ? 2 * channel + half : channel + half * projection_.channels;
}

Value Operands::first_channel(const ExpertTile& tile, int half, int side) const {
  return (projection_.is_gated ? tile.column : 2 * tile.column + half) * side;
}

int Operands::columns(int side) const {
  return divided_up(projection_.channels, projection_.is_gated ? side : 2 * side);
}

Value Operands::block_scale(const Value& expert, const Value& row, const Operand& k_block) const {
  const TensorParam& scales = scales_.value();
  const Value row_block = quotient_of(min(row, projection_.rows - 1), weight_block);
  return scales.data + (expert * scales.strides[0] + row_block * scales.strides[1]) +
         k_block * scales.strides[2];
}

Value Operands::bias(const Value& expert, const Value& row) const {
  if (!bias_) return {};
  const Value offset = expert * bias_->strides[0] + min(row, projection_.rows - 1) * bias_->strides[1];
  return cast(b_.load(bias_->data + offset), f32);
}

Value Operands::packed_expert(const Value& expert) const {
  return packed_.value().data + expert * packed_.value().strides[0];
}

Value Operands::activate(const Value& gate, const Value& up) const {
  return Gate::of(experts_.given)(gate, up);
}

RegisterTile Operands::finish(const ExpertTile& tile, std::array<RegisterTile, 2> halves) const {
  const int side = halves[0].layout.shape().rows;
  for (int half = 0; bias_ && half < 2; ++half) {
    halves[half].values =
        halves[half].values + along_axis(b_, halves[half], Axis::row, [&](const Value& row) {
          return bias(tile.expert, weight_row(half, first_channel(tile, half, side) + row));
        });
  }
  if (projection_.is_gated)
    return halves[0].with(cast(activate(halves[0].values, halves[1].values), experts_.dtype));
  return {halves[0].layout.repeat_slots(2, Axis::row), halves[0].team,
          concat({cast(halves[0].values, experts_.dtype), cast(halves[1].values, experts_.dtype)})};
}

MatrixView Operands::output_of(const ExpertTile& tile, const Value& rows) const {
  const int run = output.format.extent_multiple;
  // The workspace's rows are padded to 64 elements.
  const ViewPromises promises{.run = run, .alignment = 2 * run, .limit = projection_.channels + 64};
  return MatrixView::strided(output.data + tile.first_row * output.strides[0], rows, projection_.channels,
                             output.strides[0], promises)
      .transposed();
}

Value along_axis(const Builder& b, const RegisterTile& like, Axis axis,
                 const std::function<Value(const Value& index)>& value_at, int granule) {
  const Cell<Value> own = like.layout.element_at(like.team.thread(b), b.constant(i32, 0));
  std::map<int, Value> known;
  std::vector<Value> values;
  for (int slot = 0; slot < like.layout.slots(); ++slot) {
    const Cell<int> cell = like.layout.element_at(0, slot);
    const int distance = (axis == Axis::row ? cell.row : cell.column) & -granule;
    Value& value = known[distance];
    if (value.empty()) value = value_at((axis == Axis::row ? own.row : own.column) + distance);
    values.push_back(value);
  }
  return concat(values);
}

}  // namespace wavesmith::kernels::moe
