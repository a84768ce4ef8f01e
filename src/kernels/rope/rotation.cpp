#include "kernels/rope/rotation.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

// Scaling divides some share of each pair's frequency by the factor. The share is a line, clamped to [0, 1],
// in the pair's index for YaRN and in its turns for each position for Llama 3.
struct Frequencies {
  Frequencies(const Bindings& given, std::int64_t pair_count)
      : pairs(static_cast<double>(pair_count)), base(given.real("base")) {
    const std::string& scaling = given.choice("scaling");
    if (scaling != "none") factor = given.real("factor");
    const double length =
        given.has("original_length") ? static_cast<double>(given.integer("original_length")) : 0;
    if (scaling == "llama3") {
      const double width = given.real("high_freq_factor") - given.real("low_freq_factor");
      share_at_zero = given.real("high_freq_factor") / width;
      share_per_turn = -length / width;
    } else if (scaling == "yarn") {
      const auto pair_with = [&](const char* turns) {
        return pairs * std::log(length / (given.real(turns) * full_turn)) / std::log(base);
      };
      const bool truncates = given.flag("truncate");
      const double first =
          std::max(truncates ? std::floor(pair_with("beta_fast")) : pair_with("beta_fast"), 0.0);
      const double last =
          std::min(truncates ? std::ceil(pair_with("beta_slow")) : pair_with("beta_slow"), 2 * pairs - 1);
      share_per_pair = 1 / (last == first ? 0.001 : last - first);
      share_at_zero = -first * share_per_pair;
      gain = 1 + std::log(std::max(factor, 1.0)) / 10;
    }
    if (given.has("attention_factor")) gain = given.real("attention_factor");
  }

  // Turns for each position, on the host or on the device.
  template <typename Number>
  [[nodiscard]] Number scaled(const Number& pair, const Number& turns, const auto& clamp) const {
    return turns *
           (1.0 + clamp(share_at_zero + pair * share_per_pair + turns * share_per_turn) * (1 / factor - 1));
  }

  double pairs, base;
  double factor = 1, gain = 1;
  double share_at_zero = 1, share_per_pair = 0, share_per_turn = 0;
};

Value turns_per_position(const Builder& b, const Frequencies& frequencies, const Value& pair) {
  Value turns = b.constant(f64, 1 / full_turn);
  for (int bit = 1; bit < frequencies.pairs; bit *= 2)
    turns = select((pair & bit) != 0, turns * std::pow(frequencies.base, -bit / frequencies.pairs), turns);
  const auto clamp = [](const Value& share) { return min(max(share, 0.0), 1.0); };
  return frequencies.scaled(cast(pair, f64), turns, clamp);
}

// In f32, the angle at position 100,000 would be wrong by 0.004. So whole turns are taken off in f64.
Value angle_at(const Value& position, const Value& turns) {
  const Value total = cast(position, f64) * turns;
  return select(abs(cast(position, f64)) > 0x1p31, NAN, cast((total - round_even(total)) * full_turn, f32));
}

// Taylor's series of sin(x) / x for `first` = 2, or of cos(x) for 1. It has f32's accuracy up to π / 2.
Value series(const Value& square, int first) {
  constexpr int terms = 6;
  const auto ratio = [&](int term) {
    return square * (-1.0 / ((first + 2 * term) * (first + 2 * term + 1)));
  };
  Value sum = ratio(terms - 1) + 1.0F;
  for (int term = terms - 2; term >= 0; --term) sum = fma(sum, ratio(term), 1.0F);
  return sum;
}

}  // namespace

void declare_rotation(Signature& s, std::optional<double> usual_base) {
  s.real("base", usual_base,
         std::string(usual_base ? "" : "Turns RoPE on. ") +
             "Pair i is rotated by position · base^(−2i / rotary_dim) radians.")
      .within(1.001, 1e30);
  const std::size_t after_base = s.declarations.size();
  s.integer("rotary_dim", {}, "How many leading elements of a head rotate. By default all do.")
      .within(2, 4096);
  s.flag("interleaved", false,
         "Pairs are adjacent, as in GPT-J, instead of rotary_dim / 2 apart, as in Llama.");
  s.choice("scaling", {"none", "linear", "llama3", "yarn"}, "The frequency scaling for long contexts.");
  s.real("factor", {}, "The scaling factor, which divides the low frequencies.").within(1e-6, 1e12);
  s.integer("original_length", {}, "For llama3 and yarn, the context length in training.").within(1, 0x1p53);
  s.real("low_freq_factor", 1, "For llama3, pairs with fewer turns in that length are scaled.")
      .within(0, 1e12);
  s.real("high_freq_factor", 4, "For llama3, pairs with more turns than this are not.").within(0, 1e12);
  s.real("beta_slow", 1, "For yarn, pairs with fewer turns in that length are scaled.").within(1e-6, 1e12);
  s.real("beta_fast", 32, "For yarn, pairs with more turns than this are not.").within(1e-6, 1e12);
  s.flag("truncate", true, "For yarn, the ramp between those two starts and ends at whole pairs.");
  s.real("attention_factor", {}, "Multiplies each pair. For yarn the default is 1 + ln(factor) / 10.")
      .within(0, 1e12);
  for (std::size_t i = after_base; !usual_base && i < s.declarations.size(); ++i)
    s.declarations[i].only_with("base");
  s.require("has_factor == !scaling_is_none", "\"scaling\" and \"factor\" go together.");
  s.require("has_original_length == (scaling_is_llama3 || scaling_is_yarn)",
            "\"original_length\" goes with the scalings llama3 and yarn, and both need it.");
}

void check_rotation(const Call& call) {
  if (call.real("high_freq_factor") <= call.real("low_freq_factor") ||
      call.real("beta_fast") < call.real("beta_slow"))
    throw Error(
        "\"high_freq_factor\" must exceed \"low_freq_factor\", and \"beta_fast\" be at least \"beta_slow\".");
}

RotationTable::RotationTable(const Builder& b, const Bindings& given, std::int64_t pairs, int vector)
    : b_(b),
      given_(given),
      pairs_(pairs),
      vector_(vector),
      is_interleaved_(given.flag("interleaved")),
      cosines_(b.shared("cosines", f32, std::max<std::int64_t>(pairs, 1))),
      sines_(b.shared("sines", f32, std::max<std::int64_t>(pairs, 1))) {}

void RotationTable::fill(const Value& position) const {
  b_.for_range(b_.thread_id(), pairs_, b_.options().threads, [&](const Value& pair) {
    const Value angle = angle_at(position, turns_per_position(b_, Frequencies(given_, pairs_), pair));
    b_.store(cosines_ + pair, cos(angle));
    b_.store(sines_ + pair, sin(angle));
  });
  b_.barrier_keeping_copies();
}

std::pair<Value, Value> RotationTable::columns_of(const Value& pair) const {
  const Value low = is_interleaved_ ? 2 * pair : pair;
  return {low, low + (is_interleaved_ ? vector_ : pairs_)};
}

Value RotationTable::rotate(const Value& both, const Value& pair) const {
  const Value x = cast(both, f32);
  const Value cosine = b_.load(cosines_ + pair, vector_), sine = b_.load(sines_ + pair, vector_);
  std::vector<Value> rotated(x.type().length);
  for (int i = 0; i < vector_; ++i) {
    const int first = is_interleaved_ ? 2 * i : i, second = first + (is_interleaved_ ? 1 : vector_);
    rotated[first] = fma(x[first], cosine[i], -(x[second] * sine[i]));
    rotated[second] = fma(x[second], cosine[i], x[first] * sine[i]);
  }
  return concat(rotated) * Frequencies(given_, pairs_).gain;
}

Value frequency_of(const Builder& b, const Bindings& given, std::int64_t pairs, const Value& pair) {
  return turns_per_position(b, Frequencies(given, pairs), pair);
}

// `sin` and `cos` take any angle, and are five times as long.
Value rotate_pair(const Bindings& given, const Value& frequency, const Value& position, const Value& both) {
  const Value half = angle_at(position, frequency) * 0.5F;
  const Value half_sine = half * series(half * half, 2), half_cosine = series(half * half, 1);
  const Value sine = 2 * half_sine * half_cosine,
              cosine = (half_cosine - half_sine) * (half_cosine + half_sine);
  return concat({fma(both[0], cosine, -(both[1] * sine)), fma(both[1], cosine, both[0] * sine)}) *
         Frequencies(given, 1).gain;
}

std::vector<Expected> rotated_exactly(const Call& call, const std::vector<double>& head, double position,
                                      std::int64_t first_column) {
  std::vector<Expected> result;
  result.reserve(head.size());
  for (const double element : head) result.push_back({element});
  const std::int64_t pairs = call.axis("rotated") / 2;
  if (pairs == 0) return result;
  const Frequencies frequencies(call, pairs);
  const bool is_interleaved = call.flag("interleaved");
  for (std::int64_t i = 0; i < pairs; ++i) {
    const long double pair = i, turns = std::pow(frequencies.base, -pair / frequencies.pairs) / full_turn;
    const long double angle =
        (std::abs(position) > 0x1p31 ? NAN : position) * full_turn *
        frequencies.scaled(pair, turns, [](long double share) { return std::clamp(share, 0.0L, 1.0L); });
    const std::int64_t first = first_column + (is_interleaved ? 2 * i : i);
    const std::int64_t second = first + (is_interleaved ? 1 : pairs);
    const long double u = head[first] * frequencies.gain, v = head[second] * frequencies.gain;
    const long double error = (std::abs(u) + std::abs(v)) * (0x1p-21 + 0x1p-48 * std::abs(angle)) + 0x1p-148;
    result[first] = {u * std::cos(angle) - v * std::sin(angle), error};
    result[second] = {v * std::cos(angle) + u * std::sin(angle), error};
  }
  return result;
}

std::vector<Expected> rotated_exactly(const Call& call, const std::vector<Expected>& head, double position) {
  std::vector<double> values(head.size());
  std::ranges::transform(head, values.begin(),
                         [](const Expected& one) { return static_cast<double>(one.value); });
  std::vector<Expected> result = rotated_exactly(call, values, position);
  const std::int64_t pairs = call.axis("rotated") / 2;
  for (std::int64_t i = 0; i < std::ssize(head); ++i) {
    if (i >= 2 * pairs) {
      result[i].error = head[i].error;
    } else {
      const std::int64_t other = call.flag("interleaved") ? i ^ 1 : (i + pairs) % (2 * pairs);
      result[i].error += (head[i].error + head[other].error) * Frequencies(call, pairs).gain;
    }
  }
  return result;
}

}  // namespace wavesmith::kernels
