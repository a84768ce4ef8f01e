// From a tile's sums to C's elements: scales, alpha, the bias, beta and the user's epilogue.
#include <map>

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

int along(Axis axis, Cell<int> cell) { return axis == Axis::row ? cell.row : cell.column; }

// The row or the column of this thread's first element of a tile.
Value first_index(const Builder& b, const Piece& piece, const RegisterTile& tile, Axis axis) {
  const Cell<Value> own = tile.layout.element_at(tile.team.thread(b), b.constant(i32, 0));
  const Shape shape = tile.layout.shape();
  return axis == Axis::row ? piece.first_row + piece.row * shape.rows + own.row
                           : piece.column * shape.columns + own.column;
}

// A vector with `value_at(distance)` for each slot, by how far along an axis it lies from the thread's first.
// Slots within the same `granule` share one value.
Value for_each_slot(const RegisterTile& tile, Axis axis, int granule,
                    const std::function<Value(int distance)>& value_at) {
  std::map<int, Value> known;
  std::vector<Value> values;
  for (int slot = tile.first_slot; slot < tile.first_slot + tile.slots(); ++slot) {
    const int distance = along(axis, tile.layout.element_at(0, slot)) / granule;
    Value& value = known[distance];
    if (value.empty()) value = value_at(distance);
    values.push_back(value);
  }
  return concat(values);
}

TensorFormat scales_format(Scaling scaling) {
  return {.element = is_mx(scaling) ? u8 : f32, .rank = 3, .contiguous_axis = std::nullopt};
}

}  // namespace

Output::Output(const Builder& b, const GemmSpec& spec, bool applies_epilogue, const Value& depth,
               const Embedding& embedding)
    : c(operand_param(b, "c", applies_epilogue ? spec.c : parts_format, applies_epilogue && embedding.c)),
      b_(b),
      spec_(spec),
      applies_epilogue_(applies_epilogue),
      has_bias_for_each_batch_(spec.grouped || embedding.has_bias_for_each_batch),
      depth_(depth) {
  if (spec.a_scaling != Scaling::none) a_scales = b.tensor_param("a_scales", scales_format(spec.a_scaling));
  if (spec.b_scaling != Scaling::none) w_scales = b.tensor_param("b_scales", scales_format(spec.b_scaling));
  if (!applies_epilogue) return;
  if (embedding.c) implicit_ = embedding.c(b);
  bias_ = b.param("bias", pointer_to(spec.bias.value_or(f32)));
  alpha_ = b.param("alpha", spec.accumulator());
  beta_ = b.param("beta", spec.accumulator());
  for (const TensorFormat& format : spec.inputs)
    inputs_.push_back(b.tensor_param(fmt::format("input{}", inputs_.size()), format));
}

Value Output::unless_alpha_is_zero(const Value& count) const {
  return applies_epilogue_ ? select(alpha_ == 0, 0, count) : count;
}

MatrixView Output::view_of(const TensorParam& tensor, const Piece& piece) const {
  if (!spec_.grouped) return gemm_view(b_, tensor);
  // The next group's rows are another block's.
  TensorParam group = tensor;
  group.data = tensor.data + cast(piece.first_row, i64) * tensor.strides[1];
  group.extents[1] = cast(piece.rows, i64);
  if (group.format.contiguous_axis == 1) {
    group.format.alignment = byte_size(group.format.element);
    group.format.extent_multiple = 1;
  }
  return gemm_view(b_, group);
}

Value Output::first_scale(Side side, const Piece& piece, const Operand& k_block) const {
  const bool of_a = side == Side::a;
  const TensorParam& scales = of_a ? *a_scales : *w_scales;
  return scales.data + (cast(of_a ? piece.a_batch : piece.w_batch, i64) * scales.strides[0] +
                        cast(b_.constant(i32, k_block), i64) * scales.strides[of_a ? 2 : 1]);
}

Value Output::scale_at(Side side, const Piece& piece, const Value& index, const Value& k_block) const {
  const bool of_a = side == Side::a;
  const TensorParam& scales = of_a ? *a_scales : *w_scales;
  const int own_axis = of_a ? 1 : 2;
  const int granule = (of_a ? spec_.a_scaling : spec_.b_scaling) == Scaling::block ? scale_block : 1;
  const Value kept = min(quotient_of(index, granule), cast(scales.extents[own_axis], i32) - 1);
  return b_.load(first_scale(side, piece, k_block) + cast(kept, i64) * scales.strides[own_axis]);
}

Value Output::scales_of(Side side, const Piece& piece, const RegisterTile& like, const Value& shift,
                        const Operand& k_block) const {
  const bool of_a = side == Side::a;
  const Scaling scaling = of_a ? spec_.a_scaling : spec_.b_scaling;
  const TensorParam& scales = of_a ? *a_scales : *w_scales;
  const int own_axis = of_a ? 1 : 2;
  const Value start = first_scale(side, piece, k_block);
  if (scaling == Scaling::tensor) return cast(b_.load(start), spec_.accumulator());
  const Axis axis = of_a ? Axis::row : Axis::column;
  const int granule = scaling == Scaling::block ? scale_block : 1;
  const Value own = first_index(b_, piece, like, axis) + shift;
  const Value first = quotient_of(own, granule);
  const Value last = cast(scales.extents[own_axis], i32) - 1;
  const auto scale_at = [&](int distance) {
    return cast(b_.load(start + cast(min(first + distance, last), i64) * scales.strides[own_axis]),
                spec_.accumulator());
  };
  if (of_a || !straddles_scale_blocks(spec_)) return for_each_slot(like, axis, granule, scale_at);
  // Half a tile is no wider than a block, so it meets two at most.
  const std::array<Value, 2> pair = {scale_at(0), scale_at(1)};
  const Value in_first = scale_block - (own & (scale_block - 1));
  return for_each_slot(like, axis, 1,
                       [&](int distance) { return select(distance < in_first, pair[0], pair[1]); });
}

Value Output::step_scales(const Piece& piece, const RegisterTile& like, const Value& w_shift,
                          const Value& k_block) const {
  Value scales;
  if (varies_along_k(spec_.a_scaling)) scales = scales_of(Side::a, piece, like, b_.constant(i32, 0), k_block);
  if (!varies_along_k(spec_.b_scaling)) return scales;
  const Value of_w = scales_of(Side::b, piece, like, w_shift, k_block);
  return scales.empty() ? of_w : scales * of_w;
}

Value Output::linear_part(const Piece& piece, const RegisterTile& sums, const Value& w_shift) const {
  const auto is_constant_along_k = [](Scaling scaling) {
    return scaling != Scaling::none && !varies_along_k(scaling);
  };
  // The bias is loaded first, so that it is on its way while the scales are.
  const Value bias = spec_.bias ? bias_of(piece, sums, w_shift) : Value();
  Value factor = alpha_;
  if (is_constant_along_k(spec_.a_scaling))
    factor = factor * scales_of(Side::a, piece, sums, b_.constant(i32, 0), 0);
  const auto with_w_scales = [&] {
    return is_constant_along_k(spec_.b_scaling) ? factor * scales_of(Side::b, piece, sums, w_shift, 0)
                                                : factor;
  };
  // Where alpha or K is 0 the sums are 0, and no infinite or NaN factor may turn them into NaN. If the
  // factors differ from column to column, a branch costs less than masking each.
  const Value has_product = depth_ != 0 && alpha_ != 0;
  Var x = b_.var(sums.values);
  if (spec_.b_scaling == Scaling::row) {
    b_.when(has_product, [&] { x *= with_w_scales(); });
  } else if (b_.target().has(Feature::scalar_registers) && !is_constant_along_k(spec_.a_scaling) &&
             !is_constant_along_k(spec_.b_scaling)) {
    // Alpha is usually 1, and a scalar branch costs less than the products.
    b_.when(has_product && alpha_ != 1, [&] { x *= alpha_; });
  } else {
    x *= select(has_product, with_w_scales(), 0);
  }
  return bias.empty() ? x.value() : x + bias;
}

Value Output::bias_of(const Piece& piece, const RegisterTile& sums, const Value& w_shift) const {
  const Value first = first_index(b_, piece, sums, Axis::column);
  const Value n = c.extents[2] * (spec_.epilogue.gated ? 2 : 1);
  const Value start = bias_ +
                      (has_bias_for_each_batch_ ? cast(piece.w_batch, i64) * n : b_.constant(i64, 0)) +
                      w_shift + first;
  const Value left = cast(c.extents[2], i32) - first;
  return for_each_slot(sums, Axis::column, 1, [&](int distance) {
    return cast(b_.load_if(distance < left, start + distance), spec_.accumulator());
  });
}

RegisterTile Output::finish(const Piece& piece, const RegisterTile& sums, const Value& up) const {
  if (!applies_epilogue_ || spec_.c.element == i32) return sums;
  const auto read = [&](const TensorParam& tensor) {
    return cast(load_tile(b_, view_of(tensor, piece), {piece.row, piece.column, piece.c_batch}, sums).values,
                spec_.accumulator());
  };
  Var x = b_.var(linear_part(piece, sums, b_.constant(i32, 0)));
  // With a beta of 0, C may hold anything, NaN too.
  if (spec_.reads_c) b_.when(beta_ != 0, [&] { x = fma(read(c), beta_, x); });
  if (!spec_.epilogue.function) return cast(sums.with(x), spec_.c.element);

  const auto indices = [&](Axis axis) {
    const Value first = first_index(b_, piece, sums, axis);
    return for_each_slot(sums, axis, 1, [&](int distance) { return first + distance; });
  };
  EpilogueValues values{.b = b_, .x = x, .row = indices(Axis::row), .column = indices(Axis::column)};
  if (spec_.epilogue.gated) values.up = linear_part(piece, sums.with(up), cast(c.extents[2], i32));
  for (const TensorParam& input : inputs_) values.inputs.push_back(read(input));
  const Value result = [&] {
    const SourceScope users_own_lines(b_, std::nullopt);
    return spec_.epilogue.function(values);
  }();
  if (result.empty() || !result.type().is_number() || result.type().length != sums.slots()) {
    throw Error(fmt::format("the epilogue must give a vector as long as `x`, which is {}; it gave {}.",
                            x.value().type().to_string(),
                            result.empty() ? "nothing" : result.type().to_string()));
  }
  return cast(sums.with(result), spec_.c.element);
}

}  // namespace wavesmith::kernels
