#include "wavesmith/tile/mma.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "builder/wgmma_waits.hpp"
#include "tile/arch/operand_layouts.hpp"
#include "tile/helpers.hpp"
#include "tile/mma_rules.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/operand_reader.hpp"
#include "wavesmith/tile/register_math.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith {

using namespace detail;

namespace {

std::vector<Value> values_of(const std::vector<Var>& variables) {
  return {variables.begin(), variables.end()};
}

// The descriptor of the operand at row `first_row` + `corner.row`, column `corner.column`.
Value descriptor(const SharedTile& tile, const Value& first_row, Cell<int> corner) {
  const SharedFormat& format = tile.format();
  const int swizzle = format.swizzle_bytes.value_or(0);
  const int slab_bytes = swizzle * format.shape.columns;
  const Value start = hopper::matrix_descriptor(Unchecked::at(tile, first_row, number_like(first_row, 0)),
                                                {swizzle, format.transposed ? slab_bytes : 16, 8 * swizzle});
  // The address field counts 16 bytes and never carries, so the low word alone moves on.
  const Value words = bitcast(start, vector_of(u32, 2));
  const int distance =
      tile.layout().place_of(corner.row, corner.column).slot * byte_size(format.element) / 16;
  return bitcast(concat({words[0] + distance, words[1]}), u64);
}

// The single waves' instructions that the options allow, the best first.
std::vector<MatrixInstruction> wave_instructions(const Target& target, Scalar input,
                                                 const MmaOptions& options) {
  std::vector<MatrixInstruction> found = target.matrix_instructions;
  std::erase_if(found, [&](const MatrixInstruction& candidate) {
    if (candidate.input != input) return true;
    return options.instruction ? candidate != *options.instruction : candidate.tf32 && !options.tf32;
  });
  // With whole rows, products that differ only in N and K must lay those out alike.
  std::ranges::sort(found, {}, [&](const MatrixInstruction& candidate) {
    return std::tuple(!candidate.tf32, options.whole_rows ? candidate.m : 0,
                      std::ranges::find(target.matrix_instructions, candidate));
  });
  return found;
}

}  // namespace

void matrix_barrier(const Builder& b, Team team, SourceLocation where) {
  const SourceScope scope(b, where);
  if (b.target().has(Feature::wgmma)) {
    // The fence covers only the copies that have landed.
    hopper::copy_commit(b);
    hopper::copy_wait(b, 0);
    hopper::fence_async_proxy(b);
  }
  team.sync(b);
}

Mma::Mma(const Builder& b, Scalar input, MmaShape shape, const MmaOptions& options, SourceLocation where)
    : b_(b),
      shape_(shape),
      team_(options.team),
      instruction_{.input = input},
      w_element_(options.narrow_w ? options.narrow_w->element : input) {
  const SourceScope scope(b, where);
  require(scope, std::min({shape.m, shape.n, shape.k}) > 0 && std::max({shape.m, shape.n, shape.k}) <= 4096,
          "the sides of a tile are 1 to 4096, not {}×{}×{}.", shape.m, shape.n, shape.k);
  if (options.narrow_w) {
    require(scope, is_fp8(w_element_) && (input == f16 || input == bf16),
            "a narrow W is fp8 in a product of f16 or bf16, not {} in one of {}.", name_of(w_element_),
            name_of(input));
    if (const auto mismatch = b.target().fp8_mismatch(w_element_)) scope.fail(*mismatch);
    if (b.target().has(Feature::ldmatrix))
      permuted_ = options.narrow_w->transposed ? Permuted::n : Permuted::k;
  }
  choose_division(scope, options);
  corner_ = wave_corner();
  Shape count = blocks();
  if (permuted_ == Permuted::n) {
    require(scope, count.columns % 4 == 0,
            "a narrow W that is transposed gives each wave a multiple of 32 columns, not {}.",
            8 * count.columns);
    layout_ = byte_pair_sums_layout();
    count.columns /= 2;
  } else if (options.transposed_w && b.target().has(Feature::mfma) &&
             !b.target().has(Feature::transposed_lds_reads) && byte_size(w_element_) == 2) {
    interleaved_ = std::gcd(count.columns, 4);
    layout_ = interleaved_sums_layout(instruction_.m, interleaved_);
    count.columns /= interleaved_;
  } else if (uses_wgmma()) {
    layout_ = hopper_fragment_layout(16, instruction_.n).repeat_threads(4, Axis::row);
  } else if (method_ == Method::fma) {
    layout_ = fma_sums_layout(b.target());
  } else {
    layout_ = wave_sums_layout(b.target(), instruction_.m, instruction_.n, input);
  }
  layout_ = layout_.repeat_slots(count.columns, Axis::column)
                .repeat_slots(count.rows, Axis::row)
                .repeat_threads(waves_.columns, Axis::column)
                .repeat_threads(waves_.rows, Axis::row);
  require(scope, layout_.slots() <= max_sums_per_thread,
          "a {}×{} tile gives each of {} threads {} accumulator elements, and the limit is {}.\n  Use more "
          "threads, or a smaller tile.",
          shape.m, shape.n, layout_.threads(), layout_.slots(), max_sums_per_thread);
}

void Mma::choose_division(const SourceScope& scope, const MmaOptions& options) {
  const Target& target = b_.target();
  const Scalar input = instruction_.input;
  std::vector<MatrixInstruction> candidates = wave_instructions(target, input, options);
  if (!options.instruction && !options.narrow_w && wgmma_takes(target, input, options.tf32)) {
    method_ = Method::wgmma;
    candidates = {{wgmma_rows, 8, 32 / byte_size(input), input, input == f32}};
  } else if (!options.instruction && input == f32 && candidates.empty()) {
    method_ = Method::fma;
    const Shape atom = fma_sums_layout(target).shape();
    candidates = {{atom.rows, atom.columns, 1, f32}};
  }
  const int unit = uses_wgmma() ? warpgroup_threads : target.wave_size;
  require(scope, team_.first_thread % unit == 0 && team_.size(b_) % unit == 0,
          "matrix instructions on {} need whole groups of {} threads, and the team has {} from thread {}.",
          target.name, unit, team_.size(b_), team_.first_thread);
  if (const auto mismatch = target.fp8_mismatch(input)) scope.fail(*mismatch);
  require(scope, !options.whole_rows || options.waves.value_or(Shape{1, 1}).columns == 1,
          "`whole_rows` and `waves` disagree.\n  Leave `waves` unset.");
  require(scope, !is_fp8(input) || target.has(Feature::fp8_products),
          "{} has no fp8 products; they exist on {}.\n  Multiply in f16 or bf16, and keep W in fp8 with "
          "`narrow_w`.",
          target.name, Target::names_with(Feature::fp8_products));
  require(scope, !candidates.empty(),
          "{} has no {}matrix instruction for {}.\n  See `Target::matrix_instructions`.", target.name,
          options.instruction ? "such " : "", name_of(input));

  const int count = team_.size(b_) / unit;
  for (const MatrixInstruction& candidate : candidates) {
    std::optional<int> least_read;
    for (int down = count; down >= 1 && shape_.k % candidate.k == 0; --down) {
      const Shape waves{down, count / down};
      if (count % down != 0 || waves != options.waves.value_or(waves) ||
          shape_.m % (waves.rows * candidate.m) != 0 || shape_.n % (waves.columns * candidate.n) != 0) {
        continue;
      }
      const Shape part{shape_.m / waves.rows, shape_.n / waves.columns};
      if (options.whole_rows && waves.columns > 1) continue;
      if (uses_wgmma() && !wgmma_has_columns(input, part.columns)) continue;
      // wgmma reads all of B again for every 64 rows.
      const int read = part.rows + part.columns * (uses_wgmma() ? part.rows / wgmma_rows : 1);
      if (least_read && read >= *least_read) continue;
      least_read = read;
      waves_ = waves;
      instruction_ = {candidate.m, uses_wgmma() ? part.columns : candidate.n, candidate.k, input,
                      candidate.tf32};
    }
    if (least_read) return;
  }
  scope.fail(fmt::format(
      "{} groups of {} threads cannot divide a {}×{}×{} tile into instructions of {}.\n  Change the tile, "
      "`threads` or `waves`.",
      count, unit, shape_.m, shape_.n, shape_.k, joined(candidates, [](const MatrixInstruction& entry) {
        return fmt::format("{}×{}×{}", entry.m, entry.n, entry.k);
      })));
}

Shape Mma::blocks() const {
  return {shape_.m / waves_.rows / instruction_.m, shape_.n / waves_.columns / instruction_.n};
}

Cell<Value> Mma::wave_corner() const {
  // A descriptor must be known to be uniform, or ptxas computes it in every lane.
  const Value wave = uses_wgmma() ? uniform(quotient(team_.thread(b_), warpgroup_threads))
                                  : quotient(team_.thread(b_), b_.target().wave_size);
  const auto along = [&](const Value& index, int count, int size) {
    return count == 1 ? b_.constant(i32, 0) : index * (size / count);
  };
  return {along(quotient(wave, waves_.columns), waves_.rows, shape_.m),
          along(remainder(wave, waves_.columns), waves_.columns, shape_.n)};
}

Accumulator Mma::zeros(SourceLocation where) const {
  const SourceScope scope(b_, where);
  const int count = blocks().rows * blocks().columns;
  const Value zeros = b_.constant(vector_of(accumulator(), layout_.slots() / count), 0);
  Accumulator sums;
  claim(sums);
  // Left free, LLVM sets a wgmma's zeros on a path that ptxas takes to be in the middle of a group, and ptxas
  // then serialises every wgmma.
  const auto pinned = [&] {
    return bitcast(compute_here(b_, bitcast(zeros, vector_of(f32, zeros.type().length))), zeros.type());
  };
  for (int i = 0; i < count; ++i) sums.fragments_.push_back(b_.var(uses_wgmma() ? pinned() : zeros));
  return sums;
}

void Mma::check_tiles(const SourceScope& scope, const SharedTile& a, const SharedTile& w) const {
  const auto suits = [&](const SharedTile& tile, Scalar element, int rows) {
    return tile.format().element == element && tile.format().shape == Shape{rows, shape_.k};
  };
  require(scope, suits(a, instruction_.input, shape_.m) && suits(w, w_element_, shape_.n),
          "this product takes {} tiles of {}×{} and {}×{}, not {} and {}.\n  The columns of both are the K "
          "axis; `transposed()` swaps a tile's axes.",
          name_of(instruction_.input), shape_.m, shape_.k, shape_.n, shape_.k, describe(a.format()),
          describe(w.format()));
}

void Mma::claim(Accumulator& sums) const {
  // A constant that nothing uses leaves no trace in the kernel.
  static std::atomic<std::uint64_t> accumulators = 0;
  sums.layout_ = layout_;
  sums.identity_ = b_.constant(u64, ++accumulators);
}

void Mma::check_sums(const SourceScope& scope, const Accumulator& sums) const {
  require(scope,
          std::ssize(sums.fragments_) == std::int64_t{blocks().rows} * blocks().columns &&
              sums.fragments_[0].value().type().element == accumulator() &&
              same_places(sums.layout_, layout_),
          "the accumulator must come from this `Mma`'s `zeros`.");
  Recorder::of(b_).check_usable(sums.identity_, Call(b_, here()).where());
}

void Mma::start_wgmma(const SourceScope& scope, Accumulator& sums, const SharedTile* a_tile,
                      const std::vector<Value>& a_fragments, const SharedTile& w) const {
  if (a_tile != nullptr && a_tile->format().transposed && byte_size(instruction_.input) != 2) {
    // wgmma transposes only 16-bit elements, so the threads read this A.
    const OperandReader reader(b_.target(), read_layout(true), a_tile->format(), blamed(b_, {}));
    const Value first_row =
        corner_.row + remainder(quotient(team_.thread(b_), b_.target().wave_size), 4) * 16;
    std::vector<Value> fragments;
    for (int k = 0; k < shape_.k; k += instruction_.k) {
      for (int i = 0; i < blocks().rows; ++i)
        fragments.push_back(reader.read(b_, *a_tile, first_row, {i * wgmma_rows, k}, 16));
    }
    return start_wgmma(scope, sums, nullptr, fragments, w);
  }
  for (const auto& [tile, step, whole] :
       {std::tuple(a_tile, wgmma_rows, shape_.m), std::tuple(&w, instruction_.n, shape_.n)}) {
    if (tile == nullptr) continue;
    const SharedFormat& format = tile->format();
    require(scope, wgmma_can_address(format, step, whole),
            "wgmma cannot read parts of {} rows from a tile of {}.\n  The tile needs TMA's swizzle, and if "
            "transposed, one that divides a part.",
            step, describe(format));
  }
  const bool overwrites = sums.fragments_.empty();
  std::vector<Value> registers = a_fragments;
  registers.insert(registers.end(), sums.fragments_.begin(), sums.fragments_.end());
  registers = hopper::wgmma_fence(b_, registers);
  std::vector<Value> fragments(registers.begin() + std::ssize(a_fragments), registers.end());
  fragments.resize(blocks().rows, b_.constant(vector_of(accumulator(), instruction_.n / 2), 0));

  auto next_a = registers.begin();
  for (int k = 0; k < shape_.k; k += instruction_.k) {
    for (int i = 0; i < blocks().rows; ++i) {
      const Value a = a_tile != nullptr ? descriptor(*a_tile, corner_.row, {i * wgmma_rows, k}) : *next_a++;
      fragments[i] = hopper::wgmma(fragments[i], a, descriptor(w, corner_.column, {0, k}),
                                   {instruction_.input, a_tile != nullptr && a_tile->format().transposed,
                                    w.format().transposed, overwrites && k == 0, instruction_.tf32});
    }
  }
  Call(b_, here()).effect(ir::Opcode::wgmma_commit, {}, {guarded_commit});
  if (overwrites) {
    claim(sums);
    for (const Value& fragment : fragments) sums.fragments_.push_back(b_.var(fragment));
  }
  std::ranges::copy(fragments, sums.fragments_.begin());
}

void Mma::accumulate(Accumulator& sums, const SharedTile& a, const SharedTile& w,
                     SourceLocation where) const {
  const SourceScope scope(b_, where);
  if (method_ == Method::wave) return accumulate(sums, read(a, w));
  check_tiles(scope, a, w);
  check_sums(scope, sums);
  if (method_ == Method::fma) return multiply_by_fma(sums, a, w);
  start_wgmma(scope, sums, &a, {}, w);
}

Accumulator Mma::multiply(const SharedTile& a, const SharedTile& w, SourceLocation where) const {
  const SourceScope scope(b_, where);
  check_tiles(scope, a, w);
  Accumulator sums = uses_wgmma() ? Accumulator() : zeros();
  if (uses_wgmma()) {
    start_wgmma(scope, sums, &a, {}, w);
  } else {
    accumulate(sums, a, w);
  }
  return sums;
}

Layout Mma::read_layout(bool is_a) const {
  const Target& target = b_.target();
  require(
      SourceScope(b_, here()), method_ != Method::fma,
      "{} multiplies f32 with fused multiply-adds, whose operands would not fit the registers.\n  Pass two "
      "`SharedTile`s to `accumulate`, set `tf32`, or use `dot`.",
      target.name);
  if (permuted_ == Permuted::k)
    return is_a ? byte_run_a_layout() : hopper_fragment_layout(instruction_.n, std::gcd(shape_.k, 64), 4);
  if (!target.has(Feature::mfma))
    return hopper_fragment_layout(is_a ? 16 : instruction_.n, instruction_.k, hopper_run(instruction_.input));
  // Any order of K gives the same sum, if both operands have it. So where an MFMA takes only 4 or 8 bytes
  // from a lane, one read of 16 serves several of them.
  const int bytes = instruction_.m * instruction_.k / target.wave_size * byte_size(instruction_.input);
  const int served = std::gcd(std::max(16 / bytes, 1), shape_.k / instruction_.k);
  return mfma_operand_layout(instruction_.m, served * instruction_.k, instruction_.input);
}

std::vector<Value> Mma::read_side(const SharedTile& tile, const Layout& operand, bool is_a) const {
  if (!is_a && permuted_ != Permuted::nothing) {
    require(SourceScope(b_, here()), tile.format().transposed == (permuted_ == Permuted::n),
            "this product's `narrow_w` and its W of {} disagree on `transposed`.", describe(tile.format()));
    if (permuted_ == Permuted::n) return read_byte_pairs(tile);
  }
  if (!is_a && interleaved_ > 1) return read_interleaved(tile, operand);
  return read_columns(tile, operand, is_a, 0, shape_.k);
}

std::vector<Value> Mma::read_columns(const SharedTile& tile, const Layout& operand, bool is_a, int begin,
                                     int end) const {
  const Target& target = b_.target();
  const int count = is_a ? blocks().rows : blocks().columns;
  // Where mma.sync does the heavy work, one ldmatrix serves two instructions that are neighbours along N.
  const bool reads_neighbours = !is_a && count % 2 == 0 && permuted_ == Permuted::nothing &&
                                target.has(Feature::ldmatrix) && !target.has(Feature::wgmma);
  const int together = reads_neighbours ? 2 : 1;
  const OperandReader reader(target, reads_neighbours ? operand.repeat_slots(2, Axis::row) : operand,
                             tile.format(), blamed(b_, {}));
  const int paired = operand.shape().columns / instruction_.k;
  const int part = operand.slots() / paired;
  const int rows = operand.shape().rows;
  const Value first_row = is_a ? corner_.row : corner_.column;
  std::vector<Value> fragments(static_cast<std::size_t>(count) * (end - begin) / instruction_.k);
  for (int step = 0; step < (end - begin) / instruction_.k; step += paired) {
    for (int i = 0; i < count; i += together) {
      const Value values =
          widen(b_, reader.read(b_, tile, first_row, {i * rows, begin + step * instruction_.k}, count * rows),
                instruction_.input);
      for (int index = 0; index < together * paired; ++index)
        fragments[(step + index % paired) * count + i + index / paired] = slice(values, index * part, part);
    }
  }
  return fragments;
}

// A lane reads a few neighbours along N for each of its steps of K, and transposes those in its registers.
std::vector<Value> Mma::read_interleaved(const SharedTile& w, const Layout& operand) const {
  require(SourceScope(b_, here()), w.format().transposed && w.transposed().layout().run() >= interleaved_,
          "this product has `transposed_w`, so its W must be the transpose of a tile with contiguous rows, "
          "and not {}.",
          describe(w.format()));
  const SharedTile stored = w.transposed();
  const Cell<Value> own = Unchecked::element_at(operand, b_.lane_id(), b_.constant(i32, 0));
  const int count = blocks().columns;
  const int part = operand.slots() * instruction_.k / operand.shape().columns;
  std::vector<Value> fragments;
  for (int k = 0; k < shape_.k; k += operand.shape().columns) {
    for (int first_slot = 0; first_slot < operand.slots(); first_slot += part) {
      for (int first = 0; first < count; first += interleaved_) {
        std::vector<std::vector<Value>> columns(interleaved_);
        for (int slot = first_slot; slot < first_slot + part; ++slot) {
          const Cell<int> shift{k + operand.element_at(0, slot).column, first * instruction_.n};
          const Value row =
              b_.load(Unchecked::at(stored, own.column, corner_.column + own.row * interleaved_, shift),
                      interleaved_);
          for (int i = 0; i < interleaved_; ++i) columns[i].push_back(row[i]);
        }
        for (const std::vector<Value>& column : columns) fragments.push_back(concat(column));
      }
    }
  }
  return fragments;
}

// One ldmatrix.trans covers 16 steps of K by 32 of N. A lane gets two of K by two neighbours along N in each
// word, and so serves two instructions, of which one has the even columns and the other the odd ones.
std::vector<Value> Mma::read_byte_pairs(const SharedTile& w) const {
  const SharedTile stored = w.transposed();
  const Value lane = b_.lane_id();
  const int count = blocks().columns;
  std::vector<Value> fragments;
  for (int k = 0; k < shape_.k; k += instruction_.k) {
    for (int column = 0; column < count * instruction_.n; column += 32) {
      const Value row = Unchecked::at(stored, lane & 15, corner_.column + (lane & 16), {k, column});
      const Value words =
          bitcast(hopper::load_matrices(bitcast(row, pointer_to(u16, AddressSpace::shared)), 4, true),
                  vector_of(u32, 4));
      for (const int first : {0, 2}) {
        for (const unsigned bytes : {0x6420U, 0x7531U}) {
          const Value narrow =
              bitcast(permute_bytes(words[first], words[first + 1], bytes), vector_of(w_element_, 4));
          fragments.push_back(widen(b_, narrow, instruction_.input));
        }
      }
    }
  }
  return fragments;
}

Mma::Fragments Mma::read(const SharedTile& a, const SharedTile& w, SourceLocation where) const {
  const SourceScope scope(b_, where);
  require(scope, !uses_wgmma(),
          "wgmma reads shared memory itself.\n  Pass the tiles to `accumulate`, or choose an `instruction`.");
  check_tiles(scope, a, w);
  return {read_side(a, read_layout(true), true), read_side(w, read_layout(false), false)};
}

int Mma::slices() const {
  const bool is_plain = method_ == Method::wave && permuted_ == Permuted::nothing && interleaved_ == 1;
  return is_plain ? shape_.k / read_layout(true).shape().columns : 1;
}

Mma::Fragments Mma::read_slice(const SharedTile& a, const SharedTile& w, int slice,
                               SourceLocation where) const {
  const SourceScope scope(b_, where);
  require(scope, slice >= 0 && slice < slices(), "this product has {} slices, so there is no slice {}.",
          slices(), slice);
  if (slices() == 1) return read(a, w);
  check_tiles(scope, a, w);
  const int depth = shape_.k / slices();
  return {read_columns(a, read_layout(true), true, slice * depth, (slice + 1) * depth),
          read_columns(w, read_layout(false), false, slice * depth, (slice + 1) * depth)};
}

std::vector<Value> Mma::read_alone(const SharedTile& tile, bool is_a, SourceLocation where) const {
  const SourceScope scope(b_, where);
  require(scope, !uses_wgmma(),
          "wgmma reads shared memory itself.\n  Pass the tiles to `accumulate`, or choose an `instruction`.");
  const Scalar element = is_a ? instruction_.input : w_element_;
  const Shape shape{is_a ? shape_.m : shape_.n, shape_.k};
  require(scope, tile.format().element == element && tile.format().shape == shape,
          "this product's {} is a tile of {}×{} {}, not {}.", is_a ? "A" : "W", shape.rows, shape.columns,
          name_of(element), describe(tile.format()));
  return read_side(tile, read_layout(is_a), is_a);
}

std::vector<Value> Mma::read_a(const SharedTile& a, SourceLocation where) const {
  return read_alone(a, true, where);
}

std::vector<Value> Mma::read_w(const SharedTile& w, SourceLocation where) const {
  return read_alone(w, false, where);
}

void Mma::accumulate(Accumulator& sums, const Fragments& fragments, SourceLocation where) const {
  const SourceScope scope(b_, where);
  const Shape count = blocks();
  const int all_steps = shape_.k / instruction_.k;
  const int steps =
      std::ssize(fragments.a) == std::int64_t{all_steps} * count.rows ? all_steps : all_steps / slices();
  check_sums(scope, sums);
  require(scope,
          std::ssize(fragments.a) == std::int64_t{steps} * count.rows &&
              std::ssize(fragments.b) == std::int64_t{steps} * count.columns,
          "the fragments must come from this `Mma`'s `read`.");
  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < count.rows; ++i) {
      for (int j = 0; j < count.columns; ++j) {
        const Value& a = fragments.a[step * count.rows + i];
        const Value& w = fragments.b[step * count.columns + j];
        Var& fragment = sums.fragments_[i * count.columns + j];
        fragment = b_.target().has(Feature::mfma) ? mma(instruction_, w, a, fragment)
                                                  : mma(instruction_, a, w, fragment);
      }
    }
  }
}

RegisterTile Mma::finish(Accumulator& sums, int later, SourceLocation where) const {
  const SourceScope scope(b_, where);
  check_sums(scope, sums);
  if (uses_wgmma()) {
    std::ranges::copy(hopper::wgmma_wait(b_, later, values_of(sums.fragments_)), sums.fragments_.begin());
  }
  return {layout_, team_, concat(values_of(sums.fragments_))};
}

}  // namespace wavesmith
