#include "kernels/quantized_linear/step_product.hpp"

#include "kernels/quantized_linear/codes.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/register_math.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith::kernels {

StepProduct::StepProduct(const Builder& b, const StreamProblem& problem, const StreamConfig& config,
                         const StreamSizes& sizes)
    : b_(b), problem_(problem), config_(config), sizes_(sizes) {
  for (int i = 0; i < config.tiles * atoms_; ++i) totals_.push_back(b.var(no_sums()));
}

Value StepProduct::no_sums() const { return b_.constant(vector_of(f32, 4), 0); }

// A lane's 8 elements of x for one run. Lanes beyond the block's tokens repeat those.
Value StepProduct::read_x(const Value& step_start, int atom, int run) const {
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

Value StepProduct::weights_of(const RowStep& loaded, int run) const {
  const Value words = slice(loaded.codes, run * run_words_, run_words_);
  if (layout_) {
    const StepScales scales(b_, *layout_, loaded.scales);
    return unpack_run(b_, *layout_, words, scales.zero_point(run / runs_per_group_), problem_.activation);
  }
  const Value elements = bitcast(words, vector_of(problem_.element, 8));
  return widen(b_, elements, problem_.activation);
}

Value StepProduct::add_product(const std::vector<Value>& weights, const Value& x, const Value& sums) const {
  const MatrixInstruction atom = *std::ranges::find_if(b_.target().matrix_instructions, [&](const auto& one) {
    return one.input == problem_.activation && one.m == 16;
  });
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
Value StepProduct::by_row(const std::vector<RowStep>& loaded, int tile,
                          const std::function<Value(const Value&)>& number) const {
  const Value low = number(loaded[tile * sizes_.lane_rows].scales);
  const Value high = is_mfma_ ? low : number(loaded[tile * 2 + 1].scales);
  return concat({low, low, high, high});
}

void StepProduct::multiply_step(const std::vector<RowStep>& loaded, const Value& step_start) {
  const bool has_scales = problem_.bits() < 16;
  for (int group = 0; group < PackedLayout::step / PackedLayout::run / runs_per_group_; ++group) {
    std::vector<Value> sums;
    for (const Var& total : totals_) sums.push_back(has_scales ? no_sums() : total.value());
    for (int run = group * runs_per_group_; run < (group + 1) * runs_per_group_; ++run) {
      std::vector<Value> x(atoms_);
      for (int atom = 0; atom < atoms_; ++atom) x[atom] = read_x(step_start, atom, run);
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
    for (int i = 0; i < std::ssize(sums); ++i) {
      totals_[i] = has_scales ? fma(sums[i], by_row(loaded, i / atoms_, scale), totals_[i]) : sums[i];
    }
  }
}

void StepProduct::finish_scaling() {
  if (problem_.bits() == 16) return;
  for (Var& total : totals_) total = compute_here(b_, total);
}

}  // namespace wavesmith::kernels
