// Buffers, copies into LDS, transposed reads and the f8f6f4 instruction.
#include <algorithm>
#include <cmath>

#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

void buffers(Probe& p) {
  int policy = 0;
  for (const Type type : {Type(u8), Type(i16), vector_of(u8, 2), Type(u32), vector_of(u16, 4),
                          vector_of(u32, 3), vector_of(u16, 8)}) {
    const amd::CachePolicy cache = {(policy & 1) != 0, (policy & 2) != 0, (policy & 4) != 0};
    ++policy;
    const int n = type.length;
    const int size = byte_size(type.element);
    // The range ends one word into thread 100's access, and every seventh thread is masked.
    const int bytes = 100 * type.bytes() + std::min(type.bytes(), 4);
    const auto inside = [&](int t, int e) { return t % 7 != 0 && (t * n + e) * size < bytes; };
    const Value offset = select(p.thread % 7 == 0, amd::out_of_range, cast(p.thread * type.bytes(), u32));
    const std::vector<Bits> data = p.random_bits(type.element, p.threads() * n);
    const Value from = p.input(type.element, data);
    p.expect_bits("buffer_load of " + type.to_string(), amd::buffer_load({from, bytes}, offset, n, cache),
                  [&](int t, int e) { return inside(t, e) ? data[t * n + e] : 0; });
    std::vector<Bits> after(data.size());
    for (int i = 0; i < std::ssize(after); ++i) after[i] = inside(i / n, i % n) ? data[i] : ~Bits{0};
    amd::buffer_store({p.output("buffer_store of " + type.to_string(), type.element, after), bytes}, offset,
                      p.b.load(from + p.thread * n, n), cache);
  }
}

void copy_to_lds(Probe& p, int bytes, bool from_buffer) {
  const Builder& b = p.b;
  const int words = bytes / 4;
  const int stride = bytes == 4 ? 1 : 4;
  const std::vector<Bits> data = p.random_bits(u32, 256 * words);
  const Value from = p.input(u32, data);
  const Value lds = p.shared_input(u32, std::vector<Bits>(std::size_t{256} * stride, 9));
  const Value base = lds + b.wave_id() * 64 * stride;
  const Value first_word = (255 - p.thread) * words;
  b.when(p.thread % 5 != 0, [&] {
    if (from_buffer)
      return amd::buffer_load_to_lds(base, {from, 200 * bytes}, cast(first_word * 4, u32), bytes);
    amd::global_load_to_lds(base, from + first_word, bytes, {.non_temporal = true});
  });
  if (from_buffer) amd::wait_lds_copies(b, 0);
  from_buffer ? b.barrier_keeping_copies() : b.barrier();
  p.expect_shared(fmt::format("{}_load_to_lds of {} bytes", from_buffer ? "buffer" : "global", bytes), lds,
                  256 * stride, [&](int, int i) -> Bits {
                    const int t = i / stride;
                    if (t % 5 == 0 || i % stride >= words) return 9;
                    return from_buffer && 255 - t >= 200 ? 0 : data[(255 - t) * words + i % stride];
                  });
}

void copies_to_lds(Probe& p) {
  p.expect("zero_bytes", p.b.load(amd::zero_bytes(p.b, u8) + p.thread % 16), [](int, int) { return 0; });
  amd::set_priority(p.b, 3);
  for (const int bytes : p.b.target().async_copy_bytes) {
    copy_to_lds(p, bytes, true);
    amd::schedule_barrier(p.b, amd::Instructions::scalar | amd::Instructions::vector);
    copy_to_lds(p, bytes, false);
    amd::schedule_group(p.b, amd::Instructions::lds_read, 2);
  }
}

void transposed_reads(Probe& p) {
  std::vector<Bits> slots(p.threads());
  for (Bits& slot : slots) slot = p.random() % 128;
  const Value slot = p.load_bits(i32, [&](int t, int) { return slots[t]; });
  const std::vector<Bits> halves = p.random_bits(u16, 512);
  p.expect_bits("ds_read_b64_tr_b16", amd::read_transposed(p.shared_input(bf16, halves) + slot * 4),
                [&](int t, int e) { return halves[4 * slots[t / 16 * 16 + 4 * e + t % 16 / 4] + t % 4]; });
  const std::vector<Bits> bytes = p.random_bits(u8, 1024);
  p.expect_bits("ds_read_b64_tr_b8", amd::read_transposed(p.shared_input(u8, bytes) + slot * 8),
                [&](int t, int e) { return bytes[8 * slots[t / 16 * 16 + 2 * e + t % 16 / 8] + t % 8]; });
}

struct MxLayout {
  int exponent_bits;
  int mantissa_bits;

  [[nodiscard]] int width() const { return 1 + exponent_bits + mantissa_bits; }
  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
};

// One side of the product: its registers, and the scaled matrix that they stand for, by [row or column][k].
struct MxOperand {
  Value fragment;
  Value scale;
  std::vector<double> matrix;
};

MxOperand mx_operand(Probe& p, int size, amd::MxFormat format, int scale_byte) {
  const MxLayout layout =
      std::array<MxLayout, 5>{{{4, 3}, {5, 2}, {2, 3}, {3, 2}, {2, 1}}}.at(static_cast<int>(format));
  const int depth = 2048 / size;
  std::vector<Bits> scales(std::size_t{64} * 4);
  for (Bits& scale : scales) scale = 126 + p.random() % 3;
  std::vector<Bits> bytes(std::size_t{64} * 32);
  std::vector<double> matrix(2048);
  for (int lane = 0; lane < 64; ++lane) {
    for (int e = 0; e < 32; ++e) {
      // Exponents near the bias keep every sum exact. In two of the formats they include the subnormals.
      const int exponent = layout.bias() - 1 + static_cast<int>(p.random() % 3);
      const int mantissa = static_cast<int>(p.random() % (1U << layout.mantissa_bits));
      const int sign = static_cast<int>(p.random() % 2);
      const int code = (sign << layout.exponent_bits | exponent) << layout.mantissa_bits | mantissa;
      for (int bit = 0, at = e * layout.width(); bit < layout.width(); ++bit, ++at) {
        bytes[lane * 32 + at / 8] |= (code >> bit & 1) << at % 8;
      }
      const int k =
          layout.width() == 8 ? depth / 2 * (e / 16) + 16 * (lane / size) + e % 16 : 32 * (lane / size) + e;
      const auto scale = static_cast<int>(scales[(lane % size + size * (k / 32)) * 4 + scale_byte]);
      const double significand = (exponent > 0 ? 1 : 0) + std::ldexp(mantissa, -layout.mantissa_bits);
      matrix[lane % size * depth + k] =
          (1 - 2 * sign) * std::ldexp(significand, std::max(exponent, 1) - layout.bias() + scale - 127);
    }
  }
  const Value fragment = p.load_bits(vector_of(u8, 32), [&](int t, int e) { return bytes[t * 32 + e]; });
  return {fragment,
          bitcast(p.load_bits(vector_of(u8, 4), [&](int t, int e) { return scales[t * 4 + e]; }), u32),
          matrix};
}

void scaled_products(Probe& p, int size) {
  const int depth = 2048 / size;
  for (int pair = 0; pair < 25; ++pair) {
    const amd::ScaledMmaForm form = {size, static_cast<amd::MxFormat>(pair / 5),
                                     static_cast<amd::MxFormat>(pair % 5), pair % 4, pair / 4 % 4};
    const MxOperand a = mx_operand(p, size, form.a, form.a_scale_byte);
    const MxOperand b = mx_operand(p, size, form.b, form.b_scale_byte);
    const Value sums = p.b.constant(vector_of(f32, size * size / 64), 3);
    p.expect(fmt::format("scaled_mma of formats {} and {}", pair / 5, pair % 5),
             amd::scaled_mma(form, a.fragment, b.fragment, sums, a.scale, b.scale), [&](int t, int e) {
               const int row = 8 * (e / 4) + 4 * (t / size) + e % 4;
               double sum = 3;
               for (int k = 0; k < depth; ++k)
                 sum += a.matrix[row * depth + k] * b.matrix[t % size * depth + k];
               return sum;
             });
  }
}

// LLVM 22 would run these in the waves that should skip them.
void products_under_branches(Probe& p) {
  const Builder& b = p.b;
  for (const MatrixInstruction& shape : b.target().matrix_instructions) {
    const Value ones = b.constant(vector_of(shape.input, shape.m * shape.k / 64), 1);
    Var sums = b.var(b.constant(vector_of(accumulator_for(shape.input), shape.m * shape.n / 64), 0));
    const auto add = [&] { sums = mma(shape, ones, ones, sums); };
    add();
    b.when(p.thread < 64, add);
    add();
    b.when(p.thread < 128, [] {}, add);
    b.for_range(0, 3, [&](const Value& pass) { b.when(p.thread / 64 == pass, add); });
    add();
    p.expect("mma " + shape.to_string(), sums,
             [&](int t, int) { return shape.k * std::array{5, 4, 5, 4}.at(t / 64); });
  }
}

// LLVM 22 would move these, and what makes their operands, under the mask.
void scaled_products_under_masks(Probe& p) {
  for (const int size : {16, 32}) {
    const Value ones = p.b.constant(vector_of(e4m3, 32), 1);
    const Value sums = amd::scaled_mma({size}, ones, ones, p.b.constant(vector_of(f32, size * size / 64), 0));
    const std::vector<Bits> after(20, encode(f32, 2048.0 / size));
    p.b.store_if(p.thread < 20, p.output(fmt::format("scaled_mma of {}", size), f32, after) + p.thread,
                 sums[0]);
  }
}

// LLVM 22 would give the first of these a wrong v_bitop3. The others are from its own reports.
void logic_with_shared_terms(Probe& p) {
  const auto probe = [&](int number, auto formula) {
    for (const Scalar type : {u16, u32}) {
      // LLVM sorts operands by the order of their loads.
      std::array order = {0, 1, 2};
      do {
        const std::vector<Bits> data = p.random_bits(type, 3 * p.threads());
        std::array<Value, 3> x;
        for (const int i : order) {
          x.at(i) = p.load_bits(type, [&](int t, int) { return data[3 * t + i]; });
          p.b.wave_barrier();
        }
        p.expect_bits(fmt::format("formula {} of {}", number, name_of(type)), formula(x[0], x[1], x[2]),
                      [&](int t, int) { return formula(data[3 * t], data[3 * t + 1], data[3 * t + 2]); });
      } while (std::ranges::next_permutation(order).found);
    }
  };
  probe(1, [](auto a, auto b, auto c) { return ((a | c) & b) | (((a | c) & b) | (a ^ (a | c))); });
  probe(2, [](auto a, auto b, auto c) { return ((b & (a & c)) | (a & c)) & ~(a & c); });
  probe(3, [](auto a, auto b, auto) { return ((a ^ b) & b) ^ (a ^ b); });
}

// LLVM 22 would take the high half of each result from x.
void logic_with_a_half_of_ones(Probe& p) {
  const std::vector<Bits> data = p.random_bits(u64, p.threads());
  const Value x = p.load_bits(u64, [&](int t, int) { return data[t]; });
  const Value inverse = ~cast(p.load_bits(u32, [](int t, int) { return t; }), u64);
  p.expect_bits("x | ~u64(y)", x | inverse, [&](int t, int) { return data[t] | ~Bits(t); });
  p.expect_bits("~u64(y) again", inverse & x * 3, [&](int t, int) { return ~Bits(t) & data[t] * 3; });
  const Value joined = bitcast(concat({cast(p.thread, u32), p.b.constant(u32, ~0U)}), u64);
  p.expect_bits("x | a vector", x | joined, [&](int t, int) { return data[t] | ~Bits{0} << 32 | t; });
}

// CDNA2 flushes them in the operands and in the result. Later chips keep them.
void subnormal_products(Probe& p) {
  const bool flushes = p.b.target().chip == Chip::gfx90a;
  const auto expect_product = [&](Scalar input, double a, double b) {
    const auto all = [&](double number) {
      return p.load(vector_of(input, 4), [=](int, int) { return number; });
    };
    const Value zeros = p.load(vector_of(f32, 4), [](int, int) { return 0; });
    p.expect(fmt::format("{} times {} in {}", a, b, name_of(input)),
             mma({16, 16, 16, input}, all(a), all(b), zeros),
             [=](int, int) { return flushes ? 0 : 16 * a * b; });
  };
  expect_product(f16, 0x1p-15, 4);
  expect_product(f16, 4, 0x1p-24);
  expect_product(bf16, 0x1p-127, 0x1p20);
  expect_product(bf16, 0x1p-70, 0x1p-70);
}

}  // namespace

std::vector<Recipe> amd_recipes(const Target& target) {
  std::vector<Recipe> recipes = {{"buffers", buffers},
                                 {"copies_to_lds", copies_to_lds},
                                 {"products_under_branches", products_under_branches},
                                 {"subnormal_products", subnormal_products},
                                 {"logic_with_shared_terms", logic_with_shared_terms},
                                 {"logic_with_a_half_of_ones", logic_with_a_half_of_ones}};
  if (target.chip != Chip::gfx950) return recipes;
  recipes.push_back({"transposed_reads", transposed_reads});
  recipes.push_back({"scaled_products_under_masks", scaled_products_under_masks, {.threads = 64}});
  for (const int size : {16, 32}) {
    recipes.push_back({fmt::format("scaled_products_{}", size),
                       [size](Probe& p) { scaled_products(p, size); },
                       {.threads = 64}});
  }
  return recipes;
}

}  // namespace wavesmith::test
