// Rotary position embedding (RoPE), with linear, Llama 3 and YaRN scaling. A block takes one token at a time:
// it works out that position's sines and cosines once, and then rotates every head.
#include <cmath>
#include <numbers>
#include <numeric>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

struct RopeSpec {
  std::int64_t head_dim = 0;
  std::int64_t pairs = 0;
  int vector = 1;  // Elements to an access.

  void fields(auto visit) {
    visit("head_dim", head_dim);
    visit("pairs", pairs);
    visit("vector", vector);
  }
};

Signature rope_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("position_dtype", {i32, i64});
  s.input("x", {"tokens", "heads", "head_dim"}, "dtype", "Queries or keys.").contiguous_rows();
  s.input("positions", {"tokens"}, "position_dtype", "Each token's position. Beyond ±2³¹ it gives NaN.");
  s.output("y", {"tokens", "heads", "head_dim"}, "dtype", "The result.")
      .contiguous_rows()
      .in_place_with({"x"});
  s.real("base", 10000, "Pair i is rotated by position · base^(−2i / rotary_dim) radians.")
      .within(1.001, 1e30);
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
  s.flag("batch_invariant", false, "Changes nothing, as a token's bits never depend on the other tokens.");
  s.define("rotated", "has_rotary_dim ? rotary_dim : head_dim");
  s.require("rotated % 2 == 0 && rotated <= head_dim && head_dim <= 4096",
            "\"rotary_dim\" must be even, and at most axis \"head_dim\" of \"x\", which is at most 4096; "
            "they are {rotated} and {head_dim}.");
  s.require("has_factor == !scaling_is_none", "\"scaling\" and \"factor\" go together.");
  s.require("has_original_length == (scaling_is_llama3 || scaling_is_yarn)",
            "\"original_length\" goes with the scalings llama3 and yarn, and both need it.");
  s.shardings = {{{"tokens"}}, {{"heads"}}};
  return s;
}

Specialization specialize_rope(const Call& call) {
  if (call.real("high_freq_factor") <= call.real("low_freq_factor") ||
      call.real("beta_fast") < call.real("beta_slow"))
    throw Error(
        "\"high_freq_factor\" must exceed \"low_freq_factor\", and \"beta_fast\" be at least \"beta_slow\".");
  RopeSpec spec{call.axis("head_dim"), call.axis("rotated") / 2};
  const int widest = std::min(call.row_alignment("x"), call.row_alignment("y")) / byte_size(call.dtype("x"));
  spec.vector = static_cast<int>(std::gcd(std::gcd(spec.head_dim, spec.pairs), std::max(widest, 1)));
  return {call, spec};
}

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

// In f32, the angle at position 100,000 would be wrong by 0.004. So whole turns are taken off in f64.
Value angle_of(const Builder& b, const Frequencies& frequencies, const Value& pair, const Value& position) {
  Value turns = b.constant(f64, 1 / full_turn);
  for (int bit = 1; bit < frequencies.pairs; bit *= 2)
    turns = select((pair & bit) != 0, turns * std::pow(frequencies.base, -bit / frequencies.pairs), turns);
  const auto clamp = [](const Value& share) { return min(max(share, 0.0), 1.0); };
  const Value total = cast(position, f64) * frequencies.scaled(cast(pair, f64), turns, clamp);
  return select(abs(cast(position, f64)) > 0x1p31, NAN, cast((total - round_even(total)) * full_turn, f32));
}

std::vector<BundleVariant> build_rope(const Target& target, const Specialization& given,
                                      const Settings& configuration) {
  const auto [head_dim, pairs, vector] = given.as<RopeSpec>();
  const Frequencies frequencies(given, pairs);
  const Scalar element = given.dtype("x");
  const bool is_interleaved = given.flag("interleaved");
  const int threads = configuration.get<int>("threads");
  const Builder b("rope", target, {.threads = threads});
  const TensorFormat format{.element = element, .rank = 3, .alignment = vector * byte_size(element)};
  const TensorParam x = b.tensor_param("x", format), y = b.tensor_param("y", format);
  const TensorParam positions = b.tensor_param("positions", {given.dtype("positions"), 1, std::nullopt});
  const Value cosines = b.shared("cosines", f32, std::max<std::int64_t>(pairs, 1));
  const Value sines = b.shared("sines", f32, std::max<std::int64_t>(pairs, 1));

  b.for_range(
      cast(b.block_id(), i64), x.extents[0], cast(b.grid_size(), i64),
      [&, pairs = pairs, vector = vector, head_dim = head_dim](const Value& token) {
        const Value position = b.load(positions.data + token * positions.strides[0]);
        b.for_range(b.thread_id(), pairs, threads, [&](const Value& pair) {
          const Value angle = angle_of(b, frequencies, pair, position);
          b.store(cosines + pair, cos(angle));
          b.store(sines + pair, sin(angle));
        });
        b.barrier();
        // A thread reads all that it writes, and nothing else, so y may be x.
        const auto for_each_vector = [&](std::int64_t elements, const auto& body) {
          if (elements == 0) return;
          b.for_range(
              cast(b.thread_id(), i64), x.extents[1] * (elements / vector), threads, [&](const Value& index) {
                const auto head_of = [&](const TensorParam& tensor) {
                  return tensor.data +
                         (token * tensor.strides[0] + index / (elements / vector) * tensor.strides[1]);
                };
                body(head_of(x), head_of(y), cast(index % (elements / vector), i32) * vector);
              });
        };
        for_each_vector(pairs, [&](const Value& from, const Value& to, const Value& pair) {
          const Value low = is_interleaved ? 2 * pair : pair, high = low + (is_interleaved ? vector : pairs);
          const Value both = cast(concat({b.load(from + low, vector), b.load(from + high, vector)}), f32);
          const Value cosine = b.load(cosines + pair, vector), sine = b.load(sines + pair, vector);
          std::vector<Value> rotated(2 * vector);
          for (int i = 0; i < vector; ++i) {
            const int first = is_interleaved ? 2 * i : i, second = first + (is_interleaved ? 1 : vector);
            rotated[first] = fma(both[first], cosine[i], -(both[second] * sine[i]));
            rotated[second] = fma(both[second], cosine[i], both[first] * sine[i]);
          }
          const Value result = cast(concat(rotated) * frequencies.gain, element);
          b.store(to + low, slice(result, 0, vector));
          b.store(to + high, slice(result, vector, vector));
        });
        for_each_vector(head_dim - 2 * pairs, [&](const Value& from, const Value& to, const Value& column) {
          b.store(to + (2 * pairs + column), b.load(from + (2 * pairs + column), vector));
        });
        b.barrier();
      });
  return {{.name = "usual", .launches = {{b.finish(), {"min(tokens, 1048576)"}}}}};
}

void compare_rope(const Call& call, Comparison& comparison) {
  const std::int64_t pairs = call.axis("rotated") / 2, head_dim = call.axis("head_dim");
  const Frequencies frequencies(call, pairs);
  const bool is_interleaved = call.flag("interleaved");
  const auto chosen =
      comparison.choose({call.axis("tokens"), call.axis("heads")}, 100.0 * static_cast<double>(head_dim));
  for (const std::int64_t token : chosen[0]) {
    for (const std::int64_t head : chosen[1]) {
      const std::vector<double> x = comparison.input("x").row({token, head});
      for (std::int64_t i = 0; i < pairs; ++i) {
        const long double pair = i, turns = std::pow(frequencies.base, -pair / frequencies.pairs) / full_turn;
        const double position = comparison.input("positions")(token);
        const long double angle =
            (std::abs(position) > 0x1p31 ? NAN : position) * full_turn *
            frequencies.scaled(pair, turns, [](long double share) { return std::clamp(share, 0.0L, 1.0L); });
        const std::int64_t first = is_interleaved ? 2 * i : i, second = first + (is_interleaved ? 1 : pairs);
        const long double u = x[first] * frequencies.gain, v = x[second] * frequencies.gain;
        const long double error =
            (std::abs(u) + std::abs(v)) * (0x1p-21 + 0x1p-48 * std::abs(angle)) + 0x1p-148;
        comparison.expect("y", {token, head, first}, {u * std::cos(angle) - v * std::sin(angle), error});
        comparison.expect("y", {token, head, second}, {v * std::cos(angle) + u * std::sin(angle), error});
      }
      for (std::int64_t i = 2 * pairs; i < head_dim; ++i) comparison.expect("y", {token, head, i}, {x[i]});
    }
  }
}

std::optional<std::vector<double>> generate_positions(const Call& call, std::string_view input,
                                                      std::mt19937_64& random) {
  if (input != "positions") return std::nullopt;
  std::vector<double> positions(call.axis("tokens"));
  for (double& position : positions) position = static_cast<double>(random() % (1 << 20));
  return positions;
}

Operator define_rope() {
  return {
      .name = "rope",
      .description =
          "Rotary position embedding: each pair of a head's elements turns by an angle that grows with the "
          "token's position.",
      .signature = rope_signature(),
      .specialize = specialize_rope,
      .implementations = {{.name = "block for each token",
                           .rank = among({"threads=256", "threads=128", "threads=512"}),
                           .build = build_rope}},
      .reference = {
          .compute = compare_rope,
          .samples =
              {"tokens=5 heads=4 head_dim=128",
               "tokens=3 heads=3 head_dim=22 rotary_dim=10 interleaved=1 dtype=f32 position_dtype=i64",
               "tokens=4 heads=2 head_dim=64 rotary_dim=32 interleaved=1 dtype=f16 scaling=linear factor=4",
               "tokens=4 heads=2 head_dim=128 base=500000 scaling=llama3 factor=8 original_length=8192",
               ("tokens=4 heads=2 head_dim=64 base=150000 scaling=yarn factor=32 original_length=4096 "
                "truncate=0")},
          .generate = generate_positions,
          .flops = [](const Call& call) {
            return 3.0 * static_cast<double>(call.axis("tokens") * call.axis("heads") * call.axis("rotated"));
          }}};
}

const OperatorRegistration rope_registration("rope", define_rope);

}  // namespace
}  // namespace wavesmith::kernels
