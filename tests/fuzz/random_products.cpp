// Matrix instructions. Their factors are small integers and their accumulators are integers plus a half, so
// every sum is exact in any order, and none is a zero, whose sign the chips do not promise.
#include "fuzz/generator.hpp"
#include "support/fail.hpp"
#include "wavesmith/builder/amd.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::test {
namespace {

// The codes of small integers: those with the bits of `set`, and any of the bits of `free`.
struct IntegerCodes {
  int width;
  std::uint32_t free;
  std::uint32_t set;

  // Of a run of such codes.
  [[nodiscard]] std::uint32_t word(std::uint32_t code, int index) const {
    std::uint32_t bits = 0;
    for (int bit = 0; bit < 32; ++bit) bits |= (code >> (32 * index + bit) % width & 1) << bit;
    return bits;
  }
};

// By amd::MxFormat.
constexpr std::array<IntegerCodes, 5> narrow_codes = {
    {{8, 0x88, 0x40}, {8, 0x84, 0x40}, {6, 0x28, 0}, {6, 0x30, 0}, {4, 0xA, 0}}};

IntegerCodes integer_codes(Scalar format) {
  if (is_fp8(format)) return narrow_codes[format == e4m3 || format == e4m3fnuz ? 0 : 1];
  return {16, format == f16 ? 0x8200U : 0x8040U, 0x4000};
}

Value as_integers(const Value& noise, const IntegerCodes& codes) {
  std::vector<Value> words;
  for (int i = 0; i < noise.type().length; ++i)
    words.push_back((noise[i] & codes.word(codes.free, i)) | codes.word(codes.set, i));
  return concat(words);
}

}  // namespace

Value Generator::noise(int words) {
  const Type type = vector_of(u32, words);
  if (chance(15)) return b_.constant(type, static_cast<std::uint32_t>(random_()));
  return operand(type) * 0x9E3779B1U;
}

Value Generator::factor(Scalar format, int length) {
  const Type type = vector_of(format, length);
  return bitcast(as_integers(noise(type.bytes() / 4), integer_codes(format)), type);
}

Generator::Product Generator::wave_product() {
  std::vector<MatrixInstruction> table = target_.matrix_instructions;
  // The generator makes narrow floats, and sums them in f32.
  std::erase_if(table, [](const auto& entry) { return entry.input == i8 || byte_size(entry.input) > 2; });
  const MatrixInstruction shape = table[below(static_cast<int>(table.size()))];
  const Value a = factor(shape.input, shape.m * shape.k / target_.wave_size);
  const Value b = factor(shape.input, shape.n * shape.k / target_.wave_size);
  return {shape.m * shape.n / target_.wave_size, Varies::by_wave,
          [=](const Value& sums) { return mma(shape, a, b, sums); }};
}

Generator::Product Generator::scaled_product() {
  // A braced list is evaluated in order.
  const amd::ScaledMmaForm form = {one_of({16, 16, 32}), static_cast<amd::MxFormat>(below(5)),
                                   static_cast<amd::MxFormat>(below(5)), below(4), below(4)};
  const auto scale = [&] { return (noise(1) & 0x01010101U) + 0x7F7F7F7FU; };
  const std::array operands = {as_integers(noise(8), narrow_codes.at(static_cast<int>(form.a))),
                               as_integers(noise(8), narrow_codes.at(static_cast<int>(form.b))), scale(),
                               scale()};
  return {form.size * form.size / 64, Varies::by_wave, [=](const Value& sums) {
            return amd::scaled_mma(form, operands[0], operands[1], sums, operands[2], operands[3]);
          }};
}

// One tile of 64 rows of 128 bytes serves as B, and as A unless that is in registers.
Generator::Product Generator::warpgroup_product() {
  constexpr int thread_elements = 32;
  const Scalar format = one_of({f16, bf16});
  const Value tile = b_.shared(fmt::format("factors{}", step_), format, threads_ * thread_elements, 1024);
  if (depth_ > 1) b_.barrier();  // A loop's last pass may still be reading it.
  for (int i = 0; i < thread_elements; i += 8)
    b_.store(tile + b_.thread_id() * thread_elements + i, factor(format, 8));
  hopper::fence_async_proxy(b_);
  b_.barrier();
  std::vector<Value> fragments;
  if (chance(50)) fragments.push_back(factor(format, 8));
  return {one_of({4, 4, 8, 12, 32}), Varies::by_block, [=, this](const Value& before) {
            const auto descriptor = [&] { return hopper::matrix_descriptor(tile + 16 * below(4), {}); };
            std::vector<Value> registers = fragments;
            registers.push_back(before);
            registers = hopper::wgmma_fence(b_, registers);
            Value sums = registers.back();
            for (int count = 1 + below(3); count > 0; --count) {
              const Value a = fragments.empty() ? descriptor() : registers[0];
              sums = hopper::wgmma(sums, a, descriptor(), {.input = format});
            }
            hopper::wgmma_commit(b_);
            return hopper::wgmma_wait(b_, 0, {sums})[0];
          }};
}

// Under branches and loops that whole waves take, whether or not the compiler can tell.
void Generator::accumulate(const Product& product, Var& sums, int depth) {
  const auto inner = [&] { accumulate(product, sums, depth + 1); };
  for (int count = depth == 0 ? 1 + below(3) : 1; count > 0; --count) {
    const int kind = depth == 0 || (depth == 1 && chance(25)) ? below(10) : 9;
    allowed_ = product.flow;
    if (kind < 5) {
      const bool by_thread = product.flow == Varies::by_wave && chance(50);
      const Value flag = by_thread ? b_.thread_id() < target_.wave_size * (1 + below(2)) : condition();
      b_.when(flag, inner, chance(25) ? Builder::Body(inner) : nullptr);
    } else if (kind == 5) {
      b_.for_range(0, index_below(one_of({2, 4})), [&](const Value&) { inner(); });
    } else {
      sums = product.add_to(sums);
    }
  }
}

void Generator::matrix_product() {
  const bool has_warpgroups = target_.has(Feature::wgmma) && threads_ == 128 && flow_ == Varies::by_block;
  const Product product = has_warpgroups && chance(70)                 ? warpgroup_product()
                          : target_.chip == Chip::gfx950 && chance(40) ? scaled_product()
                                                                       : wave_product();
  std::vector<Value> start(product.accumulators, b_.constant(f32, 0.5));
  if (chance(50)) {
    const Value base = cast(operand(i8), f32);
    for (int i = 0; i < product.accumulators; ++i) start[i] = base + (i + 0.5);
  }
  Var sums = b_.var(concat(start));
  accumulate(product, sums, 0);
  if (chance(70)) sums = product.add_to(sums);
  define_or_mask(sums);
}

// A result that only some lanes use tempts the compiler to compute it under their mask.
void Generator::define_or_mask(const Value& value) {
  const int length = std::min(value.type().length, 4);
  const Value part = slice(value, below(value.type().length - length + 1), length);
  allowed_ = drawn_ = Varies::by_lane;
  if (chance(40)) return define(part);
  const Value flag = chance(50) ? b_.lane_id() < 1 + below(target_.wave_size - 1) : condition();
  b_.when(flag, [&] { observe(part, step_); });
}

}  // namespace wavesmith::test
