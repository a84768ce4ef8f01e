// A projection with warp specialization. The first warpgroup fetches tiles of work, loads the weights by TMA,
// and gathers the tokens. Two more multiply.
//
// It computes the transposed product, with the tokens along wgmma's N, which may be any multiple of 8. There
// is a main loop for each multiple of 16, so a tile multiplies only the rows that it has, however uneven the
// routing is.
#include <cmath>

#include <fmt/core.h>

#include "kernels/moe/weight_stages.hpp"

namespace wavesmith::kernels::moe {
namespace {

constexpr int warpgroup_size = 128;
constexpr Team consumer_team{.first_thread = warpgroup_size, .threads = 2 * warpgroup_size};
constexpr int producer_barrier = 4;  // After those of the team and its staged store.
constexpr int slab_bytes = 128;      // Of a row of the tokens' tile.
constexpr int rows_in_pass = 16;     // Eight lanes copy a row of a slab.

int token_slabs(const Experts& experts) {
  return WeightStages::depth(experts) * byte_size(experts.operand) / slab_bytes;
}

// Two blocks need the memory for their stages, and have few results.
bool stages_results(const MoeConfig& config) { return config.resident == 1; }

class SpecializedProjection {
 public:
  SpecializedProjection(const Experts& experts, const Projection& projection, const MoeConfig& config)
      : experts_(experts), projection_(projection), config_(config) {
    if (projection.is_gated) token_of_row_ = list_param(b_, "token_of_row");
    for (int rows = granule_; !gathers_ && rows <= config.tile_tokens; rows *= 2)
      token_maps_.push_back(hopper::tensor_map(operands_.input, {rows, slab_columns_}, slab_bytes));
    if (experts.multiplies_fp8())
      token_scales_ = b_.shared("token_scales", f32, std::int64_t{config.stages} * config.tile_tokens);
  }

  BundleLaunch build() {
    b_.when(b_.thread_id() == 0, [&] {
      weights_.prefetch_maps();
      for (int stage = 0; stage < config_.stages; ++stage) {
        hopper::mbarrier_init(full_ + stage, 1 + token_arrivals());
        hopper::mbarrier_init(empty_ + stage, consumer_team.threads / 32);
      }
      hopper::fence_mbarrier_init(b_);
    });
    b_.barrier();
    if (gathers_) {
      follow_previous_kernel(b_);
    } else {
      list_.declare_constant();
      weights_.declare_constant();
    }
    b_.when(b_.wave_id() < 4, [&] { produce(); }, [&] { consume(); });
    // Registers are tight, and slower code from another ptxas is better than none.
    return {.kernel = b_.finish(),
            .blocks = {fmt::format("min(most_tiles * {}, {} * compute_units)", columns_, config_.resident)},
            .arguments = arguments_,
            .allow_degraded = true};
  }

 private:
  [[nodiscard]] std::optional<hopper::StagedStore> staged_store() const {
    if (!stages_results(config_)) return std::nullopt;
    return hopper::StagedStore(b_, experts_.dtype, consumer_team, 1);
  }

  // Beside the one for the weights: one for each gathering warp, or for each size of box.
  [[nodiscard]] int token_arrivals() const { return gathers_ ? 4 : static_cast<int>(token_maps_.size()); }

  void advance() {
    const Value wraps = stage_ == config_.stages - 1;
    parity_ = parity_ ^ cast(wraps, i32);
    stage_ = select(wraps, 0, stage_ + 1);
  }
  [[nodiscard]] Value previous_stage() const { return select(stage_ == 0, config_.stages, stage_) - 1; }
  [[nodiscard]] Value slab(int index) const {
    return tokens_ + (stage_ * slabs_ + index) * (config_.tile_tokens * slab_columns_);
  }
  [[nodiscard]] Value height_of(const ExpertTile& tile) const {
    return (tile.rows + (granule_ - 1)) & -granule_;
  }

  // The producer. Without a gather, one thread is enough.

  void produce() {
    hopper::set_registers(b_, config_.resident == 1 ? 56 : 32);
    b_.when(gathers_ || is_leader_, [&] {
      const Value items = list_.items(columns_);
      Var item = b_.var(b_.block_id()), round = b_.var(0);
      const int early_steps = gathers_ ? 0 : std::min(config_.stages, steps_);
      if (!gathers_) {
        // Only the first projection can still be running. Its last blocks leave bandwidth unused.
        b_.when(item < items, [&] {
          const ExpertTile tile = list_.item(item, columns_);
          b_.for_range(0, early_steps, [&](const Value& step) { load_weights(tile, step, step); });
        });
        hopper::wait_for_previous_kernel(b_);
      }
      b_.while_loop([&] { return item < items; },
                    [&] {
                      produce_tile(list_.item(item, columns_),
                                   select(round == 0, early_steps, b_.constant(i32, 0)));
                      item = next_item(round & 1);
                      round += 1;
                    });
      // A note without rows ends the consumers' loop.
      b_.when(is_leader_, [&] {
        hopper::mbarrier_wait(empty_ + stage_, parity_ ^ 1);
        b_.store(notes_ + 4 * stage_, b_.constant(vector_of(i32, 4), 0));
        for (int i = 0; i <= token_arrivals(); ++i) hopper::mbarrier_arrive(full_ + stage_);
      });
    });
  }

  [[nodiscard]] Value take_ticket() const {
    return b_.atomic(AtomicOp::add, counters_ + (projection_.is_gated ? 0 : 1), 1);
  }

  // Tiles differ in height, so each block takes the next one when it is ready.
  [[nodiscard]] Value next_item(const Value& round_parity) const {
    if (!gathers_) return take_ticket() + b_.grid_size();
    b_.when(is_leader_, [&] { b_.store(tickets_ + round_parity, take_ticket()); });
    hopper::named_barrier(b_, producer_barrier, warpgroup_size);
    return uniform(b_.load(tickets_ + round_parity)) + b_.grid_size();
  }

  void load_weights(const ExpertTile& tile, const Value& step, const Value& stage) const {
    b_.store_if(step == 0, notes_ + 4 * stage, concat({tile.expert, tile.first_row, tile.rows, tile.column}));
    hopper::mbarrier_arrive(full_ + stage, WeightStages::stage_bytes(experts_));
    weights_.load(tile, step, stage, full_ + stage, config_.evict_weights_first.value_or(false));
  }

  void produce_tile(const ExpertTile& tile, const Value& loaded_steps) {
    const Value height = height_of(tile);
    std::vector<Value> sources;
    for (int row = 0; gathers_ && row < config_.tile_tokens; row += rows_in_pass)
      sources.push_back(source_of(tile, (b_.thread_id() >> 3) + row));
    const Value scaled_source = token_scales_.empty() ? Value() : source_of(tile, b_.thread_id());

    b_.for_range(0, steps_, [&](const Value& step) {
      hopper::mbarrier_wait(empty_ + stage_, parity_ ^ 1);
      b_.when(is_leader_ && step >= loaded_steps, [&] { load_weights(tile, step, stage_); });
      if (!gathers_) {
        load_tokens(tile, height, step);
      } else {
        gather_tokens(sources, height, step);
        if (!scaled_source.empty()) gather_scales(scaled_source, height, step);
        hopper::mbarrier_await_copies(full_ + stage_);
        arrive_for_warp(full_ + stage_);
      }
      advance();
    });
  }

  // The input's row for a row of the tile. Those that pad the tile repeat its last.
  [[nodiscard]] Value source_of(const ExpertTile& tile, const Value& row) const {
    const Value sorted = tile.first_row + min(row, tile.rows - 1);
    return token_of_row_.empty() ? sorted : b_.load(token_of_row_ + sorted);
  }

  void gather_tokens(const std::vector<Value>& sources, const Value& height, const Value& step) const {
    const TensorParam& input = operands_.input;
    const int vector = slab_columns_ / 8;
    const Value row = b_.thread_id() >> 3, unit = b_.thread_id() & 7;
    for (int pass = 0; pass < std::ssize(sources); ++pass) {
      b_.when(pass * rows_in_pass < height, [&] {
        for (int index = 0; index < slabs_; ++index) {
          const Value column = (step * slabs_ + index) * slab_columns_ + unit * vector;
          const Value is_inside = projection_.k % (slabs_ * slab_columns_) == 0 || column < projection_.k;
          hopper::copy_async(slab(index) + (row * slab_columns_ + (unit ^ (row & 7)) * vector) +
                                 pass * rows_in_pass * slab_columns_,
                             input.data + sources[pass] * input.strides[0] + column, 16, is_inside);
        }
      });
    }
  }

  void gather_scales(const Value& source, const Value& height, const Value& step) const {
    const TensorParam& scales = operands_.input_scales.value();
    b_.when(b_.thread_id() < height, [&] {
      hopper::copy_async(token_scales_ + stage_ * config_.tile_tokens + b_.thread_id(),
                         scales.data + source * scales.strides[0] + step, 4);
    });
  }

  // A box for each bit of the height. An arrival can announce only a constant count of bytes, so each has
  // one.
  void load_tokens(const ExpertTile& tile, const Value& height, const Value& step) const {
    b_.when(is_leader_, [&] {
      for (int bit = 0; bit < std::ssize(token_maps_); ++bit) {
        const int rows = granule_ << bit;
        const Value first = height & -(2 * rows);
        b_.when((height & rows) != 0,
                [&] {
                  hopper::mbarrier_arrive(full_ + stage_, rows * slabs_ * slab_bytes);
                  for (int index = 0; index < slabs_; ++index) {
                    hopper::tma_load(slab(index) + first * slab_columns_, token_maps_[bit],
                                     {tile.first_row + first, (step * slabs_ + index) * slab_columns_},
                                     full_ + stage_);
                  }
                },
                [&] { hopper::mbarrier_arrive(full_ + stage_); });
      }
    });
  }

  void arrive_for_warp(const Value& barrier) const {
    b_.wave_barrier();
    b_.when(b_.lane_id() == 0, [&] { hopper::mbarrier_arrive(barrier); });
  }

  // The consumers.

  void consume() {
    hopper::set_registers(b_, config_.resident == 1 ? 224 : 104);
    if (!gathers_) follow_previous_kernel(b_);
    Value note;
    b_.while_loop(
        [&] {
          hopper::mbarrier_wait(full_ + stage_, parity_);
          note = uniform(b_.load(notes_ + 4 * stage_, 4));
          return note[2] > 0;
        },
        [&] { consume_among({note[0], note[1], note[2], note[3]}, granule_, config_.tile_tokens); });
  }

  // A binary search for the loop of the tile's height.
  void consume_among(const ExpertTile& tile, int lowest, int highest) {
    if (lowest == highest) return consume_tile(tile, lowest);
    const int middle = (lowest + highest) / 2 / granule_ * granule_;
    b_.when(
        tile.rows <= middle, [&] { consume_among(tile, lowest, middle); },
        [&] { consume_among(tile, middle + granule_, highest); });
  }

  void consume_tile(const ExpertTile& tile, int height) {
    const Mma mma(b_, experts_.dtype, {WeightStages::side, height, 16},
                  {.team = consumer_team, .waves = Shape{2, 1}});
    const RegisterTile zeros{mma.layout(), consumer_team, b_.constant(vector_of(f32, height / 2), 0)};
    // Unless each has registers of its own before the loop, ptxas serialises the wgmmas.
    Sums sums = {b_.var(compute_here(b_, zeros.values)), b_.var(compute_here(b_, zeros.values))};
    if (experts_.multiplies_fp8()) {
      multiply_fp8(tile, zeros, sums);
    } else if (weights_.are_read_in_place()) {
      multiply_in_place(sums);
    } else {
      multiply_dequantized(tile, sums);
    }
    RegisterTile results = operands_.finish(tile, {zeros.with(sums[0]), zeros.with(sums[1])});
    if (experts_.packed) {
      const Value is_tagged =
          has_tag(b_, experts_.layout_of(projection_), operands_.packed_expert(tile.expert));
      results = results.with(select(is_tagged, results.values, NAN));
    }
    // The second projection loads whole granules, so the first writes them.
    const MatrixView to =
        operands_.output_of(tile, projection_.is_gated ? b_.constant(i32, height) : tile.rows);
    if (!staged_) return store_tile(b_, to, {tile.column, 0}, results);
    staged_->store(to, {tile.column, 0}, results, [](const RegisterTile& part) { return part; });
  }

  using Sums = std::array<Var, 2>;

  void wait_for_stage() {
    stage_ = uniform(stage_);  // Otherwise ptxas computes the descriptors in every lane.
    hopper::mbarrier_wait(full_ + stage_, parity_);
    if (gathers_) hopper::fence_async_proxy(b_);
  }

  void release(const Value& stage, const Operand& there_is_one) const {
    b_.when(there_is_one && b_.lane_id() == 0, [&] { hopper::mbarrier_arrive(empty_ + stage); });
  }

  // Of the index-th 32 bytes along K. The address counts 16 bytes and never carries out of the low word.
  [[nodiscard]] static Value descriptor(const Value& start, int index) {
    const Value words = bitcast(hopper::matrix_descriptor(start, {}), vector_of(u32, 2));
    return bitcast(concat({words[0] + 2 * index, words[1]}), u64);
  }

  [[nodiscard]] Value add_in_place(const Value& sums, int half, bool overwrites) const {
    Value result = sums;
    for (int k = 0; k < 4; ++k) {
      result = hopper::wgmma(result, descriptor(weights_.rows_of(stage_, half), k), descriptor(slab(0), k),
                             {.input = experts_.operand, .overwrites = overwrites && k == 0});
    }
    return result;
  }

  void multiply_in_place(Sums& sums) {
    b_.for_range(0, steps_, [&](const Value& step) {
      wait_for_stage();
      const std::vector<Value> fenced = hopper::wgmma_fence(b_, {sums[0], sums[1]});
      for (int half = 0; half < 2; ++half) sums[half] = add_in_place(fenced[half], half, false);
      hopper::wgmma_commit(b_);
      hopper::wgmma_wait(b_, 1);
      release(previous_stage(), step > 0);
      advance();
    });
    const std::vector<Value> done = hopper::wgmma_wait(b_, 0, {sums[0], sums[1]});
    for (int half = 0; half < 2; ++half) sums[half] = done[half];
    release(previous_stage(), true);
  }

  // A step's scales are loaded a step ahead.
  void for_each_step_with_scales(const ExpertTile& tile, const std::function<void(Value scales)>& body) {
    const auto load = [&](const Value& step) {
      return experts_.packed ? b_.constant(f32, 1) : weights_.block_scales(tile, min(step, steps_ - 1));
    };
    Var next = b_.var(load(b_.constant(i32, 0)));
    b_.for_range(0, steps_, [&](const Value& step) {
      const Value scales = next;
      next = load(step + 1);
      wait_for_stage();
      body(scales);
      advance();
    });
  }

  // One run of K is dequantized while the one before is multiplied.
  void multiply_dequantized(const ExpertTile& tile, Sums& sums) {
    constexpr int runs = PackedLayout::step / PackedLayout::run;
    for_each_step_with_scales(tile, [&](const Value& scales) {
      const WeightStages::Rows rows = weights_.read(stage_, scales);
      std::vector<Value> registers = {sums[0], sums[1]};
      for (int run = 0; run < runs; ++run) {
        for (const Value& fragment : weights_.dequantize(rows, run)) registers.push_back(fragment);
        registers = hopper::wgmma_fence(b_, registers);
        for (int i = 0; i < 4; ++i) {
          const Value tokens = descriptor(slab(run / 2), run % 2 * 2 + i / 2);
          registers[i % 2] =
              hopper::wgmma(registers[i % 2], registers[2 + i], tokens, {.input = experts_.dtype});
        }
        hopper::wgmma_commit(b_);
        registers.resize(2);
        if (run > 0 && run < runs - 1) hopper::wgmma_wait(b_, 1);
      }
      // ptxas serialises a loop that carries a wgmma with A in registers into its next pass.
      registers = hopper::wgmma_wait(b_, 0, registers);
      for (int half = 0; half < 2; ++half) sums[half] = registers[half];
      release(stage_, true);
    });
  }

  // Each step's product is scaled and added apart, which also keeps fp8's narrow accumulator short. The other
  // warpgroup has the tensor cores meanwhile.
  void multiply_fp8(const ExpertTile& tile, const RegisterTile& zeros, Sums& sums) {
    for_each_step_with_scales(tile, [&](const Value& scales) {
      for (int half = 0; half < 2; ++half) {
        hopper::wgmma_fence(b_, {});
        const Value started = add_in_place(zeros.values, half, true);
        hopper::wgmma_commit(b_);
        const Value product = hopper::wgmma_wait(b_, 0, {started})[0];
        std::vector<Value> factors;
        for (int column = 0; column < 2 * zeros.slots(); column += 8) {
          const Value pair =
              b_.load(token_scales_ + stage_ * config_.tile_tokens + (b_.lane_id() & 3) * 2 + column, 2) *
              scales[half];
          factors.insert(factors.end(), {pair, pair});
        }
        sums[half] = compute_here(b_, fma(product, concat(factors), sums[half]));
      }
      arrive_for_warp(empty_ + stage_);
    });
  }

  const Experts& experts_;
  const Projection& projection_;
  const MoeConfig& config_;
  bool gathers_ = projection_.is_gated || experts_.multiplies_fp8();
  int granule_ = config_.granule();
  int slabs_ = token_slabs(experts_);
  int slab_columns_ = slab_bytes / byte_size(experts_.operand);
  int steps_ = divided_up(projection_.k, WeightStages::depth(experts_));
  LaunchArguments arguments_;
  Builder b_{"moe_" + projection_.name,
             experts_.target,
             {.threads = 3 * warpgroup_size, .min_blocks_per_unit = config_.resident}};
  Operands operands_{b_, experts_, projection_};
  TileList list_{b_, config_};
  Value counters_ = list_param(b_, "counters");  // The tickets that each projection has taken.
  int columns_ = operands_.columns(WeightStages::side);
  Value tokens_ =
      b_.shared("tokens", experts_.operand,
                std::int64_t{config_.stages} * slabs_ * config_.tile_tokens * slab_columns_, 1024);
  std::optional<hopper::StagedStore> staged_ = staged_store();
  WeightStages weights_{b_, experts_, projection_, operands_, config_.stages, arguments_};
  Value full_ = b_.shared("full_barriers", u64, config_.stages, 8);
  Value empty_ = b_.shared("empty_barriers", u64, config_.stages, 8);
  Value notes_ = b_.shared("notes", i32, 4LL * config_.stages);  // The tile whose first step a stage holds.
  Value tickets_ = b_.shared("tickets", i32, 2);
  Value is_leader_ = b_.thread_id() == 0;
  Var stage_ = b_.var(0);
  Var parity_ = b_.var(0);
  Value token_of_row_;
  Value token_scales_;
  std::vector<hopper::TensorMap> token_maps_;  // With boxes of 1, 2, 4... granules.
};

}  // namespace

int most_specialized_stages(const Experts& experts, const MoeConfig& config) {
  const int other_bytes = 512 * config.resident;
  const int staging_bytes = stages_results(config) ? 2 * hopper::StagedStore::buffer_bytes : 0;
  const int row_bytes = token_slabs(experts) * slab_bytes + (experts.multiplies_fp8() ? 4 : 0);
  return (experts.target.shared_bytes / config.resident - other_bytes - staging_bytes) /
         (WeightStages::stage_bytes(experts) + config.tile_tokens * row_bytes);
}

BundleLaunch specialized_launch(const Experts& experts, const Projection& projection,
                                const MoeConfig& config) {
  // With few tiles, two would share a compute unit while another stands idle.
  MoeConfig own = config;
  if (experts.expected_hits() * divided_up(projection.rows, 2 * WeightStages::side) <=
      experts.target.compute_units)
    own.resident = 1;
  return SpecializedProjection(experts, projection, own).build();
}

}  // namespace wavesmith::kernels::moe
