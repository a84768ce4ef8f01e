// Random problems, each on a random one of the configurations that the cost model and the tuner choose from.
#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

class RandomProblem {
 public:
  RandomProblem(const Target& target, unsigned seed) : random_(seed) {
    problem = {.m = size(300),
               .n = size(300),
               .k = size(600),
               .batches = pick({1, 1, 2, 3}),
               .input = pick({bf16, bf16, f16, narrowest_input(target),
                              target.has(Feature::fp8_products) ? target.native_e5m2 : bf16}),
               .output = pick({f32, bf16, f16}),
               .a = storage(true),
               .b = storage(true),
               .c = storage(false),
               .bias = pick({std::optional<Scalar>(), std::optional(f32), std::optional(bf16)}),
               .alpha = pick({1.0F, -0.5F}),
               .beta = pick({0.0F, 0.0F, 2.0F}),
               .seed = seed};
    if (grain_ == 16 && below(3) == 0) {  // Ragged sizes within aligned pitches.
      const int cut = 1 + below(15);
      problem.m -= cut, problem.n -= cut, problem.k -= cut;
      for (Storage* stored : {&problem.a, &problem.b, &problem.c}) stored->padding += cut;
    }
    choose_features();
    choose_options(target);
    problem.choose = [draw = random_()](std::size_t count) { return draw % count; };
  }

  GemmProblem problem;

 private:
  int below(std::int64_t limit) { return static_cast<int>(random_() % limit); }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }
  std::int64_t size(int most) { return std::int64_t{grain_} * (1 + below(most / grain_)); }
  Storage storage(bool is_input) {
    const bool odd = grain_ < 16;
    return {.transposed = below(is_input ? 2 : 5) == 0,
            .padding = std::int64_t{grain_} * below(3),
            .step = odd && below(6) == 0 ? 3 : 1,
            .offset = std::int64_t{grain_} * below(3),
            .backwards = odd && below(6) == 0,
            .one_batch = is_input && below(4) == 0};
  }

  void choose_features() {
    if (below(5) == 0) {
      problem.batches = 1 + below(5);
      for (std::int64_t left = problem.m; std::ssize(problem.group_sizes) < problem.batches;
           left -= problem.group_sizes.back())
        problem.group_sizes.push_back(below(4) == 0 ? 0 : below(left + 1));
    }
    if (is_fp8(problem.input) || below(8) == 0) {
      problem.a_scaling = static_cast<Scaling>(below(problem.group_sizes.empty() ? 5 : 4));
      problem.b_scaling = static_cast<Scaling>(below(5));
      problem.fast_fp8_sums = std::max(problem.a_scaling, problem.b_scaling) <= Scaling::row && below(2) == 0;
    }
    problem.has_epilogue = below(3) == 0;
    problem.gated = problem.has_epilogue && below(2) == 0;
    if (!problem.gated) return;
    problem.n =
        problem.b_scaling == Scaling::block && problem.seed % 2 == 0 ? 256 : problem.n + problem.n % 2;
    problem.beta = 0;
  }

  // Few blocks take several tiles each, which the library's own grids would not on such small problems.
  void choose_options(const Target& target) {
    GemmOptions& options = problem.options;
    const bool can_cut = problem.group_sizes.empty();
    switch (below(can_cut ? 6 : 2)) {
      case 0: break;
      case 1:
      case 2: options = {.schedule = GemmSchedule::persistent, .blocks = pick({1, 2, 4, 7, 8})}; break;
      case 3:
        options = {.schedule = GemmSchedule::stream_k,
                   .reduction = pick({Reduction::ordered, Reduction::atomic}),
                   .blocks = pick({0, 2, 4, 7, 12, 16}),
                   .splits = pick({0, 0, 2, 3})};
        break;
      default:
        options.splits = pick({2, 3, 5, 8});
        if (!problem.gated)
          options.fix_up =
              !target.has(Feature::clusters) || below(2) == 0 ? GemmFixUp::second_kernel : GemmFixUp::cluster;
    }
  }

  std::mt19937 random_;
  // Half of the problems keep every pitch aligned, so that their operands are not copied.
  int grain_ = pick({1, 2, 16, 16});
};

class GemmSweep : public OnDevice {};
WAVESMITH_TEST_EVERYWHERE(GemmSweep);

TEST_P(GemmSweep, AnyCandidateIsExactAndClean) {
  const unsigned usual = target().is_amd() ? 30 : 60;
  for (unsigned seed = 0; seed < (is_long_run() ? 1000 : usual); ++seed) {
    const SimOptions schedule{.check = seed % 4 != 0, .seed = seed, .copies_land_early = seed % 2 == 0};
    const Device on = device().is_simulated() ? Device::open(GetParam(), {.sim = schedule}) : device();
    GemmProblem problem = RandomProblem(target(), seed).problem;
    if (seed % 4 == 0 || !device().is_simulated()) problem.first_run_shift = seed % 3 == 0 ? 32 : 0;
    EXPECT_TRUE(problem.is_exact_on(on)) << "seed " << seed;
  }
}

TEST_P(GemmSweep, F32AndF64AreExactAndClean) {
  for (unsigned seed = 0; seed < (is_long_run() ? 300 : 8); ++seed) {
    const Device on =
        device().is_simulated() ? Device::open(GetParam(), {.sim = {.check = true, .seed = seed}}) : device();
    GemmProblem problem = RandomProblem(target(), seed).problem;
    problem.input = seed % 2 == 0 ? f32 : f64;
    problem.k = problem.k / 4;
    if (seed % 4 == 3) problem.output = f64;
    if (problem.input == f64 || problem.options.fix_up == GemmFixUp::cluster)
      problem.options.fix_up = GemmFixUp::automatic;
    EXPECT_TRUE(problem.is_exact_on(on)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace wavesmith::test
