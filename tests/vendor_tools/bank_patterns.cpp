#include "vendor_tools/bank_patterns.hpp"

namespace wavesmith::test {
namespace {

using enum BankPattern::Instruction;

constexpr int lanes = 32;
constexpr int tile_words = 2048;

template <int Stride>
int strided(int lane) {
  return lane * Stride;
}

template <int Sharers>
int shared_by(int lane) {
  return lane / Sharers;
}

template <int Period>
int repeating(int lane) {
  return lane % Period;
}

// The first 16-byte unit of each 128-byte row, under the 128-byte swizzle.
int swizzled_column(int lane) { return lane * 8 + lane % 8; }

// No conflict within a half warp, and many if the two halves were served together.
int halves_in_the_same_banks(int lane) { return lane % 16 + lane / 16 * 64; }

// The reverse: the warp covers all banks evenly, but each half crowds into half of them.
int halves_in_their_own_banks(int lane) { return lane % 8 + lane / 8 % 2 * 16 + lane / 16 * 8; }

}  // namespace

// Positions come from memory, move by a run-time zero in each pass, and every loaded bit reaches the output.
// So no compiler can hoist, narrow, merge or drop the access.
Kernel BankPattern::kernel() const {
  const Builder b(name, Target::named("sm_90a"), {.threads = lanes});
  const Value positions = b.param("positions", pointer_to(u32));
  const Value out = b.param("out", pointer_to(u32));
  const Value passes = b.param("passes", i32);
  const Value zero = b.param("zero", i32);
  const Value t = b.thread_id();
  const Value tile = b.shared("tile", u32, tile_words, 1024);
  b.for_range(t, tile_words, lanes, [&](const Value& i) { b.store(tile + i, cast(i, u32)); });
  b.barrier();

  const bool is_matrix = instruction == ldmatrix || instruction == stmatrix;
  const Scalar element = is_matrix || bytes == 2 ? u16 : u32;
  const int length = bytes / byte_size(element);
  const Value first = cast(b.load(positions + t), i32);
  Var digest = b.var(b.constant(u32, 0));
  b.for_range(0, passes, [&](const Value& pass) {
    const Value place =
        bitcast(tile, pointer_to(element, AddressSpace::shared)) + (first + pass * zero) * length;
    if (instruction == store || instruction == stmatrix) {
      const Value data = b.constant(vector_of(element, length), cast(pass, element));
      return is_matrix ? hopper::store_matrices(place, data) : b.store(place, data);
    }
    const Value data = is_matrix ? hopper::load_matrices(place, 4) : b.load(place, length);
    for (int i = 0; i < length; ++i) digest += cast(length == 1 ? data : data[i], u32);
  });
  b.barrier();
  b.store(out + t, digest + b.load(tile + t + zero));
  return b.finish();
}

void BankPattern::run(const Device& device, const Program& program, int passes) const {
  std::vector<std::uint32_t> positions(lanes);
  for (int lane = 0; lane < lanes; ++lane) positions[lane] = position(lane);
  const Buffer in = device.upload(positions);
  const Buffer out = device.allocate(u32, lanes);
  program.launch({}, in, out, passes, 0);
  device.synchronize();
}

std::vector<BankPattern> bank_patterns() {
  return {
      {"load2_stride1", load, 2, strided<1>},
      {"load2_stride64", load, 2, strided<64>},
      {"load4_stride1", load, 4, strided<1>},
      {"load4_stride2", load, 4, strided<2>},
      {"load4_stride32", load, 4, strided<32>},
      {"load4_stride33", load, 4, strided<33>},
      {"load4_broadcast", load, 4, strided<0>},
      {"load8_stride1", load, 8, strided<1>},
      {"load8_stride2", load, 8, strided<2>},
      {"load8_broadcast", load, 8, strided<0>},
      {"load8_shared_by_pairs", load, 8, shared_by<2>},
      {"load8_repeating_every_16", load, 8, repeating<16>},
      {"load8_halves_in_the_same_banks", load, 8, halves_in_the_same_banks},
      {"load8_halves_in_their_own_banks", load, 8, halves_in_their_own_banks},
      {"load16_stride1", load, 16, strided<1>},
      {"load16_stride2", load, 16, strided<2>},
      {"load16_plain_column", load, 16, strided<8>},
      {"load16_swizzled_column", load, 16, swizzled_column},
      {"load16_broadcast", load, 16, strided<0>},
      {"load16_shared_by_pairs", load, 16, shared_by<2>},
      {"load16_repeating_every_8", load, 16, repeating<8>},
      {"store2_stride1", store, 2, strided<1>},
      {"store4_stride1", store, 4, strided<1>},
      {"store4_stride8", store, 4, strided<8>},
      {"store8_stride1", store, 8, strided<1>},
      {"store8_stride4", store, 8, strided<4>},
      {"store16_stride1", store, 16, strided<1>},
      {"store16_plain_column", store, 16, strided<8>},
      {"store16_swizzled_column", store, 16, swizzled_column},
      {"ldmatrix_plain_column", ldmatrix, 16, strided<8>},
      {"ldmatrix_swizzled_column", ldmatrix, 16, swizzled_column},
      {"stmatrix_plain_column", stmatrix, 16, strided<8>},
      {"stmatrix_swizzled_column", stmatrix, 16, swizzled_column},
  };
}

}  // namespace wavesmith::test
