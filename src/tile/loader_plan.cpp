// Chooses a loader's instruction, width and shared format.
#include "tile/loader_plan.hpp"

#include <algorithm>
#include <numeric>

#include "tile/arch/im2col_source.hpp"
#include "tile/arch/lds_swizzle.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::detail {
namespace {

constexpr int max_box_side = 256;
constexpr int max_tma_axes = 5;

// The rows of a TMA box, or 0 if TMA cannot load this tile.
int tma_box_rows(const LoaderPlan& plan) {
  const ViewData& view = ViewData::of(plan.view);
  const LoaderOptions& options = plan.options;
  const bool tensor_suits =
      view.im2col || (view.tensor && view.tensor->format.rank <= max_tma_axes &&
                      view.tensor->format.alignment >= 16 && known_integer(view.column_stride) == 1);
  if (!plan.b.target().has(Feature::tma) || !tensor_suits || options.width || options.access.max_bytes < 16)
    return 0;
  const int swizzle = plan.format.swizzle_bytes.value_or(0);
  const int row_bytes = swizzle > 0 ? swizzle : plan.stored.columns * byte_size(view.element());
  if (row_bytes % 16 != 0 || (swizzle == 0 && plan.stored.columns > max_box_side)) return 0;
  if (view.im2col && view.im2col->tap_bytes() % row_bytes != 0) return 0;
  const int sharers = plan.sharers();
  for (int rows = std::min(plan.stored.rows / sharers, max_box_side); rows > 0; --rows) {
    if (view.stack && view.stack->rows % rows != 0) continue;
    // Each box must start on a boundary of 128 bytes.
    if (plan.stored.rows % (rows * sharers) == 0 && (rows == plan.stored.rows || rows * row_bytes % 128 == 0))
      return rows;
  }
  return 0;
}

void plan_tma(LoaderPlan& plan) {
  const ViewData& view = ViewData::of(plan.view);
  const int size = byte_size(plan.format.element);
  const int swizzle = plan.format.swizzle_bytes.value_or(0);
  plan.instruction = CopyInstruction::tma;
  plan.width = swizzle > 0 ? swizzle : plan.stored.columns * size;
  if (view.im2col) {
    plan.map = view.im2col->map({plan.box_rows, plan.width / size}, swizzle);
    return;
  }
  const TensorParam& tensor = view.tensor.value();
  const int rank = tensor.format.rank;
  const Shape sides =
      flipped(Shape{plan.box_rows, plan.width / size}, tensor.format.contiguous_axis == rank - 2);
  std::vector<int> box(rank - 2, 1);
  box.insert(box.end(), {sides.rows, sides.columns});
  plan.map = hopper::tensor_map(tensor, box, swizzle);
}

// A direct-to-LDS copy takes its destination from the wave as a whole.
bool block_can_copy(const Builder& b) {
  return !b.target().has(Feature::direct_to_lds) || b.options().threads % b.target().wave_size == 0;
}

// The widest asynchronous copy that is possible, or 0.
int async_width(const LoaderPlan& plan) {
  if (!block_can_copy(plan.b)) return 0;
  const LoaderOptions& options = plan.options;
  int widest = 0;
  for (const int bytes : plan.b.target().async_copy_bytes) {
    const bool swizzle_allows = bytes != 12 || options.swizzle_bytes.value_or(0) == 0;
    if (bytes <= options.access.max_bytes && bytes == options.width.value_or(bytes) && swizzle_allows &&
        ViewData::of(plan.view).allows_width(bytes, plan.stored)) {
      widest = bytes;
    }
  }
  return widest;
}

[[noreturn]] void refuse(const SourceScope& scope, const LoaderPlan& plan, const std::string& what) {
  const ViewPromises& promises = ViewData::of(plan.view).promises;
  scope.fail(fmt::format(
      "{} is not possible: the tile's rows are {} {}, and the view promises runs of {} aligned to {} bytes.\n"
      "  Promise more, or leave `method` and `width` unset and the loader picks them.",
      what, plan.stored.columns, name_of(plan.format.element), promises.run, promises.alignment));
}

void plan_async(const SourceScope& scope, LoaderPlan& plan) {
  const Target& target = plan.b.target();
  const std::optional<int> asked = plan.options.width;
  require(scope, !asked || std::ranges::count(target.async_copy_bytes, *asked) > 0,
          "{} has no {}-byte copy into shared memory; it copies {} bytes a lane.\n  Leave `width` unset and "
          "the loader picks one.",
          target.name, asked.value_or(0), joined(target.async_copy_bytes));
  require(scope, block_can_copy(plan.b),
          "copies into LDS need whole waves of {} threads, and the block has {}.\n  Change `threads`, or "
          "leave `method` unset.",
          target.wave_size, plan.b.options().threads);
  plan.width = async_width(plan);
  if (plan.width == 0)
    refuse(scope, plan, fmt::format("an asynchronous copy of {} bytes", asked.value_or(4)));
  if (target.has(Feature::transposed_lds_reads) && plan.format.transposed &&
      byte_size(plan.format.element) == 2 && !plan.options.swizzle_bytes &&
      plan.format.swizzle_bytes == 128) {
    // Transposed reads need an address for each 32 bytes of a slab's width, so narrower slabs halve their
    // arithmetic.
    plan.format.swizzle_bytes = 64;
    plan.format.row_bit_flips = flips_for_lds(target, plan.format, plan.stored.rows);
  }
  if (plan.width == 12)
    plan.format = {plan.format.element, plan.format.shape, plan.format.transposed, 0, true};
  if (target.has(Feature::direct_to_lds)) {
    const bool buffer = ViewData::of(plan.view).uses_buffer(target, plan.stored, plan.options.access);
    plan.instruction = buffer ? CopyInstruction::buffer_load_to_lds : CopyInstruction::global_load_to_lds;
    plan.wave_start = uniform(plan.options.team.thread(plan.b) & -target.wave_size);
  } else {
    plan.instruction = CopyInstruction::copy_async;
  }
}

void plan_registers(const SourceScope& scope, LoaderPlan& plan, int widest) {
  const ViewData& view = ViewData::of(plan.view);
  plan.width = plan.options.width.value_or(widest);
  if (!is_power_of_two(plan.width) || plan.width > 16 || !view.allows_width(plan.width, plan.stored)) {
    refuse(scope, plan, fmt::format("a load of {} bytes", plan.width));
  }
  plan.instruction = view.uses_buffer(plan.b.target(), plan.stored, plan.options.access)
                         ? CopyInstruction::buffer_load
                         : CopyInstruction::load;
}

}  // namespace

LoaderPlan plan_loader(const Builder& b, const SourceScope& scope, const MatrixView& view, Shape shape,
                       const LoaderOptions& options) {
  const ViewData& data = ViewData::of(view);
  check_options(scope, options.access, data.element());
  require(
      scope, options.width.value_or(0) <= options.access.max_bytes,
      "`width` is {} bytes, and `max_bytes` caps it at {}.\n  Leave `width` unset and the loader picks one.",
      options.width.value_or(0), options.access.max_bytes);
  const auto [sharers, stride] = options.multicast;
  require(scope, sharers >= 1 && stride >= 1 && b.options().cluster % (std::int64_t{sharers} * stride) == 0,
          "multicast groups of {} blocks, {} apart, do not fill a cluster of {}.", sharers, stride,
          b.options().cluster);
  LoaderPlan plan{b, view, options, flipped(shape, data.transposed)};
  plan.format = resolved({data.element(), shape, data.transposed, options.swizzle_bytes}, blamed(b, {}));
  // A swizzle is as wide as a box, which has the channels of one tap.
  if (const int widest = plan.format.swizzle_bytes.value_or(0);
      data.im2col && !options.swizzle_bytes && widest > 0)
    plan.format.swizzle_bytes = std::gcd(widest, data.im2col->tap_bytes());
  plan.format.row_bit_flips = flips_for_lds(b.target(), plan.format, plan.stored.rows);

  plan.box_rows = options.method == CopyMethod::registers ? 0 : tma_box_rows(plan);
  require(scope, plan.box_rows > 0 || !data.im2col,
          "only TMA can read an im2col view, and it cannot fill tiles of {} with these options.\n  Give the "
          "tile multiples of 8 pixels and of 32 bytes of channels, and leave `method`, `width` and "
          "`swizzle_bytes` unset.",
          describe(plan.format));
  require(scope, plan.box_rows > 0 || plan.sharers() == 1,
          "multicast needs TMA: sm_90a, a tensor parameter aligned to 16 bytes, and a tile whose {} rows "
          "divide among a group.",
          plan.stored.rows);
  const int through_registers =
      coalesced_width(data, plan.stored, options.team.size(b), options.access.max_bytes);
  // A 12-byte copy pads the tile, which only an author who asks for asynchronous copies expects.
  const bool prefers_async = async_width(plan) >= options.width.value_or(through_registers) &&
                             (async_width(plan) != 12 || options.width);
  if (plan.box_rows > 0) {
    plan_tma(plan);
  } else if (options.method == CopyMethod::async ||
             (options.method == CopyMethod::automatic && prefers_async && async_width(plan) > 0)) {
    plan_async(scope, plan);
  } else {
    plan_registers(scope, plan, through_registers);
  }
  return plan;
}

}  // namespace wavesmith::detail
