#include "wavesmith/tile/register_math.hpp"

#include <algorithm>
#include <numeric>

#include "tile/global_access.hpp"
#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith {

using namespace detail;

namespace {

bool is_at(const Cell<int>& cell, int row, int column) { return cell.row == row && cell.column == column; }

// Visits a thread's runs of slots that are adjacent in a shared tile.
void for_each_run(const Builder& b, const SourceScope& scope, const SharedTile& shared,
                  const RegisterTile& tile,
                  const std::function<void(const Value& pointer, int slot, int length)>& visit) {
  const Layout& layout = tile.layout;
  require(scope,
          shared.format().shape == layout.shape() && tile.slots() == layout.slots() && layout.is_separable(),
          "a shared tile of {} goes with a whole register tile of its shape, whose layout is separable; this "
          "is {} slots of {}.",
          describe(shared.format()), tile.slots(), layout.to_string());
  const int length = std::min({layout.run(), shared.layout().run(), 16 / byte_size(shared.format().element)});
  const Cell<Value> own = Unchecked::element_at(layout, member_of(b, tile.team), b.constant(i32, 0));
  for (int slot = 0; slot < tile.slots(); slot += length)
    visit(Unchecked::at(shared, own.row, own.column, layout.element_at(0, slot)), slot, length);
}

// Without a conversion instruction, two at a time. e5m2 is the upper byte of an f16. The bits of an e4m3, one
// place lower, make an f16 that is 256 times too small.
Value fp8_words_as_f16(const Value& values) {
  const Type type = values.type();
  const Value words = bitcast(values, vector_of(u32, type.length / 4));
  std::vector<Value> pairs;
  for (int i = 0; i < type.length / 2; ++i)
    pairs.push_back(permute_bytes(words[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424));
  const Value bits = concat(pairs);
  if (type.element == e5m2) return bitcast(bits, vector_of(f16, type.length));
  const Value magnitudes = bits >> 1 & 0x3F803F80;
  // Only NaN's code carries into the top bit of the exponent.
  const Value nans = (magnitudes + 0x00800080) & 0x40004000;
  return bitcast((bits & 0x80008000U) | magnitudes | nans, vector_of(f16, type.length)) * 256;
}

}  // namespace

// Some chips widen two fp8s in one instruction, which a plain `cast` does not use.
Value widen(const Builder& b, const Value& values, Scalar to) {
  const Type type = values.type();
  if (is_fp8(type.element) && type.length % 4 == 0 && !b.target().has(Feature::fp8_conversions) &&
      !b.target().fp8_mismatch(type.element))
    return to == f16 ? fp8_words_as_f16(values) : cast(cast(fp8_words_as_f16(values), f32), to);
  if (!b.target().has(Feature::fp8_to_f16_pairs) || !is_fp8(type.element) || type.length % 2 != 0)
    return cast(values, to);
  std::vector<Value> halves;
  for (int first = 0; first < type.length; first += 2) {
    const Value pair = slice(values, first, 2);
    halves.push_back(
        inline_assembly(b, {.text = fmt::format("cvt.rn.f16x2.{}x2 $0, $1;", name_of(type.element)),
                            .results = {{vector_of(f16, 2)}},
                            .inputs = {{pair}},
                            .side_effects = false,
                            .convergent = false,
                            .meaning = [&] { return std::vector{cast(pair, f16)}; }})[0]);
  }
  return to == f16 ? concat(halves) : cast(cast(concat(halves), f32), to);
}

TileRows::TileRows(const Builder& b, const Layout& layout, Team team, SourceLocation where)
    : b_(b), layout_(layout), team_(team) {
  const SourceScope scope(b, where);
  require(scope, layout.threads() == team.size(b), "the layout has {} threads, and the team {}.",
          layout.threads(), team.size(b));
  for (int slot = 0; slot < layout.slots(); ++slot) {
    const int row = layout.element_at(0, slot).row;
    const auto known = std::ranges::find(rows_, row);
    row_of_slot_.push_back(static_cast<int>(known - rows_.begin()));
    if (known == rows_.end()) rows_.push_back(row);
  }
  for (int bit = 1; bit < std::min(b.target().wave_size, layout.threads()); bit *= 2) {
    if (layout.element_at(bit, 0).row == 0) sharing_lanes_ |= bit;
  }
  const std::int64_t own_columns = layout.slots() / std::ssize(rows_);
  bool holds = layout.is_separable() &&
               own_columns << std::popcount(static_cast<unsigned>(sharing_lanes_)) == layout.shape().columns;
  for (int thread = 0; holds && thread < layout.threads(); ++thread)
    holds = layout.element_at(thread, 0).row == layout.element_at(thread & ~sharing_lanes_, 0).row;
  require(
      scope, holds,
      "each row of this {}×{} layout must lie in one wave, in lanes that differ in whole bits.\n  An `Mma`'s "
      "`layout()`, not transposed, has that if its `waves` are {{n, 1}}.",
      layout.shape().rows, layout.shape().columns);
}

void TileRows::check_tile(const SourceScope& scope, const RegisterTile& tile) const {
  require(scope, tile.layout.shape() == layout_.shape() && tile.slots() == layout_.slots(),
          "these are the rows of whole {}×{} tiles of {} slots, and this is {} slots of a {}×{} tile.",
          layout_.shape().rows, layout_.shape().columns, layout_.slots(), tile.slots(),
          tile.layout.shape().rows, tile.layout.shape().columns);
  require(scope, same_places(tile.layout, layout_, true),
          "this tile's rows lie in other threads and slots than those of these `TileRows`.\n  Make a "
          "`TileRows` from the tile's own layout.");
}

Value TileRows::per_row(const SourceScope& scope, const Operand& value, Scalar literal_type) const {
  const Call call(b_, value.where());
  const int count = static_cast<int>(rows_.size());
  Value vector = call.spread(call.get(value, literal_type), count);
  require(scope, vector.type().length == count, "a thread has parts of {} rows here, and this value is {}.",
          count, vector.type().to_string());
  return vector;
}

Cell<Value> TileRows::first_cell() const {
  return Unchecked::element_at(layout_, team_.thread(b_), b_.constant(i32, 0));
}

Value TileRows::filled(float number) const {
  return b_.constant(vector_of(f32, static_cast<int>(rows_.size())), number);
}

Value TileRows::indices() const {
  const Value first = first_cell().row;
  std::vector<Value> indices(rows_.size());
  std::ranges::transform(rows_, indices.begin(), [&](int row) { return first + row; });
  return concat(indices);
}

Value TileRows::reduce(const RegisterTile& tile, const Combine& combine, SourceLocation where) const {
  const SourceScope scope(b_, where);
  return reduce_across(reduce_own(tile, combine), combine);
}

Value TileRows::reduce_own(const RegisterTile& tile, const Combine& combine, SourceLocation where) const {
  const SourceScope scope(b_, where);
  check_tile(scope, tile);
  std::vector<std::vector<Value>> columns(layout_.slots() / rows_.size(), std::vector<Value>(rows_.size()));
  std::vector<int> filled_columns(rows_.size());
  for (int slot = 0; slot < layout_.slots(); ++slot) {
    const int row = row_of_slot_[slot];
    columns[filled_columns[row]++][row] = tile.values[slot];
  }
  // Two chains, so that a step need not wait for the one before it.
  std::array<Value, 2> chains;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    Value& chain = chains.at(i % 2);
    chain = chain.empty() ? concat(columns[i]) : call_back(b_, combine, chain, concat(columns[i]));
  }
  return chains[1].empty() ? chains[0] : call_back(b_, combine, chains[0], chains[1]);
}

Value TileRows::reduce_across(const Operand& per_row, const Combine& combine) const {
  const SourceScope scope(b_, per_row.where());
  Value result = this->per_row(scope, per_row, f32);
  for (int bit = 1; bit <= sharing_lanes_; bit *= 2) {
    if ((sharing_lanes_ & bit) != 0) result = call_back(b_, combine, result, shuffle_xor(result, bit));
  }
  return result;
}

Value TileRows::spread(const Operand& per_row) const {
  const SourceScope scope(b_, per_row.where());
  const Value values = this->per_row(scope, per_row, f32);
  std::vector<Value> slots(row_of_slot_.size());
  std::ranges::transform(row_of_slot_, slots.begin(), [&](int row) { return values[row]; });
  return concat(slots);
}

RegisterTile TileRows::mask(const RegisterTile& tile, const std::optional<Operand>& begin, const Operand& end,
                            const Operand& fill) const {
  const SourceScope scope(b_, end.where());
  check_tile(scope, tile);
  require(scope, same_places(tile.layout, layout_),
          "this tile's columns lie in other threads and slots than those of these `TileRows`.\n  Make a "
          "`TileRows` from the tile's own layout.");
  std::vector<Value> shifts(layout_.slots());
  for (int slot = 0; slot < layout_.slots(); ++slot)
    shifts[slot] = b_.constant(i32, layout_.element_at(0, slot).column);
  // With the thread's own column on the side of the bound, each slot compares a constant.
  const auto own = [&](const Operand& bound) {
    return spread(max(per_row(scope, bound, i32), 0) - first_cell().column);
  };
  Value stays = concat(shifts) < own(end);
  if (begin) stays = stays && concat(shifts) >= own(*begin);
  return tile.with(select(stays, tile.values, fill));
}

void TileRows::for_each(const Operand& per_row, const std::function<void(Value, Value)>& body) const {
  const SourceScope scope(b_, per_row.where());
  const Value values = this->per_row(scope, per_row, f32);
  const Value rows = indices();
  b_.when((b_.lane_id() & sharing_lanes_) == 0, [&] {
    for (int i = 0; i < rows.type().length; ++i) call_back(b_, body, rows[i], values[i]);
  });
}

RegisterTile map_cells(const RegisterTile& tile, const Cell<Value>& origin,
                       const std::function<Value(Value, const Cell<Value>&)>& function,
                       SourceLocation where) {
  const Builder b = builder_of({tile.values, where});
  const SourceScope scope(b, where);
  const bool separable = tile.layout.is_separable();
  std::vector<Value> results(tile.slots());
  for (int i = 0; i < tile.slots(); ++i) {
    const int slot = tile.first_slot + i;
    const Cell<Value> own =
        Unchecked::element_at(tile.layout, tile.team.thread(b), b.constant(i32, separable ? 0 : slot));
    const Cell<int> shift = separable ? tile.layout.element_at(0, slot) : Cell<int>{};
    results[i] =
        call_back(b, function, tile.values[i],
                  Cell<Value>{origin.row + own.row + shift.row, origin.column + own.column + shift.column});
  }
  return tile.with(concat(results));
}

namespace {

// Renames a thread's registers so that its columns ascend, if that lengthens the runs.
RegisterTile with_sorted_slots(const RegisterTile& tile) {
  const Layout& from = tile.layout;
  std::optional<std::vector<LayoutDigit>> digits = from.digits();
  if (!digits || tile.slots() != from.slots()) return tile;
  const auto first_slot_digit = std::ranges::find(*digits, false, &LayoutDigit::is_thread);
  std::ranges::sort(first_slot_digit, digits->end(), {}, [](const LayoutDigit& digit) {
    return std::pair(digit.axis == Axis::row, digit.weight);
  });
  const Layout to = Layout::of_digits(*digits);
  if (to.run() <= from.run()) return tile;
  std::vector<Value> values;
  for (int slot = 0; slot < to.slots(); ++slot) {
    const auto [row, column] = to.element_at(0, slot);
    values.push_back(tile.values[from.place_of(row, column).slot]);
  }
  return {to, tile.team, concat(values)};
}

}  // namespace

// On Hopper, four neighbouring lanes each hold a word from each of four 8×8 matrices that lie side by side.
// Transposing those 4×4 words gives each lane a whole row of one matrix.
namespace {

// Four lanes transpose the pairs that each has of four fragments, which lie side by side.
Value exchanged_in_fours(const Builder& b, const RegisterTile& tile) {
  const Value words = bitcast(tile.values, vector_of(u32, tile.slots() / 2));
  std::vector<Value> result;
  for (int first = 0; first < words.type().length; first += 8) {
    for (const int half : {0, 1}) {
      std::array<Value, 4> run;
      for (int i = 0; i < 4; ++i) run.at(i) = words[first + 2 * i + half];
      for (const auto& [bit, low] : {std::pair(1, 0), {1, 2}, {2, 0}, {2, 1}}) {
        const Value is_high = (b.lane_id() & bit) != 0;
        const Value received = shuffle_xor(select(is_high, run.at(low), run.at(low + bit)), bit);
        run.at(low) = select(is_high, received, run.at(low));
        run.at(low + bit) = select(is_high, run.at(low + bit), received);
      }
      result.insert(result.end(), run.begin(), run.end());
    }
  }
  return bitcast(concat(result), tile.values.type());
}

// For mma.sync's accumulator, or a part of it, however the warps divide the tile.
RegisterTile with_long_runs_in_each_warp(const Builder& b, RegisterTile tile) {
  constexpr int group = 16;  // The slots of four fragments.
  const Layout& from = tile.layout;
  if (byte_size(tile.values.type().element) != 2 || tile.slots() % group != 0 ||
      tile.first_slot % group != 0 || !is_power_of_two(from.slots()) || !is_power_of_two(from.threads()) ||
      from.threads() < 32 || !from.is_separable()) {
    return tile;
  }
  std::vector<Cell<int>> thread_bits, slot_bits;
  for (int bit = 1; bit < from.threads(); bit *= 2) thread_bits.push_back(from.element_at(bit, 0));
  for (int bit = 1; bit < from.slots(); bit *= 2) slot_bits.push_back(from.element_at(0, bit));
  if (!is_at(thread_bits[0], 0, 2) || !is_at(thread_bits[1], 0, 4) || !is_at(slot_bits[0], 0, 1) ||
      !is_at(slot_bits[1], 8, 0) || !is_at(slot_bits[2], 0, 8) || !is_at(slot_bits[3], 0, 16)) {
    return tile;
  }
  thread_bits[0] = {0, 8};
  thread_bits[1] = {0, 16};
  slot_bits[1] = {0, 2};
  slot_bits[2] = {0, 4};
  slot_bits[3] = {8, 0};
  tile.values = exchanged_in_fours(b, tile);
  tile.layout = Layout(thread_bits, slot_bits);
  return tile;
}

}  // namespace

RegisterTile with_long_runs(const RegisterTile& tile, SourceLocation where) {
  const Builder b = builder_of({tile.values, where});
  const SourceScope scope(b, where);
  const Layout& from = tile.layout;
  const Shape shape = from.shape();
  if (b.target().wave_size != 32) return with_sorted_slots(tile);
  const bool has_one_fragment_down =
      tile.slots() == from.slots() && from.slots() == shape.columns / 2 && shape.rows == from.threads() / 2;
  if (!b.target().has(Feature::wgmma) && !has_one_fragment_down) return with_long_runs_in_each_warp(b, tile);
  if (byte_size(tile.values.type().element) != 2 || tile.slots() != from.slots() || shape.columns % 32 != 0 ||
      from.slots() != shape.columns / 2 || !from.is_separable()) {
    return tile;
  }
  for (int thread = 0; thread < from.threads(); ++thread) {
    if (!is_at(from.element_at(thread, 0), thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2)) return tile;
  }
  for (int slot = 0; slot < from.slots(); ++slot) {
    if (!is_at(from.element_at(0, slot), slot / 2 % 2 * 8, slot / 4 * 8 + slot % 2)) return tile;
  }

  const Layout to = Layout()
                        .repeat_slots(8, Axis::column)
                        .repeat_threads(4, Axis::column)
                        .repeat_threads(8, Axis::row)
                        .repeat_slots(2, Axis::row)
                        .repeat_slots(shape.columns / 32, Axis::column)
                        .repeat_threads(shape.rows / 16, Axis::row);
  return {to, tile.team, exchanged_in_fours(b, tile)};
}

RegisterTile with_paired_runs(const RegisterTile& tile, SourceLocation where) {
  const Builder b = builder_of({tile.values, where});
  const SourceScope scope(b, where);
  std::optional<std::vector<LayoutDigit>> digits = tile.layout.digits();
  if (!digits || b.target().wave_size != 64 || byte_size(tile.values.type().element) != 2 ||
      tile.layout.run() != 4 || tile.first_slot % 8 != 0 || tile.slots() % 8 != 0) {
    return tile;
  }
  // The digit of lanes that are 16 apart, and that of slots that are 4 apart.
  const auto lanes = std::ranges::find(*digits, LayoutDigit{true, 2, Axis::column, 4});
  const auto slots = std::ranges::find(*digits, LayoutDigit{false, 2, Axis::column, 16});
  if (lanes == digits->end() || slots == digits->end() || !is_at(tile.layout.element_at(16, 0), 0, 4) ||
      !is_at(tile.layout.element_at(0, 4), 0, 16)) {
    return tile;
  }
  std::swap(lanes->weight, slots->weight);
  const Value is_high = (b.thread_id() & 16) != 0;
  const Value words = bitcast(tile.values, vector_of(u32, tile.slots() / 2));
  std::vector<Value> result(words.type().length);
  for (int first = 0; first < words.type().length; first += 4) {
    for (const int low : {first, first + 1}) {
      const Value received = shuffle_xor(select(is_high, words[low], words[low + 2]), 16);
      result[low] = select(is_high, received, words[low]);
      result[low + 2] = select(is_high, words[low + 2], received);
    }
  }
  return {Layout::of_digits(*digits), tile.team, bitcast(concat(result), tile.values.type()),
          tile.first_slot};
}

void store_shared(const Builder& b, const SharedTile& to, const RegisterTile& tile, SourceLocation where) {
  const SourceScope scope(b, where);
  for_each_run(b, scope, to, tile, [&](const Value& pointer, int slot, int length) {
    b.store(pointer, slice(tile.values, slot, length));
  });
}

RegisterTile load_shared(const Builder& b, const SharedTile& from, const RegisterTile& like,
                         SourceLocation where) {
  const SourceScope scope(b, where);
  std::vector<Value> runs;
  for_each_run(b, scope, from, like,
               [&](const Value& pointer, int, int length) { runs.push_back(b.load(pointer, length)); });
  return like.with(concat(runs));
}

Value compute_here(const Builder& b, const Operand& values) {
  const SourceScope scope(b, values.where());
  const Value vector = Call(b, values.where()).get(values, f32);
  require(scope, vector.type() == vector_of(f32, vector.type().length), "`compute_here` takes f32, not {}.",
          vector.type().to_string());
  Assembly nothing;
  std::vector<Value> elements;
  for (int i = 0; i < vector.type().length; ++i) {
    elements.push_back(vector[i]);
    nothing.inputs.push_back({vector[i]});
    nothing.results.push_back({.type = f32, .tied_to = i});
  }
  nothing.meaning = [&] { return elements; };
  return concat(inline_assembly(b, nothing));
}

void convert_tile(const Builder& b, const SharedTile& from, const SharedTile& to, Team team,
                  SourceLocation where) {
  const SourceScope scope(b, where);
  require(scope,
          from.format().shape == to.format().shape && from.format().transposed == to.format().transposed,
          "a tile of {} cannot be converted to one of {}.\n  They need the same shape and orientation.",
          describe(from.format()), describe(to.format()));
  const SharedTile source = as_stored(from);
  const SharedTile destination = as_stored(to);
  const int widest = std::max(byte_size(from.format().element), byte_size(to.format().element));
  const Chunks chunks{source.format().shape,
                      std::min({16 / widest, source.layout().run(), destination.layout().run()}),
                      team.size(b)};
  const Value thread = member_of(b, team);
  // A compiler cannot tell that the tiles are apart, so a batch of reads comes before its writes.
  constexpr int batch = 8;
  for (int first = 0; first < chunks.passes(); first += batch) {
    std::vector<Value> read;
    for (int pass = first; pass < std::min(first + batch, chunks.passes()); ++pass) {
      const auto [cell, shift] = chunks.cell(thread, pass);
      read.push_back(b.load_if(chunks.has_chunk(thread, pass),
                               Unchecked::at(source, cell.row, cell.column, shift), chunks.length));
    }
    for (int pass = first; pass < first + std::ssize(read); ++pass) {
      const auto [cell, shift] = chunks.cell(thread, pass);
      b.store_if(chunks.has_chunk(thread, pass), Unchecked::at(destination, cell.row, cell.column, shift),
                 widen(b, read[pass - first], to.format().element));
    }
  }
}

void clear_rows(const Builder& b, const SharedTile& tile, const Operand& first_row, Team team) {
  const SourceScope scope(b, first_row.where());
  const auto [rows, columns] = tile.format().shape;
  const Scalar element = tile.format().element;
  const int length = std::min(16 / byte_size(element), tile.layout().run());
  const int per_row = columns / length;
  const Value first = min(max(integer(b, first_row, i32), 0), rows);
  b.for_range(first * per_row + member_of(b, team), rows * per_row, team.size(b), [&](const Value& chunk) {
    b.store(Unchecked::at(tile, quotient(chunk, per_row), remainder(chunk, per_row) * length),
            b.constant(vector_of(element, length), 0));
  });
}

}  // namespace wavesmith
