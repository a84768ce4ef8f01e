#include "kernels/quantized_linear/unpacking_pipeline.hpp"

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/codes.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int slab_columns = 64;  // Of x: 128 bytes, the widest swizzle.
constexpr Team consumer_team{.first_thread = 128};

// A box has at most 256 words along an axis, and lands on a multiple of 128 bytes.
int scale_box_rows(const PackedLayout& layout, const UnpackingConfig& config) {
  return config.pairs_per_block() * layout.step_scale_bytes() <= 1024 ? config.pairs_per_block() : 32;
}

int scale_box_stride(const PackedLayout& layout, const UnpackingConfig& config) {
  return divided_up(scale_box_rows(layout, config) * layout.step_scale_bytes(), 128) * 128;
}

}  // namespace

int UnpackingConfig::stage_bytes(const PackedLayout& layout) const {
  const int rows = 2 * pairs_per_block();
  const int scales = rows / scale_box_rows(layout, *this) * scale_box_stride(layout, *this);
  return tile_m * 256 + rows * 16 * layout.bits() + divided_up(scales, 1024) * 1024;
}

std::map<std::string, std::variant<std::string, BundleView>> unpacking_views(const PackedLayout& layout,
                                                                             const std::string& packed) {
  const auto view = [&](std::int64_t offset, std::int64_t rows, std::int64_t row_bytes) {
    const Formula words = std::to_string(row_bytes / 4);
    const Formula expert =
        fmt::format("{0}.extents[0] > 1 ? {0}.strides[0] : {1}", packed, layout.bytes() / 4);
    return BundleView{packed,
                      std::to_string(offset),
                      {packed + ".extents[0]", std::to_string(rows), words},
                      {expert, words, "1"}};
  };
  return {{"codes", view(PackedLayout::codes_offset, layout.padded_rows() / 8, layout.row_group_bytes())},
          {"scales",
           view(layout.scales_offset(), layout.steps(), layout.padded_rows() * layout.step_scale_bytes())}};
}

UnpackingPipeline::UnpackingPipeline(const Builder& b, const PackedLayout& layout,
                                     const UnpackingConfig& config, Pairing pairing, const TensorParam& x)
    : b_(b),
      layout_(layout),
      config_(config),
      pairing_(pairing),
      activation_(x.format.element),
      half_code_bytes_(config.pairs_per_block() * 16 * layout.bits()),
      scale_box_rows_(scale_box_rows(layout, config)),
      scale_box_stride_(scale_box_stride(layout, config)),
      x_map_(hopper::tensor_map(x, {config.tile_m, slab_columns}, 128)),
      stages_(b.shared("stages", u8, std::int64_t{config.stages} * config.stage_bytes(layout), 1024)),
      barriers_(b.shared("barriers", u64, 2LL * config.stages, 8)),
      stage_(b.var(0)),
      parity_(b.var(0)) {
  const TensorFormat words{.element = i32, .rank = 3, .alignment = 16};
  code_map_ = hopper::tensor_map(b.tensor_param("codes", words),
                                 {1, config.pairs_per_block() / 8, 32 * layout.bits()});
  scale_map_ = hopper::tensor_map(b.tensor_param("scales", words),
                                  {1, 1, scale_box_rows_ * layout.step_scale_bytes() / 4});
  const int steps = static_cast<int>(layout.steps());
  const Value rank = config.splits > 1 ? hopper::cluster_rank(b) : b.constant(i32, 0);
  first_step_ = rank * steps / config.splits;
  end_step_ = (rank + 1) * steps / config.splits;

  b.when(b.thread_id() == 0, [&] {
    for (const hopper::TensorMap* map : {&x_map_, &code_map_, &scale_map_}) hopper::tma_prefetch_map(*map);
    for (int stage = 0; stage < config.stages; ++stage) {
      hopper::mbarrier_init(barriers_ + stage, 1);
      hopper::mbarrier_init(barriers_ + config.stages + stage, 4 * config.consumers);
    }
    hopper::fence_mbarrier_init(b);
  });
  b.barrier();
  if (config.splits > 1) cluster_sum_.emplace(b, consumer_team, config.tiles * config.tile_m / 2);
}

void UnpackingPipeline::specialize(const Builder::Body& produce, const Builder::Body& consume) const {
  // The producer gives up its registers only if the consumers need more than an equal share.
  const bool moves_registers =
      config_.consumers > 1 && config_.tiles * config_.tile_m > (config_.consumers == 2 ? 128 : 64);
  b_.when(
      b_.wave_id() < 4,
      [&] {
        if (moves_registers) hopper::set_registers(b_, config_.consumers == 2 ? 40 : 32);
        b_.when(b_.thread_id() == 0, produce);
        if (cluster_sum_) cluster_sum_->stand_by();
      },
      [&] {
        if (moves_registers) hopper::set_registers(b_, config_.consumers == 2 ? 232 : 160);
        consume();
      });
}

void UnpackingPipeline::advance() {
  const Value wraps = stage_ == config_.stages - 1;
  parity_ = parity_ ^ cast(wraps, i32);
  stage_ = select(wraps, 0, stage_ + 1);
}

void UnpackingPipeline::load(const UnpackingTile& tile) {
  const int pairs = config_.pairs_per_block(), x_bytes = config_.tile_m * 256,
            scale_bytes = layout_.step_scale_bytes();
  const Value low_row = pairing_ == Pairing::halves ? tile.first_pair : tile.first_pair * 2;
  const int to_high = pairing_ == Pairing::halves ? static_cast<int>(layout_.n / 2) : pairs;
  b_.for_range(first_step_, end_step_, [&](const Value& step) {
    const Value start = stages_ + stage_ * config_.stage_bytes(layout_), full = barriers_ + stage_;
    const auto at = [&](int offset, Scalar element) {
      return bitcast(start + offset, pointer_to(element, AddressSpace::shared));
    };
    // The phase before the first has the other parity, so the first lap does not wait.
    hopper::mbarrier_wait(full + config_.stages, parity_ ^ 1);
    hopper::mbarrier_arrive(full, x_bytes + 2 * (half_code_bytes_ + pairs * scale_bytes));
    for (int half = 0; half < 2; ++half) {
      const Value row = low_row + half * to_high;
      hopper::tma_load(at(x_bytes + half * half_code_bytes_, i32), code_map_,
                       {tile.expert, row >> 3, step * (32 * layout_.bits())}, full);
      for (int first = 0; first < pairs; first += scale_box_rows_) {
        const int box = (half * pairs + first) / scale_box_rows_;
        hopper::tma_load(at(x_bytes + 2 * half_code_bytes_ + box * scale_box_stride_, i32), scale_map_,
                         {tile.expert, step, ((row + first) >> 3) * (2 * scale_bytes)}, full);
      }
    }
    for (int slab = 0; slab < 2; ++slab)
      hopper::tma_load(at(slab * x_bytes / 2, activation_), x_map_,
                       {tile.first_token, step * PackedLayout::step + slab * slab_columns}, full);
    advance();
  });
}

Value UnpackingPipeline::own_pair() const { return ((b_.thread_id() - 128) >> 2) * config_.tiles; }

// Two for each tile. wgmma does not care which rows a lane brings, so they are those that make its stores
// wide.
std::vector<UnpackingPipeline::OwnRow> UnpackingPipeline::own_rows() const {
  const int x_bytes = config_.tile_m * 256;
  std::vector<OwnRow> rows;
  for (int i = 0; i < 2 * config_.tiles; ++i) {
    const Value pair = own_pair() + i / 2;
    const Value row =
        pairing_ == Pairing::halves ? pair + i % 2 * config_.pairs_per_block() : pair * 2 + i % 2;
    rows.push_back({(row >> 3) * (128 * layout_.bits()) + (row & 7) * PackedLayout::row_bytes +
                        (b_.lane_id() & 3) * 16 + x_bytes,
                    row / scale_box_rows_ * scale_box_stride_ +
                        row % scale_box_rows_ * layout_.step_scale_bytes() +
                        (x_bytes + 2 * half_code_bytes_)});
  }
  return rows;
}

std::vector<Value> UnpackingPipeline::multiply_steps() {
  const int tiles = config_.tiles, words = layout_.chunks_per_step();
  const std::vector<OwnRow> rows = own_rows();
  std::vector<Var> sums;
  const bool scales_sums = config_.scales_sums(layout_);
  const Value no_sums = b_.constant(vector_of(f32, config_.tile_m / 2), 0);
  for (int tile = 0; tile < tiles; ++tile) sums.push_back(b_.var(no_sums));

  b_.for_range(first_step_, end_step_, [&](const Value&) {
    const Value start = stages_ + stage_ * config_.stage_bytes(layout_);
    const Value x =
        hopper::matrix_descriptor(bitcast(start, pointer_to(activation_, AddressSpace::shared)), {});
    hopper::mbarrier_wait(barriers_ + stage_, parity_);
    std::vector<Value> codes;
    std::vector<StepScales> scales;
    for (const OwnRow& row : rows) {
      const Value from = bitcast(start + row.codes, pointer_to(u32, AddressSpace::shared));
      codes.push_back(words == 1
                          ? b_.load(from, 4)
                          : concat({b_.load(from, 4), b_.load(from + PackedLayout::chunk_bytes / 4, 4)}));
      scales.emplace_back(b_, layout_, StepScales::load(b_, layout_, start + row.scales));
    }
    std::vector<Value> registers(sums.begin(), sums.end());
    if (scales_sums) registers.assign(tiles, no_sums);
    for (int run = 0; run < 4; ++run) {
      const int group = run * PackedLayout::run / layout_.format.group;
      const auto weights_of = [&](int row) {
        const Value exact = unpack_run(b_, layout_, slice(codes[row], run * words, words),
                                       scales[row].zero_point(group), activation_);
        return scales_sums ? exact : scales[row].scaled(exact, group);
      };
      for (int tile = 0; tile < tiles; ++tile) {
        const Value low = weights_of(2 * tile), high = weights_of(2 * tile + 1);
        for (const int i : {0, 4})
          registers.push_back(
              concat({slice(low, i, 2), slice(high, i, 2), slice(low, i + 2, 2), slice(high, i + 2, 2)}));
      }
      registers = hopper::wgmma_fence(b_, registers);
      for (int half = 0; half < 2; ++half) {
        const int offset = run / 2 * config_.tile_m * 128 + run % 2 * 64 + half * 32;
        for (int tile = 0; tile < tiles; ++tile)
          registers[tile] =
              hopper::wgmma(registers[tile], registers[tiles + 2 * tile + half], x + offset / 16,
                            {.input = activation_, .overwrites = scales_sums && run == 0 && half == 0});
      }
      hopper::wgmma_commit(b_);
      registers.resize(tiles);
      // ptxas serialises every wgmma of a loop that carries one with a register operand into its next pass.
      if (run == 3) registers = hopper::wgmma_wait(b_, 0, registers);
      if (run == 1 || run == 2) hopper::wgmma_wait(b_, 1);
    }
    b_.when(b_.lane_id() == 0, [&] { hopper::mbarrier_arrive(barriers_ + config_.stages + stage_); });
    for (int tile = 0; tile < tiles; ++tile) {
      if (!scales_sums) {
        sums[tile] = registers[tile];
        continue;
      }
      const Value low = scales[2 * tile].scale(0), high = scales[2 * tile + 1].scale(0);
      sums[tile] = fma(registers[tile],
                       concat(std::vector(config_.tile_m / 8, concat({low, low, high, high}))), sums[tile]);
    }
    advance();
  });
  return {sums.begin(), sums.end()};
}

void UnpackingPipeline::multiply(const std::function<void(const std::vector<PairSums>&)>& finish) {
  const int tiles = config_.tiles, octets = config_.tile_m / 8;
  const std::vector<Value> sums = multiply_steps();
  // A vector of four is one tile's two rows for two neighbouring tokens. Here they go by token, and then by
  // tile.
  std::vector<Value> vectors(static_cast<std::size_t>(octets) * tiles);
  for (int i = 0; i < std::ssize(vectors); ++i) vectors[i] = slice(sums[i % tiles], i / tiles * 4, 4);

  const auto hand_over = [&](const Value& values, int first) {
    constexpr std::size_t batch = 8;
    const int count = values.type().length / 4;
    std::vector<PairSums> some;
    for (int i = 0; i < count;) {
      const int tile = (first + i) % tiles, width = std::min(tiles - tile, count - i);
      for (int token = 0; token < 2; ++token) {
        const auto across = [&](int element) {
          return width == 1 ? values[4 * i + element]
                            : concat({values[4 * i + element], values[4 * i + 4 + element]});
        };
        some.push_back({(b_.lane_id() & 3) * 2 + ((first + i) / tiles * 8 + token),
                        tile,
                        {across(token), across(2 + token)}});
      }
      i += width;
      if (some.size() >= batch || i == count) finish(std::exchange(some, {}));
    }
  };
  if (!cluster_sum_) return hand_over(concat(vectors), 0);
  const Layout any = Layout()
                         .repeat_slots(4 * octets * tiles, Axis::column)
                         .repeat_threads(128 * config_.consumers, Axis::row);
  cluster_sum_->add_up({any, consumer_team, concat(vectors)},
                       [&](const RegisterTile& part) { hand_over(part.values, part.first_slot / 4); });
}

}  // namespace wavesmith::kernels
