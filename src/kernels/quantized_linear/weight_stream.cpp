#include <cmath>
#include <numeric>

#include "kernels/division.hpp"
#include "kernels/quantized_linear/step_product.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int step_columns = PackedLayout::step;

// Of numbers that are not negative, for which unsigned division is cheaper.
// One call of `WeightStream::multiply`: the order of the loads, the staging of x, and the sum of the parts.
class StreamRun {
 public:
  StreamRun(const Builder& b, const StreamProblem& problem, const StreamConfig& config,
            const StreamBlock& block, const Value& x, const Value& sums, const Value& ring)
      : b_(b),
        problem_(problem),
        config_(config),
        block_(block),
        x_(x),
        sums_(sums),
        weights_(b, problem, sizes_, block, ring) {
    for (int tile = 0; tile < config.tiles; ++tile) {
      const RowPair pair = block.rows(block.first_pair + pair_of(tile));
      if (is_mfma_) {
        weights_.add_row(select(half_ == 0, pair.low, pair.high));
      } else {
        weights_.add_row(pair.low);
        weights_.add_row(pair.high);
      }
    }
  }

  void run() {
    if (block_.loads_early) start();
    if (block_.wait) block_.wait();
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
  [[nodiscard]] Value pair_of(int tile) const {
    return (wave_n_ * config_.tiles + tile) * 8 + (is_mfma_ ? lane_ & 7 : lane_ >> 2);
  }
  [[nodiscard]] Value step_of(const Value& round) const {
    return first_step_ + round * config_.waves_k + wave_k_;
  }
  void synchronize() const {
    if (config_.splits > 1) return hopper::cluster_barrier(b_);
    b_.barrier_keeping_copies();
  }

  void copy_weights(const Value& slot, const Value& step) const {
    b_.when(step < end_step_, [&] { weights_.copy_weights(slot, step); });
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

  void start() {
    for (int slot = 0; config_.staged != 0 && slot < config_.depth; ++slot) {
      const Value round = b_.constant(i32, slot);
      if (sizes_.copies_x && !block_.loads_early) copy_x(round);
      copy_weights(round, step_of(round));
      hopper::copy_commit(b_);
    }
    for (int slot = 0; config_.staged == 0 && slot < config_.depth; ++slot) {
      const Value step = min(step_of(b_.constant(i32, slot)), sizes_.steps - 1);
      slots_.push_back(weights_.load_step(step));
    }
    const std::optional<PackedLayout> layout = problem_.layout(b_.target());
    is_tagged_ = layout ? has_tag(b_, *layout, block_.weights) : b_.constant(i1, 1);
  }

  void refill(int slot, const Value& step) {
    const auto load = [&](const Value& which) {
      const std::vector<RowStep> loaded = weights_.load_step(which);
      for (std::size_t i = 0; i < loaded.size(); ++i) {
        slots_[slot][i].codes = loaded[i].codes;
        slots_[slot][i].scales = loaded[i].scales;
      }
    };
    // Where loads are awaited by their count, one that might be skipped would make each wait cover them all.
    if (b_.target().has(Feature::direct_to_lds)) return load(min(step, sizes_.steps - 1));
    b_.when(step < end_step_, [&] { load(step); });
  }

  [[nodiscard]] Value x_buffer(const Value& panel) const {
    return remainder_of(panel, sizes_.x_buffers) * (config_.tokens * sizes_.x_stride);
  }

  struct Staged {
    XPlace place;
    Value offset;
    Value is_in_panel;
  };
  [[nodiscard]] Staged staged(const Value& panel, int vector) const {
    const int per_token = sizes_.panel_columns / 8;
    const Value index = b_.thread_id() + vector * sizes_.threads;
    const Value token = quotient_of(index, per_token), own = remainder_of(index, per_token) * 8;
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
    const Value step = step_of(round), slot = remainder_of(round, config_.depth);
    const bool shares_scales = sizes_.scale_words > 0;
    hopper::copy_wait(b_, config_.depth - 1);
    if (sizes_.copies_x) {
      // It also frees the previous round's x.
      b_.barrier_keeping_copies();
      copy_x(round + config_.depth);
    } else if (shares_scales) {
      b_.wave_barrier();
    }
    const auto multiply = [&] { product_.multiply_step(weights_.read_step(slot), x); };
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
          product_.multiply_step(slots_[slot], start + (first + slot) * (config_.waves_k * step_columns));
        };
        if (is_even) {
          multiply();
        } else {
          b_.when(step < end_step_, multiply);
        }
        // Otherwise the slot's old scales would outlive the refill, and moving the new ones would wait for
        // them.
        product_.finish_scaling();
        if (sizes_.rounds > config_.depth) refill(slot, step + config_.depth * config_.waves_k);
      }
    });
  }

  // Each partial sum goes to the block that finishes its pair.
  void hand_in() const {
    for (int tile = 0; tile < config_.tiles; ++tile) {
      const Value pair = pair_of(tile);
      const Value place = sums_ + (rank_ * config_.waves_k + wave_k_) * (config_.tokens * sizes_.sum_stride) +
                          remainder_of(pair, sizes_.own_pairs) * 2;
      const Value to =
          config_.splits > 1 ? hopper::map_to_rank(place, quotient_of(pair, sizes_.own_pairs)) : place;
      for (int atom = 0; atom < product_.atoms(); ++atom) {
        const Value sums = product_.totals(tile, atom);
        const int count = 4 / sizes_.lane_rows;
        for (int i = 0; i < std::min(count, config_.tokens); ++i) {
          const Value token = atom * sizes_.atom_tokens + quarter_ * count + i;
          b_.store_if(token < config_.tokens, to + token * sizes_.sum_stride + half_,
                      is_mfma_ ? sums[i] : concat({sums[i], sums[2 + i]}));
        }
      }
    }
  }

  [[nodiscard]] PairPlace result(int pass) const {
    const Value index = b_.thread_id() + pass * sizes_.threads;
    const Value token = quotient_of(index, sizes_.own_pairs);
    const Value own = rank_ * sizes_.own_pairs + remainder_of(index, sizes_.own_pairs),
                pair = block_.first_pair + own;
    return {token, pair, block_.rows(pair),
            token < block_.token_count && own < config_.pairs_per_block() &&
                pair < static_cast<int>(problem_.pairs)};
  }

  [[nodiscard]] RowPair add_up(int pass) const {
    const PairPlace place = result(pass);
    const Value index = b_.thread_id() + pass * sizes_.threads;
    const Value first = sums_ + place.token * sizes_.sum_stride + remainder_of(index, sizes_.own_pairs) * 2;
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
  StreamSizes sizes_{b_.target(), problem_, config_};
  WeightLoads weights_;
  StepProduct product_{b_, problem_, config_, sizes_};
  bool is_mfma_ = sizes_.lane_rows == 1;
  int passes_ = (config_.tokens * sizes_.own_pairs + sizes_.threads - 1) / sizes_.threads;
  Value lane_ = b_.lane_id();
  Value quarter_ = sizes_.quarter(b_);
  Value half_ = is_mfma_ ? lane_ >> 3 & 1 : b_.constant(i32, 0);  // Of its pair, for a lane's first row.
  Value wave_n_ = quotient_of(b_.wave_id(), config_.waves_k);
  Value wave_k_ = remainder_of(b_.wave_id(), config_.waves_k);
  Value rank_ = config_.splits > 1 ? hopper::cluster_rank(b_) : b_.constant(i32, 0);
  Value first_step_ = rank_ * sizes_.block_steps;
  Value end_step_ = min(first_step_ + sizes_.block_steps, sizes_.steps);
  std::vector<std::vector<RowStep>> slots_;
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
