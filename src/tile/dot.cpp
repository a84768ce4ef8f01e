// `dot` pads a product to the chip's instructions, picks the way of running it that moves the least data, and
// hands it to an `Mma`. As there, both operands have K along their columns: A is M×K, and W is N×K.
#include "wavesmith/tile/dot.hpp"

#include <algorithm>
#include <tuple>

#include "builder/wgmma_waits.hpp"
#include "tile/arch/lds_swizzle.hpp"
#include "tile/arch/operand_layouts.hpp"
#include "tile/conversion.hpp"
#include "tile/mma_rules.hpp"
#include "tile/tile_data.hpp"
#include "tile/tile_rules.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith {
namespace detail {
namespace {

class Factor {
 public:
  explicit Factor(const DotOperand& operand) {
    if (const auto* tile = std::get_if<SharedTile>(&operand.tile)) {
      shared = *tile;
      std::ignore = Call(builder_of({tile->base(), operand.where}), operand.where).get(tile->base());
    } else {
      registers = std::get<Tile>(operand.tile);
      data = TileData::of(registers, operand.where);
      region = data->mark.region;
      is_plain_load = data->source.has_value();
    }
  }

  [[nodiscard]] Builder builder() const { return shared ? builder_of(shared->base()) : data->b; }
  [[nodiscard]] Shape shape() const { return shared ? shared->format().shape : data->shape(); }
  [[nodiscard]] Scalar element() const { return shared ? shared->format().element : data->element(); }
  [[nodiscard]] Tile as_tile() const { return shared ? load(builder(), *shared) : registers; }

  [[nodiscard]] Factor transposed() const {
    if (shared) return Factor(shared->transposed());
    Factor result(transpose(registers));
    result.region = region;
    result.is_plain_load = is_plain_load;
    return result;
  }

  std::optional<SharedTile> shared;
  Tile registers;
  TilePointer data;
  int region = 0;  // Where the author made it.
  bool is_plain_load = false;
};

// A padded product, and how the block's waves share it.
struct Division {
  MmaShape shape;
  MmaOptions options;
  std::int64_t work = 0;
  int reads = 0;

  [[nodiscard]] bool has_whole_rows() const { return options.waves.value().columns == 1; }
};

// The instruction that is narrowest, and of those the one that pads K least.
std::optional<MatrixInstruction> wave_instruction(const Target& target, Scalar input, bool tf32, int depth) {
  std::vector<MatrixInstruction> found = target.matrix_instructions;
  std::erase_if(found,
                [&](const MatrixInstruction& one) { return one.input != input || (one.tf32 && !tf32); });
  if (found.empty()) return std::nullopt;
  return std::ranges::min(found, {}, [&](const MatrixInstruction& one) {
    return std::tuple(!one.tf32, one.m, round_up(depth, one.k));
  });
}

// Each way of dividing the product among the waves or the warpgroups that does the least work.
std::vector<Division> divisions(const Builder& b, Scalar input, bool tf32, MmaShape shape) {
  const Target& target = b.target();
  const int threads = b.options().threads;
  std::vector<Division> all;
  const auto add = [&](MatrixInstruction atom, std::optional<MatrixInstruction> named, int unit) {
    const bool is_wgmma = unit == warpgroup_threads;
    const int count = threads / unit;
    for (int down = count; down >= 1; --down) {
      if (count % down != 0) continue;
      const Shape waves{down, count / down};
      Shape part{round_up(static_cast<int>(ceil_div(shape.m, waves.rows)), atom.m),
                 round_up(static_cast<int>(ceil_div(shape.n, waves.columns)), atom.n)};
      if (is_wgmma && !wgmma_has_columns(input, part.columns)) part.columns += atom.n;
      if (is_wgmma && !wgmma_has_columns(input, part.columns)) continue;
      if (part.rows * part.columns > max_sums_per_thread * unit) continue;
      const MmaShape padded{part.rows * waves.rows, part.columns * waves.columns, round_up(shape.k, atom.k)};
      // wgmma is about half as fast again as mma.sync, and reads all of W for every 64 rows.
      all.push_back({padded,
                     {.waves = waves, .instruction = named, .tf32 = tf32},
                     std::int64_t{padded.m} * padded.n * (is_wgmma ? 2 : 3),
                     part.rows + part.columns * (is_wgmma ? part.rows / wgmma_rows : 1)});
    }
  };
  if (wgmma_takes(target, input, tf32) && threads % warpgroup_threads == 0)
    add({wgmma_rows, 8, 32 / byte_size(input), input}, std::nullopt, warpgroup_threads);
  if (const auto instruction = wave_instruction(target, input, tf32, shape.k)) {
    add(*instruction, instruction, target.wave_size);
  } else if (input == f32) {
    const Shape atom = fma_sums_layout(target).shape();
    add({atom.rows, atom.columns, 1, f32}, std::nullopt, target.wave_size);
  }
  if (all.empty()) return all;
  const std::int64_t least = std::ranges::min(all, {}, &Division::work).work;
  std::erase_if(all, [&](const Division& division) { return division.work > least; });
  return all;
}

// The slots of a tile in a layout that may overhang it, with zeros outside the tile.
Value zero_padded_slots(const TilePointer& tile, const Distribution& layout) {
  Value slots = tile->slots(layout);
  if (layout.shape() == tile->shape()) return slots;
  std::vector<Value> is_inside(layout.slots());
  for (int slot = 0; slot < layout.slots(); ++slot)
    is_inside[slot] = layout.is_inside(tile->b, slot, tile->shape());
  return select(concat(is_inside), slots, Recorder::of(tile->b).constant(slots.type(), 0, tile->where));
}

Tile zero_padded(const Tile& tile, Distribution layout, Shape shape) {
  for (const Axis axis : {Axis::row, Axis::column}) {
    if (along(layout.shape(), axis) < along(shape, axis))
      layout =
          layout.repeated(axis, static_cast<int>(ceil_div(along(shape, axis), along(layout.shape(), axis))));
  }
  if (tile.shape() != shape) layout = layout.trimmed(shape);
  return TileData::in_registers(layout, shape, zero_padded_slots(data_of(tile), layout));
}

bool is_laid_out(const TilePointer& tile) { return tile->insistence() > 2; }

Distribution digits_of(const Layout& layout) { return Distribution::of(layout).value(); }

}  // namespace

class Dot {
 public:
  Dot(const SourceScope& scope, Factor a, Factor w, std::optional<Tile> accumulator, bool tf32)
      : scope_(scope),
        b_(a.builder()),
        a_(std::move(a)),
        w_(std::move(w)),
        accumulator_(std::move(accumulator)),
        tf32_(tf32) {}

  [[nodiscard]] Tile run() const {
    std::vector<Way> ways = ways_to_multiply(false);
    const std::vector<Way> swapped = ways_to_multiply(true);
    ways.insert(ways.end(), swapped.begin(), swapped.end());
    require(
        scope_, !ways.empty(),
        "the {} result of this product is too large for the registers of {} threads.\n  Loop over smaller "
        "tiles, or give the block more threads.",
        describe(Shape{a_.shape().rows, w_.shape().rows}), b_.options().threads);
    // A product without an accumulator usually feeds a softmax or another product, which want whole rows.
    return multiply(std::ranges::min(ways, {}, [&](const Way& way) {
      return std::tuple(way.division.work, way.moves, way.is_swapped,
                        !accumulator_ && !way.division.has_whole_rows(), way.division.reads);
    }));
  }

 private:
  struct Way {
    Division division;
    bool is_swapped = false;  // It computes the transposed product, so that W is the instruction's A.
    std::optional<Distribution> a_in_registers = {};
    bool stages_a = false;
    bool stages_w = false;
    int moves = 0;  // How many tiles pass through shared memory.
  };

  // An `Mma` that only answers questions, and leaves no trace in the kernel.
  [[nodiscard]] Mma trial(const Division& division, Scalar input) const {
    return {Builder("dot", b_.target(), b_.options()), input, division.shape, division.options};
  }

  [[nodiscard]] std::vector<Way> ways_to_multiply(bool is_swapped) const {
    const Factor& a = is_swapped ? w_ : a_;
    const Factor& w = is_swapped ? a_ : w_;
    std::vector<Way> ways;
    for (const Division& division :
         divisions(b_, a.element(), tf32_, {a.shape().rows, w.shape().rows, a.shape().columns})) {
      const Mma mma = trial(division, a.element());
      Way way{division, is_swapped};
      if (!a.shared) way.a_in_registers = register_layout(mma, a, is_swapped);
      way.stages_a = !way.a_in_registers && !(a.shared && can_read(mma, a.shared->format(), true));
      way.stages_w = !(w.shared && can_read(mma, w.shared->format(), false));
      way.moves = (way.stages_a ? 1 : 0) + (way.stages_w ? 1 : 0);
      if (accumulator_ && is_laid_out(data_of(*accumulator_))) {
        const Distribution sums = digits_of(is_swapped ? mma.layout().transposed() : mma.layout());
        if (!is_free(data_of(*accumulator_), sums)) way.moves += 2;  // In a loop, it must go back as well.
      }
      ways.push_back(std::move(way));
    }
    return ways;
  }

  [[nodiscard]] bool is_free(const TilePointer& tile, const Distribution& layout) const {
    const Distribution own = tile->layout();
    return renamed(b_, {own, tile->shape(), tile->slots(own)}, layout).has_value();
  }

  // The layout in which the instruction should take this A from registers, if any.
  [[nodiscard]] std::optional<Distribution> register_layout(const Mma& mma, const Factor& a,
                                                            bool is_swapped) const {
    if (mma.method_ == Mma::Method::fma || mma.waves_.columns > 1) return std::nullopt;
    Distribution operand = digits_of(mma.whole_operand(scope_, mma.read_layout(true)));
    constexpr int most_registers = 128;
    if (operand.slots() > std::min(Type::max_length, most_registers * 4 / byte_size(a.element())))
      return std::nullopt;
    const bool is_hoisted = a.region != Timeline::of(b_).region() && !is_swapped;
    if (a.data->cost() == TileData::Cost::nothing && is_swapped) return std::nullopt;
    // An operand's layout has short runs, which suit shared memory better than global.
    if (!is_laid_out(a.data)) return a.is_plain_load && !is_hoisted ? std::nullopt : std::optional(operand);

    if (is_free(a.data, operand)) return operand;
    const Layout sums = wave_sums_layout(b_.target(), mma.uses_wgmma() ? 16 : mma.instruction_.m,
                                         mma.instruction_.k, a.element());
    if (mma.shape_.k % sums.shape().columns == 0) {
      Distribution as_sums = digits_of(mma.whole_operand(scope_, sums));
      if (is_free(a.data, as_sums)) return as_sums;
    }
    return is_hoisted ? std::optional(operand) : std::nullopt;
  }

  static bool can_read(const Mma& mma, const SharedFormat& format, bool is_a) {
    const int rows = is_a ? mma.shape_.m : mma.shape_.n;
    if (format.shape != Shape{rows, mma.shape_.k}) return false;
    if (!mma.uses_wgmma()) return true;
    if (format.transposed && byte_size(format.element) != 2) return is_a;
    return wgmma_can_address(format, is_a ? wgmma_rows : mma.instruction_.n, rows);
  }

  struct Staged {
    Tile tile;
    SharedFormat format;
  };

  // The layout from which a tile is written to shared memory.
  [[nodiscard]] Distribution staging_layout(const TilePointer& tile, bool is_b) const {
    if (tile->cost() != TileData::Cost::nothing || !is_b) return tile->layout();
    // A variable that has no layout yet, and is a product's B, is most likely a state that products update.
    const Shape shape = flipped(tile->shape());
    const std::vector<Division> found = divisions(b_, tile->element(), tf32_, {shape.rows, shape.columns, 1});
    return found.empty() ? tile->layout()
                         : digits_of(trial(found.front(), tile->element()).layout()).transposed();
  }

  [[nodiscard]] Staged staged(const Mma& mma, const Factor& factor, bool is_a) const {
    const Shape shape{is_a ? mma.shape_.m : mma.shape_.n, mma.shape_.k};
    const Tile tile = factor.as_tile();
    const Distribution layout = staging_layout(data_of(tile), &factor == &w_);
    const auto run = [&](Axis axis) { return layout.with_slots_along(axis).run(axis); };
    const auto format_of = [&](bool transposed) {
      SharedFormat format = resolved({factor.element(), shape, transposed}, blamed(b_, here()));
      format.row_bit_flips = flips_for_lds(b_.target(), format, flipped(shape, transposed).rows);
      return format;
    };
    // The threads write whole vectors, if the instruction can read the tile that way round.
    const bool transposes = run(Axis::row) >= run(Axis::column) + (layout.run(Axis::row) > 1 ? 0 : 1) &&
                            can_read(mma, format_of(true), is_a);
    return {zero_padded(tile, layout, shape), format_of(transposes)};
  }

  [[nodiscard]] Tile multiply(const Way& way) const {
    const Factor& a = way.is_swapped ? w_ : a_;
    const Factor& w = way.is_swapped ? a_ : w_;
    Timeline& timeline = Timeline::of(b_);
    timeline.require_whole_block(blamed(b_, here()));
    std::optional<Mma> made;  // Outside any loop, since it works out where this wave's part lies.
    timeline.record_in(0, [&] { made.emplace(b_, a.element(), way.division.shape, way.division.options); });
    const Mma& mma = made.value();
    const Distribution sums_layout = digits_of(mma.layout());

    // Each of these may need scratch memory itself.
    std::optional<RegisterTile> start;
    if (accumulator_) {
      start = {mma.layout(),
               {},
               data_of(*accumulator_)->slots(way.is_swapped ? sums_layout.transposed() : sums_layout)};
    }
    std::optional<RegisterTile> a_registers;
    if (way.a_in_registers)
      a_registers = {way.a_in_registers->layout(), {}, zero_padded_slots(a.data, *way.a_in_registers)};
    std::vector<Staged> copies;
    if (way.stages_a) copies.push_back(staged(mma, a, true));
    if (way.stages_w) copies.push_back(staged(mma, w, false));

    std::optional<Scratch> scratch;
    const std::vector<SharedTile> places = write(copies, scratch, mma.uses_wgmma());
    const SharedTile& w_tile = way.stages_w ? places.back() : w.shared.value();
    const auto product = [&](const auto& left) {
      if (!start) return mma.multiply(left, w_tile);
      Accumulator sums = mma.starting_from(*start);
      mma.accumulate(sums, left, w_tile);
      return sums;
    };
    Accumulator sums =
        a_registers ? product(*a_registers) : product(way.stages_a ? places.front() : a.shared.value());
    const bool may_stay_in_flight = mma.uses_wgmma() && !a_registers && copies.empty() &&
                                    Unchecked::is_pipelined(a.shared.value()) &&
                                    Unchecked::is_pipelined(w_tile);
    return TileData::in_registers(way.is_swapped ? sums_layout.transposed() : sums_layout,
                                  {a_.shape().rows, w_.shape().rows},
                                  may_stay_in_flight ? wait_deferrably(sums) : mma.finish(sums).values);
  }

  std::vector<SharedTile> write(const std::vector<Staged>& copies, std::optional<Scratch>& scratch,
                                bool for_wgmma) const {
    if (copies.empty()) return {};
    constexpr int alignment = 1024;
    std::vector<int> offsets = {0};
    for (const Staged& copy : copies)
      offsets.push_back(offsets.back() + round_up(copy.format.bytes(), alignment));
    scratch.emplace(b_, offsets.back());
    std::vector<SharedTile> places;
    for (const Staged& copy : copies) {
      places.push_back(scratch->tile(copy.format, offsets[places.size()]));
      store_to_scratch(b_, places.back(), copy.tile);
    }
    if (for_wgmma) hopper::fence_async_proxy(b_);
    scratch->publish();
    return places;
  }

  [[nodiscard]] Value wait_deferrably(const Accumulator& sums) const {
    const std::vector<Value> fragments(sums.fragments_.begin(), sums.fragments_.end());
    return concat(Call(b_, here())
                      .values(ir::Opcode::wgmma_wait, fragments, types_of(fragments), {0, deferrable_wait}));
  }

  const SourceScope& scope_;
  Builder b_;
  Factor a_;
  Factor w_;
  std::optional<Tile> accumulator_;
  bool tf32_;
};

namespace {

Tile checked_dot(const DotOperand& left, const DotOperand& right, const TileArgument* accumulator,
                 DotOptions options) {
  Factor a(left);
  Factor b(right);
  const Builder builder = a.builder();
  const Target& target = builder.target();
  const SourceScope scope(builder, left.where);
  const Scalar input = a.element();
  const int threads = builder.options().threads;
  require(scope, &Recorder::of(b.builder()) == &Recorder::of(builder),
          "these two tiles belong to different kernels.");
  require(
      scope, a.shape().columns == b.shape().rows,
      "cannot multiply a {} tile by a {} tile: the first's columns must be the second's rows.\n  For weights "
      "or keys that are stored N×K, transpose the second.",
      describe(a.shape()), describe(b.shape()));
  require(scope, b.element() == input,
          "`dot` multiplies tiles of one type, not {} and {}.\n  Convert one with `cast`.", name_of(input),
          name_of(b.element()));
  require(scope, is_float(input) || input == i8,
          "`dot` multiplies floats or i8, not {}.\n  Convert both with `cast`.", name_of(input));
  if (const auto mismatch = target.fp8_mismatch(input)) scope.fail(*mismatch);
  require(scope, threads % target.wave_size == 0,
          "`dot` needs whole waves, which on {} have {} threads, and the block has {}.\n  Change `threads`.",
          target.name, target.wave_size, threads);

  const Shape result{a.shape().rows, b.shape().columns};
  check_shape(builder, result, accumulator_for(input));
  std::optional<Tile> start;
  if (accumulator != nullptr) {
    start = as_tile(builder, *accumulator, result, f32);
    require(scope, start->element() == accumulator_for(input),
            "products of {} are summed in {}, and this accumulator is {}.\n  Give it that type, and `cast` "
            "the result.",
            name_of(input), name_of(accumulator_for(input)), name_of(start->element()));
  }
  // A block that cannot multiply fp8 uses f16, which holds every fp8 number.
  const bool suits_wgmma = target.has(Feature::wgmma) && threads % warpgroup_threads == 0;
  if (is_fp8(input) && !suits_wgmma && !wave_instruction(target, input, false, 1)) {
    a = Factor(cast(a.as_tile(), f16));
    b = Factor(cast(b.as_tile(), f16));
  }
  return Dot(scope, a, b.transposed(), start, options.tf32).run();
}

}  // namespace
}  // namespace detail

Tile dot(const DotOperand& a, const DotOperand& b, DotOptions options) {
  return detail::checked_dot(a, b, nullptr, options);
}

Tile dot(const DotOperand& a, const DotOperand& b, const TileArgument& accumulator, DotOptions options) {
  return detail::checked_dot(a, b, &accumulator, options);
}

}  // namespace wavesmith
