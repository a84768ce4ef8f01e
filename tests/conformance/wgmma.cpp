// wgmma over 128 bytes of K, which is four instructions, from tiles in every layout.
#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

using namespace hopper;

constexpr int steps = 4;

struct Layout {
  bool transposed = false;
  int swizzle_bytes = 128;

  // Before the swizzle. A row is an index along M or N.
  [[nodiscard]] int offset(int rows, int size, int row, int k) const {
    const int width = swizzle_bytes;
    const int k_byte = k * size;
    const int row_byte = row * size;
    if (!transposed && width == 0) return row / 8 * 1024 + row % 8 * 16 + k_byte / 16 * 128 + k_byte % 16;
    if (!transposed) return k_byte / width * rows * width + row * width + k_byte % width;
    if (width == 0) return row_byte / 16 * 1024 + row_byte % 16 + k % 8 * 16 + k / 8 * 128;
    return row_byte / width * 64 * width + row_byte % width + k * width;
  }

  [[nodiscard]] MatrixDescriptor fields() const {
    if (swizzle_bytes == 0) return {0, 128, 1024};
    return {swizzle_bytes, transposed ? 64 * swizzle_bytes : 16, 8 * swizzle_bytes};
  }

  [[nodiscard]] std::string name() const {
    return fmt::format("{}-major, swizzle {}", transposed ? "MN" : "K", swizzle_bytes);
  }
};

std::vector<Value> descriptors(Probe& p, Scalar type, int rows, Layout layout, const NumberAt& at) {
  const int size = byte_size(type);
  const int depth = 128 / size;
  std::vector<Bits> image(static_cast<std::size_t>(rows) * depth);
  for (int i = 0; i < rows * depth; ++i) {
    image.at(swizzle(layout.offset(rows, size, i / depth, i % depth), layout.swizzle_bytes) / size) =
        encode(type, at(i / depth, i % depth));
  }
  const Value tile = p.shared_input(type, image);
  std::vector<Value> list(steps);
  for (int step = 0; step < steps; ++step) {
    list[step] =
        matrix_descriptor(tile + layout.offset(rows, size, 0, step * depth / steps) / size, layout.fields());
  }
  return list;
}

// Without a layout, A is in registers. More than one pass makes a loop that keeps a group in flight.
void product(Probe& p, Scalar type, int n, std::optional<Layout> a_layout, Layout b_layout, int passes = 1) {
  const Builder& b = p.b;
  const int depth = 128 / byte_size(type);
  const std::vector<double> left = p.small_integers(64 * depth);
  const std::vector<double> right = p.small_integers(depth * n);
  const std::vector<double> start = p.small_integers(64 * n);
  std::vector<double> total = start;
  for (int pass = 0; pass < passes; ++pass) total = multiply_add(left, right, total, n);

  // `run` elements lie side by side in a row: 2 of the sums and of a 16-bit A, 4 of an 8-bit A, and 1 of
  // tf32.
  const auto row = [](int t, int i, int run) { return t % 128 / 32 * 16 + t % 32 / 4 + 8 * (i / run % 2); };
  const auto column = [](int t, int i, int run) {
    return 4 * run * (i / (2 * run)) + run * (t % 4) + i % run;
  };
  const auto sum_index = [&](int t, int i) { return row(t, i, 2) * n + column(t, i, 2); };

  const std::vector<Value> from_b =
      descriptors(p, type, n, b_layout, [&](int j, int k) { return right[k * n + j]; });
  std::vector<Value> from_a;
  if (a_layout)
    from_a = descriptors(p, type, 64, *a_layout, [&](int i, int k) { return left[i * depth + k]; });
  for (int step = 0, run = 4 / byte_size(type); !a_layout && step < steps; ++step) {
    from_a.push_back(p.load(vector_of(type, 4 * run), [&](int t, int i) {
      return left[row(t, i, run) * depth + step * depth / steps + column(t, i, run)];
    }));
  }
  Var sums = b.var(
      p.load(vector_of(accumulator_for(type), n / 2), [&](int t, int i) { return start[sum_index(t, i)]; }));
  const auto multiply = [&] {
    std::vector<Value> registers = {sums};
    if (!a_layout) registers.insert(registers.end(), from_a.begin(), from_a.end());
    registers = wgmma_fence(b, registers);
    sums = registers[0];
    for (int step = 0; step < steps; ++step) {
      sums = wgmma(sums, a_layout ? from_a[step] : registers[1 + step], from_b[step],
                   {type, a_layout && a_layout->transposed, b_layout.transposed, false, type == f32});
    }
    wgmma_commit(b);
  };
  if (passes == 1) {
    multiply();
  } else {
    b.for_range(0, passes, [&](const Value&) {
      multiply();
      wgmma_wait(b, 1);
    });
  }
  // The chip does not promise the sign of a sum that is zero.
  p.expect(fmt::format("wgmma of {}, N = {}, A {}, B {}", name_of(type), n,
                       a_layout ? a_layout->name() : "in registers", b_layout.name()),
           cast(wgmma_wait(b, 0, {sums})[0], f32) + 0.5,
           [&](int t, int i) { return total[sum_index(t, i)] + 0.5; });
}

void every_swizzle(Probe& p, bool transposed) {
  for (const int width : {0, 32, 64, 128})
    product(p, width == 64 ? f16 : bf16, 128, Layout{transposed, width}, {transposed, width});
}

void shapes_and_mixed_layouts(Probe& p) {
  for (const int n : {8, 24, 256}) product(p, bf16, n, Layout{}, {});
  product(p, f16, 64, Layout{true, 128}, {false, 64});
  product(p, f16, 48, Layout{false, 32}, {true, 32});
}

void a_in_registers(Probe& p) {
  product(p, f16, 40, std::nullopt, {});
  product(p, bf16, 64, std::nullopt, {true, 128});
  product(p, e4m3, 16, std::nullopt, {});
  product(p, e5m2, 16, std::nullopt, {false, 64});
}

void eight_bits(Probe& p) {
  for (const int width : {0, 32, 64, 128})
    product(p, width == 64 ? e5m2 : e4m3, 32, Layout{false, width}, {false, width});
}

void integers_and_tf32(Probe& p) {
  for (const Scalar type : {i8, f32}) {
    product(p, type, 48, Layout{}, {false, 64});
    product(p, type, 24, std::nullopt, {});
  }
}

}  // namespace

std::vector<Recipe> wgmma_recipes() {
  return {{"wgmma_k_major", [](Probe& p) { every_swizzle(p, false); }, {.threads = 128}},
          {"wgmma_mn_major", [](Probe& p) { every_swizzle(p, true); }, {.threads = 128}},
          {"wgmma_shapes_and_mixed_layouts", shapes_and_mixed_layouts},
          {"wgmma_a_in_registers", a_in_registers, {.threads = 128}},
          {"wgmma_fp8", eight_bits, {.threads = 128}},
          {"wgmma_i8_and_tf32", integers_and_tf32, {.threads = 128}},
          {"wgmma_in_a_loop", [](Probe& p) { product(p, bf16, 64, Layout{}, {}, 3); }}};
}

}  // namespace wavesmith::test
