#include "kernels/conv2d/backward_phases.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "kernels/conv2d/kernels.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int item_threads = 256;

int floor_quotient(std::int64_t dividend, int divisor) {
  return static_cast<int>(dividend / divisor - (dividend % divisor < 0 ? 1 : 0));
}

// The input's size is dy's times the stride, and this.
std::int64_t inputs_beyond_strides(const AxisPhases& axis) {
  const ConvWindow& forward = axis.forward;
  return forward.span() - forward.stride - forward.pad_before - forward.pad_after + axis.output_padding;
}

// Takes the lowest digit off a number in a mixed radix.
Value take_digit(Value& number, const Operand& radix) {
  const Value higher = number / radix;
  const Value digit = number - higher * radix;
  number = higher;
  return cast(digit, i32);
}

// Runs `body` for each index below the parameter "items", in `type`.
void for_each_item(const Builder& b, Scalar type, const std::function<void(const Value&)>& body) {
  const Value items = b.param("items", i64);
  follow_previous_kernel(b);
  b.for_range(b.global_thread_id(), items, cast(b.grid_size(), i64) * item_threads,
              [&](const Value& item) { body(cast(item, type)); });
}

BundleLaunch launch_for_items(const Builder& b, const Formula& items) {
  return {
      b.finish(), {fmt::format("min(ceil_div({}, {}), 1048576)", items, item_threads)}, {{"items", items}}};
}

Value pointer_at(const TensorParam& image, const std::array<Value, 4>& index) {
  Value offset = cast(index[0], i64) * image.strides[0];
  for (int axis = 1; axis < 4; ++axis) offset = offset + cast(index[axis], i64) * image.strides[axis];
  return image.data + offset;
}

// Where a tap of the padded filter goes along one axis.
struct FlippedTap {
  FlippedTap(const Value& tap, int taps, int phases) {
    const Value phase = remainder_of(tap, phases);
    count = cast(phase < taps % phases, i32) + taps / phases;
    before = phase * (taps / phases) + min(phase, taps % phases);
    place = count - 1 - quotient_of(tap, phases);
  }

  Value count;   // Of its phase's taps.
  Value before;  // The taps of the earlier phases.
  Value place;
};

// The phase that this input is in. If no tap reaches it, that is `count` or more.
Value phase_of(const Builder& b, const AxisPhases& axis, const Value& input) {
  const ConvWindow& forward = axis.forward;
  if (forward.dilation == 1) return remainder_of(input + forward.pad_before, forward.stride);
  const Value remainder = remainder_of(input, forward.stride);
  Value phase = b.constant(i32, axis.count());
  for (int index = 0; index < axis.count(); ++index)
    phase = select(remainder == axis.phase(index).first, index, phase);
  return phase;
}

// Where an input's gradient lies along one axis of the merged convolution's result.
struct MergedPlace {
  MergedPlace(const Builder& b, const AxisPhases& axis, const Value& input)
      : phase(phase_of(b, axis, input)) {
    const ConvWindow& forward = axis.forward;
    const Value shifted =
        input + (forward.pad_before - axis.first_merged_output() * forward.stride) - phase * forward.dilation;
    exists = phase < axis.count() && shifted >= 0;
    output = quotient_of(shifted, forward.stride);
  }

  Value phase, output, exists;
};

}  // namespace

Phase AxisPhases::phase(int index) const {
  const int taps = divided_up(forward.taps - index, tap_step());
  const int dilation = phase_dilation();
  // The phase's input i takes its first tap from dy's i + lead.
  const std::int64_t reach = std::int64_t{index} * forward.dilation - forward.pad_before;
  const int lead = -floor_quotient(reach, forward.stride);
  const auto first = static_cast<int>(reach + std::int64_t{lead} * forward.stride);
  const int extra_size = -floor_quotient(first - inputs_beyond_strides(*this), forward.stride);
  return {{taps, 1, taps == 1 ? 1 : dilation, (taps - 1) * dilation - lead, extra_size + lead},
          first,
          index,
          extra_size};
}

int AxisPhases::first_merged_output() const {
  const std::int64_t reach = std::int64_t{count() - 1} * forward.dilation - forward.pad_before;
  return std::clamp(-floor_quotient(reach, forward.stride), 0, forward.pad_before / forward.stride);
}

Phase AxisPhases::merged() const {
  const int taps = most_taps(), dilation = taps == 1 ? 1 : phase_dilation(), lead = first_merged_output();
  const int extra_size =
      floor_quotient(inputs_beyond_strides(*this) - 1 + forward.pad_before, forward.stride) - lead + 1;
  return {{taps, 1, dilation, (taps - 1) * dilation - lead, extra_size + lead}, 0, 0, extra_size};
}

// Each phase costs a kernel, and reads dy again. That is too much for the many phases of a patch embedding,
// and for a first layer's few channels, which would leave most of a matrix instruction's columns idle. A
// bundle also has room for only so many launches and definitions.
bool Phases::are_merged() const {
  constexpr int few_channels = 8;
  constexpr std::int64_t most_filters = 1 << 27;
  if (count() == 1 || std::int64_t{count()} * forward.channels() > most_filters) return false;
  // A GEMM whose filters are not whole vectors pads dy and them in copies, and each phase would make its own.
  const bool is_direct = forward.is_depthwise() && forward.group_filters == 1 && suits_direct_kernel(forward);
  const bool makes_copies = !is_direct && forward.group_filters % forward.full_vector() != 0;
  if (count() > (makes_copies ? 8 : 16)) return true;
  // A dilation shifts the phases against each other, which makes the merged result larger than dx.
  const bool is_dilated = forward.down.dilation > 1 || forward.across.dilation > 1;
  return !is_dilated && forward.group_channels <= few_channels && !forward.is_depthwise();
}

int Phases::taps_before(int row_phase, int column_phase) const {
  const auto before = [](const AxisPhases& axis, int phase) {
    const int taps = axis.forward.taps;
    return phase * (taps / axis.count()) + std::min(phase, taps % axis.count());
  };
  return before(down, row_phase) * forward.across.taps +
         down.phase(row_phase).window.taps * before(across, column_phase);
}

// The lanes run along w's channels, and a thread gathers up to a sector of filters before it stores.
BundleLaunch flip_filters(const Target& target, const Phases& phases, const BundleView& w,
                          const BundleView& to) {
  const ConvProblem& forward = phases.forward;
  const int run = std::gcd(forward.group_filters, 2 * forward.full_vector());
  const int vector = std::min(run, forward.full_vector());
  const int rows = phases.padded_taps(phases.down), columns = phases.padded_taps(phases.across);
  const std::int64_t items = std::int64_t{forward.filters() / run} * forward.group_channels * rows * columns;

  const Builder b("conv2d_flip_filters", target, {.threads = item_threads});
  const TensorParam source = b.tensor_param("source", {forward.element, 4, std::nullopt});
  const Value flipped = b.param("flipped", pointer_to(forward.element));
  for_each_item(b, items <= UINT32_MAX ? u32 : u64, [&](Value item) {
    const Value channel = take_digit(item, forward.group_channels);
    const Value filter = take_digit(item, forward.group_filters / run) * run;
    const Value column = take_digit(item, columns);
    const Value row = take_digit(item, rows);
    const Value group = cast(item, i32);
    const Value first = pointer_at(source, {group * forward.group_filters + filter, channel, row, column});
    const Value exists = row < forward.down.taps && column < forward.across.taps;
    std::vector<Value> elements;
    for (int i = 0; i < run; ++i) elements.push_back(b.load_if(exists, first + source.strides[0] * i));

    const FlippedTap down(row, rows, phases.down.count()), across(column, columns, phases.across.count());
    const Value own_taps = cast(down.count * across.count, i64);
    const Value earlier_taps = cast(down.before * columns + down.count * across.before, i64);
    // In runs of the filters of one group. Merged phases lie within a group, and others outside the groups.
    const Value start = phases.are_merged()
                            ? (cast(group, i64) * (rows * columns) + earlier_taps) * forward.group_channels
                            : earlier_taps * forward.channels() + own_taps * (group * forward.group_channels);
    const Value place = start + own_taps * channel + (down.place * across.count + across.place);
    const Value values = concat(elements);
    for (int i = 0; i < run; i += vector)
      b.store(flipped + (place * forward.group_filters + (filter + i)), slice(values, i, vector));
  });
  BundleLaunch launch = launch_for_items(b, std::to_string(items));
  launch.arguments.insert({{"source", w}, {"flipped", to}});
  return launch;
}

BundleLaunch place_phases(const Target& target, const Phases& phases, const BundleView& dx,
                          const std::optional<BundleView>& merged) {
  const ConvProblem& forward = phases.forward;
  const Scalar element = forward.result;
  const int vector = merged ? std::gcd(forward.x.vector, forward.group_channels) : forward.x.vector;
  const bool is_channels_last = forward.x.layout != ImageLayout::strided;

  const Builder b(merged ? "conv2d_place_phases" : "conv2d_zero_phases", target, {.threads = item_threads});
  const TensorParam to =
      b.tensor_param("to", vector > 1 ? TensorFormat{element, 4, 1, vector * byte_size(element), vector}
                                      : TensorFormat{element, 4, std::nullopt});
  std::optional<TensorParam> from;
  if (merged) from = b.tensor_param("from", {element, 4, 1, vector * byte_size(element), vector});
  // The elements of a narrow output are fewer than 2^31, since none may overlap another.
  const Scalar type = forward.x.is_narrow ? u32 : u64;
  for_each_item(b, type, [&](Value item) {
    const auto take_channel = [&] { return take_digit(item, forward.channels() / vector) * vector; };
    Value channel = is_channels_last ? take_channel() : Value();
    const Value column = take_digit(item, cast(to.extents[3], type));
    const Value row = take_digit(item, cast(to.extents[2], type));
    if (!is_channels_last) channel = take_channel();
    const Value image = cast(item, i32);
    const Value pointer = pointer_at(to, {image, channel, row, column});
    const MergedPlace down(b, phases.down, row), across(b, phases.across, column);
    if (!from) {
      return b.store_if(down.phase >= phases.down.count() || across.phase >= phases.across.count(), pointer,
                        b.constant(vector_of(element, vector), 0));
    }
    const Value group = quotient_of(channel, forward.group_channels);
    const Value phase = down.phase * phases.across.count() + across.phase;
    const Value merged_channel = channel + (group * (phases.count() - 1) + phase) * forward.group_channels;
    b.store(pointer,
            b.load_if(down.exists && across.exists,
                      pointer_at(*from, {image, merged_channel, down.output, across.output}), vector));
  });
  BundleLaunch launch =
      launch_for_items(b, fmt::format("({}) * ({}) * ({}) * {}", dx.extents[0], dx.extents[2], dx.extents[3],
                                      forward.channels() / vector));
  launch.arguments["to"] = dx;
  if (merged) launch.arguments["from"] = *merged;
  return launch;
}

}  // namespace wavesmith::kernels
