// A wave quantises one group of as many rows as share a word of zero points. It reads the group twice: for
// its range, and then for the codes.
#include <cmath>

#include "kernels/quantize_weights/definition.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {
namespace {

class WeightQuantizerKernel {
 public:
  WeightQuantizerKernel(const Target& target, const Specialization& spec, int threads)
      : rounding_(spec),
        has_whole_vectors_(spec.as<WeightQuantizerSpec>().has_whole_vectors),
        wave_rows_(32 / rounding_.bits),
        row_lanes_(target.wave_size / wave_rows_),
        b_("quantize_weights", target, {.threads = threads}),
        weight_(b_.tensor_param("weight", has_whole_vectors_
                                              ? TensorFormat{spec.dtype("weight"), 3, -1, 16, 8}
                                              : TensorFormat{spec.dtype("weight"), 3, std::nullopt})),
        qweight_(b_.tensor_param("qweight", {spec.dtype("qweight"), 3})),
        scales_(b_.tensor_param("scales", {rounding_.scale_type, 3, std::nullopt})) {
    if (rounding_.has_zero_points) qzeros_ = b_.tensor_param("qzeros", {i32, 3, std::nullopt});
  }

  [[nodiscard]] int waves() const { return b_.options().threads / b_.target().wave_size; }
  [[nodiscard]] int wave_rows() const { return wave_rows_; }

  [[nodiscard]] Kernel record() const {
    const Value k = weight_.extents[2], groups = scales_.extents[2];
    const Value row_sets = ceil_div(weight_.extents[1], wave_rows_);
    const Value size = rounding_.group_size == 0 ? k : b_.constant(i64, rounding_.group_size);
    b_.for_range(cast(b_.block_id(), i64) * waves() + b_.wave_id(), weight_.extents[0] * row_sets * groups,
                 cast(b_.grid_size(), i64) * waves(), [&](const Value& task) {
                   const Value index = task % groups, row_set = task / groups % row_sets;
                   const Value row = row_set * wave_rows_ + b_.lane_id() / row_lanes_;
                   const Value exists = row < weight_.extents[1];
                   const Group group{task / groups / row_sets,
                                     row,
                                     index,
                                     exists,
                                     index * size,
                                     select(exists, min((index + 1) * size, k), 0)};
                   if (rounding_.is_mxfp4) {
                     round_to_mxfp4(group);
                   } else {
                     round_to_integers(group);
                   }
                 });
    return b_.finish();
  }

 private:
  struct Group {
    Value expert;
    Value row;
    Value index;
    Value exists;
    Value begin;
    Value end;
  };

  [[nodiscard]] static Value at(const TensorParam& tensor, const Value& expert, const Value& row,
                                const Value& column) {
    return tensor.data + (expert * tensor.strides[0] + row * tensor.strides[1] + column * tensor.strides[2]);
  }

  // Gives the body this lane's weights, 8 at a time, in f32. Those past K are 0.
  void for_each_vector(const Group& group,
                       const std::function<void(const Value& first, const Value& weights)>& body) const {
    b_.for_range(
        group.begin + b_.lane_id() % row_lanes_ * 8, group.end, row_lanes_ * 8, [&](const Value& first) {
          std::vector<Value> parts;
          for (int i = 0; i < 8; i += has_whole_vectors_ ? 8 : 1) {
            const Value from = at(weight_, group.expert, group.row, first + i);
            parts.push_back(has_whole_vectors_ ? b_.load(from, 8) : b_.load_if(first + i < group.end, from));
          }
          body(first, cast(concat(parts), f32));
        });
  }

  // The least and the greatest of 0 and the weights. A NaN counts as +∞, since `max` would skip it.
  [[nodiscard]] std::pair<Value, Value> range_of(const Group& group) const {
    Var low = b_.var(b_.constant(f32, 0)), high = b_.var(b_.constant(f32, 0));
    for_each_vector(group, [&](const Value&, const Value& weights) {
      for (int i = 0; i < 8; ++i) {
        low = min(low, weights[i]);
        high = max(high, select(isnan(weights[i]), INFINITY, weights[i]));
      }
    });
    for (int distance = 1; distance < row_lanes_; distance *= 2) {
      low = min(low, shuffle_xor(low, distance));
      high = max(high, shuffle_xor(high, distance));
    }
    return {low, high};
  }

  void store_scale(const Group& group, const Value& scale) const {
    b_.store_if(group.exists && b_.lane_id() % row_lanes_ == 0,
                at(scales_, group.expert, group.row, group.index), scale);
  }

  void round_to_mxfp4(const Group& group) const {
    const auto [low, high] = range_of(group);
    const Value bits = bitcast(max(abs(low), high), i32);
    // The least power of two that brings the largest weight within 6, which is 1.5 · 2².
    const Value exponent = max(((bits >> 23) - 2) + cast((bits & 0x7FFFFF) > 0x400000, i32), 0);
    const Value is_finite = bits < 0x7F800000;
    store_scale(group, cast(select(is_finite, exponent, 255), u8));
    const Value factor = select(is_finite, bitcast((254 - exponent) << 23, f32), NAN);
    for_each_vector(group, [&](const Value& first, const Value& weights) {
      const Value codes = pack4(weights * factor, Format4::e2m1);
      for (int i = 0; i < 4; ++i) b_.store(at(qweight_, group.expert, group.row, first / 2 + i), codes[i]);
    });
  }

  void round_to_integers(const Group& group) const {
    const int bits = rounding_.bits, largest = rounding_.largest_code();
    const auto [low, high] = range_of(group);
    const Value half_range = qzeros_ ? high * 0.5F - low * 0.5F : max(abs(low), high);
    const Value rounded =
        cast(max(half_range / (0.5 * largest), rounding_.least_scale()), rounding_.scale_type);
    const Value scale = select(isinf(rounded), NAN, cast(rounded, f32));
    store_scale(group, cast(scale, rounding_.scale_type));
    // `max` turns a NaN into 0.
    const auto code_of = [&](const Value& steps) { return min(max(steps, 0), largest); };
    const Value zero = qzeros_ ? code_of(round_even(abs(low) / scale)) : b_.constant(f32, 1 << (bits - 1));
    if (qzeros_) {
      Value word = cast(zero, i32) << (b_.lane_id() / row_lanes_ * bits);
      for (int distance = row_lanes_; distance < b_.target().wave_size; distance *= 2)
        word = word | shuffle_xor(word, distance);
      b_.store_if(b_.lane_id() == 0, at(*qzeros_, group.expert, group.row / wave_rows_, group.index), word);
    }
    for_each_vector(group, [&](const Value& first, const Value& weights) {
      const Value codes = cast(code_of(round_even(weights / scale) + zero), i32);
      const int per_word = 32 / bits;
      for (int start = 0; start < 8; start += per_word) {
        Value word = b_.constant(i32, 0);
        for (int i = start; i < start + per_word; ++i) {
          const Value code = has_whole_vectors_ ? codes[i] : select(first + i < group.end, codes[i], 0);
          word = word | code << ((i - start) * bits);
        }
        b_.store_if(first + start < group.end,
                    at(qweight_, group.expert, group.row, (first + start) / per_word), word);
      }
    });
  }

  WeightRounding rounding_;
  bool has_whole_vectors_;
  int wave_rows_;
  int row_lanes_;
  Builder b_;
  TensorParam weight_;
  TensorParam qweight_;
  TensorParam scales_;
  std::optional<TensorParam> qzeros_;
};

}  // namespace

std::vector<BundleVariant> build_weight_quantizer(const Target& target, const Specialization& spec,
                                                  const Settings& configuration) {
  const WeightQuantizerKernel kernel(target, spec, configuration.get<int>("threads"));
  const Formula tasks = "experts * ceil_div(n, " + std::to_string(kernel.wave_rows()) + ") * groups";
  const Formula blocks = "min(ceil_div(" + tasks + ", " + std::to_string(kernel.waves()) + "), 1048576)";
  return {{.name = "usual", .launches = {{kernel.record(), {blocks}}}}};
}

}  // namespace wavesmith::kernels
