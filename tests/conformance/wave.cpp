// Operations across lanes, the matrix instructions of the target's table, and inline assembly.
#include <cmath>

#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

void across_lanes(Probe& p) {
  const int width = p.b.target().wave_size;
  const std::vector<Bits> data = p.random_bits(u64, p.threads());
  const auto source = [&](int t, int) { return data[t] >> 32; };  // Mostly far outside the wave.
  const auto of_lane = [&](int t, Bits lane) { return data[t / width * width + lane % width]; };
  const Value value = p.load_bits(u64, [&](int t, int) { return data[t]; });
  const Value lane = p.load_bits(i32, source);
  for (const Scalar type : {u8, i16, u32, i64}) {
    p.expect_bits(fmt::format("shuffle of {}", name_of(type)), shuffle(cast(value, type), lane),
                  [&](int t, int) { return of_lane(t, source(t, 0)); });
  }
  p.expect_bits("shuffle of i1", shuffle((value & 1) == 1, 3), [&](int t, int) { return of_lane(t, 3) & 1; });
  p.expect_bits("shuffle_xor", shuffle_xor(value, width - 1),
                [&](int t, int) { return data[t ^ (width - 1)]; });
  p.expect_bits("uniform", uniform(shuffle(value, 9)), [&](int t, int) { return of_lane(t, 9); });
  p.expect("wave_id", p.b.wave_id(), [&](int t, int) { return t / width; });
  p.expect_bits("ballot", ballot((value & 1) == 1), [&](int t, int) {
    Bits mask = 0;
    for (int i = 0; i < width; ++i) mask |= (of_lane(t, i) & 1) << i;
    return mask;
  });
  p.expect_bits("wave_reduce", wave_reduce(value, [](const Value& x, const Value& y) { return x + y; }),
                [&](int t, int) {
                  Bits sum = 0;
                  for (int i = 0; i < width; ++i) sum += of_lane(t, i);
                  return sum;
                });
  Var passed = p.b.var(value);
  p.b.for_range(0, p.b.wave_id(), [&](const Value&) { passed = shuffle(passed, p.b.lane_id() + 1); });
  p.expect_bits("shuffle in a loop", passed, [&](int t, int) { return of_lane(t, t + t / width); });
}

// Each mask, distance and width may take other instructions.
void constant_shuffles(Probe& p) {
  const int lanes = p.b.target().wave_size;
  const Value own = p.load(i32, [](int t, int) { return t; });
  for (int mask = 0; mask <= lanes; ++mask)
    p.expect(fmt::format("shuffle_xor {}", mask), shuffle_xor(own, mask),
             [&](int t, int) { return t ^ mask % lanes; });
  for (const int width : {0, 2, 8, 16, 32}) {
    const int group = width == 0 ? lanes : width;
    for (const int distance : {0, 1, 3, 15, 16, 40}) {
      const std::string label = fmt::format(" by {} within {}", distance, width);
      p.expect("shuffle_up" + label, own - shuffle_up(own, distance, width),
               [&](int t, int) { return t % group >= distance ? distance : 0; });
      p.expect("shuffle_down" + label, shuffle_down(own, distance, width) - own,
               [&](int t, int) { return t % group + distance < group ? distance : 0; });
    }
  }
}

// The back ends recognise these, and must keep the order in which floats are added.
void butterflies(Probe& p) {
  const int lanes = p.b.target().wave_size;
  const auto check = [&](const char* name, Scalar type, const std::vector<int>& masks, auto in_kernel,
                         auto on_host) {
    std::vector<double> held(p.threads());
    for (double& number : held)
      number = is_float(type) ? std::ldexp(static_cast<double>(p.random() % 999999) - 500000, p.random() % 20)
                              : static_cast<double>(p.random() % 9999) - (is_signed_integer(type) ? 5000 : 0);
    Value value = p.load(type, [&](int t, int) { return held[t]; });
    for (const int mask : masks) {
      value = in_kernel(value, shuffle_xor(value, mask));
      const std::vector<double> before = held;
      for (int t = 0; t < p.threads(); ++t)
        held[t] = decode(type, encode(type, on_host(before[t], before[t ^ mask % lanes])));
    }
    p.expect(fmt::format("{} of {} from mask {} to {}", name, name_of(type), masks.front(), masks.back()),
             value, [&](int t, int) { return held[t]; });
  };
  std::vector<int> upward;
  for (int mask = 1; mask < lanes; mask *= 2) upward.push_back(mask);
  for (const std::vector<int>& masks :
       {upward, {upward.rbegin(), upward.rend()}, {2, 4, 16, 7, 4}, {1, 2, 4, 16, 32}}) {
    for (const Scalar type : {f32, i32, u32}) {
      check("sum", type, masks, std::plus<>(), std::plus<>());
      check(
          "max", type, masks, [](Value x, Value y) { return max(x, y); },
          [](double x, double y) { return std::max(x, y); });
    }
    check(
        "min", i32, masks, [](Value x, Value y) { return min(x, y); },
        [](double x, double y) { return std::min(x, y); });
    check("xor", i32, masks, std::bit_xor<>(),
          [](double x, double y) { return static_cast<int>(x) ^ static_cast<int>(y); });
    check("difference", f32, masks, std::minus<>(), std::minus<>());
  }
}

void matrix_instruction(Probe& p, const MatrixInstruction& shape) {
  const int m = shape.m;
  const int n = shape.n;
  const int k = shape.k;
  const int width = p.b.target().wave_size;
  const bool amd = p.b.target().is_amd();
  const std::vector<double> a = p.small_integers(m * k);
  const std::vector<double> b = p.small_integers(k * n);
  const std::vector<double> c = p.small_integers(m * n);
  const std::vector<double> d = multiply_add(a, b, c, n);
  const int length = m * k / width;
  const auto amd_k = [&](int l, int e) {
    return length == 32 ? k / 2 * (e / 16) + 16 * (l / m) + e % 16 : length * (l / m) + e;
  };
  const int run = std::max(4 / byte_size(shape.input), 1);  // What one of Hopper's registers holds.
  const auto a_at = [&](int l, int e) {
    return amd ? a[l % m * k + amd_k(l, e)]
               : a[(l / 4 + 8 * (e / run % 2)) * k + 4 * run * (e / run / 2) + run * (l % 4) + e % run];
  };
  const auto b_at = [&](int l, int e) {
    return amd ? b[amd_k(l, e) * n + l % n] : b[(4 * run * (e / run) + run * (l % 4) + e % run) * n + l / 4];
  };
  const auto sum_index = [&](int l, int e) {
    if (amd && shape.input == f64) return (4 * e + l / m) * n + l % n;
    return amd ? (8 * (e / 4) + 4 * (l / m) + e % 4) * n + l % n
               : (l / 4 + 8 * (e / 2)) * n + 2 * (l % 4) + e % 2;
  };
  const Value left = p.load(vector_of(shape.input, length), [&](int t, int e) { return a_at(t % width, e); });
  const Value right =
      p.load(vector_of(shape.input, n * k / width), [&](int t, int e) { return b_at(t % width, e); });
  const Value sums = p.load(vector_of(accumulator_for(shape.input), m * n / width),
                            [&](int t, int e) { return c[sum_index(t % width, e)]; });
  // The chips do not promise the sign of a sum that is zero.
  p.expect("mma " + shape.to_string(), cast(mma(shape, left, right, sums), f32) + 0.5,
           [&](int t, int e) { return d[sum_index(t % width, e)] + 0.5; });
}

void matrix_instructions(Probe& p) {
  for (const MatrixInstruction& shape : p.b.target().matrix_instructions) matrix_instruction(p, shape);
}

void assembly(Probe& p) {
  const bool amd = p.b.target().is_amd();
  const Value x = p.load(u32, [](int t, int) { return 3 * t; });
  const Value y = p.load(u32, [](int t, int) { return t + 7; });
  // The first result is written before the inputs are read again.
  const std::vector<Value> both =
      inline_assembly(p.b, {.text = amd ? "v_add_u32 $0, $2, $3\nv_xor_b32 $1, $2, $3"
                                        : "add.u32 $0, $2, $3;\nxor.b32 $1, $2, $3;",
                            .results = {{u32}, {u32}},
                            .inputs = {{x}, {y}},
                            .side_effects = false,
                            .meaning = [&] { return std::vector{x + y, x ^ y}; }});
  p.expect("two results", concat(both), [](int t, int e) { return e == 0 ? 4 * t + 7 : (3 * t) ^ (t + 7); });

  const Value real = cast(x, f32);
  const Value doubled = inline_assembly(p.b, {.text = amd ? "v_add_f32 $0, $0, $0" : "add.rn.f32 $0, $0, $0;",
                                              .results = {{.type = f32, .tied_to = 0}},
                                              .inputs = {{real}},
                                              .meaning = [&] { return std::vector{real + real}; }})[0];
  p.expect("a tied result, and its input afterwards", concat({doubled, real}),
           [](int t, int e) { return (6 - 3 * e) * t; });

  std::vector<Bits> stored(p.threads());
  for (int t = 0; t < p.threads(); ++t) stored[t] = t + 7;
  const Value to = p.output("a store in assembly", u32, stored) + p.thread;
  inline_assembly(
      p.b, {.text = amd ? "global_store_dword $0, $1, off\ns_waitcnt vmcnt(0)" : "st.global.u32 [$0], $1;",
            .inputs = {{to}, {y}},
            .meaning = [&] {
              p.b.store(to, y);
              return std::vector<Value>();
            }});
  p.expect("a load after it", p.b.load(to), [](int t, int) { return t + 7; });
  if (!amd) return;
  const Value wave = p.b.wave_id();
  const Value moved = inline_assembly(p.b, {.text = "s_nop 4\nv_accvgpr_write_b32 $0, $1\ns_nop 4",
                                            .results = {{i32, Register::accumulator}},
                                            .inputs = {{wave, Register::scalar}},
                                            .meaning = [&] { return std::vector{wave}; }})[0];
  p.expect("scalar and accumulator registers", moved, [](int t, int) { return t / 64; });
}

}  // namespace

std::vector<Recipe> wave_recipes() {
  return {{"across_lanes", across_lanes},
          {"constant_shuffles", constant_shuffles, {.threads = 128}},
          {"butterflies", butterflies, {.threads = 128}},
          {"matrix_instructions", matrix_instructions, {.threads = 128}},
          {"inline_assembly", assembly}};
}

}  // namespace wavesmith::test
