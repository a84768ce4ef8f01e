// A projection for many tokens on any chip, with any alignment. The weights are the A operand, so a lane's
// accumulator holds a gate beside its up projection.
#include <numeric>

#include <fmt/core.h>

#include "kernels/moe/operands.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith::kernels::moe {
namespace {

class PipelinedProjection {
 public:
  PipelinedProjection(const Experts& experts, const Projection& projection, const MoeConfig& config)
      : experts_(experts), projection_(projection), config_(config) {}

  BundleLaunch build() {
    LaunchArguments arguments;
    const TensorParam first = operands_.declare_half(0, arguments);
    const TensorParam second = projection_.is_gated ? operands_.declare_half(1, arguments) : first;
    const Value token_of_row = projection_.is_gated ? list_param(b_, "token_of_row") : Value();
    const Shape half{side_, config_.tile_k};
    const std::vector<TileLoader> loaders = {
        {b_, first, half}, {b_, second, half}, {b_, gathered_input(), {config_.tile_tokens, config_.tile_k}}};
    const Pipeline pipeline(b_, loaders, config_.stages);
    follow_previous_kernel(b_);

    const int columns = operands_.columns(side_);
    const Value items = list_.items(columns);
    b_.for_range(b_.block_id(), items, b_.grid_size(), [&](const Value& turn) {
      const int chiplets = experts_.target.chiplets;
      const ExpertTile tile =
          list_.item(chiplets > 1 ? chiplet_order(turn, items, chiplets, 32) : turn, columns);
      b_.when(b_.thread_id() < config_.tile_tokens, [&] {
        const Value row = tile.first_row + min(b_.thread_id(), tile.rows - 1);
        b_.store(sources_ + b_.thread_id(), token_of_row.empty() ? row : b_.load(token_of_row + row));
      });
      b_.barrier();
      std::vector<TileStrip> strips;
      for (int i = 0; i < 2; ++i)
        strips.push_back(loaders[i].row(operands_.first_channel(tile, i, 1), tile.expert));
      strips.push_back(loaders[2].row(0));
      const RegisterTile results =
          operands_.finish(tile, experts_.multiplies_fp8() ? multiply_fp8(tile, pipeline, strips)
                                 : widens_                 ? multiply_widened(tile, pipeline, strips)
                                                           : multiply(pipeline, strips));
      store_tile(b_, operands_.output_of(tile, tile.rows), {tile.column, 0}, results);
      b_.barrier();
    });
    return {
        b_.finish(), {fmt::format("min(most_tiles * {}, {}.resident_blocks)", columns, name_)}, arguments};
  }

 private:
  using Strips = std::vector<TileStrip>;

  // Rows beyond a tile's last repeat that one, and are not stored.
  [[nodiscard]] MatrixView gathered_input() const {
    const TensorParam& input = operands_.input;
    const int size = byte_size(input.format.element);
    const int run = std::gcd(projection_.k, std::max(input.format.alignment / size, 1));
    return MatrixView::gathered(
        input.data,
        [this, input](const Value& row, const Value& column) {
          const Value source = b_.load(sources_ + min(cast(row, i32), config_.tile_tokens - 1));
          return ElementAddress{source * input.strides[0] + column, column < projection_.k};
        },
        {.run = run, .alignment = run * size});
  }

  [[nodiscard]] Value weight_scales(const ExpertTile& tile, int half, const RegisterTile& like,
                                    const Value& k_block) const {
    const auto scale_of = [&](const Value& row) {
      const Value channel = operands_.first_channel(tile, half, side_) + row;
      return b_.load(operands_.block_scale(tile.expert, operands_.weight_row(half, channel), k_block));
    };
    return along_axis(b_, like, Axis::row, scale_of, std::gcd(projection_.channels, 16));
  }

  // Gives a function for a step's body, which returns that step's scales and starts to load the next one's.
  [[nodiscard]] std::function<std::vector<Value>()> scales_ahead(
      const Pipeline& pipeline, const std::function<std::vector<Value>(const Value& k_block)>& load) const {
    const auto next = std::make_shared<std::vector<Var>>();
    for (const Value& scales : load(b_.constant(i32, 0))) next->push_back(b_.var(scales));
    return [=, this] {
      std::vector<Value> current(next->begin(), next->end());
      const Value step = min(pipeline.step() + 1, steps_ - 1);
      std::ranges::copy(load(quotient_of(step, weight_block / config_.tile_k)), next->begin());
      return current;
    };
  }

  [[nodiscard]] std::array<RegisterTile, 2> multiply(const Pipeline& pipeline, const Strips& strips) const {
    std::array<Accumulator, 2> sums = {mma_.zeros(), mma_.zeros()};
    if (config_.ping_pong) {
      std::array<Mma::Fragments, 2> fragments;
      const auto read = [&](const std::vector<SharedTile>& tiles) {
        for (int half = 0; half < 2; ++half) fragments[half] = mma_.read(tiles[half], tiles[2]);
        fragments[1].b = fragments[0].b;
      };
      pipeline.run_ping_pong({0, steps_}, strips, read, [&] {
        for (int half = 0; half < 2; ++half) mma_.accumulate(sums[half], fragments[half]);
      });
    } else {
      pipeline.run({0, steps_}, strips, [&](const std::vector<SharedTile>& tiles) {
        for (int half = 0; half < 2; ++half) mma_.accumulate(sums[half], tiles[half], tiles[2]);
      });
    }
    return {mma_.finish(sums[0]), mma_.finish(sums[1])};
  }

  // fp8 weights are scaled and rounded to the activations' type, in registers.
  [[nodiscard]] std::array<RegisterTile, 2> multiply_widened(const ExpertTile& tile, const Pipeline& pipeline,
                                                             const Strips& strips) const {
    std::array<Accumulator, 2> sums = {mma_.zeros(), mma_.zeros()};
    const RegisterTile operand = mma_.operand();
    const auto take_scales = scales_ahead(pipeline, [&](const Value& k_block) {
      return std::vector{weight_scales(tile, 0, operand, k_block), weight_scales(tile, 1, operand, k_block)};
    });
    pipeline.run({0, steps_}, strips, [&](const std::vector<SharedTile>& tiles) {
      const std::vector<Value> scales = take_scales();
      for (int half = 0; half < 2; ++half) {
        const Value weights = widen(b_, load_shared(b_, tiles[half], operand).values, f32) * scales[half];
        mma_.accumulate(sums[half], operand.with(cast(weights, experts_.dtype)), tiles[2]);
      }
    });
    return {mma_.finish(sums[0]), mma_.finish(sums[1])};
  }

  // Each step's product is scaled, and added to a separate accumulator.
  [[nodiscard]] std::array<RegisterTile, 2> multiply_fp8(const ExpertTile& tile, const Pipeline& pipeline,
                                                         const Strips& strips) const {
    const RegisterTile zeros{mma_.layout(), {}, b_.constant(vector_of(f32, mma_.layout().slots()), 0)};
    std::array<Var, 2> sums = {b_.var(zeros.values), b_.var(zeros.values)};
    const TensorParam& of_input = operands_.input_scales.value();
    const auto take_scales = scales_ahead(pipeline, [&](const Value& k_block) {
      const Value of_tokens = along_axis(b_, zeros, Axis::column, [&](const Value& row) {
        return b_.load(of_input.data + b_.load(sources_ + row) * of_input.strides[0] + k_block);
      });
      return std::vector{weight_scales(tile, 0, zeros, k_block), weight_scales(tile, 1, zeros, k_block),
                         of_tokens};
    });
    pipeline.run({0, steps_}, strips, [&](const std::vector<SharedTile>& tiles) {
      const std::vector<Value> scales = take_scales();
      for (int half = 0; half < 2; ++half) {
        Accumulator product = mma_.multiply(tiles[half], tiles[2]);
        sums[half] = fma(mma_.finish(product).values, scales[half] * scales[2], sums[half]);
      }
    });
    return {zeros.with(sums[0]), zeros.with(sums[1])};
  }

  const Experts& experts_;
  const Projection& projection_;
  const MoeConfig& config_;
  std::string name_ = "moe_" + projection_.name;
  int side_ = 16 * config_.waves;
  int steps_ = divided_up(projection_.k, config_.tile_k);
  bool widens_ = experts_.weight != experts_.operand;
  Builder b_{name_, experts_.target, {.threads = config_.waves * experts_.target.wave_size}};
  Operands operands_{b_, experts_, projection_};
  TileList list_{b_, config_};
  Mma mma_{b_, experts_.operand, {side_, config_.tile_tokens, config_.tile_k}, {.whole_rows = widens_}};
  Value sources_ = b_.shared("source_rows", i32, config_.tile_tokens);  // Each row's place in the input.
};

}  // namespace

int most_pipelined_stages(const Experts& experts, const MoeConfig& config) {
  constexpr int other_bytes = 2048;
  const int stage_bytes = config.tile_k * (2 * 16 * config.waves * byte_size(experts.weight) +
                                           config.tile_tokens * byte_size(experts.operand));
  return (experts.target.shared_bytes - other_bytes) / stage_bytes;
}

BundleLaunch pipelined_launch(const Experts& experts, const Projection& projection, const MoeConfig& config) {
  return PipelinedProjection(experts, projection, config).build();
}

}  // namespace wavesmith::kernels::moe
