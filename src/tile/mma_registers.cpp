// Products whose A, or whose first sums, come from a register tile.
#include <algorithm>

#include "tile/arch/operand_layouts.hpp"
#include "tile/helpers.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith {

using namespace detail;

namespace {

bool is_whole(const RegisterTile& tile, Scalar element, const Team& team) {
  return tile.values.type() == vector_of(element, tile.layout.slots()) &&
         tile.team.first_thread == team.first_thread;
}

}  // namespace

Accumulator Mma::starting_from(const RegisterTile& values, SourceLocation where) const {
  const SourceScope scope(b_, where);
  require(
      scope, is_whole(values, f32, team_) && same_places(values.layout, layout_),
      "an accumulator starts from a whole f32 tile in this `Mma`'s `layout`, and this is {} of a {}×{} tile.",
      values.values.type().to_string(), values.layout.shape().rows, values.layout.shape().columns);
  const int length = values.slots() / (blocks().rows * blocks().columns);
  Accumulator sums;
  claim(sums);
  for (int first = 0; first < values.slots(); first += length)
    sums.fragments_.push_back(b_.var(slice(values.values, first, length)));
  return sums;
}

Layout Mma::whole_operand(const SourceScope& scope, const Layout& operand) const {
  require(scope, byte_size(instruction_.input) == 2,
          "an A in registers needs a 16-bit type, and this product has {}.\n  Pass A as a `SharedTile`, or "
          "convert both operands to f16 or bf16.",
          name_of(instruction_.input));
  require(scope, waves_.columns == 1,
          "an A in registers needs waves that each have whole rows, and this product has {}×{} waves.\n  Set "
          "`waves` to {{{}, 1}}.",
          waves_.rows, waves_.columns, waves_.rows * waves_.columns);
  return operand.repeat_threads(uses_wgmma() ? 4 : 1, Axis::row)
      .repeat_slots(shape_.k / operand.shape().columns, Axis::column)
      .repeat_slots(blocks().rows, Axis::row)
      .repeat_threads(waves_.rows, Axis::row);
}

RegisterTile Mma::operand(SourceLocation where) const {
  const SourceScope scope(b_, where);
  const Layout layout = whole_operand(scope, read_layout(true));
  return {layout, team_, b_.constant(vector_of(instruction_.input, layout.slots()), 0)};
}

void Mma::multiply_registers(const SourceScope& scope, Accumulator& sums, const RegisterTile& a,
                             const SharedTile& w) const {
  // The accumulator of mma.sync lies just as its operands do. An MFMA's has K in another order, in which W is
  // then read too.
  const bool in_sums_order =
      b_.target().has(Feature::mfma) && !same_places(a.layout, whole_operand(scope, read_layout(true)));
  const auto layout_of = [&](bool is_a) {
    return in_sums_order ? mfma_sums_layout(instruction_.m, instruction_.k) : read_layout(is_a);
  };
  require(
      scope,
      same_places(a.layout, whole_operand(scope, layout_of(true))) && is_whole(a, instruction_.input, team_),
      "this product's A is a whole {}×{} tile of {}, laid out as its `operand`, or as the accumulator of an "
      "`Mma` with the same waves and instruction. This is {} of a {}×{} tile.",
      shape_.m, shape_.k, name_of(instruction_.input), a.values.type().to_string(), a.layout.shape().rows,
      a.layout.shape().columns);
  require(scope, w.format().element == instruction_.input && w.format().shape == Shape{shape_.n, shape_.k},
          "this product's W is {}×{} {}, not {}.\n  Its columns are the K axis; `transposed()` swaps a "
          "tile's axes.",
          shape_.n, shape_.k, name_of(instruction_.input), describe(w.format()));

  const int steps = shape_.k / instruction_.k;
  const int length = a.slots() / (steps * blocks().rows);
  std::vector<Value> fragments;
  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < blocks().rows; ++i)
      fragments.push_back(slice(a.values, (i * steps + step) * length, length));
  }
  if (uses_wgmma()) return start_wgmma(scope, sums, nullptr, fragments, w);
  accumulate(sums, {fragments, read_side(w, layout_of(false), false)});
}

void Mma::accumulate(Accumulator& sums, const RegisterTile& a, const SharedTile& w,
                     SourceLocation where) const {
  const SourceScope scope(b_, where);
  check_sums(scope, sums);
  multiply_registers(scope, sums, a, w);
}

Accumulator Mma::multiply(const RegisterTile& a, const SharedTile& w, SourceLocation where) const {
  const SourceScope scope(b_, where);
  Accumulator sums = uses_wgmma() ? Accumulator() : zeros();
  multiply_registers(scope, sums, a, w);
  return sums;
}

}  // namespace wavesmith
