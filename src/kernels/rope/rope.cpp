// Rotary position embedding (RoPE), with linear, Llama 3 and YaRN scaling. A block takes one token at a time:
// it works out that position's sines and cosines once, and then rotates every head. The gradient is the same
// with the opposite angles.
#include <numeric>

#include "kernels/rope/rotation.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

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

struct RopeDirection {
  const char* name;
  const char* description;
  const char *input, *input_description;
  const char *output, *output_description;
  double sign;
};

constexpr RopeDirection rope_forward{
    "rope",
    "Rotary position embedding: each pair of a head's elements turns by an angle that grows with the token's "
    "position.",
    "x",
    "Queries or keys.",
    "y",
    "The result.",
    1};
constexpr RopeDirection rope_backward{"rope_backward",
                                      "The gradient of `rope`: each pair turns back by the same angle.",
                                      "dy",
                                      "The gradient of the result.",
                                      "dx",
                                      "The gradient of x.",
                                      -1};

const RopeDirection& direction_of(const Bindings& given) {
  return given.op().name == rope_forward.name ? rope_forward : rope_backward;
}

Signature rope_signature(const RopeDirection& way) {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.dtype("position_dtype", {i32, i64});
  s.input(way.input, {"tokens", "heads", "head_dim"}, "dtype", way.input_description).contiguous_rows();
  s.input("positions", {"tokens"}, "position_dtype", "Each token's position. Beyond ±2³¹ it gives NaN.");
  s.output(way.output, {"tokens", "heads", "head_dim"}, "dtype", way.output_description)
      .contiguous_rows()
      .in_place_with({way.input});
  declare_rotation(s, 10000);
  s.flag("batch_invariant", false, "Changes nothing, as a token's bits never depend on the other tokens.");
  s.define("rotated", "has_rotary_dim ? rotary_dim : head_dim");
  s.require("rotated % 2 == 0 && rotated <= head_dim && head_dim <= 4096",
            "\"rotary_dim\" must be even, and at most axis \"head_dim\" of \"" + std::string(way.input) +
                "\", which is at most 4096; they are {rotated} and {head_dim}.");
  s.shardings = {{{"tokens"}}, {{"heads"}}};
  return s;
}

Specialization specialize_rope(const Call& call) {
  check_rotation(call);
  RopeSpec spec{call.axis("head_dim"), call.axis("rotated") / 2};
  const RopeDirection& way = direction_of(call);
  const int widest = std::min(call.row_alignment(way.input), call.row_alignment(way.output)) /
                     byte_size(call.dtype("dtype"));
  spec.vector = static_cast<int>(std::gcd(std::gcd(spec.head_dim, spec.pairs), std::max(widest, 1)));
  return {call, spec};
}

std::vector<BundleVariant> build_rope(const Target& target, const Specialization& given,
                                      const Settings& configuration) {
  const auto [head_dim, pairs, vector] = given.as<RopeSpec>();
  const RopeDirection& way = direction_of(given);
  const Scalar element = given.dtype("dtype");
  const int threads = configuration.get<int>("threads");
  const Builder b(way.name, target, {.threads = threads});
  const TensorFormat format{.element = element, .rank = 3, .alignment = vector * byte_size(element)};
  const TensorParam x = b.tensor_param(way.input, format), y = b.tensor_param(way.output, format);
  const TensorParam positions = b.tensor_param("positions", {given.dtype("positions"), 1, std::nullopt});
  const RotationTable table(b, given, pairs, vector);

  b.for_range(
      cast(b.block_id(), i64), x.extents[0], cast(b.grid_size(), i64),
      [&, pairs = pairs, vector = vector, head_dim = head_dim](const Value& token) {
        table.fill(cast(b.load(positions.data + token * positions.strides[0]), f64) * way.sign);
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
          const auto [low, high] = table.columns_of(pair);
          const Value both = concat({b.load(from + low, vector), b.load(from + high, vector)});
          const Value result = cast(table.rotate(both, pair), element);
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
  const RopeDirection& way = direction_of(call);
  const std::int64_t head_dim = call.axis("head_dim");
  const auto chosen =
      comparison.choose({call.axis("tokens"), call.axis("heads")}, 100.0 * static_cast<double>(head_dim));
  for (const std::int64_t token : chosen[0]) {
    for (const std::int64_t head : chosen[1]) {
      const std::vector<Expected> y = rotated_exactly(call, comparison.input(way.input).row({token, head}),
                                                      comparison.input("positions")(token) * way.sign);
      for (std::int64_t i = 0; i < head_dim; ++i) comparison.expect(way.output, {token, head, i}, y[i]);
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

Operator define_rope(const RopeDirection& way) {
  Operator op{
      .name = way.name,
      .description = way.description,
      .signature = rope_signature(way),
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
  // The others differ in their frequencies, which both directions share.
  std::vector<Sample>& samples = op.reference.samples;
  if (way.sign < 0) samples.erase(samples.begin() + 2, samples.end() - 1);
  return op;
}

const OperatorRegistration rope_registration("rope", [] { return define_rope(rope_forward); });
const OperatorRegistration rope_backward_registration("rope_backward",
                                                      [] { return define_rope(rope_backward); });

}  // namespace
}  // namespace wavesmith::kernels
