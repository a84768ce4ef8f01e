#include "kernels/sample/row.hpp"

#include <cfloat>
#include <numbers>

#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
Value philox(std::array<Value, 4> x, const Value& key) {
  const Value low_key = cast(key, u32), high_key = cast(key >> 32, u32);
  for (std::uint32_t round = 0; round < 10; ++round) {
    const Value first = cast(x[0], u64) * 0xD2511F53U, second = cast(x[2], u64) * 0xCD9E8D57U;
    x = {cast(second >> 32, u32) ^ x[1] ^ (low_key + round * 0x9E3779B9U), cast(second, u32),
         cast(first >> 32, u32) ^ x[3] ^ (high_key + round * 0xBB67AE85U), cast(first, u32)};
  }
  return concat(x);
}

// +∞ becomes bf16's largest number for both 16-bit types, so that their logits have no low bits in f32.
Value made_ordinary(const Value& stored) {
  const float ceiling = stored.type().element == f32 ? FLT_MAX : 0x1.FEp127F;
  return min(max(cast(stored, f32), no_logit), ceiling);
}

Value folded(Value vector, const std::function<Value(Value, Value)>& combine) {
  for (int half = vector.type().length / 2; half > 0; half /= 2)
    vector = combine(slice(vector, 0, half), slice(vector, half, half));
  return vector;
}

}  // namespace

GroupSummary GroupSummary::unpack(const Value& packed) {
  return {packed[0], packed[1], packed[2], bitcast(packed[3], i32)};
}

Value GroupSummary::pack() const { return concat({largest, mass, score, bitcast(winner, f32)}); }

Value SampleParameters::Setting::of(const Builder& b, const Value& row, Scalar type) const {
  if (!tensor) return cast(number.empty() ? row : number, type);
  return cast(b.load(tensor->data + select(tensor->extents[0] == 1, 0, row * tensor->strides[0])), type);
}

SampleParameters::SampleParameters(const Builder& builder, const Specialization& spec)
    : b(builder),
      vector(spec.as<SampleSpec>().vector),
      logits(b.tensor_param("logits", {.element = spec.dtype("logits"),
                                       .alignment = vector * byte_size(spec.dtype("logits")),
                                       .extent_multiple = vector})),
      summaries(b.param("summaries", pointer_to(f32))),
      vocabulary(cast(logits.extents[1], i32)),
      groups(cast(ceil_div(cast(vocabulary, u32), group_size_on(b.target())), i32)) {
  const auto declare = [&](const std::string& name, Scalar type) {
    Setting setting;
    if (const std::string plural = name + "s"; spec.has(plural)) {
      setting.tensor = b.tensor_param(plural, {spec.dtype(plural), 1, std::nullopt});
    } else if (spec.has(name)) {
      setting.number = b.param(name, type);
    }
    return setting;
  };
  temperature = declare("temperature", f32);
  top_k = declare("top_k", i64);
  top_p = declare("top_p", f32);
  min_p = declare("min_p", f32);
  seed = declare("seed", i64);
  position = declare("position", i64);
}

SampledRow::SampledRow(const SampleParameters& in, const Value& row)
    : in_(in), row_(cast(row, i64)), logits_(in.logits.data + row_ * in.logits.strides[0]) {
  const Value temperature = in.temperature.of(in.b, row_, f32);
  const Value count = in.top_k.of(in.b, row_, i64);
  top_p = in.top_p.of(in.b, row_, f32);
  min_p = min(max(in.min_p.of(in.b, row_, f32), 0), 1);
  seed_ = cast(in.seed.of(in.b, row_, i64), u64);
  position_ = cast(in.position.of(in.b, row_, i64), u64);

  is_greedy = !(temperature > 0) || count == 1 || top_p <= 0;
  has_top_k = count > 0 && count < in.logits.extents[1];
  top_k = cast(count, i32);
  has_top_p = top_p < 1;
  // With a scale of neither 0 nor ∞, no product is NaN.
  scale_ = min(max(std::numbers::log2e_v<float> / temperature, FLT_MIN), FLT_MAX);
}

Value SampledRow::first_token(const Value& group) const {
  return group * group_size_on(in_.b.target()) + in_.b.lane_id() * tokens_per_lane;
}

Value SampledRow::load(const Value& first_token) const {
  std::vector<Value> parts;
  for (int i = 0; i < tokens_per_lane; i += in_.vector)
    parts.push_back(in_.b.load_if(first_token + i < in_.vocabulary, logits_ + first_token + i, in_.vector));
  return concat(parts);
}

Value SampledRow::clean(const Value& stored, const Value& first_token) const {
  std::vector<Value> parts;
  for (int i = 0; i < tokens_per_lane; i += in_.vector)
    parts.push_back(
        select(first_token + i < in_.vocabulary, made_ordinary(slice(stored, i, in_.vector)), no_logit));
  return concat(parts);
}

Value SampledRow::logit_of(const Value& token) const { return made_ordinary(in_.b.load(logits_ + token)); }

Value SampledRow::exponents(const Value& logits, const Value& largest) const {
  return (logits - max(largest, -FLT_MAX)) * scale_;
}

Value SampledRow::noise(const Value& first_token) const {
  std::vector<Value> words;
  for (int i = 0; i < tokens_per_lane / 4; ++i) {
    words.push_back(philox({(cast(first_token, u32) >> 2) + i, cast(position_, u32),
                            cast(position_ >> 32, u32), in_.b.constant(u32, 0)},
                           seed_));
  }
  // A uniform number strictly between 0 and 1 gives an exponential one, -ln(1 - u). The smallest win, and for
  // those 1 - u would lose most digits, so they take the series.
  const Value u = min(fma(cast(concat(words), f32), 0x1p-32F, 0x1p-33F), 1 - 0x1p-24F);
  const Value series = u * fma(u, fma(u, 1.0F / 3, 0.5F), 1.0F);
  return -fast_log2(select(u < 0x1p-5F, series, fast_log2(1 - u) * -std::numbers::ln2_v<float>));
}

Value SampledRow::summary_at(const Value& group) const {
  return in_.summaries + (row_ * in_.groups + group) * GroupSummary::words;
}

Value earlier_lanes(const Builder& b) { return (b.constant(u64, 1) << cast(b.lane_id(), u64)) - 1; }

Value largest_element(const Value& vector) {
  return folded(vector, [](const Value& x, const Value& y) { return max(x, y); });
}

Value sum_of_elements(const Value& vector) { return folded(vector, std::plus<>()); }

Value first_index_of(const Builder& b, const Value& vector, const Value& value) {
  Value index = b.constant(i32, vector.type().length - 1);
  for (int i = vector.type().length - 2; i >= 0; --i) index = select(vector[i] == value, i, index);
  return index;
}

}  // namespace wavesmith::kernels
