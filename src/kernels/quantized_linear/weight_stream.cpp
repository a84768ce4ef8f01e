#include <cmath>
#include <numeric>

#include "kernels/quantized_linear/codes.hpp"
#include "kernels/quantized_linear/stream_sizes.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/register_math.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int step_columns = PackedLayout::step;
constexpr int runs_per_step = step_columns / PackedLayout::run;

// Of numbers that are not negative, for which unsigned division is cheaper.
Value over(const Value& x, int divisor) { return cast(cast(x, u32) / divisor, i32); }
Value modulo(const Value& x, int divisor) { return cast(cast(x, u32) % divisor, i32); }

// With mma.sync the weights are the A operand, and a lane has two rows of a tile. With MFMA they are B, and
// it has one. Either way a lane's accumulators belong to the rows that it loads, and so to the scales that it
// has.
class StreamRun {
 public:
  StreamRun(const Builder& b, const StreamProblem& problem, const StreamConfig& config,
            const StreamBlock& block, const Value& x, const Value& sums, const Value& ring)
      : b_(b), problem_(problem), config_(config), block_(block), x_(x), sums_(sums), ring_(ring) {
    if (problem.packed) layout_.emplace(b.target(), *problem.packed, problem.n, problem.k);
    for (int tile = 0; tile < config.tiles; ++tile) {
      const RowPair pair = block.rows(block.first_pair + pair_of(tile));
      if (is_mfma_) {
        add_row(select(half_of(0) == 0, pair.low, pair.high));
      } else {
        add_row(pair.low);
        add_row(pair.high);
      }
    }
    for (int i = 0; i < config.tiles * atoms_; ++i) totals_.push_back(b.var(no_sums()));
  }

  void run() {
    if (block_.loads_early) start();
    if (block_.wait) {
      prefetch(block_.loads_early ? config_.depth : 0);
      block_.wait();
    }
    std::vector<std::vector<Value>> first_panel;
    if (!sizes_.copies_x) first_panel = load_panel(b_.constant(i32, 0));
    if (!block_.loads_early) {
      // Loads return in order, and the compiler would put those of x behind all the weights.
      if (config_.staged != 0) b_.wave_barrier();
      start();
    } else if (sizes_.copies_x) {
      for (int round = 0; round < config_.depth; ++round) copy_x(b_.constant(i32, round));
      hopper::copy_commit(b_);
      hopper::copy_wait(b_, 0);
    }
    std::vector<std::vector<Value>> preloaded(passes_);
    const bool preloads_early = block_.preload && passes_ <= 2;
    for (int pass = 0; preloads_early && pass < passes_; ++pass)
      preloaded[pass] = block_.preload(result(pass));
    if (block_.prepare) block_.prepare();
    if (!sizes_.copies_x) store_panel(b_.constant(i32, 0), first_panel);
    // A block's shared memory may be written by its peers only once it has started.
    synchronize();

    if (sizes_.copies_x || sizes_.panels == 1) {
      multiply_panel(b_.constant(i32, 0), sizes_.rounds);
    } else {
      multiply_panels();
    }

    for (int pass = 0; block_.preload && !preloads_early && pass < passes_; ++pass)
      preloaded[pass] = block_.preload(result(pass));
    hand_in();
    synchronize();
    for (int pass = 0; pass < passes_; ++pass) block_.finish(result(pass), add_up(pass), preloaded[pass]);
  }

 private:
  struct Row {
    Value index;
    Value codes;  // A u8 pointer to its first chunk.
  };
  // One step of one row.
  struct Loaded {
    Var codes;
    Var scales;
  };

  [[nodiscard]] Value no_sums() const { return b_.constant(vector_of(f32, 4), 0); }
  [[nodiscard]] Value pair_of(int tile) const {
    return (wave_n_ * config_.tiles + tile) * 8 + (is_mfma_ ? lane_ & 7 : lane_ >> 2);
  }
  [[nodiscard]] Value half_of(int element) const {
    return is_mfma_ ? lane_ >> 3 & 1 : b_.constant(i32, element / 2);
  }
  [[nodiscard]] Value step_of(const Value& round) const {
    return first_step_ + round * config_.waves_k + wave_k_;
  }
  [[nodiscard]] int chunk_stride() const {
    return layout_ ? PackedLayout::chunk_bytes : PackedLayout::row_bytes;
  }

  void synchronize() const {
    if (config_.splits > 1) return hopper::cluster_barrier(b_);
    b_.barrier_keeping_copies();
  }

  void add_row(const Value& wanted) {
    const Value row = min(wanted, static_cast<int>(problem_.n - 1));
    const Value offset = layout_ ? cast(row >> 3, i64) * layout_->row_group_bytes() +
                                       (PackedLayout::codes_offset + (row & 7) * PackedLayout::row_bytes)
                                 : cast(row, i64) * block_.row_stride * byte_size(problem_.element);
    rows_.push_back({row, bytes_ + offset});
  }

  [[nodiscard]] Value chunk_address(const Row& row, const Value& step, int chunk) const {
    const Value start = row.codes + quarter_ * 16 + cast(step, u32) * (chunks_ * chunk_stride());
    return bitcast(start + chunk * chunk_stride(), pointer_to(u32));
  }

  // Packed weights are padded to whole steps, and others are not.
  [[nodiscard]] Value is_within_k(const Value& step, int chunk) const {
    if (layout_ || problem_.k % step_columns == 0) return b_.constant(i1, 1);
    const int columns = step_columns / chunks_;
    return step * step_columns + chunk * columns + quarter_ * (columns / 4) < static_cast<int>(problem_.k);
  }

  [[nodiscard]] Value load_codes(const Row& row, const Value& step) const {
    std::vector<Value> parts(chunks_);
    for (int chunk = 0; chunk < chunks_; ++chunk)
      parts[chunk] = load_once(chunk_address(row, step, chunk), 4, is_within_k(step, chunk));
    return concat(parts);
  }

  [[nodiscard]] Value scale_address(const Value& row, const Value& step) const {
    return bytes_ + layout_->scales_offset() + cast(row, u32) * layout_->step_scale_bytes() +
           cast(cast(step, u32), u64) * (layout_->padded_rows() * layout_->step_scale_bytes());
  }

  [[nodiscard]] Value load_scales(const Row& row, const Value& step) const {
    if (layout_) return StepScales::load(b_, *layout_, scale_address(row.index, step));
    return is_fp8(problem_.element) ? b_.load(block_.block_scale(row.index >> 7, step)) : b_.constant(f32, 1);
  }

  // A lane reads back the codes that it has copied itself. The four lanes of a row share out the scales of
  // their rows. Consecutive threads have consecutive places of `words`, which start `first` words into their
  // shares.
  [[nodiscard]] Value ring_place(const Value& slot, const Value& thread, int first, int words) const {
    return ring_ + slot * (sizes_.slot_words * sizes_.threads) + thread * words + first * sizes_.threads;
  }
  [[nodiscard]] int first_scale_word(int row) const {
    return static_cast<int>(rows_.size()) * problem_.bits() + row / 4 * sizes_.scale_words;
  }

  void copy_scales(const Value& slot, const Value& step) const {
    const int count = static_cast<int>(rows_.size()), width = std::min(sizes_.scale_words, 4);
    for (int first = 0; width > 0 && first < count; first += 4) {
      Value row = rows_[first].index;
      for (int i = 1; i < std::min(4, count - first); ++i)
        row = select(quarter_ == i, rows_[first + i].index, row);
      // The least copy is a word, which may hold the scales of two rows.
      const Value from = layout_ ? scale_address(has_half_word_scales() ? row & -2 : row, step)
                                 : block_.block_scale(row >> 7, step);
      for (int word = 0; word < sizes_.scale_words; word += width) {
        hopper::copy_async(ring_place(slot, b_.thread_id(), first_scale_word(first) + word, width),
                           bitcast(from, pointer_to(u32)) + word, 4 * width);
      }
    }
  }

  void copy_weights(const Value& slot, const Value& step) const {
    b_.when(step < end_step_, [&] {
      for (int i = 0; i < std::ssize(rows_); ++i) {
        for (int chunk = 0; chunk < chunks_; ++chunk) {
          hopper::copy_async(ring_place(slot, b_.thread_id(), i * problem_.bits() + 4 * chunk, 4),
                             chunk_address(rows_[i], step, chunk), 16, is_within_k(step, chunk), true);
        }
      }
      copy_scales(slot, step);
    });
  }

  void copy_x(const Value& round) const {
    b_.when(round < sizes_.rounds, [&] {
      for (int i = 0; i < sizes_.x_vectors; ++i) {
        const Staged to = staged(round, i);
        b_.when(to.is_in_panel,
                [&] { hopper::copy_async(x_ + to.offset, block_.x_address(to.place), 16, to.place.inside); });
      }
    });
  }

  [[nodiscard]] bool has_half_word_scales() const { return layout_ && layout_->step_scale_bytes() == 2; }

  [[nodiscard]] std::vector<Loaded> read_step(const Value& slot) const {
    const int width = std::min(sizes_.scale_words, 4);
    std::vector<Loaded> loaded;
    for (int i = 0; i < std::ssize(rows_); ++i) {
      std::vector<Value> codes(chunks_), words;
      for (int chunk = 0; chunk < chunks_; ++chunk)
        codes[chunk] = b_.load(ring_place(slot, b_.thread_id(), i * problem_.bits() + 4 * chunk, 4), 4);
      for (int word = 0; word < sizes_.scale_words; word += width)
        words.push_back(b_.load(
            ring_place(slot, (b_.thread_id() & -4) + i % 4, first_scale_word(i) + word, width), width));
      Value scales = words.empty() ? b_.constant(u32, 0) : concat(words);
      if (has_half_word_scales()) scales = scales >> cast(rows_[i].index & 1, u32) * 16;
      loaded.push_back({b_.var(concat(codes)), b_.var(layout_ ? scales : bitcast(scales, f32))});
    }
    return loaded;
  }

  void start() {
    for (int slot = 0; config_.staged != 0 && slot < config_.depth; ++slot) {
      const Value round = b_.constant(i32, slot);
      if (sizes_.copies_x && !block_.loads_early) copy_x(round);
      copy_weights(round, step_of(round));
      hopper::copy_commit(b_);
    }
    for (int slot = 0; config_.staged == 0 && slot < config_.depth; ++slot) {
      const Value step = min(step_of(b_.constant(i32, slot)), sizes_.steps - 1);
      std::vector<Loaded>& loaded = slots_.emplace_back();
      for (const Row& row : rows_)
        loaded.push_back({b_.var(load_codes(row, step)), b_.var(load_scales(row, step))});
    }
    is_tagged_ = layout_ ? has_tag(b_, *layout_, block_.weights) : b_.constant(i1, 1);
  }

  // The four lanes of a row take a chunk each.
  void prefetch(int first_round) const {
    const int end = std::min(config_.depth + config_.prefetch, sizes_.rounds);
    if (config_.prefetch == 0 || first_round >= end) return;
    b_.for_range(first_round * chunks_ + quarter_, end * chunks_, 4, [&](const Value& index) {
      const Value step = step_of(over(index, chunks_)), chunk = step * chunks_ + modulo(index, chunks_);
      b_.when(step < end_step_ && chunk * (step_columns / chunks_) < static_cast<int>(problem_.k), [&] {
        for (const Row& row : rows_) {
          prefetch_to_l2(row.codes + cast(chunk, u32) * chunk_stride());
          if (layout_) prefetch_to_l2(scale_address(row.index, step));
        }
      });
    });
  }

  void refill(int slot, const Value& step) {
    const auto load = [&](const Value& which) {
      for (std::size_t i = 0; i < rows_.size(); ++i) {
        slots_[slot][i].codes = load_codes(rows_[i], which);
        slots_[slot][i].scales = load_scales(rows_[i], which);
      }
    };
    // Where loads are awaited by their count, one that might be skipped would make each wait cover them all.
    if (b_.target().has(Feature::direct_to_lds)) return load(min(step, sizes_.steps - 1));
    b_.when(step < end_step_, [&] { load(step); });
  }

  [[nodiscard]] Value x_buffer(const Value& panel) const {
    return modulo(panel, sizes_.x_buffers) * (config_.tokens * sizes_.x_stride);
  }

  struct Staged {
    XPlace place;
    Value offset;
    Value is_in_panel;
  };
  [[nodiscard]] Staged staged(const Value& panel, int vector) const {
    const int per_token = sizes_.panel_columns / 8;
    const Value index = b_.thread_id() + vector * sizes_.threads;
    const Value token = over(index, per_token), own = modulo(index, per_token) * 8;
    const Value column = first_step_ * step_columns + panel * sizes_.panel_columns + own;
    const Value end = min(end_step_ * step_columns, static_cast<int>(problem_.k));
    return {{token, column, token < block_.token_count && column < end},
            x_buffer(panel) + token * sizes_.x_stride + own,
            (vector + 1) * sizes_.threads <= config_.tokens * per_token ? b_.constant(i1, 1)
                                                                        : index < config_.tokens * per_token};
  }

  [[nodiscard]] std::vector<std::vector<Value>> load_panel(const Value& panel) const {
    std::vector<std::vector<Value>> loaded(sizes_.x_vectors);
    for (int i = 0; i < sizes_.x_vectors; ++i) loaded[i] = block_.load(staged(panel, i).place);
    return loaded;
  }

  void store_panel(const Value& panel, const std::vector<std::vector<Value>>& loaded) const {
    for (int i = 0; i < sizes_.x_vectors; ++i) {
      const Staged to = staged(panel, i);
      b_.store_if(to.is_in_panel, x_ + to.offset,
                  block_.convert ? block_.convert(to.place, loaded[i]) : loaded[i][0]);
    }
  }

  // A lane's 8 elements of x for one run. Lanes beyond the block's tokens repeat those.
  [[nodiscard]] Value read_x(const Value& step_start, int atom, int run) const {
    const auto token_row = [&](const Value& token) {
      return step_start + ((token + atom * sizes_.atom_tokens) & (config_.tokens - 1)) * sizes_.x_stride;
    };
    if (layout_ && layout_->has_spread_pairs)
      return hopper::load_matrices(token_row(lane_ & 7) + (lane_ & 24) + run * 32, 4);
    const Value row = token_row(is_mfma_ ? lane_ & 15 : lane_ >> 2);
    if (!layout_ && is_fp8(problem_.element))
      return b_.load(row + quarter_ * 16 + (run / 2 * 64 + run % 2 * 8), 8);
    return b_.load(row + quarter_ * 8 + run * 32, 8);
  }

  [[nodiscard]] Value weights_of(const Loaded& loaded, int run) const {
    const Value words = slice(loaded.codes, run * chunks_, chunks_);
    if (sums_x_) return biased_codes(b_, words, problem_.activation);
    if (layout_) {
      const StepScales scales(b_, *layout_, loaded.scales);
      return unpack_run(b_, *layout_, words, scales.zero_point(run / runs_per_group_), problem_.activation);
    }
    const Value elements = bitcast(words, vector_of(problem_.element, 8));
    return widen(b_, elements, problem_.activation);
  }

  [[nodiscard]] Value add_product(const std::vector<Value>& weights, const Value& x,
                                  const Value& sums) const {
    const MatrixInstruction atom = *std::ranges::find_if(
        b_.target().matrix_instructions,
        [&](const auto& one) { return one.input == problem_.activation && one.m == 16; });
    const int length = atom.k / 4;
    Value result = sums;
    for (int first = 0; first < 8; first += length) {
      const auto pair = [&](int row, int offset) { return slice(weights[row], first + offset, 2); };
      result = is_mfma_ ? mma(atom, slice(x, first, length), slice(weights[0], first, length), result)
                        : mma(atom, concat({pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)}),
                              slice(x, first, length), result);
    }
    return result;
  }

  // A number for each of a lane's accumulators in a tile, from its row's scales.
  [[nodiscard]] Value by_row(const std::vector<Loaded>& loaded, int tile,
                             const std::function<Value(const Value&)>& number) const {
    const Value low = number(loaded[tile * sizes_.lane_rows].scales);
    const Value high = is_mfma_ ? low : number(loaded[tile * 2 + 1].scales);
    return concat({low, low, high, high});
  }

  void multiply_step(const std::vector<Loaded>& loaded, const Value& step_start) {
    const bool has_scales = problem_.bits() < 16;
    for (int group = 0; group < runs_per_step / runs_per_group_; ++group) {
      std::vector<Value> sums;
      for (const Var& total : totals_) sums.push_back(has_scales ? no_sums() : total.value());
      std::vector<Value> x_sums(atoms_, no_sums());
      for (int run = group * runs_per_group_; run < (group + 1) * runs_per_group_; ++run) {
        std::vector<Value> x(atoms_);
        for (int atom = 0; atom < atoms_; ++atom) x[atom] = read_x(step_start, atom, run);
        for (int atom = 0; sums_x_ && atom < atoms_; ++atom) {
          const Value ones = b_.constant(vector_of(problem_.activation, 8), 1);
          x_sums[atom] = add_product({ones, ones}, x[atom], x_sums[atom]);
        }
        for (int tile = 0; tile < config_.tiles; ++tile) {
          std::vector<Value> weights(sizes_.lane_rows);
          for (int i = 0; i < sizes_.lane_rows; ++i)
            weights[i] = weights_of(loaded[tile * sizes_.lane_rows + i], run);
          for (int atom = 0; atom < atoms_; ++atom)
            sums[tile * atoms_ + atom] = add_product(weights, x[atom], sums[tile * atoms_ + atom]);
        }
      }
      const auto scale = [&](const Value& held) {
        return layout_ ? StepScales(b_, *layout_, held).scale(group) : held;
      };
      const auto offset = [&](const Value& held) {
        return -cast(StepScales(b_, *layout_, held).zero_point(group) + code_bias(problem_.activation), f32);
      };
      for (int i = 0; i < std::ssize(sums); ++i) {
        if (sums_x_) sums[i] = fma(x_sums[i % atoms_], by_row(loaded, i / atoms_, offset), sums[i]);
        totals_[i] = has_scales ? fma(sums[i], by_row(loaded, i / atoms_, scale), totals_[i]) : sums[i];
      }
    }
  }

  void multiply_panels() {
    b_.for_range(0, sizes_.panels, [&](const Value& panel) {
      const std::vector<std::vector<Value>> next = load_panel(panel + 1);
      multiply_panel(panel, min(sizes_.rounds - panel * sizes_.panel_rounds, sizes_.panel_rounds));
      b_.when(panel + 1 < sizes_.panels, [&] {
        store_panel(panel + 1, next);
        b_.barrier_keeping_copies();
      });
    });
  }

  void multiply_staged(const Value& round, const Value& x) {
    const Value step = step_of(round), slot = modulo(round, config_.depth);
    const bool shares_scales = sizes_.scale_words > 0;
    hopper::copy_wait(b_, config_.depth - 1);
    if (sizes_.copies_x) {
      // It also frees the previous round's x.
      b_.barrier_keeping_copies();
      copy_x(round + config_.depth);
    } else if (shares_scales) {
      b_.wave_barrier();
    }
    const auto multiply = [&] {
      const std::vector<Loaded> loaded = read_step(slot);
      multiply_step(loaded, x);
    };
    if (sizes_.steps % (config_.splits * config_.waves_k) == 0) {
      multiply();
    } else {
      b_.when(step < end_step_, multiply);
    }
    if (shares_scales) b_.wave_barrier();
    copy_weights(slot, step + config_.depth * config_.waves_k);
    hopper::copy_commit(b_);
  }

  // `count` rounds from the panel's first.
  void multiply_panel(const Value& panel, const Operand& count) {
    const Value start = x_ + x_buffer(panel) + wave_k_ * step_columns;
    const Value first_round = panel * sizes_.panel_rounds;
    if (config_.staged != 0) {
      return b_.for_range(0, count, [&](const Value& round) {
        multiply_staged(
            first_round + round,
            start + (sizes_.copies_x ? x_buffer(round) : round * (config_.waves_k * step_columns)));
      });
    }
    const bool is_even = sizes_.steps % (config_.splits * config_.waves_k * config_.depth) == 0;
    b_.for_range(0, count, config_.depth, [&](const Value& first) {
      for (int slot = 0; slot < config_.depth; ++slot) {
        const Value step = step_of(first_round + first + slot);
        const auto multiply = [&] {
          multiply_step(slots_[slot], start + (first + slot) * (config_.waves_k * step_columns));
        };
        if (is_even) {
          multiply();
        } else {
          b_.when(step < end_step_, multiply);
        }
        // Otherwise the slot's old scales would outlive the refill, and moving the new ones would wait for
        // them.
        if (problem_.bits() < 16) {
          for (Var& total : totals_) total = compute_here(b_, total);
        }
        if (sizes_.rounds > config_.depth) refill(slot, step + config_.depth * config_.waves_k);
      }
    });
  }

  // Each partial sum goes to the block that finishes its pair.
  void hand_in() const {
    for (int tile = 0; tile < config_.tiles; ++tile) {
      const Value pair = pair_of(tile);
      const Value place = sums_ + (rank_ * config_.waves_k + wave_k_) * (config_.tokens * sizes_.sum_stride) +
                          modulo(pair, sizes_.own_pairs) * 2;
      const Value to = config_.splits > 1 ? hopper::map_to_rank(place, over(pair, sizes_.own_pairs)) : place;
      for (int atom = 0; atom < atoms_; ++atom) {
        const Value sums = totals_[tile * atoms_ + atom];
        const int count = 4 / sizes_.lane_rows;
        for (int i = 0; i < std::min(count, config_.tokens); ++i) {
          const Value token = atom * sizes_.atom_tokens + quarter_ * count + i;
          b_.store_if(token < config_.tokens, to + token * sizes_.sum_stride + half_of(0),
                      is_mfma_ ? sums[i] : concat({sums[i], sums[2 + i]}));
        }
      }
    }
  }

  [[nodiscard]] PairPlace result(int pass) const {
    const Value index = b_.thread_id() + pass * sizes_.threads;
    const Value token = over(index, sizes_.own_pairs);
    const Value own = rank_ * sizes_.own_pairs + modulo(index, sizes_.own_pairs),
                pair = block_.first_pair + own;
    return {token, pair, block_.rows(pair),
            token < block_.token_count && own < config_.pairs_per_block() &&
                pair < static_cast<int>(problem_.pairs)};
  }

  [[nodiscard]] RowPair add_up(int pass) const {
    const PairPlace place = result(pass);
    const Value index = b_.thread_id() + pass * sizes_.threads;
    const Value first = sums_ + place.token * sizes_.sum_stride + modulo(index, sizes_.own_pairs) * 2;
    Value sum = b_.load_if(place.inside, first, 2);
    for (int part = 1; part < sizes_.parts; ++part)
      sum = sum + b_.load_if(place.inside, first + part * (config_.tokens * sizes_.sum_stride), 2);
    return {select(is_tagged_, sum[0], NAN), select(is_tagged_, sum[1], NAN)};
  }

  const Builder& b_;
  const StreamProblem& problem_;
  const StreamConfig& config_;
  const StreamBlock& block_;
  Value x_;
  Value sums_;
  Value ring_;
  StreamSizes sizes_{b_.target(), problem_, config_};
  bool is_mfma_ = sizes_.lane_rows == 1;
  int chunks_ = problem_.bits() / 4;  // Of a step, and also the words of a run.
  int atoms_ = (config_.tokens + sizes_.atom_tokens - 1) / sizes_.atom_tokens;
  int runs_per_group_ = problem_.packed ? problem_.packed->group / PackedLayout::run : runs_per_step;
  // Where bf16 has no subtraction, the zero points come off the sums instead. That costs 5 of f32's 24 bits.
  bool sums_x_ =
      is_mfma_ && problem_.activation == bf16 && problem_.packed && problem_.packed->code == WeightCode::int4;
  int passes_ = (config_.tokens * sizes_.own_pairs + sizes_.threads - 1) / sizes_.threads;
  Value lane_ = b_.lane_id();
  Value quarter_ = is_mfma_ ? lane_ >> 4 : lane_ & 3;
  Value wave_n_ = over(b_.wave_id(), config_.waves_k);
  Value wave_k_ = modulo(b_.wave_id(), config_.waves_k);
  Value rank_ = config_.splits > 1 ? hopper::cluster_rank(b_) : b_.constant(i32, 0);
  Value first_step_ = rank_ * sizes_.block_steps;
  Value end_step_ = min(first_step_ + sizes_.block_steps, sizes_.steps);
  Value bytes_ = bitcast(block_.weights, pointer_to(u8));
  std::optional<PackedLayout> layout_;
  std::vector<Row> rows_;
  std::vector<std::vector<Loaded>> slots_;
  std::vector<Var> totals_;
  Value is_tagged_;
};

}  // namespace

RowPair neighbouring_rows(const Value& pair) {
  const Value low = pair + (pair & -8);
  return {low, low + 8};
}

Value load_x(const Builder& b, const StreamProblem& problem, const Value& weights, const Value& row,
             int alignment, const XPlace& place) {
  const int k = static_cast<int>(problem.k);
  const bool has_order = problem.packed && problem.packed->has_order;
  const int width = has_order ? 1 : std::gcd(std::gcd(k, 8), std::max(alignment / 2, 1));
  Value order;
  if (has_order) {
    const PackedLayout layout(b.target(), *problem.packed, problem.n, problem.k);
    // Weights that were packed otherwise give NaN, and must not lead outside x before that.
    order = min(b.load_if(place.inside,
                          bitcast(weights, pointer_to(u32)) + layout.order_offset() / 4 + place.column, 8),
                k - 1);
  }
  std::vector<Value> parts;
  for (int first = 0; first < 8; first += width) {
    const Value inside = k % 8 == 0 ? place.inside : place.inside && place.column + first < k;
    parts.push_back(b.load_if(inside, has_order ? row + order[first] : row + place.column + first, width));
  }
  return concat(parts);
}

WeightStream::WeightStream(const Builder& b, const StreamProblem& problem, const StreamConfig& config)
    : b_(b), problem_(problem), config_(config) {
  const StreamSizes sizes(b.target(), problem, config);
  x_ = b.shared("x", problem.activation, sizes.x_elements());
  sums_ = b.shared("partial_sums", f32, sizes.sum_elements());
  if (config.staged != 0) ring_ = b.shared("weights", u32, sizes.ring_words);
}

void WeightStream::multiply(const StreamBlock& block) const {
  StreamRun(b_, problem_, config_, block, x_, sums_, ring_).run();
}

}  // namespace wavesmith::kernels
