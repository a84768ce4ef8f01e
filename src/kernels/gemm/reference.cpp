// The GEMM in more precision than f64, with a bound on what a right kernel may lose.
#include <cmath>
#include <numbers>

#include "kernels/dot_product.hpp"
#include "kernels/gemm/definition.hpp"
#include "wavesmith/operator/verify.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::kernels {
namespace {

double unpacked(const std::vector<double>& bytes, std::int64_t index, Scaling format) {
  const int bits = element_bits(u8, format);
  const int mantissa_bits = format == Scaling::mx_e2m3 ? 3 : format == Scaling::mx_e3m2 ? 2 : 1;
  const std::size_t first = index * bits / 8;
  const int pair = static_cast<int>(bytes[first]) |
                   (first + 1 < bytes.size() ? static_cast<int>(bytes[first + 1]) << 8 : 0);
  const int code = pair >> (index * bits % 8) & ((1 << bits) - 1);
  const int exponent = (code & ((1 << (bits - 1)) - 1)) >> mantissa_bits;
  const int bias = (1 << (bits - mantissa_bits - 2)) - 1;
  const int significand = (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  return std::ldexp(code >> (bits - 1) != 0 ? -significand : significand,
                    std::max(exponent, 1) - bias - mantissa_bits);
}

// A, or B transposed, as rows along K with their scales applied.
class ScaledOperand {
 public:
  ScaledOperand(const Call& call, const Comparison& comparison, const std::string& name)
      : scaling_(static_cast<Scaling>(call.choice_index(name + "_scaling"))), depth_(call.axis("depth")) {
    const auto oriented = [&](const std::string& tensor) {
      return name == "b" ? comparison.input(tensor).transposed() : comparison.input(tensor);
    };
    elements_ = oriented(name);
    if (scaling_ != Scaling::none) scales_ = oriented(name + "_scales");
  }

  [[nodiscard]] std::vector<double> row(std::int64_t batch, std::int64_t row) const {
    std::vector<double> stored = elements_.row({batch, row});
    if (scaling_ == Scaling::none) return stored;
    const std::int64_t scale_row = scaling_ == Scaling::tensor  ? 0
                                   : scaling_ == Scaling::block ? row / scale_block
                                                                : row;
    const std::vector<double> scales = scales_.row({scales_.extents[0] == 1 ? 0 : batch, scale_row});
    std::vector<double> values(depth_);
    for (std::int64_t i = 0; i < depth_; ++i) {
      const double scale = scales[is_mx(scaling_)            ? i / mx_block
                                  : varies_along_k(scaling_) ? i / scale_block
                                                             : 0];
      const double factor = !is_mx(scaling_) ? scale
                            : scale == 255   ? NAN
                                             : std::ldexp(1.0, static_cast<int>(scale) - 127);
      values[i] = (scaling_ > Scaling::mx_fp8 ? unpacked(stored, i, scaling_) : stored[i]) * factor;
    }
    return values;
  }

 private:
  Scaling scaling_;
  std::int64_t depth_;
  HostTensor elements_;
  HostTensor scales_;
};

class GemmReference {
 public:
  GemmReference(const Call& call, Comparison& comparison)
      : call_(call),
        comparison_(comparison),
        spec_(specialize(call).as<GemmSpec>()),
        a_(call, comparison, "a"),
        b_(call, comparison, "b"),
        epilogue_(call.choice("epilogue")),
        alpha_(in_accumulator(call.number("alpha"))),
        beta_(spec_.reads_c ? in_accumulator(call.number("beta")) : 0) {
    if (call.has("epilogue_function")) throw Error("the reference cannot compute an epilogue of your own.");
    const Device& device = comparison.device();
    if ((is_fp8(spec_.a.element) || is_mx(spec_.a_scaling)) && accumulator_ == f32 && !device.is_simulated())
      extra_error_ = device.target().fp8_accumulation_error;
    if (uses_tf32(spec_)) extra_error_ = 0x1p-9;  // Each factor loses up to 2^-10 of itself.
    if (spec_.a_scaling != Scaling::none || spec_.b_scaling != Scaling::none) extra_error_ += 4 * ulp_;
  }

  void compare() const {
    constexpr double cost_of_decoding = 12;
    const std::vector<std::int64_t> extents = call_.tensor("c").extents;
    const auto shared_by = [](std::int64_t count) {
      return cost_of_decoding / static_cast<double>(std::min<std::int64_t>(count, 512));
    };
    const double cost = (static_cast<double>(spec_.k) + 4 * cost_of_decoding) *
                        (spec_.epilogue.gated ? 2 : 1) * (1 + shared_by(extents[1]) + shared_by(extents[2]));
    const std::vector<std::vector<std::int64_t>> chosen = comparison_.choose(extents, cost);
    if (spec_.grouped) return compare_groups(chosen[1], chosen[2]);
    for (const std::int64_t batch : chosen[0]) compare_rows(batch, batch, chosen[1], chosen[2]);
  }

 private:
  [[nodiscard]] double in_accumulator(double number) const {
    return decode(accumulator_, encode(accumulator_, number));
  }

  void compare_groups(std::span<const std::int64_t> rows, const std::vector<std::int64_t>& columns) const {
    const std::vector<double> sizes = comparison_.input("group_sizes").row({});
    double total = 0;
    for (const double size : sizes) total += size < 0 ? HUGE_VAL : size;
    const bool is_sound = total <= static_cast<double>(spec_.m);
    std::int64_t end = 0;
    for (std::int64_t group = 0; is_sound && group < std::ssize(sizes); ++group) {
      end += static_cast<std::int64_t>(sizes[group]);
      const auto count = std::ranges::lower_bound(rows, end) - rows.begin();
      if (count > 0) compare_rows(0, group, rows.first(count), columns);
      rows = rows.subspan(count);
    }
    for (const std::int64_t row : rows) {
      for (const std::int64_t column : columns)
        comparison_.expect("c", {0, row, column}, {is_sound ? comparison_.input("c")(0, row, column) : NAN});
    }
  }

  void compare_rows(std::int64_t batch, std::int64_t b_batch, std::span<const std::int64_t> rows,
                    const std::vector<std::int64_t>& columns) const {
    std::vector<std::vector<double>> left;
    for (const std::int64_t row : rows) left.push_back(a_.row(batch, row));
    for (const std::int64_t column : columns) {
      const std::int64_t up_column = spec_.n / 2 + column;
      const std::vector<double> right = b_.row(b_batch, column);
      const std::vector<double> up =
          spec_.epilogue.gated ? b_.row(b_batch, up_column) : std::vector<double>();
      const Wide bias = bias_at(b_batch, column);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const Wide old = beta_ != 0 ? Wide{beta_} * comparison_.input("c")(batch, rows[i], column) : 0;
        Expected x = linear_part({left[i], right}, bias, old);
        Expected other;
        if (epilogue_ == "residual") other = {comparison_.input("input0")(batch, rows[i], column)};
        if (spec_.epilogue.gated) other = linear_part({left[i], up}, bias_at(b_batch, up_column), 0);
        x = after_epilogue(epilogue_, x, other, accumulator_);
        comparison_.expect("c", {batch, rows[i], column}, x);
      }
    }
  }

  [[nodiscard]] Wide bias_at(std::int64_t group, std::int64_t column) const {
    return spec_.bias ? comparison_.input("bias")(spec_.grouped ? group : 0, column) : 0;
  }

  [[nodiscard]] Expected linear_part(const DotProduct& dot, Wide bias, Wide old) const {
    if (spec_.c.element == i32)
      return {static_cast<Wide>(static_cast<std::int32_t>(static_cast<std::int64_t>(dot.sum)))};
    Expected x;
    if (alpha_ != 0 && spec_.k > 0) {
      const Wide error = dot.error(ulp_, smallest_) + extra_error_ * dot.magnitude;
      // A sum that leaves the accumulator's range on the way never comes back.
      x = {alpha_ * dot.sum, std::abs(alpha_) * error,
           std::isfinite(dot.sum) && std::max(std::abs(alpha_), 1.0) * (dot.magnitude + error) > largest_};
    }
    if (alpha_ != 1 || bias != 0 || old != 0)
      x.error += 2 * ulp_ * (std::abs(x.value) + std::abs(bias) + std::abs(old)) + smallest_;
    x.value += bias + old;
    return x;
  }

  const Call& call_;
  Comparison& comparison_;
  GemmSpec spec_;
  Scalar accumulator_ = spec_.accumulator();
  double ulp_ = accumulator_ == f64 ? 0x1p-52 : 0x1p-23;  // A whole one, because matrix units truncate.
  double smallest_ = accumulator_ == f64 ? 0x1p-1074 : 0x1p-126;
  double largest_ = largest_value(accumulator_);
  double extra_error_ = 0;  // As a share of Σ|a·b|.
  ScaledOperand a_;
  ScaledOperand b_;
  std::string epilogue_;
  double alpha_;
  double beta_;
};

std::optional<std::vector<double>> generate_gemm_input(const Call& call, std::string_view name,
                                                       std::mt19937_64& random) {
  if (name == "group_sizes") {
    // Rows choose their groups at random, as tokens choose experts. One row in 64 is left over.
    std::vector<double> sizes(call.axis("groups"));
    const std::int64_t rows = call.axis("m") - call.axis("m") / 64;
    for (std::int64_t row = 0; row < rows && !sizes.empty(); ++row) ++sizes[random() % sizes.size()];
    return sizes;
  }
  const Scalar element = call.dtype(name);
  if (element != u8 && element != i8) return std::nullopt;
  std::int64_t count = 1;
  for (const std::int64_t extent : call.tensor(name).extents) count *= extent;
  std::vector<double> bytes(count);
  // Every code of the packed formats is finite, and an MX scale of 127 is 1.
  for (double& byte : bytes)
    byte = decode(element, name.ends_with("_scales") ? 124 + random() % 7 : random() % 256);
  return bytes;
}

}  // namespace

Expected after_epilogue(const std::string& name, const Expected& x, const Expected& other,
                        Scalar accumulator) {
  const double ulp = accumulator == f64 ? 0x1p-52 : 0x1p-23,
               smallest = accumulator == f64 ? 0x1p-1074 : 0x1p-126;
  if (name == "none") return x;
  if (name == "residual")
    return {x.value + other.value, x.error + ulp * (std::abs(x.value) + std::abs(other.value)),
            x.may_be_non_finite};

  // Each activation is x times a gate between 0 and 1, and has a slope of at most 1.13.
  constexpr Wide linear = 2 * std::numbers::sqrt2_v<Wide> * std::numbers::inv_sqrtpi_v<Wide>;
  const Wide logit = name == "gelu_tanh" ? linear * x.value * (1 + 0.044715L * x.value * x.value) : x.value;
  const Wide gate =
      name == "gelu" ? std::erfc(-x.value / std::numbers::sqrt2_v<Wide>) / 2 : 1 / (1 + std::exp(-logit));
  const Expected y{x.value * gate, 1.13L * x.error + 16 * ulp * std::abs(x.value) + smallest,
                   x.may_be_non_finite || !std::isfinite(x.value)};
  if (name != "swiglu") return y;
  return {y.value * other.value,
          y.error * (std::abs(other.value) + other.error) +
              std::abs(y.value) * (other.error + ulp * std::abs(other.value)) + smallest,
          y.may_be_non_finite || other.may_be_non_finite};
}

Reference gemm_reference() {
  return {
      .compute = [](const Call& call, Comparison& comparison) { GemmReference(call, comparison).compare(); },
      .samples =
          {"m=64 n=128 k=128",
           "batch=2 m=33 n=70 k=50 dtype=f16 out_dtype=f32 transposed=a alpha=0.5 beta=-2",
           "m=20 n=24 k=40 dtype=f32 bias=1 epilogue=gelu",
           "m=9 n=20 k=33 dtype=f64 epilogue=residual input0=bf16",
           "m=33 n=128 k=128 dtype=f32",
           "m=40 n=32 k=72 dtype=f32 tf32=1",
           "m=24 n=40 k=200 dtype=i8 out_dtype=i32",
           ("m=16 n=64 k=128 dtype=i8 out_dtype=bf16 a_scales=1 a_scaling=row b_scales=1 b_scaling=row "
            "bias=f32"),
           "m=17 n=128 k=64 bias=1 epilogue=swiglu batch_invariant=1",
           {("m=40 n=128 k=256 dtype=fp8 a_scales=1 a_scaling=row_block b_scales=1 b_scaling=block "
             "epilogue=silu"),
            {Feature::fp8_products}},
           {("m=16 n=64 k=128 dtype=fp8 a_scales=1 a_scaling=row b_scales=1 b_scaling=tensor "
             "fast_fp8_accumulation=1"),
            {Feature::fp8_products}},
           "m=70 n=64 k=64 group_sizes=1 groups=3 bias=f32 epilogue=gelu_tanh",
           {("m=32 n=64 k=96 dtype=u8 scale_dtype=u8 a_scales=1 a_scaling=mx_e2m3 b_scales=1 "
             "b_scaling=mx_e2m1"),
            {Feature::mx_products}}},
      .shape = {"m", "n", "k"},
      .defaults = Settings::parse("batch=1 transposed=b"),
      .generate = generate_gemm_input,
      .flops =
          [](const Call& call) {
            double flops = 2;
            for (const char* axis : {"batch", "m", "n", "depth"})
              flops *= static_cast<double>(call.axis(axis));
            return flops;
          }};
}

}  // namespace wavesmith::kernels
