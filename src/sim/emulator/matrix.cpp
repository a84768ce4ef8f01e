// The MFMA instructions. Their names give their shapes and formats. They ignore EXEC.
#include <cmath>
#include <cstring>
#include <map>

#include "sim/emulator/wave.hpp"
#include "sim/matrix_units.hpp"
#include "sim/wide_vectors.hpp"
#include "support/bits.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim::emu {
namespace {

struct Factor {
  Operand registers;
  int bits = 0;
  const float* values = nullptr;  // By code, for 16 bits or fewer.
  bool is_bf16 = false;
  Operand scales;
  int scale_byte = 0;
};

struct Mfma {
  int size = 0;
  int depth = 0;
  int blocks = 1;  // Independent products.
  Scalar sums_format = f32;
  bool truncates = false;  // xf32 keeps 10 bits of each mantissa.
  std::array<Factor, 2> factors;
  Operand sums;
  Operand result;
  // Groups of blocks can share the A of one of them, and B's lanes can be rearranged.
  int sharing_blocks = 1;
  int shared_block = 0;
  int b_pattern = 0;

  [[nodiscard]] int length() const { return size * depth * blocks / wave_size; }
  [[nodiscard]] int sums_length() const { return size * size * blocks / wave_size; }
};

// As `cbsz` and `blgp` number them, and then i8.
const float* small_values(int format) {
  static const auto tables = [] {
    const std::array formats = {SmallFloat::of(e4m3), SmallFloat::of(e5m2), fp6_e2m3, fp6_e3m2, fp4_e2m1};
    std::array<std::array<float, 256>, 6> values{};
    for (int code = 0; code < 256; ++code) {
      for (std::size_t i = 0; i < formats.size(); ++i)
        values[i][code] = static_cast<float>(formats[i].decode(code));
      values.back()[code] = static_cast<float>(sign_extend(code, 8));
    }
    return values;
  }();
  return tables.at(format).data();
}

int source_lane(const Mfma& mfma, int side, int lane) {
  if (side == 0) return lane + mfma.size * (mfma.shared_block - lane / mfma.size % mfma.sharing_blocks);
  switch (mfma.b_pattern) {
    case 0: return lane;
    case 1: return lane % 32;
    case 2: return 32 + lane % 32;
    case 3: return (lane + 16) % wave_size;
    default: return 16 * (mfma.b_pattern - 4) + lane % 16;
  }
}

// Visits the elements of A or B, with their block, their row of A or column of B, and their k.
template <typename Visit>
void for_each_factor(const Mfma& mfma, int side, EmulatedWave& wave, Visit visit) {
  const Factor& factor = mfma.factors[side];
  const int length = mfma.length();
  const U64 mask = low_bits(factor.bits);
  for (int lane = 0; lane < wave_size; ++lane) {
    std::array<U32, 10> words{};
    const int from = source_lane(mfma, side, lane);
    for (int word = 0; word < factor.registers.count; ++word)
      words[word] = wave.vector(factor.registers, word)[from];
    const int block = lane / mfma.size % mfma.blocks;
    const int lane_in_block = lane % mfma.size + mfma.size * (lane / mfma.size / mfma.blocks);
    for (int element = 0; element < length; ++element) {
      const int at = element * factor.bits;
      const U64 code = ((words[at / 32] | U64{words[at / 32 + 1]} << 32) >> (at % 32)) & mask;
      visit(block, mfma_operand(mfma.size, length, factor.bits, lane_in_block, element), code);
    }
  }
}

// The block and the cell of one element of the sums.
std::pair<int, Cell> sums_cell(const Mfma& mfma, int lane, int element) {
  if (mfma.sums_format == f64) {
    if (mfma.size == 4) return {lane / 4 % 4, {lane / 16, lane % 4}};
    return {0, mfma_f64_sums(lane, element)};
  }
  if (mfma.size == 4) return {lane / 4, {element, lane % 4}};
  const int per_block = mfma.size * mfma.size / wave_size;
  return {element / per_block, mfma_sums(mfma.size, lane, element % per_block)};
}

// Floats of 16 bits or fewer, summed as the simulator sums them.
void multiply_narrow(const Mfma& mfma, EmulatedWave& wave) {
  std::vector<Matrix> a(mfma.blocks, Matrix(mfma.size, mfma.depth));
  std::vector<Matrix> b(mfma.blocks, Matrix(mfma.depth, mfma.size));
  std::vector<Matrix> sums(mfma.blocks, Matrix(mfma.size, mfma.size));
  for (const int side : {0, 1}) {
    const Factor& factor = mfma.factors[side];
    std::array<float, wave_size> scales{};
    for (int lane = 0; lane < wave_size && factor.scales.count > 0; ++lane) {
      const int exponent = static_cast<int>(wave.read(factor.scales, lane) >> (8 * factor.scale_byte)) & 0xFF;
      scales[lane] = exponent == 0xFF ? NAN : static_cast<float>(power_of_two(exponent - 127));
    }
    for_each_factor(mfma, side, wave, [&](int block, Cell cell, U64 code) {
      float value = factor.values[code];
      if (factor.scales.count > 0) value *= scales[cell.row + mfma.size * (cell.column / 32)];
      (side == 0 ? a[block][cell] : b[block][{cell.column, cell.row}]) = value;
    });
  }
  // Each run of `size` lanes holds one row, which is much quicker to move as a whole.
  const auto for_each_row = [&](auto visit) {
    for (int element = 0; element < mfma.sums_length(); ++element) {
      for (int lane = 0; lane < wave_size; lane += mfma.size) {
        const auto [block, cell] = sums_cell(mfma, lane, element);
        visit(lane, element, &sums[block][cell]);
      }
    }
  };
  const std::size_t row_bytes = sizeof(float) * mfma.size;
  for_each_row([&](int lane, int element, float* row) {
    if (mfma.sums.count > 0) {
      std::memcpy(row, &wave.vector(mfma.sums, element)[lane], row_bytes);
    } else {
      std::fill_n(row, mfma.size, as_float(mfma.sums.constant));
    }
  });
  for (int block = 0; block < mfma.blocks; ++block) multiply_add(a[block], b[block], sums[block]);
  for_each_row([&](int lane, int element, const float* row) {
    std::memcpy(&wave.vector(mfma.result, element)[lane], row, row_bytes);
  });
}

constexpr int most_plain_factors = 2048;

// Gives A or B as K rows of `size` elements, each of which is one element of a run of lanes.
template <int size>
void gather_plain(const Mfma& mfma, const Factor& factor, EmulatedWave& wave, float* rows) {
  const int length = mfma.length();
  const int bits = factor.bits;
  const U32 mask = low_bits(bits);
  const float* values = factor.values;
  for (int element = 0; element < length; ++element) {
    const VectorRegister words = wave.vector(factor.registers, element * bits / 32);
    const int shift = element * bits % 32;
    for (int first = 0; first < wave_size; first += size) {
      float* row = rows + size * mfma_operand(size, length, bits, first, element).column;
      const U32* run = &words[first];
      if (factor.is_bf16) {
        for (int i = 0; i < size; ++i) row[i] = decode_bf16((run[i] >> shift) & 0xFFFF);
      } else {
        for (int i = 0; i < size; ++i) row[i] = values[(run[i] >> shift) & mask];
      }
    }
  }
}

// What `multiply_narrow` gives for the usual form: one block, no scales, and no element across two words.
template <int size>
void multiply_plain(const Mfma& mfma, EmulatedWave& wave) {
  with_wide_vectors([&] {
    std::array<std::array<float, most_plain_factors>, 2> factors;
    for (const int side : {0, 1}) gather_plain<size>(mfma, mfma.factors[side], wave, factors[side].data());
    std::array<float, std::size_t{size} * size> sums;
    const auto for_each_row = [&](auto visit) {
      for (int element = 0; element < size * size / wave_size; ++element) {
        for (int lane = 0; lane < wave_size; lane += size)
          visit(lane, element, &sums[size * mfma_sums(size, lane, element).row]);
      }
    };
    if (mfma.sums.count == 0) {
      sums.fill(as_float(mfma.sums.constant));
    } else {
      for_each_row([&](int lane, int element, float* row) {
        std::memcpy(row, &wave.vector(mfma.sums, element)[lane], size * sizeof(float));
      });
    }
    multiply_add({factors[0].data(), 1, size, factors[1].data(), sums.data(), size, size, mfma.depth});
    for_each_row([&](int lane, int element, const float* row) {
      std::memcpy(&wave.vector(mfma.result, element)[lane], row, size * sizeof(float));
    });
  });
}

// Integers, f32, f64 and the 4×4 shapes: a chain of fused multiply-adds, in the order of K.
void multiply_wide(const Mfma& mfma, EmulatedWave& wave) {
  const auto row_start = [&](int block, int row) { return (block * mfma.size + row) * mfma.depth; };
  std::array<std::vector<double>, 2> factors;
  for (const int side : {0, 1}) {
    const Factor& factor = mfma.factors[side];
    factors[side].resize(row_start(mfma.blocks, 0));
    for_each_factor(mfma, side, wave, [&](int block, Cell cell, U64 code) {
      factors[side][row_start(block, cell.row) + cell.column] =
          factor.values != nullptr ? factor.values[code]
          : factor.bits == 64      ? std::bit_cast<double>(code)
                                   : as_float(mfma.truncates ? code & ~low_bits(13) : code);
    });
  }
  const int words = mfma.sums_format == f64 ? 2 : 1;
  std::vector<LaneValues> results(mfma.sums_length());
  for (int element = 0; element < mfma.sums_length(); ++element) {
    wave.read(mfma.sums.count > 0 ? Operand{mfma.sums.first + words * element, words} : mfma.sums,
              results[element]);
    for (int lane = 0; lane < wave_size; ++lane) {
      const auto [block, cell] = sums_cell(mfma, lane, element);
      U64& sum = results[element][lane];
      for (int k = 0; k < mfma.depth; ++k) {
        const double a = factors[0][row_start(block, cell.row) + k];
        const double b = factors[1][row_start(block, cell.column) + k];
        sum = mfma.sums_format == i32 ? sum + static_cast<I64>(a * b)
              : mfma.sums_format == f64
                  ? bits_of(std::fma(a, b, std::bit_cast<double>(sum)))
                  : bits_of(std::fma(static_cast<float>(a), static_cast<float>(b), as_float(sum)));
      }
    }
  }
  for (int element = 0; element < mfma.sums_length(); ++element)
    wave.write({mfma.result.first + words * element, words}, all_lanes, results[element]);
}

auto multiplier_for(const Mfma& mfma) -> void (*)(const Mfma&, EmulatedWave&) {
  if (mfma.sums_format != f32 || mfma.factors[0].bits > 16 || mfma.size == 4) return multiply_wide;
  const auto is_plain = [](const Factor& factor) { return factor.scales.count == 0 && factor.bits != 6; };
  if (mfma.blocks > 1 || mfma.b_pattern != 0 || !std::ranges::all_of(mfma.factors, is_plain))
    return multiply_narrow;
  return mfma.size == 16 ? multiply_plain<16> : multiply_plain<32>;
}

Factor take_format(std::string_view& name, Chip chip) {
  const bool is_fnuz = chip == Chip::gfx942;
  if (take_prefix(name, "_f16")) return {.bits = 16, .values = decode_table(f16)};
  if (take_prefix(name, "_bf16")) return {.bits = 16, .values = decode_table(bf16), .is_bf16 = true};
  if (take_prefix(name, "_fp8")) return {.bits = 8, .values = decode_table(is_fnuz ? e4m3fnuz : e4m3)};
  if (take_prefix(name, "_bf8")) return {.bits = 8, .values = decode_table(is_fnuz ? e5m2fnuz : e5m2)};
  if (take_prefix(name, "_i8")) return {.bits = 8, .values = small_values(5)};
  if (take_prefix(name, "_f32") || take_prefix(name, "_xf32")) return {.bits = 32};
  if (take_prefix(name, "_f64")) return {.bits = 64};
  Decoder::refuse("this MFMA's format");
}

// `name` is what follows the shape.
void decode_formats(Decoder& decoder, std::string_view name, Mfma& mfma) {
  const std::array controls = {decoder.number("cbsz").value_or(0), decoder.number("blgp").value_or(0)};
  if (name == "_f8f6f4") {
    for (const int side : {0, 1}) {
      if (controls[side] > 4) Decoder::refuse("this MFMA's format");
      mfma.factors[side] = {.bits = 8 - controls[side] / 2 * 2, .values = small_values(controls[side])};
    }
    return;
  }
  mfma.truncates = name == "_xf32";
  mfma.factors[0] = take_format(name, decoder.object.target->chip);
  mfma.factors[1] = name.empty() ? mfma.factors[0] : take_format(name, decoder.object.target->chip);
  mfma.sharing_blocks = 1 << controls[0];
  mfma.shared_block = decoder.number("abid").value_or(0);
  mfma.b_pattern = controls[1];
  if (mfma.sharing_blocks > mfma.blocks || mfma.shared_block >= mfma.sharing_blocks)
    Decoder::refuse("this broadcast among an MFMA's blocks");
}

Timing timing_of(const Mfma& mfma, Chip chip) {
  using Pipe = Timing::MatrixPipe;
  const int bits = std::max(mfma.factors[0].bits, mfma.factors[1].bits);
  const Pipe pipe = bits == 64                      ? Pipe::f64_inputs
                    : bits == 32 && !mfma.truncates ? Pipe::f32_inputs
                                                    : Pipe::narrow;
  const bool takes_double = chip == Chip::gfx90a || mfma.blocks > 1 || pipe == Pipe::f32_inputs ||
                            (mfma.length() == 32 && bits == 8);
  int passes = mfma.size == 4 ? 2 : mfma.size / 4 * (takes_double ? 2 : 1);
  if (pipe == Pipe::f64_inputs) passes = mfma.size == 4 ? 4 : chip == Chip::gfx950 ? 16 : 8;
  return {.passes = passes, .pipe = pipe, .after_vector_write = 2, .after_exec_write = 4, .sums = mfma.sums};
}

// A keeps two elements of every four along K, and `indices` has two bits for each that say which it is.
void multiply_sparse(const Mfma& mfma, const Operand& indices, EmulatedWave& wave) {
  Matrix b(mfma.depth, mfma.size);
  for_each_factor(mfma, 1, wave, [&](int /*block*/, Cell cell, U64 code) {
    b[{cell.column, cell.row}] = mfma.factors[1].values[code];
  });
  Matrix products(mfma.size, mfma.size);
  for (int lane = 0; lane < wave_size; ++lane) {
    for (int element = 0; element < mfma.length() / 2; ++element) {
      const U32 code =
          (wave.vector(mfma.factors[0].registers, element / 4)[lane] >> (8 * (element % 4))) & 0xFF;
      const int position = static_cast<int>(wave.read(indices, lane) >> (2 * element)) & 3;
      const int k = mfma.length() * (lane / mfma.size) + 4 * (element / 2) + position;
      for (int column = 0; column < mfma.size; ++column)
        products[{lane % mfma.size, column}] += mfma.factors[0].values[code] * b[{k, column}];
    }
  }
  for (int element = 0; element < mfma.sums_length(); ++element) {
    VectorRegister& sums = wave.vector(mfma.result, element);
    for (int lane = 0; lane < wave_size; ++lane)
      sums[lane] = bits_of(as_float(sums[lane]) + products[mfma_sums(mfma.size, lane, element)]);
  }
}

// Only the shape of gfx950 that a production kernel has confirmed. `formats` is like "_fp8_bf8".
Execute decode_sparse(Decoder& decoder, std::string_view formats) {
  Mfma mfma{.size = 16, .depth = 128};
  for (Factor& factor : mfma.factors) factor = take_format(formats, decoder.object.target->chip);
  mfma.result = decoder.vector_destination(4);
  mfma.factors[0].registers = decoder.vector_source(4);
  mfma.factors[1].registers = decoder.vector_source(8);
  mfma.sums = decoder.implicit_source(mfma.result);
  const Operand indices = decoder.vector_source(1);
  decoder.instruction.unit = Unit::matrix;
  decoder.instruction.timing = timing_of(mfma, decoder.object.target->chip);
  decoder.instruction.timing.passes /= 2;
  return [=](EmulatedWave& wave) {
    multiply_sparse(mfma, indices, wave);
    if (wave.checker) wave.observe(AccessKind::read).count_matrix_instruction();
  };
}

}  // namespace

Execute decode_matrix(Decoder& decoder) {
  std::string_view name = decoder.name;
  if (take_prefix(name, "v_smfmac_f32_16x16x128")) return decode_sparse(decoder, name);
  if (!take_prefix(name, "v_mfma_")) return nullptr;
  const bool is_scaled = take_prefix(name, "scale_");
  if (name.size() < 4 || name[3] != '_') return nullptr;
  Mfma mfma{.sums_format = scalar_named(name.substr(0, 3))};
  name.remove_prefix(4);
  for (int* extent : {&mfma.size, &mfma.size, &mfma.depth}) {
    *extent = static_cast<int>(take_integer(name).value_or(0));
    take_prefix(name, "x");
  }
  for (const int blocks : {2, 4, 16}) {
    if (take_prefix(name, fmt::format("_{}b", blocks))) mfma.blocks = blocks;
  }
  // CDNA2's names have no count of blocks, and nothing between the shape and the format.
  std::string format(name);
  if (decoder.object.target->chip == Chip::gfx90a) {
    const bool has_long_bf16 = take_suffix(name, "_1k");
    const int bytes = name == "f64" || name == "f16" || has_long_bf16 ? 8 : 4;  // Of a lane's A.
    const int length = bytes / byte_size(scalar_named(name));
    mfma.blocks = length * wave_size / (mfma.size * mfma.depth);
    format = fmt::format("_{}", name);
  }
  decode_formats(decoder, format, mfma);
  const Scalar input = mfma.factors[0].is_bf16 ? bf16 : f16;
  const bool flushes = mfma.factors[0].bits == 16 && flushes_subnormals(*decoder.object.target, input);
  if (flushes) mfma.factors.fill({.bits = 16, .values = flushing_table(input)});

  const int sums_words = mfma.sums_length() * byte_size(mfma.sums_format) / 4;
  mfma.result = decoder.vector_destination(sums_words);
  for (Factor& factor : mfma.factors)
    factor.registers = decoder.vector_source(mfma.length() * factor.bits / 32);
  mfma.sums =
      decoder.words_ahead(0) > 0 ? decoder.vector_source(sums_words) : decoder.source(1, mfma.sums_format);
  if (is_scaled) {
    std::vector<int> low = decoder.list("op_sel");
    std::vector<int> high = decoder.list("op_sel_hi");
    low.resize(2);
    high.resize(2);
    for (const int side : {0, 1}) {
      mfma.factors[side].scales = decoder.vector_source(1);
      mfma.factors[side].scale_byte = low[side] + 2 * high[side];
    }
    decoder.instruction.name.erase(7, 6);  // It is the same instruction, with the scales loaded in front.
  }
  decoder.instruction.unit = Unit::matrix;
  decoder.instruction.timing = timing_of(mfma, decoder.object.target->chip);
  return [mfma, flushes, multiply = multiplier_for(mfma)](EmulatedWave& wave) {
    multiply(mfma, wave);
    for (int element = 0; flushes && element < mfma.sums_length(); ++element) {
      for (U32& bits : wave.vector(mfma.result, element)) bits = flushed_f32(bits);
    }
    if (wave.checker) wave.observe(AccessKind::read).count_matrix_instruction();
  };
}

}  // namespace wavesmith::sim::emu
