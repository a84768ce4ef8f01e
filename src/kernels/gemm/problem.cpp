#include "kernels/gemm/problem.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/division.hpp"

namespace wavesmith::kernels {
namespace {

// A part at a time, so that the epilogue's own values need few registers.
void store_directly(const Problem& problem, const MatrixView& to, const TileIndex& index,
                    const RegisterTile& tile, const Problem::Convert& convert) {
  const bool is_crowded =
      problem.config.by_quadrants && (problem.spec.epilogue.function || problem.spec.reads_c);
  const int slots_at_once = is_crowded ? 16 : 32;
  // L1 takes as long for a store of 8 bytes a lane as for one of 16.
  const TensorFormat& c = problem.output.c.format;
  const bool takes_vectors = c.contiguous_axis == 2 && c.alignment >= 16 && c.extent_multiple % 8 == 0;
  const bool pairs_runs =
      problem.config.by_quadrants && problem.b.target().can_copy_async(16) && takes_vectors;
  const bool lengthens_runs = is_multistage(problem.b.target(), problem.spec) && takes_vectors;
  for (int first = 0; first < tile.slots(); first += slots_at_once) {
    RegisterTile part = convert(tile.part(first, std::min(slots_at_once, tile.slots() - first)));
    if (pairs_runs) part = with_paired_runs(part);
    if (lengthens_runs) {
      part = with_long_runs(part);
      // A lane now writes what its neighbours have read, of C or of an input in C's place.
      if (problem.spec.reads_c || problem.spec.epilogue.function) problem.b.wave_barrier();
    }
    store_tile(problem.b, to, index, part);
    if (is_crowded) amd::schedule_barrier(problem.b);
  }
}

}  // namespace

TensorParam operand_param(const Builder& b, const std::string& name, const TensorFormat& format,
                          bool is_implicit) {
  if (!is_implicit) return b.tensor_param(name, format);
  TensorParam operand{.format = format};
  for (const char* axis : {"_0", "_1", "_2"}) operand.extents.push_back(cast(b.param(name + axis, i32), i64));
  return operand;
}

Problem::Problem(const Builder& builder, const GemmSpec& problem_spec, const GemmConfig& chosen,
                 const Embedding& embedding)
    : b(builder),
      spec(problem_spec),
      config(chosen),
      a(operand_param(b, "a", spec.a, embedding.a != nullptr)),
      w(operand_param(b, "b", spec.b, embedding.b != nullptr)),
      output(b, spec, config.options.fix_up != GemmFixUp::second_kernel, a.extents[2], embedding) {
  if (embedding.a) implicit_a_ = embedding.a(b);
  if (embedding.b) implicit_b_ = embedding.b(b);
  const GemmOptions& options = config.options;
  const auto count = [](const Value& extent, int size) {
    return quotient_of(cast(extent, i32) + (size - 1), size);
  };
  columns_ = count(w.extents[2], options.tile_n * options.cluster_n);
  steps_ = output.unless_alpha_is_zero(
      count(a.extents[2],
            options.tile_k * element_bits(spec.a.element, spec.a_scaling) / bit_width(spec.a.element)));
  if (spec.grouped) {
    group_sizes_ = b.param("group_sizes", pointer_to(i32));
    return;
  }
  ScheduleWorkspace workspace;
  if (options.fix_up == GemmFixUp::last_block)
    workspace = {b.param("counters", pointer_to(i32)),
                 b.param("partial_sums", pointer_to(partial_sum_type(spec)))};
  const int batch_parts = options.fix_up == GemmFixUp::second_kernel ? options.splits : 1;
  std::optional<Operand> chiplets;
  if (b.target().chiplets > 1) chiplets.emplace(b.param("chiplets", i32));
  schedule_.emplace(b,
                    TileGrid{count(a.extents[1], options.tile_m * options.cluster_m), columns_, steps_,
                             w.extents[0] * batch_parts, i32, chiplets},
                    config.policy(), workspace);
}

// Ranks count down the columns.
Cell<Value> Problem::place_in_cluster() const {
  const int rows = config.options.cluster_m;
  const int columns = config.options.cluster_n;
  const Value zero = b.constant(i32, 0);
  if (rows * columns == 1) return {zero, zero};
  const Value rank = hopper::cluster_rank(b);
  const Value column = columns == 1 ? zero : quotient_of(rank, rows);
  return {rank - column * rows, column};
}

Piece Problem::piece_at(const Cell<Value>& tile, const Value& batch, const Steps& steps) const {
  const Cell<Value> place = place_in_cluster();
  return {tile.row * config.options.cluster_m + place.row,
          tile.column * config.options.cluster_n + place.column,
          batch,
          batch,
          batch,
          b.constant(i32, 0),
          cast(a.extents[1], i32),
          steps};
}

void Problem::for_each_piece(const std::function<void(const Piece&)>& body) const {
  if (spec.grouped) return for_each_groups_piece(body);
  schedule_->for_each([&](const TileWork& work) {
    Piece piece = piece_at({work.row, work.column}, work.batch, work.steps);
    piece.work = work;
    if (const int parts = config.parts(); parts > 1) {
      const bool in_cluster = config.options.fix_up == GemmFixUp::cluster;
      if (!in_cluster) piece.a_batch = piece.w_batch = quotient_of(work.batch, parts);
      const Value part = in_cluster ? hopper::cluster_rank(b) : work.batch - piece.a_batch * parts;
      piece.steps = equal_part(steps_, parts, part);
    }
    body(piece);
  });
}

void Problem::check_group_sizes() {
  if (!spec.grouped) return;
  if (config.consumers > 0) hopper::wait_for_previous_kernel(b);
  // Each wave adds them all, up to one more than M, which a negative size passes when it is read as unsigned.
  // All else waits for this, so a lane's loads are in flight together.
  constexpr int loads_in_flight = 4;
  const int lanes = b.target().wave_size;
  const Value groups = cast(w.extents[0], i32), too_many = cast(a.extents[1], u32) + 1;
  const auto add = [&](const Value& x, const Value& y) { return min(x + y, too_many); };
  Var own = b.var(b.constant(u32, 0));
  b.for_range(b.lane_id(), groups, loads_in_flight * lanes, [&](const Value& first) {
    std::vector<Value> sizes;
    for (int i = 0; i < loads_in_flight; ++i)
      sizes.push_back(b.load_if(i * lanes < groups - first, group_sizes_ + first + i * lanes));
    for (const Value& size : sizes) own = add(own, min(cast(size, u32), too_many));
  });
  groups_are_valid_ = uniform(wave_reduce(own, add)) < too_many;

  const TensorParam& c = output.c;
  b.when(!groups_are_valid_, [&] {
    b.for_range(cast(b.block_id(), i64), c.extents[1], cast(b.grid_size(), i64), [&](const Value& row) {
      b.for_range(cast(b.thread_id(), i64), c.extents[2], config.threads, [&](const Value& column) {
        b.store(c.data + (row * c.strides[1] + column * c.strides[2]), b.constant(c.format.element, NAN));
      });
    });
  });
}

// The groups' tiles are laid end to end, and dealt out in turn.
void Problem::for_each_groups_piece(const std::function<void(const Piece&)>& body) const {
  const GemmOptions& options = config.options;
  const Value zero = b.constant(i32, 0);
  const Value workers = cast(b.grid_size(), u32) / config.cluster();
  // There are fewer than 2^31 tiles, so with bad sizes a block's turn never comes.
  Var next = b.var(select(groups_are_valid_, cast(b.block_id(), u32) / config.cluster(), UINT32_MAX));
  Var first_row = b.var(zero);
  b.for_range(0, cast(w.extents[0], i32), [&](const Value& group) {
    Value size = b.load(group_sizes_ + group);
    if (b.target().has(Feature::scalar_registers)) size = uniform(size);
    b.expect(size >= 0 && size <= cast(a.extents[1], i32) - first_row,
             "group {} has {} rows from row {}, and A has {} in all.",
             {group, size, first_row, a.extents[1]});
    const Value rows = min(max(size, 0), cast(a.extents[1], i32) - first_row);
    const int height = options.tile_m * options.cluster_m;
    const Value tile_rows = quotient_of(rows + (height - 1), height);
    const Value tiles = cast(tile_rows * columns_, u32);
    b.while_loop([&] { return next < tiles; },
                 [&] {
                   const Cell<Value> tile = banded_order(cast(next, i32), tile_rows, columns_, options.band);
                   Piece piece = piece_at(tile, zero, {0, steps_});
                   piece.w_batch = group;
                   piece.first_row = first_row;
                   piece.rows = rows;
                   next += workers;
                   body(piece);
                 });
    next -= tiles;
    first_row += rows;
  });
}

std::vector<TileLoader> Problem::loaders() const {
  return loaders(view_of_a(), implicit_b_ ? *implicit_b_ : gemm_view(b, w), config.options.tile_k,
                 config.options.tile_k);
}

std::vector<TileLoader> Problem::loaders(const MatrixView& a_view, const MatrixView& w_view, int a_depth,
                                         int w_depth) const {
  const GemmOptions& options = config.options;
  // Fused multiply-adds read a tile whose K is not contiguous a row at a time, so a swizzle would only cost
  // them address registers.
  const auto swizzle = [&](bool is_across) {
    return is_across && is_wide(spec) && spec.a.element == f32 && b.target().has(Feature::tma)
               ? std::optional(0)
               : std::nullopt;
  };
  std::vector<TileLoader> list;
  list.push_back(
      TileLoader(b, a_view, Shape{options.tile_m, a_depth},
                 LoaderOptions{.team = implicit_a_ && config.consumers > 0 ? Team{.threads = 128} : Team(),
                               .swizzle_bytes = swizzle(spec.a.contiguous_axis == 1),
                               .multicast = {options.cluster_n, options.cluster_m}}));
  for (int half = 0; half < config.halves; ++half) {
    list.push_back(
        TileLoader(b, w_view.transposed(), Shape{options.tile_n / config.halves, w_depth},
                   LoaderOptions{.access = {.cache = {.non_temporal = options.evict_b_first.value_or(false)}},
                                 .swizzle_bytes = swizzle(spec.b.contiguous_axis == 2),
                                 .multicast = {options.cluster_m}}));
  }
  return list;
}

Value Problem::w_shift(const Piece& piece, int half) const {
  if (spec.epilogue.gated) return quotient_of(cast(w.extents[2], i32), 2) * half;
  return config.halves == 1 ? b.constant(i32, 0) : (piece.column + half) * (config.options.tile_n / 2);
}

std::vector<TileStrip> Problem::strips(std::span<const TileLoader> from, const Piece& piece) const {
  const GemmOptions& options = config.options;
  const Cell<Value> place = place_in_cluster();
  // In a cluster, all the rows that a block loads may lie past the edge, where TMA is slow and would hold up
  // the others. What they hold reaches no element of C, so it loads the first rows instead.
  const auto kept_inside = [&](const Value& tile, int side, const Value& shift, const Value& own_first,
                               const Value& extent) {
    if (options.cluster_m * options.cluster_n == 1) return shift;
    const Value first = tile * side + shift + own_first;
    return select(first < cast(extent, i32), shift, shift - first);
  };
  // Where K is not contiguous, blocks share out the K of a tile, and each loads all its rows.
  const int w_side = options.tile_n / config.halves;
  const int a_share = spec.a.contiguous_axis == 2 ? options.tile_m / options.cluster_n : 0;
  const int w_share = spec.b.contiguous_axis == 1 ? w_side / options.cluster_m : 0;
  std::vector<TileStrip> list = {from[0].row(
      piece.row, piece.a_batch,
      kept_inside(piece.row, options.tile_m, piece.first_row, place.column * a_share, a.extents[1]))};
  for (int half = 0; half < config.halves; ++half) {
    list.push_back(from[1 + half].row(
        piece.column, piece.w_batch,
        kept_inside(piece.column, w_side, w_shift(piece, half), place.row * w_share, w.extents[2])));
  }
  return list;
}

void Problem::store_part(const Piece& piece, const RegisterTile& part) const {
  store_directly(*this, output.whole(), {piece.row, piece.column, piece.c_batch}, part,
                 [&](const RegisterTile& slots) { return output.finish(piece, slots); });
}

void Problem::complete(const Piece& piece, const std::vector<RegisterTile>& halves,
                       const Store& store) const {
  const RegisterTile sums = side_by_side(halves);
  const auto write = [&](const RegisterTile& total) {
    const bool gated = spec.epilogue.gated;
    const int slots = total.slots() / (gated ? 2 : 1);
    RegisterTile tile = total.part(0, slots);
    if (gated) tile.layout = halves[0].layout;
    const Convert convert = [&](const RegisterTile& part) {
      return output.finish(piece, part,
                           gated ? slice(total.values, slots + part.first_slot, part.slots()) : Value());
    };
    const MatrixView to = output.part_for(piece);
    const TileIndex index{piece.row, piece.column, piece.c_batch};
    store ? store(to, index, tile, convert) : store_directly(*this, to, index, tile, convert);
  };
  piece.work ? schedule_->when_complete(*piece.work, sums, write) : write(sums);
}

MatrixView gemm_view(const Builder& b, const MatrixView& view) {
  return b.target().has(Feature::scalar_registers) ? narrow_view(view) : view;
}

RegisterTile side_by_side(const std::vector<RegisterTile>& halves) {
  if (halves.size() == 1) return halves[0];
  return {halves[0].layout.repeat_slots(2, Axis::column), halves[0].team,
          concat({halves[0].values, halves[1].values})};
}

Sums::Sums(const Problem& problem, const Mma& mma, const Piece& piece)
    : problem_(problem),
      mma_(mma),
      piece_(piece),
      step_(problem.b.var(problem.b.constant(i32, piece.steps.begin))) {
  const Builder& b = problem.b;
  for (int half = 0; half < problem.config.halves; ++half) {
    if (problem.config.promotes) {
      promoted_.push_back(b.var(b.constant(vector_of(f32, mma.layout().slots()), 0)));
    } else {
      accumulators_.push_back(mma.zeros());
    }
  }
}

RegisterTile Sums::upright(RegisterTile tile) const {
  if (problem_.config.is_swapped()) tile.layout = tile.layout.transposed();
  return tile;
}

void Sums::add(const std::vector<SharedTile>& tiles) {
  const GemmConfig& config = problem_.config;
  for (int half = 0; half < config.halves; ++half) {
    const SharedTile& left = tiles[config.is_swapped() ? 1 + half : 0];
    const SharedTile& right = tiles[config.is_swapped() ? 0 : 1 + half];
    if (!config.promotes) {
      mma_.accumulate(accumulators_[half], left, right);
      if (config.threads_read_operand) std::ignore = mma_.finish(accumulators_[half]);
      continue;
    }
    // The scales are loaded first, so that they arrive while the product is computed.
    const Value scales = problem_.output.step_scales(
        piece_, upright({mma_.layout(), problem_.config.team(), promoted_[half]}),
        problem_.w_shift(piece_, half), quotient_of(step_, scale_block / config.options.tile_k));
    Accumulator product = mma_.multiply(left, right);
    const Value values = cast(mma_.finish(product).values, f32);
    promoted_[half] = scales.empty() ? promoted_[half] + values : fma(values, scales, promoted_[half]);
  }
  if (config.promotes) step_ += 1;
}

std::vector<RegisterTile> Sums::finish() {
  std::vector<RegisterTile> halves;
  for (Accumulator& accumulator : accumulators_)
    halves.push_back(upright(cast(mma_.finish(accumulator), partial_sum_type(problem_.spec))));
  for (const Var& sums : promoted_) halves.push_back(upright({mma_.layout(), problem_.config.team(), sums}));
  return halves;
}

}  // namespace wavesmith::kernels
