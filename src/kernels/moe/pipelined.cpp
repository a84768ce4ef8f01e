// A projection for many tokens on any chip, with any alignment. The weights are the A operand, so a lane's
// accumulator holds a gate beside its up projection.
#include <numeric>

#include <fmt/core.h>

#include "kernels/moe/operands.hpp"

namespace wavesmith::kernels::moe {
namespace {

constexpr int pipelined_threads = 256;

// Each wave has 16 rows of a half.
int pipelined_side(const Target& target) { return 16 * pipelined_threads / target.wave_size; }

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
      const auto run = [&](const StepBody& body) {
        pipeline.run({0, count_of(projection_.k, config_.tile_k)}, strips, body);
      };
      const RegisterTile results =
          operands_.finish(tile, experts_.multiplies_fp8() ? multiply_fp8(tile, pipeline, run)
                                                           : multiply(tile, pipeline, run));
      store_tile(b_, operands_.output_of(tile, tile.rows), {tile.column, 0}, results);
      b_.barrier();
    });
    return {
        b_.finish(), {fmt::format("min(most_tiles * {}, {}.resident_blocks)", columns, name_)}, arguments};
  }

 private:
  using Run = std::function<void(const StepBody&)>;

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

  [[nodiscard]] Value k_block(const Pipeline& pipeline) const {
    return quotient_of(pipeline.step(), weight_block / config_.tile_k);
  }

  [[nodiscard]] Value weight_scales(const ExpertTile& tile, int half, const RegisterTile& like,
                                    const Value& block) const {
    return along_axis(b_, like, Axis::row, [&](const Value& row) {
      const Value channel = operands_.first_channel(tile, half, side_) + row;
      return b_.load(operands_.block_scale(tile.expert, operands_.weight_row(half, channel), block));
    });
  }

  [[nodiscard]] std::array<RegisterTile, 2> multiply(const ExpertTile& tile, const Pipeline& pipeline,
                                                     const Run& run) const {
    std::array<Accumulator, 2> sums = {mma_.zeros(), mma_.zeros()};
    run([&](const std::vector<SharedTile>& tiles) {
      for (int half = 0; half < 2; ++half) {
        if (!widens_) {
          mma_.accumulate(sums[half], tiles[half], tiles[2]);
          continue;
        }
        const RegisterTile codes = load_shared(b_, tiles[half], mma_.operand());
        const Value weights = cast(codes.values, f32) * weight_scales(tile, half, codes, k_block(pipeline));
        mma_.accumulate(sums[half], codes.with(cast(weights, experts_.dtype)), tiles[2]);
      }
    });
    return {mma_.finish(sums[0]), mma_.finish(sums[1])};
  }

  // Each step's product is scaled, and added to a separate accumulator.
  [[nodiscard]] std::array<RegisterTile, 2> multiply_fp8(const ExpertTile& tile, const Pipeline& pipeline,
                                                         const Run& run) const {
    const RegisterTile zeros{mma_.layout(), {}, b_.constant(vector_of(f32, mma_.layout().slots()), 0)};
    std::array<Var, 2> sums = {b_.var(zeros.values), b_.var(zeros.values)};
    const TensorParam& scales = operands_.input_scales.value();
    run([&](const std::vector<SharedTile>& tiles) {
      const Value block = k_block(pipeline);
      const Value of_tokens = along_axis(b_, zeros, Axis::column, [&](const Value& row) {
        return b_.load(scales.data + b_.load(sources_ + row) * scales.strides[0] + block);
      });
      for (int half = 0; half < 2; ++half) {
        const Value factors = of_tokens * weight_scales(tile, half, zeros, block);
        Accumulator product = mma_.multiply(tiles[half], tiles[2]);
        sums[half] = fma(mma_.finish(product).values, factors, sums[half]);
      }
    });
    return {zeros.with(sums[0]), zeros.with(sums[1])};
  }

  const Experts& experts_;
  const Projection& projection_;
  const MoeConfig& config_;
  std::string name_ = "moe_" + projection_.name;
  int side_ = pipelined_side(experts_.target);
  bool widens_ = experts_.weight != experts_.operand;
  Builder b_{name_, experts_.target, {.threads = pipelined_threads}};
  Operands operands_{b_, experts_, projection_};
  TileList list_{b_, config_};
  Mma mma_{b_, experts_.operand, {side_, config_.tile_tokens, config_.tile_k}, {.whole_rows = widens_}};
  Value sources_ = b_.shared("source_rows", i32, config_.tile_tokens);  // Each row's place in the input.
};

}  // namespace

int most_pipelined_stages(const Experts& experts, const MoeConfig& config) {
  constexpr int other_bytes = 2048;
  const int stage_bytes = config.tile_k * (2 * pipelined_side(experts.target) * byte_size(experts.weight) +
                                           config.tile_tokens * byte_size(experts.operand));
  return (experts.target.shared_bytes - other_bytes) / stage_bytes;
}

BundleLaunch pipelined_launch(const Experts& experts, const Projection& projection, const MoeConfig& config) {
  return PipelinedProjection(experts, projection, config).build();
}

}  // namespace wavesmith::kernels::moe
