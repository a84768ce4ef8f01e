// The matrix instructions: fragments are gathered into whole matrices, multiplied, and dealt out again.
#include <algorithm>
#include <bit>
#include <cmath>

#include "sim/interpreter/wave.hpp"
#include "support/bits.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim {
namespace {

using ir::Opcode;

template <typename Visit>
void for_each_element(const Registers& fragment, Visit visit) {
  for (int element = 0; element < fragment.type.length; ++element) {
    for (int lane = 0; lane < fragment.width; ++lane) visit(lane, element);
  }
}

template <typename Layout>
Matrix gather(const Registers& fragment, int rows, int columns, Layout layout, bool flushes = false) {
  Matrix matrix(rows, columns);
  const Scalar type = fragment.type.element;
  const float* table = type == i8 || type == f32 ? nullptr : decode_table(type);
  if (flushes) table = flushing_table(type);
  for_each_element(fragment, [&](int lane, int element) {
    const std::uint64_t bits = fragment(lane, element);
    matrix[layout(lane, element)] = table != nullptr ? table[bits] : factor_of(type, bits);
  });
  return matrix;
}

// out = sums + a · b
template <typename Layout>
void accumulate(const Matrix& a, const Matrix& b, const Registers& sums, const Registers& out, Layout layout,
                bool overwrites = false) {
  Matrix total(a.rows, b.columns);
  if (sums.type.element == i32) {
    multiply_add(a, b, total);  // One instruction's products of i8 add up exactly in f32.
    return for_each_element(out, [&](int lane, int element) {
      const auto product = static_cast<std::int64_t>(total[layout(lane, element)]);
      out(lane, element) = ((overwrites ? 0 : sums(lane, element)) + product) & low_bits(32);
    });
  }
  if (!overwrites) {
    for_each_element(
        sums, [&](int lane, int element) { total[layout(lane, element)] = as_float(sums(lane, element)); });
  }
  multiply_add(a, b, total);
  for_each_element(
      out, [&](int lane, int element) { out(lane, element) = bits_of(total[layout(lane, element)]); });
}

// For f32 and f64: a chain of fused multiply-adds, in the order of K. Both layouts have K as their column.
template <typename Float, typename Bits, typename FactorLayout, typename SumsLayout>
void accumulate_by_fma(const std::array<Registers, 3>& operands, FactorLayout factor_layout,
                       SumsLayout sums_layout, int depth, const Registers& out) {
  const auto number = [](std::uint64_t bits) { return std::bit_cast<Float>(static_cast<Bits>(bits)); };
  std::array<std::vector<Float>, 2> factors;
  for (const int side : {0, 1}) {
    factors[side].resize(std::size_t{1} * operands[side].width * operands[side].type.length);
    for_each_element(operands[side], [&](int lane, int element) {
      const Cell cell = factor_layout(side, lane, element);
      factors[side][cell.row * depth + cell.column] = number(operands[side](lane, element));
    });
  }
  for_each_element(out, [&](int lane, int element) {
    const Cell cell = sums_layout(lane, element);
    Float sum = number(operands[2](lane, element));
    for (int k = 0; k < depth; ++k)
      sum = std::fma(factors[0][cell.row * depth + k], factors[1][cell.column * depth + k], sum);
    out(lane, element) = bits_of(sum);
  });
}

void flush_f32_subnormals(const Registers& registers) {
  for_each_element(registers, [&](int lane, int element) {
    registers(lane, element) = flushed_f32(registers(lane, element));
  });
}

constexpr auto hopper_sums = [](int lane, int element) { return hopper_fragment(2, lane, element); };

Cell transposed(Cell cell) { return {cell.column, cell.row}; }

// `factor_layout` takes the side first, and has K as its column.
template <typename FactorLayout, typename SumsLayout>
void multiply_fragments(const ir::Operation& mma, const std::array<Registers, 3>& operands,
                        const Registers& out, bool flushes, FactorLayout factor_layout,
                        SumsLayout sums_layout) {
  const int k = mma.attribute(2);
  const Scalar input = operands[0].type.element;
  if (input == f64)
    return accumulate_by_fma<double, std::uint64_t>(operands, factor_layout, sums_layout, k, out);
  if (input == f32 && !mma.attribute<bool>(3))
    return accumulate_by_fma<float, std::uint32_t>(operands, factor_layout, sums_layout, k, out);
  const auto of_a = [&](int lane, int element) { return factor_layout(0, lane, element); };
  const auto of_b = [&](int lane, int element) { return transposed(factor_layout(1, lane, element)); };
  accumulate(gather(operands[0], mma.attribute(0), k, of_a, flushes),
             gather(operands[1], k, mma.attribute(1), of_b, flushes), operands[2], out, sums_layout);
  if (flushes) flush_f32_subnormals(out);
}

// One side of an f8f6f4 instruction, with its scales applied.
Matrix gather_scaled(const Registers& words, const Registers& scales, int size, int format_code,
                     int scale_byte, bool is_b) {
  const SmallFloat format =
      std::array{SmallFloat::of(e4m3), SmallFloat::of(e5m2), fp6_e2m3, fp6_e3m2, fp4_e2m1}.at(format_code);
  const int depth = 2048 / size;
  Matrix matrix = is_b ? Matrix(depth, size) : Matrix(size, depth);
  for (int lane = 0; lane < words.width; ++lane) {
    std::array<std::byte, 34> bytes{};  // With room to read two bytes from the last.
    words.write_lane(lane, bytes.data());
    for (int element = 0; element < 32; ++element) {
      const int bit = element * format.width();
      const std::uint64_t code = (read_bits(&bytes.at(bit / 8), 2) >> (bit % 8)) & low_bits(format.width());
      const Cell cell = mfma_operand(size, 32, format.width(), lane, element);
      const int scale =
          static_cast<int>((scales(cell.row + size * (cell.column / 32)) >> (8 * scale_byte)) & 0xFF);
      matrix[is_b ? transposed(cell) : cell] =
          scale == 0xFF ? NAN : static_cast<float>(format.decode(code) * power_of_two(scale - 127));
    }
  }
  return matrix;
}

}  // namespace

void InterpretedWave::execute_mma(const Operation& operation) {
  require_whole_wave(operation);
  const std::array operands = {operand(operation, 0), operand(operation, 1), operand(operation, 2)};
  const Type input = operands[0].type;
  const bool flushes = flushes_subnormals(launch_.target, input.element);
  // With a constant for their parameter, the layouts cost no divisions.
  const auto as_mfma = [&](auto size) {
    multiply_fragments(
        operation, operands, result(operation), flushes,
        [size, length = input.length, bits = bit_width(input.element)](int /*side*/, int lane, int element) {
          return mfma_operand(size, length, bits, lane, element);
        },
        [size, is_f64 = input.element == f64](int lane, int element) {
          return is_f64 ? mfma_f64_sums(lane, element) : mfma_sums(size, lane, element);
        });
  };
  const auto as_mma_sync = [&](auto run) {
    multiply_fragments(
        operation, operands, result(operation), flushes,
        [run](int side, int lane, int element) {
          return side == 0 ? hopper_fragment(run, lane, element) : transposed(mma_sync_b(run, lane, element));
        },
        hopper_sums);
  };
  if (launch_.target.is_amd()) {
    if (operation.attribute(0) == 16) return as_mfma(std::integral_constant<int, 16>());
    return as_mfma(std::integral_constant<int, 32>());
  }
  if (byte_size(input.element) == 2) return as_mma_sync(std::integral_constant<int, 2>());
  as_mma_sync(std::max(4 / byte_size(input.element), 1));
}

void InterpretedWave::execute_scaled_mma(const Operation& operation) {
  require_whole_wave(operation);
  const int size = operation.attribute(0);
  const auto side = [&](int index) {
    return gather_scaled(operand(operation, index), operand(operation, 3 + index), size,
                         operation.attribute(1 + index), operation.attribute(3 + index), index == 1);
  };
  accumulate(side(0), side(1), operand(operation, 2), result(operation),
             [&](int lane, int element) { return mfma_sums(size, lane, element); });
}

// Each warp computes its own 16 rows, and at once. To be as strict as if it ran late, the result is marked as
// in flight, and the wait checks that the operands in shared memory still are what was read.
void InterpretedWave::execute_wgmma(const Operation& operation) {
  require_whole_wave(operation);
  // Sums that it overwrites have no value to fence, but may get the registers of any that were waited for.
  const bool ignores_sums = operation.attribute<bool>(3) && has_fenced_since_wait_;
  for (const ir::ValueId value : std::span(operation.operands).subspan(ignores_sums ? 1 : 0)) {
    if (types_[value] == u64 || (!wgmma_states_.empty() && wgmma_states_[value].is_fenced)) continue;
    fault(
        "no `wgmma_fence` comes between this wgmma and what wrote its registers.\n  Pass them through the "
        "fence, and use what it returns.");
  }
  const auto input = operation.attribute<Scalar>(0);
  const int size = byte_size(input);
  const auto from_shared = [&](int index, int first, int count) {
    const WgmmaOperand tile{uniform_value(operand(operation, index), "a matrix descriptor"), size,
                            operation.attribute<bool>(index), first, count};
    wgmma_reads_.push_back({wgmma_commits_ + 1, tile, tile.gather(block_.shared), operation.where});
    return tile.decode(wgmma_reads_.back().bytes, input, index == 2);
  };
  const Registers sums = operand(operation, 0);
  const Registers a = operand(operation, 1);
  const Matrix left = a.type == u64 ? from_shared(1, 16 * (index_ % 4), 16)
                                    : gather(a, 16, 32 / size, [&](int lane, int element) {
                                        return hopper_fragment(4 / size, lane, element);
                                      });
  accumulate(left, from_shared(2, 0, 2 * sums.type.length), sums, result(operation), hopper_sums,
             operation.attribute<bool>(3));
  claim_registers(operation);
}

void InterpretedWave::claim_registers(const Operation& wgmma) {
  WgmmaState& result = wgmma_states_[wgmma.results[0]];
  // Its result of an earlier pass is still in flight in the same registers. That is in order if it goes on
  // from there, or if it needs no first sums and nothing reads that result.
  if (result.group > wgmma_finished_ && wgmma_states_[wgmma.operands[0]].group == 0) {
    if (!wgmma.attribute<bool>(3)) fault_for_rewritten_operand(wgmma, false);
    overwritten_groups_[&wgmma] = result.group;
  }
  result = {wgmma_commits_ + 1, true, &wgmma};
  if (held_registers_) held_registers_->hold(wgmma, program_.wgmma_sources().of(wgmma), result.group);
}

void InterpretedWave::order_wgmma(const Operation& operation) {
  require_whole_wave(operation);
  move(operation.results, operation.operands, lanes_);
  if (operation.opcode != Opcode::wgmma_commit)
    has_fenced_since_wait_ = operation.opcode == Opcode::wgmma_fence;
  if (operation.opcode == Opcode::wgmma_fence) {
    wgmma_states_.resize(types_.size());
    for (const ir::ValueId value : operation.results) wgmma_states_[value].is_fenced = true;
  }
  if (operation.opcode == Opcode::wgmma_commit) ++wgmma_commits_;
  if (operation.opcode != Opcode::wgmma_wait || wgmma_states_.empty()) return;

  wgmma_finished_ = std::max(
      wgmma_finished_, wgmma_commits_ - std::min(wgmma_commits_, operation.attribute<std::uint64_t>(0)));
  for (; !wgmma_reads_.empty() && wgmma_reads_.front().group <= wgmma_finished_; wgmma_reads_.pop_front()) {
    const WgmmaRead& read = wgmma_reads_.front();
    if (read.operand.gather(block_.shared) == read.bytes) continue;
    fault(
        "shared memory was overwritten while the wgmma at {} read it.\n  Free a tile only after the wait "
        "that covers it.",
        read.where.to_string());
  }
  if (held_registers_) held_registers_->release_up_to(wgmma_finished_);
  for (const ir::ValueId sums : operation.results) {
    WgmmaState& state = wgmma_states_[sums];
    const auto overwritten = overwritten_groups_.find(state.maker);
    if (state.group != 0 && overwritten != overwritten_groups_.end() && state.group == overwritten->second) {
      fault(
          "the wgmma at {} has run again while this result of it was in flight, and overwritten the "
          "accumulator.\n  Wait for it first, or alternate between two sets of registers.",
          state.maker->where.to_string());
    }
    if (state.group <= wgmma_finished_) state.group = 0;
  }
}

void InterpretedWave::check_not_in_flight(const Operation& operation) const {
  const Opcode opcode = operation.opcode;
  const bool passes_on = !operation.regions.empty() || opcode == Opcode::yield ||
                         opcode == Opcode::exit_unless || opcode == Opcode::wgmma ||
                         opcode == Opcode::wgmma_fence || opcode == Opcode::wgmma_wait;
  if (passes_on || std::ranges::none_of(operation.operands,
                                        [&](ir::ValueId value) { return wgmma_states_[value].group != 0; }))
    return;
  fault(
      "this uses the result of a wgmma that may still be in flight.\n  Commit it, and use what `wgmma_wait` "
      "returns.");
}

}  // namespace wavesmith::sim
