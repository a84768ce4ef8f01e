#include <cmath>
#include <numeric>
#include <random>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;
using Numbers = std::vector<double>;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::array kinds = {Norm::rms, Norm::layer, Norm::softmax};

Numbers reference(Norm kind, Numbers row, double epsilon) {
  const auto mean_of = [](const Numbers& x) { return std::reduce(x.begin(), x.end()) / std::ssize(x); };
  if (kind == Norm::softmax) {
    const double largest = std::ranges::max(row);
    for (double& x : row) x = std::exp(x - largest);
    const double total = std::reduce(row.begin(), row.end());
    for (double& x : row) x /= total;
    return row;
  }
  const double mean = kind == Norm::layer ? mean_of(row) : 0;
  Numbers squares;
  for (const double x : row) squares.push_back((x - mean) * (x - mean));
  const double scale = 1 / std::sqrt(mean_of(squares) + epsilon);
  for (double& x : row) x = (x - mean) * scale;
  return row;
}

// Random rows in buffers of the exact size, with NaN between them.
struct NormProblem {
  Norm kind = Norm::rms;
  Scalar element = bf16;
  std::int64_t rows = 3;
  std::int64_t columns = 64;
  std::int64_t padding = 0;
  std::int64_t offset = 0;
  std::optional<Scalar> weight = {};
  std::optional<Scalar> bias = {};
  bool residual = false;
  bool in_place = false;
  double mean = 0;
  int threads_per_row = 0;
  int blocks_per_row = 0;
  std::optional<int> prefetch_kib = {};

  [[nodiscard]] std::int64_t at(std::int64_t row, std::int64_t column) const {
    return offset + row * (columns + padding) + column;
  }

  void expect_right_on(const Device& device) const {
    SCOPED_TRACE(
        fmt::format("kind {} of {}, {}x{}, padding {}, offset {}, residual {}, in place {}, {} threads",
                    static_cast<int>(kind), name_of(element), rows, columns, padding, offset, residual,
                    in_place, threads_per_row));
    std::mt19937 random(columns);
    std::normal_distribution<double> normal;
    const auto matrix = [&](double centre) {
      Numbers values(at(rows - 1, columns), NAN);
      for (std::int64_t i = 0; i < rows * columns; ++i)
        values[at(i / columns, i % columns)] = centre + 2 * normal(random);
      return Tensor{device.upload(element, values), {rows, columns}, {columns + padding, 1}, offset};
    };
    const auto per_column = [&](std::optional<Scalar> type) {
      Numbers values(columns);
      for (double& value : values) value = normal(random);
      return type ? device.upload(*type, values) : Buffer();
    };
    NormArguments arguments{.x = matrix(mean), .weight = per_column(weight), .bias = per_column(bias)};
    arguments.y = in_place ? arguments.x : matrix(NAN);
    Numbers x = arguments.x.buffer.values();
    if (residual) {
      arguments.residual = matrix(0);
      arguments.sum = in_place ? arguments.residual : matrix(NAN);
      std::ranges::transform(x, arguments.residual->buffer.values(), x.begin(), [&](double a, double b) {
        return decode(element, encode(element, static_cast<float>(a + b)));
      });
    }
    NormPlan(device, NormSpec::of(kind, arguments), {threads_per_row, blocks_per_row, prefetch_kib})
        .run(arguments);
    if (residual) {
      EXPECT_THAT(arguments.sum->buffer.values(), testing::Pointwise(testing::NanSensitiveDoubleEq(), x));
    }
    compare(x, arguments);
  }

  // The bound is one rounding to the output's type, and a few of f32 before it.
  void compare(const Numbers& x, const NormArguments& arguments) const {
    const Numbers y = arguments.y.buffer.values();
    const Numbers weights = weight ? arguments.weight.values() : Numbers(columns, 1);
    const Numbers biases = bias ? arguments.bias.values() : Numbers(columns, 0);
    const double rounding = element == bf16 ? 0x1p-8 : element == f16 ? 0x1p-11 : 0x1p-24;
    // Softmax in 16 bits gives 0 below f32's smallest normal number.
    const double subnormal = element == f16          ? 0x1p-25
                             : element == f32        ? 0x1p-148
                             : kind == Norm::softmax ? 0x1p-126
                                                     : 0x1p-133;
    for (std::int64_t row = 0; row < rows; ++row) {
      const Numbers unit = reference(kind, {&x[at(row, 0)], &x[at(row, 0)] + columns}, arguments.epsilon);
      for (std::int64_t column = 0; column < columns; ++column) {
        const double wanted = unit[column] * weights[column] + biases[column];
        const double size =
            (std::abs(unit[column]) + (kind == Norm::layer ? 1 : 0)) * std::abs(weights[column]);
        // An exponent's rounding error grows with its distance from the largest.
        const double slack = (kind == Norm::softmax ? 0x1p-18 : 0x1p-21) * size;
        ASSERT_NEAR(y[at(row, column)], wanted, rounding * std::abs(wanted) + slack + subnormal)
            << "row " << row << ", column " << column;
      }
    }
    EXPECT_EQ(std::ranges::count_if(y, [](double value) { return !std::isnan(value); }), rows * columns);
  }
};

class Norms : public OnDevice {
 protected:
  [[nodiscard]] Device checked() const {
    return device().is_simulated() ? Device::open(GetParam(), {.sim = {.check = true, .seed = 3}}) : device();
  }

  [[nodiscard]] Numbers of_one_row(Norm kind, Scalar element, const Numbers& row,
                                   float epsilon = 1e-5F) const {
    const Tensor x = Tensor::dense(device().upload(element, row), {1, std::ssize(row)});
    norm(device(), kind, {.x = x, .y = x, .epsilon = epsilon});
    return x.buffer.values();
  }
};
WAVESMITH_TEST_ON(Norms, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950", "cuda", "hip");

TEST_P(Norms, RandomProblemsMatchF64AndAreClean) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto pick = [&]<typename T>(std::initializer_list<T> options) {
    return options.begin()[random() % options.size()];
  };
  for (int i = 0; i < (is_long_run() ? 600 : 27); ++i) {
    NormProblem problem{.kind = kinds.at(i % 3), .element = std::array{bf16, f16, f32}.at(i / 3 % 3)};
    const int unit = pick({1, 2, 8, 8});
    problem.rows = pick({1, 2, 5, 19});
    problem.columns = unit * (1 + random() % pick({4, 40, 400}));
    problem.padding = unit * pick({0, 1, 3});
    problem.offset = unit * pick({0, 1});
    if (problem.kind != Norm::softmax) {
      problem.weight = pick.operator()<std::optional<Scalar>>({{}, problem.element, f32});
      problem.bias = pick.operator()<std::optional<Scalar>>({{}, problem.element, bf16});
    }
    problem.residual = pick({false, true});
    problem.in_place = pick({false, true});
    problem.threads_per_row = pick({0, 0, 0, 1, 4, 64, 512});
    problem.blocks_per_row = std::min(target().max_cluster, std::array{0, 0, 2, 0, 4}.at(i % 5));
    if (i % 2 == 0) problem.prefetch_kib = 8;
    problem.expect_right_on(checked());
  }
}

TEST_P(Norms, RowsLongerThanTheRegistersHold) {
  for (const Norm kind : kinds) {
    NormProblem{.kind = kind, .rows = 2, .columns = 50257}.expect_right_on(device());
    if (target().max_cluster > 1)
      NormProblem{.kind = kind, .rows = 1, .columns = 17001, .blocks_per_row = 2}.expect_right_on(device());
    NormProblem{.kind = kind, .element = f32, .rows = 1, .columns = 40000, .residual = true, .in_place = true}
        .expect_right_on(device());
  }
}

TEST_P(Norms, AlignedRowsOnBothSidesOfASplit) {
  if (target().max_cluster == 1) GTEST_SKIP() << "only a cluster splits a row";
  for (const Norm kind : kinds) {
    for (const std::int64_t columns : {16384, 32776})
      NormProblem{.kind = kind, .rows = 1, .columns = columns}.expect_right_on(checked());
  }
}

TEST_P(Norms, ALargeMeanCostsNoAccuracy) {
  for (const Norm kind : kinds)
    NormProblem{.kind = kind, .element = f32, .columns = 1000, .mean = 1e6}.expect_right_on(device());
  NormProblem{.kind = Norm::layer, .element = f16, .columns = 4096, .mean = 2000}.expect_right_on(device());
  EXPECT_THAT(of_one_row(Norm::layer, f32, Numbers(777, 12345.678)), Each(testing::DoubleNear(0, 1e-7)));
  EXPECT_THAT(of_one_row(Norm::rms, f16, Numbers(24, 60000)), Each(1));
}

TEST_P(Norms, HugeAndTinyRowsAreNormalised) {
  const auto alternating = [](double magnitude) {
    Numbers row(4096, magnitude);
    for (std::size_t i = 0; i < row.size(); i += 2) row[i] = -magnitude;
    return row;
  };
  for (const Norm kind : {Norm::rms, Norm::layer}) {
    EXPECT_EQ(of_one_row(kind, bf16, alternating(1e18)), alternating(1));
    EXPECT_EQ(of_one_row(kind, f32, alternating(0x1p-149), 0), alternating(1));
  }
  for (const double constant : {1.1e9, 1.1e18, 3e38})
    EXPECT_THAT(of_one_row(Norm::layer, f32, Numbers(777, constant)), Each(0)) << constant;
}

TEST_P(Norms, AResidualSumThatOverflowsItsTypeIsStillNormalised) {
  for (const auto& [element, large] : {std::pair(f16, 0x1p15), {f32, 0x1p127}}) {
    const auto run = [&](Norm kind, const Numbers& row) {
      const Device on = checked();
      const Tensor x = Tensor::dense(on.upload(element, row), {1, 2});
      const Tensor residual = Tensor::dense(on.upload(element, row), {1, 2});
      norm(on, kind, {.x = x, .y = x, .residual = residual, .sum = residual});
      EXPECT_THAT(residual.buffer.values(), ElementsAre(row[0] * infinity, row[1] * infinity));
      return x.buffer.values();
    };
    EXPECT_THAT(run(Norm::rms, {large, -large}), ElementsAre(1, -1));
    EXPECT_THAT(run(Norm::layer, {large, 1.5 * large}), ElementsAre(-1, 1));
    EXPECT_THAT(run(Norm::softmax, {large, 1.5 * large}), ElementsAre(0, 1));
    EXPECT_THAT(run(Norm::softmax, {-large, -large}), ElementsAre(0.5, 0.5));
  }
}

// Neighbouring rows have unrelated magnitudes, so that a wave has some that f32 serves and some that it does
// not.
TEST_P(Norms, MatchF64AtEveryMagnitude) {
  std::mt19937 random(11);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_real_distribution<double> uniform(-0.99, 0.99);
  for (int i = 0; i < (is_long_run() || !device().is_simulated() ? 72 : 18); ++i) {
    const NormProblem problem{.kind = kinds.at(i % 3),
                              .element = std::array{bf16, f16, f32}.at(i / 3 % 3),
                              .rows = 32,
                              .columns = 24,
                              .threads_per_row = std::array{0, 64, 128, 1}.at(random() % 4)};
    const auto [lowest, highest] =
        problem.element == f16 ? std::pair(-21, 16) : std::pair(problem.element == bf16 ? -130 : -146, 128);
    Numbers values;
    for (int row = 0; row < problem.rows; ++row) {
      // The rows cover the range evenly, and include both its ends.
      const int power = lowest + (highest - lowest) * (row * 13 % 32) / 31;
      const double centre = row % 3 == 0 ? 0.9 : 0;
      for (int column = 0; column < problem.columns; ++column)
        values.push_back(std::ldexp(centre + (centre == 0 ? 1 : 0.09) * uniform(random), power));
    }
    const Device on = checked();
    const Tensor x = Tensor::dense(on.upload(problem.element, values), {problem.rows, problem.columns});
    const NormArguments arguments{
        .x = x, .y = x, .epsilon = std::array{0.0F, 1e-5F, 1e-40F, 3e38F}.at(i / 9 % 4)};
    SCOPED_TRACE(fmt::format("round {}, epsilon {}", i, arguments.epsilon));
    const Numbers rounded = x.buffer.values();
    norm(on, problem.kind, arguments, {problem.threads_per_row, std::min(target().max_cluster, 1 + i % 2)});
    problem.compare(rounded, arguments);
  }
}

TEST_P(Norms, MaskedEntriesGiveZeroAndNanSpreads) {
  for (const Scalar element : {bf16, f32}) {
    EXPECT_THAT(of_one_row(Norm::softmax, element, Numbers(9, -infinity)), Each(0));
    EXPECT_THAT(of_one_row(Norm::softmax, element, {-3e38, -infinity, -3e38}), ElementsAre(0.5, 0, 0.5));
    EXPECT_THAT(of_one_row(Norm::softmax, element, {3e38, -3e38, 0}), ElementsAre(1, 0, 0));
    for (const Norm kind : kinds) EXPECT_THAT(of_one_row(kind, element, {1, NAN, -infinity}), Each(IsNan()));
  }
}

TEST_P(Norms, APlanRunsShorterRowsAndAnyPitch) {
  const NormPlan plan(device(), {.kind = Norm::softmax, .columns = 300, .element = f32});
  for (const std::int64_t columns : {1, 2, 256}) {
    const Tensor x = {device().upload(f32, Numbers(columns, 3)), {3, columns}, {0, 1}};
    const Tensor y = {device().allocate(f32, 3 * columns), {3, columns}, {-columns, 1}, 2 * columns};
    plan.run({x, y});
    EXPECT_THAT(y.buffer.values(), Each(1.0 / columns));
  }
  plan.run({Tensor::dense({}, {0, 8}), Tensor::dense({}, {0, 8})});
  plan.run({Tensor::dense({}, {8, 0}), Tensor::dense({}, {8, 0})});
}

TEST_P(Norms, RowsMayLieBeyondFourGibibytes) {
  constexpr std::int64_t pitch = 1LL << 30;
  const Buffer all = device().allocate(f16, 2 * pitch + 8);
  for (int row = 0; row < 3; ++row) all.slice(row * pitch, 8).write(encode(f16, Numbers(8, row - 1)));
  const Tensor x = {all, {3, 8}, {pitch, 1}};
  norm(device(), Norm::softmax, {x, x});
  for (int row = 0; row < 3; ++row) EXPECT_THAT(all.slice(row * pitch, 8).values(), Each(0.125));
}

TEST_P(Norms, ManyBlocksAreFoldedIntoTwoAxes) {
  if (device().is_simulated() && !is_long_run()) GTEST_SKIP() << "it takes a GPU, or the long run";
  NormProblem{.rows = 65539, .columns = 8, .threads_per_row = 128}.expect_right_on(device());
}

TEST(NormKernel, ReadsEachRowOnceInWholeSectors) {
  for (const Target& target : swept_targets()) {
    const CheckReport report = check(target, [](const Device& device) {
      NormProblem{.kind = Norm::layer, .rows = 2, .columns = 8192}.expect_right_on(device);
    });
    std::int64_t moved = 0;
    for (const LineProfile& line : report.profile) moved += line.global_bytes_moved;
    EXPECT_EQ(moved, 2 * (2 * 8192 * 2)) << target.name;
  }
}

TEST(NormKernel, TheLargestSpillNothing) {
  std::vector<NormSpec> specs;
  for (const Scalar element : {bf16, f32}) {
    for (int vector = 1; vector * byte_size(element) <= 16; vector *= 2) {
      for (const Norm kind : kinds) {
        for (const bool residual : {false, true}) {
          const auto affine = kind == Norm::softmax ? std::nullopt : std::optional(f32);
          const bool is_heaviest = kind == Norm::layer && residual && vector == 8;
          if (!is_heaviest && !is_long_run()) continue;
          const int most_held = 512 * std::min(residual || vector < 8 ? 48 : 64, 16 * vector);
          for (const int columns : {most_held, most_held + vector})
            specs.push_back({kind, columns, element, vector, affine, affine, residual, residual});
        }
      }
    }
  }
  specs.push_back({.kind = Norm::softmax, .columns = 32768, .vector = 8});
  for (const Target& target : swept_targets()) {
    for (const NormSpec& spec : specs) {
      const std::optional<Resources> resources =
          compile(norm_kernel(target, spec, {.blocks_per_row = 1})).resources;
      if (!resources) continue;  // There is no ptxas.
      EXPECT_EQ(resources->spilled_bytes, 0)
          << target.name << ": kind " << static_cast<int>(spec.kind) << ", " << spec.vector << " of "
          << name_of(spec.element) << ", " << spec.columns << " columns"
          << (spec.adds_residual ? ", residual" : "");
    }
  }
}

TEST(NormArguments, BadOnesAreRefusedByName) {
  const Device device = Device::open("sim:gfx942");
  const Buffer memory = device.upload(f32, Numbers(64, 1));
  const Tensor x = {memory, {4, 8}, {16, 1}};
  const Tensor y = {memory, {4, 8}, {16, 1}, 8};
  norm(device, Norm::rms, {x, y});  // Column slices of one matrix do not overlap.

  const auto refusal = [&](const NormArguments& arguments, Norm kind = Norm::rms) {
    return error_of([&] { norm(device, kind, arguments); });
  };
  const Buffer eight = device.allocate(f32, 8);
  const Tensor integers = {memory.as(i32), {4, 8}, {16, 1}};
  EXPECT_THAT(refusal({Tensor::dense(memory, {2, 4, 8}), y}),
              HasSubstr("\"x\" must have 1 or 2 axes, [rows, columns]; it has 3"));
  EXPECT_THAT(refusal({x, Tensor::dense(memory, {8, 4})}),
              HasSubstr("axis \"rows\" of \"y\" must be 4, and it is 8"));
  EXPECT_THAT(refusal({x, {memory.as(f16), {4, 8}, {16, 1}}}), HasSubstr("\"y\" must hold f32, not f16"));
  EXPECT_THAT(refusal({integers, integers}), HasSubstr("bf16, f16 or f32, not i32"));
  EXPECT_THAT(refusal({x.transposed(), y.transposed()}),
              HasSubstr("axis \"columns\" of \"x\" must be contiguous, and its stride is 16"));
  EXPECT_THAT(refusal({x, {{}, {4, 8}, {8, 1}}}),
              HasSubstr("argument 3 of kernel \"rms_norm\", \"y\", does not fit its buffer of 0 elements"));
  EXPECT_THAT(refusal({x, {memory, {4, 8}, {16, 1}, 4}}), HasSubstr("\"y\" overlaps \"x\""));
  EXPECT_THAT(refusal({x, {eight, {4, 8}, {0, 1}}}), HasSubstr("the elements of \"y\" overlap"));
  EXPECT_THAT(refusal({x, {eight, {4, 8}, {8, 1}}}), HasSubstr("does not fit its buffer"));
  EXPECT_THAT(refusal({.x = x, .y = y, .residual = x, .sum = y}), HasSubstr("\"y\" overlaps \"sum\""));
  EXPECT_THAT(refusal({.x = x, .y = y, .sum = x}), HasSubstr("\"sum\" can be given only with \"residual\""));
  EXPECT_THAT(refusal({x, y, memory.slice(8, 8)}), HasSubstr("\"y\" overlaps \"weight\""));
  EXPECT_THAT(refusal({x, y, memory}), HasSubstr("\"weight\" must have 8 elements, [columns]; it has 64"));
  EXPECT_THAT(refusal({x, y, eight}, Norm::softmax), HasSubstr("softmax takes no weight"));
  EXPECT_THAT(refusal({.x = x, .y = y, .epsilon = INFINITY}),
              HasSubstr("\"epsilon\" must lie from -3.4e+38 to 3.4e+38"));
  EXPECT_THAT(refusal({{memory, {1, 1LL << 31}, {0, 1}}, y}),
              HasSubstr("\"x\" has at most 2147483647 rows and 1073741824 columns, not 1 and 2147483648"));

  const NormSpec spec = NormSpec::of(Norm::rms, {x, y});
  const NormPlan plan(device, spec);
  const Tensor odd = {memory, {4, 8}, {16, 1}, 1};
  EXPECT_THAT(error_of([&] { plan.run({x, y, eight}); }), HasSubstr("this plan was made without \"weight\""));
  const Tensor longer = Tensor::dense(memory, {4, 16});
  EXPECT_THAT(error_of([&] { plan.run({longer, longer}); }), HasSubstr("up to 8 columns, and these have 16"));
  EXPECT_THAT(error_of([&] { plan.run({odd, odd}); }), HasSubstr("must start at a multiple of 16 bytes"));
  EXPECT_THAT(error_of([&] { NormPlan(device, spec, {0, 2}); }), HasSubstr("power of two up to 1, not 2"));
  EXPECT_THAT(error_of([&] { NormPlan(device, spec, {48}); }), HasSubstr("power of two up to 512, not 48"));
}

}  // namespace
}  // namespace wavesmith::test
