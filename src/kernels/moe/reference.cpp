// The layer in f64.
//
// Kernels round the activated values and each expert's output to 16 bits, and may round dequantized weights.
// Through two products, the sum of the worst cases would exceed the result itself. So roundings count as
// independent, and the bound is seven standard deviations, or what they come to if they all lean one way.
#include <cmath>
#include <numeric>

#include "kernels/gated_activation/gate.hpp"
#include "kernels/moe/definition.hpp"

namespace wavesmith::kernels::moe {
namespace {

struct Noisy {
  double value = 0;
  double variance = 0;
};

// The greatest error of a rounding is `relative` · |x|, or `absolute` for a subnormal.
struct Rounding {
  double relative = 0;
  double absolute = 0;

  [[nodiscard]] double variance(double x) const {
    const double most = std::max(relative * std::abs(x), absolute);
    return most * most / 3;
  }
};

class ExactExperts {
 public:
  ExactExperts(const Call& call, const Comparison& comparison) : call_(call), comparison_(comparison) {}

  // One expert's outputs in these columns.
  [[nodiscard]] std::vector<Noisy> outputs(std::int64_t token, std::int64_t expert,
                                           const std::vector<std::int64_t>& columns) const {
    std::vector<Noisy> x;
    for (const double value : comparison_.input("x").row({token})) x.push_back({value});
    add_quantization(x);
    std::vector<Noisy> activated(sizes_.intermediate);
    for (int channel = 0; channel < sizes_.intermediate; ++channel) {
      const int gate_row = sizes_.is_interleaved ? 2 * channel : channel;
      const int up_row = gate_row + (sizes_.is_interleaved ? 1 : sizes_.intermediate);
      activated[channel] = rounded(activate(product(sizes_.gate_up(), expert, gate_row, x),
                                            product(sizes_.gate_up(), expert, up_row, x)));
    }
    add_quantization(activated);
    std::vector<Noisy> results;
    results.reserve(columns.size());
    for (const std::int64_t column : columns)
      results.push_back(rounded(product(sizes_.down(), expert, column, activated)));
    return results;
  }

  // Of an output, if every rounding on its way is as large as it can be, and has the same sign.
  [[nodiscard]] double greatest_lean() const {
    return 2 * to_dtype_.relative + 4 * of_weights_.relative + (is_quantized_ ? 0x1p-5 : 0);
  }

 private:
  [[nodiscard]] Noisy rounded(Noisy x) const { return {x.value, x.variance + to_dtype_.variance(x.value)}; }

  void add_quantization(std::vector<Noisy>& row) const {
    for (std::size_t first = 0; is_quantized_ && first < row.size(); first += weight_block) {
      const std::span block =
          std::span(row).subspan(first, std::min<std::size_t>(weight_block, row.size() - first));
      double largest = 0;
      for (const Noisy& x : block) largest = std::max(largest, std::abs(x.value));
      for (Noisy& x : block) x.variance += Rounding{0x1p-4, largest * 0x1p-18}.variance(x.value);
    }
  }

  [[nodiscard]] Noisy activate(Noisy gate, Noisy up) const {
    const auto deviation = [&](double of_gate, double of_up) {
      return static_cast<double>(
          gate_.exactly({gate.value, std::sqrt(of_gate)}, {up.value, std::sqrt(of_up)}).error);
    };
    const double from_gate = deviation(gate.variance, 0), from_up = deviation(0, up.variance);
    return {static_cast<double>(gate_.exactly({gate.value}, {up.value}).value),
            from_gate * from_gate + from_up * from_up};
  }

  [[nodiscard]] std::vector<double> weights(const Projection& projection, std::int64_t expert,
                                            std::int64_t row) const {
    if (sizes_.packed)
      return dequantized_row(sizes_.layout_of(projection), comparison_.input("packed_" + projection.name),
                             expert, row);
    std::vector<double> values = comparison_.input(projection.name).row({expert, row});
    if (!is_fp8(sizes_.weight)) return values;
    const std::vector<double> scales =
        comparison_.input(projection.name + "_scales").row({expert, row / weight_block});
    for (std::size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / weight_block];
    return values;
  }

  [[nodiscard]] Noisy product(const Projection& projection, std::int64_t expert, std::int64_t row,
                              const std::vector<Noisy>& x) const {
    const std::vector<double> w = weights(projection, expert, row);
    const std::string bias = projection.name + "_bias";
    Noisy sum{call_.has(bias) ? comparison_.input(bias)(expert, row) : 0};
    double magnitude = std::abs(sum.value);
    for (std::size_t i = 0; i < x.size(); ++i) {
      sum.value += w[i] * x[i].value;
      sum.variance += w[i] * w[i] * x[i].variance + of_weights_.variance(w[i]) * x[i].value * x[i].value;
      magnitude += std::abs(w[i] * x[i].value);
    }
    const double accumulation =
        std::sqrt(projection.k) * 0x1p-24 + (is_quantized_ ? sizes_.target.fp8_accumulation_error / 7 : 0);
    sum.variance += std::pow(accumulation * magnitude, 2);
    return sum;
  }

  const Call& call_;
  const Comparison& comparison_;
  Specialization spec_ = specialize(call_);
  Experts sizes_{comparison_.device().target(), spec_, {}};
  Gate gate_ = Gate::of(call_);
  bool is_quantized_ = call_.flag("quantize_activations");
  Rounding to_dtype_ = sizes_.dtype == f16 ? Rounding{0x1p-11, 0x1p-25} : Rounding{0x1p-8, 0x1p-126};
  Rounding of_weights_ = sizes_.packed || is_fp8(sizes_.weight) ? to_dtype_ : Rounding();
};

void compare_moe(const Call& call, Comparison& comparison) {
  const ExactExperts experts(call, comparison);
  const std::int64_t top_k = call.axis("top_k"), hidden = call.axis("hidden");
  // Reading a weight on the host costs about as much as ten multiplications.
  const std::vector<std::int64_t> tokens = comparison.choose(
      {call.axis("tokens")}, 30.0 * static_cast<double>(top_k * hidden * call.axis("intermediate")))[0];
  std::vector<std::int64_t> columns(hidden);
  std::iota(columns.begin(), columns.end(), 0);
  for (const std::int64_t token : tokens) {
    std::vector<Noisy> sums(hidden);
    std::vector<double> leans(hidden);
    for (std::int64_t choice = 0; choice < top_k; ++choice) {
      const double id = comparison.input("expert_ids")(token, choice);
      const double weight = comparison.input("expert_weights")(token, choice);
      if (id == -1) continue;
      const std::vector<Noisy> outputs = id >= 0 && id < static_cast<double>(call.axis("experts"))
                                             ? experts.outputs(token, static_cast<std::int64_t>(id), columns)
                                             : std::vector(hidden, Noisy{NAN});
      for (const std::int64_t i : columns) {
        sums[i].value += weight * outputs[i].value;
        sums[i].variance += weight * weight * outputs[i].variance;
        leans[i] += std::abs(weight * outputs[i].value) * experts.greatest_lean();
      }
    }
    for (const std::int64_t i : columns) {
      const double y = sums[i].value + (call.has("residual") ? comparison.input("residual")(token, i) : 0);
      const double error = std::max(7 * std::sqrt(sums[i].variance), leans[i]) + 0x1p-22 * std::abs(y);
      comparison.expect("y", {token, i}, {y, std::isfinite(y) ? error : 0});
    }
  }
}

// Each token has distinct experts, chosen evenly.
std::vector<double> random_ids(const Call& call, std::mt19937_64& random) {
  std::vector<double> experts(call.axis("experts")), ids;
  std::iota(experts.begin(), experts.end(), 0);
  for (std::int64_t token = 0; token < call.axis("tokens"); ++token) {
    for (std::size_t choice = 0; std::cmp_less(choice, call.axis("top_k")); ++choice) {
      if (choice < experts.size())
        std::swap(experts[choice], experts[choice + random() % (experts.size() - choice)]);
      ids.push_back(choice < experts.size() ? experts[choice] : -1);
    }
  }
  return ids;
}

std::optional<std::vector<double>> generate_moe_input(const Target& target, const Call& call,
                                                      std::string_view input, std::mt19937_64& random) {
  if (input == "expert_ids") return random_ids(call, random);
  const std::int64_t hidden = call.axis("hidden"), intermediate = call.axis("intermediate");
  if (input.starts_with("packed_")) {
    const bool is_down = input == "packed_down";
    const PackedLayout layout(target, packed_format_of(call).value(), is_down ? hidden : 2 * intermediate,
                              is_down ? intermediate : hidden);
    return random_packed_words(layout, call.axis("experts"), random);
  }
  if (input != "x") return std::nullopt;
  // With weights near 1, this puts the gates where the activation bends.
  std::vector<double> x(call.axis("tokens") * hidden);
  std::normal_distribution<double> normal(0, 3 / std::sqrt(hidden));
  for (double& value : x) value = normal(random);
  return x;
}

double expert_elements(const Call& call) {
  return 3.0 * static_cast<double>(call.axis("hidden") * call.axis("intermediate"));
}

// It counts the experts that even routing is expected to hit.
double moe_bytes(const Call& call) {
  const auto size = [&](const char* axis) { return static_cast<double>(call.axis(axis)); };
  const double missed = std::pow(std::max(1 - size("top_k") / size("experts"), 0.0), size("tokens"));
  const auto words = [&](const char* name) { return static_cast<double>(call.tensor(name).extents[1]); };
  const double each = call.has("gate_up") ? expert_elements(call) * byte_size(call.dtype("gate_up"))
                                          : 4 * (words("packed_gate_up") + words("packed_down"));
  return size("experts") * (1 - missed) * each + 4 * size("tokens") * size("hidden");
}

}  // namespace

Reference moe_reference() {
  return {.compute = compare_moe,
          .samples =
              {"tokens=3 hidden=72 top_k=2 experts=4 gate_up_rows=48",
               ("tokens=40 hidden=72 top_k=2 experts=3 gate_up_rows=48 activation=gpt_oss interleaved=1 "
                "gate_up_bias=1 down_bias=1 dtype=f16 id_dtype=i64"),
               "tokens=5 hidden=21 top_k=3 experts=2 gate_up_rows=26 limit=2 residual=1 routing_dtype=bf16",
               ("tokens=36 hidden=144 top_k=1 experts=2 gate_up_rows=32 weight_dtype=fp8 gate_up_scales=1 "
                "down_scales=1 dtype=f16"),
               ("tokens=1 hidden=128 top_k=2 experts=3 gate_up=0 down=0 packed_gate_up=1 packed_down=1 "
                "intermediate_size=32 weight_format=int4 group_size=32 zero_points=1 dtype=f16"),
               ("tokens=34 hidden=64 top_k=2 experts=4 gate_up=0 down=0 packed_gate_up=1 packed_down=1 "
                "intermediate_size=32 weight_format=mxfp4 interleaved=1")},
          .shape = {"tokens", "hidden", "gate_up_rows", "experts", "top_k"},
          .defaults = Settings::parse("gate_up=1 down=1"),
          .flops =
              [](const Call& call) {
                return 2 * expert_elements(call) * static_cast<double>(call.axis("slots"));
              },
          .bytes = moe_bytes,
          .generate_for = generate_moe_input};
}

}  // namespace wavesmith::kernels::moe
