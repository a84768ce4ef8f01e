// Branches and loops in which lanes part, and the variables that they carry.
#include <array>
#include <climits>

#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

void indices(Probe& p) {
  const Builder& b = p.b;
  const int wave = b.target().wave_size;
  p.expect("thread_id", b.thread_id(), [](int t, int) { return t % 100; });
  p.expect("lane_id", b.lane_id(), [&](int t, int) { return t % 100 % wave; });
  p.expect("global_thread_id", b.global_thread_id(), [](int t, int) { return t % 300; });
  p.expect("block_id", concat({b.block_id(0), b.block_id(1), b.block_id(2)}),
           [](int t, int e) { return std::array{t / 100 % 3, t / 300 % 2, t / 600}.at(e); });
  p.expect("grid_size", concat({b.grid_size(0), b.grid_size(1), b.grid_size(2)}),
           [](int, int e) { return std::array{3, 2, 4}.at(e); });
}

void counted_loops(Probe& p) {
  const auto check = [&](const char* label, Scalar type, double begin, double end, int step) {
    // Each thread starts a little later, and the last ones make no pass at all.
    const auto first = [=](int t, int) { return std::min(begin + t, end); };
    Var passes = p.b.var(0);
    Var last = p.b.var(p.b.constant(type, 0));
    p.b.for_range(p.load(type, first), p.load(type, [&](int, int) { return end; }), step,
                  [&](const Value& i) {
                    passes += 1;
                    last = i;
                  });
    const auto count = [&](int t, int) {
      return ceil_div(static_cast<std::int64_t>(end - first(t, 0)), step);
    };
    p.expect(fmt::format("passes {}", label), passes, count);
    p.expect(fmt::format("last index {}", label), last, [&](int t, int) {
      return count(t, 0) == 0 ? 0 : first(t, 0) + static_cast<double>(step * (count(t, 0) - 1));
    });
  };
  check("across zero", i32, -40, 30, 1);
  check("up to the largest i32", i32, INT_MAX - 90, INT_MAX, 7);
  check("over all of i32", i32, INT_MIN, INT_MAX, 1 << 30);
  check("across 2^31 in u32", u32, 0x1p31 - 50, 0x1p31 + 50, 3);
  check("up to the largest u32", u32, UINT_MAX - 90, UINT_MAX, 16);
  check("across 2^32 in i64", i64, 0x1p32 - 50, 0x1p32 + 50, 9);
  check("in u64", u64, 0x1p40, 0x1p40 + 60, 1);
}

void variables(Probe& p) {
  const Builder& b = p.b;
  Var n = b.var(p.thread + 1);
  Var steps = b.var(0);
  Var tests = b.var(0);
  b.while_loop(
      [&] {
        tests += 1;
        return n != 1;
      },
      [&] {
        b.when((n & 1) == 0, [&] { n = n / 2; }, [&] { n = 3 * n + 1; });
        steps += 1;
      });
  const auto collatz = [](int t, int) {
    int count = 0;
    for (int x = t + 1; x != 1; ++count) x = x % 2 == 0 ? x / 2 : 3 * x + 1;
    return count;
  };
  p.expect("passes of a while loop", steps, collatz);
  p.expect("a variable that the condition assigns", tests - 1, collatz);

  Var left = b.var(1.0F);
  Var right = b.var(2.0F);
  Var odd = b.var(false);
  Var pointer = b.var(p.input(u16, {10, 11, 12, 13, 14}));
  b.for_range(0, p.thread % 5, [&](const Value&) {
    const Value old = left;
    left = right;
    right = old;
    odd = !odd;
    pointer = pointer + 1;
  });
  p.expect("swapped variables", concat({left, right}), [](int t, int e) { return 1 + (t % 5 + e) % 2; });
  p.expect("a flag", odd, [](int t, int) { return t % 5 % 2; });
  p.expect("a pointer", b.load(pointer), [](int t, int) { return 10 + t % 5; });

  Var quotient = b.var(-1);
  const Value divisor = p.thread % 3;
  b.when(divisor != 0, [&] { quotient = 12 / divisor; });
  p.expect("a guarded division", quotient, [](int t, int) { return t % 3 == 0 ? -1 : 12 / (t % 3); });
}

// Records a random statement, and returns the same statement as a host function.
class RandomProgram {
 public:
  static constexpr int variable_count = 4;
  using State = std::vector<std::uint32_t>;
  using Statement = std::function<void(State&)>;

  RandomProgram(const Builder& b, std::uint64_t seed) : b_(b), random_(seed) {}

  std::vector<Var> variables;

  Statement block(int depth) {
    const std::size_t outer = variables.size();
    const std::size_t source = pick();
    variables.push_back(b_.var(variables[source] + 1));
    std::vector<Statement> statements(1 + random_() % 3);
    for (Statement& next : statements) next = statement(depth);
    variables.pop_back();
    return [=](State& state) {
      state.push_back(state[source] + 1);
      for (const Statement& next : statements) next(state);
      state.resize(outer);
    };
  }

  Statement statement(int depth) {
    const std::size_t x = pick();
    const std::size_t y = pick();
    const std::size_t z = pick();
    const auto salt = static_cast<std::uint32_t>(random_());
    Statement first;
    Statement second;
    switch (random_() % (depth == 0 ? 3 : 7)) {
      case 0: variables[x] = variables[y]; return [=](State& s) { s[x] = s[y]; };
      case 1: variables[x] += variables[y] * 5 + salt; return [=](State& s) { s[x] += s[y] * 5 + salt; };
      case 2:
        variables[x] = variables[y] ^ variables[z] >> 3;
        return [=](State& s) { s[x] = s[y] ^ s[z] >> 3; };
      case 3:
        b_.when((variables[x] & 3) != 0, [&] { first = block(depth - 1); });
        return [=](State& s) {
          if ((s[x] & 3) != 0) first(s);
        };
      case 4:
        b_.when(
            variables[x] < variables[y], [&] { first = block(depth - 1); },
            [&] { second = block(depth - 1); });
        return [=](State& s) { (s[x] < s[y] ? first : second)(s); };
      case 5:
        b_.for_range(variables[x] & 1, variables[y] % 5, 1 + salt % 2, [&](const Value& i) {
          variables[z] += i;
          first = block(depth - 1);
        });
        return [=](State& s) {
          for (std::uint32_t i = s[x] & 1, end = s[y] % 5; i < end; i += 1 + salt % 2) {
            s[z] += i;
            first(s);
          }
        };
      default: {
        Var fuel = b_.var(variables[x] & 3);
        b_.while_loop(
            [&] {
              first = statement(0);
              return fuel > 0 && (variables[y] & 7) != 0;
            },
            [&] {
              second = block(depth - 1);
              fuel -= 1;
            });
        return [=](State& s) {
          for (std::uint32_t left = s[x] & 3; first(s), left > 0 && (s[y] & 7) != 0; --left) second(s);
        };
      }
    }
  }

 private:
  std::size_t pick() { return random_() % variables.size(); }

  Builder b_;
  std::mt19937_64 random_;
};

void write_random_program(Probe& p, std::uint64_t seed) {
  constexpr int count = RandomProgram::variable_count;
  RandomProgram program(p.b, seed);
  const std::vector<Bits> start = p.random_bits(u32, p.threads() * count);
  std::vector<RandomProgram::State> states(p.threads());
  for (std::size_t i = 0; i < start.size(); ++i) states[i / count].push_back(start[i]);
  for (int i = 0; i < count; ++i) {
    program.variables.push_back(p.b.var(p.load_bits(u32, [&](int t, int) { return states[t][i]; })));
  }
  for (int i = 0; i < 5; ++i) {
    const RandomProgram::Statement statement = program.statement(4);
    for (RandomProgram::State& state : states) statement(state);
  }
  for (int i = 0; i < count; ++i) {
    p.expect_bits(fmt::format("variable {}", i), program.variables[i],
                  [&](int t, int) { return states[t][i]; });
  }
}

}  // namespace

Recipe random_control_flow(std::uint64_t seed) {
  return {fmt::format("random_control_flow_{}", seed),
          [seed](Probe& p) { write_random_program(p, seed); },
          {.threads = 80}};
}

std::vector<Recipe> control_flow_recipes() {
  return {{"indices", indices, {.threads = 100}, {3, 2, 4}},
          {"counted_loops", counted_loops, {.threads = 128}},
          {"variables", variables},
          {"expectation_that_holds",
           [](Probe& p) {
             p.b.expect(p.thread >= 0, "thread {} is negative.", {p.thread});
             const Layout column = Layout().repeat_threads(1024, Axis::row);
             p.expect("t", column.element_at(p.thread, p.b.constant(i32, 0)).row,
                      [](int t, int) { return t; });
           }},
          random_control_flow(1),
          random_control_flow(2),
          random_control_flow(3)};
}

}  // namespace wavesmith::test
